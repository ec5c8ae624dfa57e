"""Podman, and the images that it builds from the Dockerfile."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from functools import cache

import httpx
import pytest

from tests.support.processes import ROOT

BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
REPOSITORY = "localhost/tripod-test"
# Podman would ask for a million of each, which not every host grants.
LIMITS = ["nofile=16384:16384", "nproc=16384:16384"]
_BUILD = ["podman", "build", "--format=docker", "--network=host", *(f"--ulimit={each}" for each in LIMITS)]


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.fail(f"{', '.join(missing)} cannot be found; docs/deployment.md says how to install what the tests need")


def podman(*arguments, **options):
    return subprocess.check_output(["podman", *map(str, arguments)], text=True, **options).strip()


def inspect(name):
    return json.loads(podman("inspect", name))[0]


def log_of(container):
    return podman("logs", container, stderr=subprocess.STDOUT)


def is_running(container):
    return inspect(container)["State"]["Running"]


def exit_status(container):
    return int(podman("wait", container, timeout=120))


def status_of(url):
    """None while nothing listens."""
    with suppress(httpx.TransportError):
        return httpx.get(url, timeout=30, trust_env=False).status_code


@contextmanager
def started(*arguments):
    """A container of `podman run`, without the writable folders and the passwd entry that only podman adds."""
    container = podman("run", "--detach", "--read-only-tmpfs=false", "--passwd=false", *arguments)
    try:
        yield container
        assert "Traceback" not in log_of(container)
    finally:
        print(log_of(container)[-4000:])
        podman("rm", "--force", "--volumes", "--time=0", container)


def debian(suite, folder):
    """Stands in for Debian's slim image, with no registry. It is kept for the next run."""
    name = f"{REPOSITORY}:{suite}"
    if subprocess.run(["podman", "image", "exists", name]).returncode == 0:
        return name
    require("debootstrap")
    subprocess.run(["debootstrap", "--variant=minbase", suite, folder / "root"], check=True)
    slimming = "rm -rf var/cache/apt/* var/lib/apt/lists/* usr/share/{doc,locale,man}/*"
    subprocess.run(["bash", "-c", slimming], cwd=folder / "root", check=True)
    # The build has to trust what this host trusts, and to reach the hub as it does.
    shutil.copy(BUNDLE, folder / "root/etc/host-ca.crt")
    variables = {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}
    variables |= dict.fromkeys(("PIP_CERT", "SSL_CERT_FILE"), "/etc/host-ca.crt")
    variables["PATH"] = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    subprocess.run(["tar", "-C", folder / "root", "-cf", folder / "root.tar", "."], check=True)
    podman("import", *(f"--change=ENV {name}={value}" for name, value in variables.items()), folder / "root.tar", name)
    shutil.rmtree(folder)
    return name


def building(base, target, *settings):
    arguments = [f"--build-arg={each}" for each in (f"BASE={base}", "MODEL=microsoft/resnet-50", *settings)]
    return [*_BUILD, *arguments, f"--target={target}"]


@cache
def build(base, target, *settings):
    name = f"{REPOSITORY}:{'-'.join([target, *settings]).replace('=', '.').replace(',', '.').lower()}"
    subprocess.run([*building(base, target, *settings), f"--tag={name}", ROOT], check=True)
    return name


def with_packages(image, packages, folder):
    """The image, as root and with more of Debian's packages."""
    name = f"{image}-with-{packages[0]}"
    install = f"apt-get update && apt-get install -y --no-install-recommends {' '.join(packages)}"
    (folder / "Dockerfile").write_text(f"FROM {image}\nUSER 0\nRUN DEBIAN_FRONTEND=noninteractive sh -c '{install}'\n")
    subprocess.run([*_BUILD, f"--tag={name}", folder], check=True)
    return name
