"""Builds each image with buildah and runs it. BASE names the base image; without it, one is made with debootstrap."""

import json
import os
import subprocess

import psutil
import pytest

from tests.support.pictures import photo
from tests.support.processes import ROOT, Server

pytestmark = [pytest.mark.deploy, pytest.mark.needs("buildah", "debootstrap")]

BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


def buildah(*arguments):
    return subprocess.check_output(["buildah", *map(str, arguments)], text=True).strip()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    if "BASE" in os.environ:
        return os.environ["BASE"]
    root = tmp_path_factory.mktemp("root")
    subprocess.run(["debootstrap", "--variant=minbase", "bookworm", root], check=True)
    # As Debian's slim image does.
    subprocess.run(
        "rm -rf var/cache/apt/* var/lib/apt/lists/* usr/share/{doc,locale,man}/*",
        shell=True,
        executable="bash",
        cwd=root,
    )
    container = buildah("from", "scratch")
    buildah("copy", container, root, "/")
    # The build has to trust what this host trusts, and to reach the hub as it does.
    buildah("copy", container, BUNDLE, "/etc/host-ca.crt")
    trust = [f"--env={name}=/etc/host-ca.crt" for name in ("PIP_CERT", "SSL_CERT_FILE")]
    hub = [f"--env={name}={value}" for name, value in os.environ.items() if name.startswith("HF_HUB_")]
    buildah(
        "config", "--env=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", *trust, *hub, container
    )
    buildah("commit", "--rm", "--format", "docker", container, "tripod-test-base")
    return "localhost/tripod-test-base"


@pytest.mark.parametrize(
    ("target", "flags", "device"),
    [
        ("cpu", [], "cpu"),
        ("opencl", ["--device", "opencl"], "opencl:0"),
        ("cuda", ["--device", "cuda", "--fallback", "cpu"], "cpu"),
    ],
)
def test_an_image_classifies_as_a_stranger_and_stops_cleanly(base, tmp_path, target, flags, device):
    arguments = [f"--build-arg={each}" for each in (f"BASE={base}", "MODEL=microsoft/resnet-50")]
    subprocess.run(
        ["buildah", "build", "--format=docker", *arguments, f"--target={target}", f"--tag=tripod:{target}", ROOT],
        check=True,
    )
    config = json.loads(buildah("inspect", "--type=image", f"tripod:{target}"))["Docker"]["config"]
    container = buildah("from", f"localhost/tripod:{target}")
    try:
        sizes = buildah(
            "run", "--user=0", container, "du", "-sxb", "--exclude=/baked", "--exclude=/proc", "--exclude=/sys", "/"
        )
        print(f"{target}: {int(sizes.split()[0]) / 1e6:.0f} MB without the model")
        assert target != "cpu" or int(sizes.split()[0]) < 600e6
        (cache := tmp_path / "cache").mkdir()
        cache.chmod(0o777)
        run = ["buildah", "run", "--user=54321:54321", f"--volume={cache}:/cache", "--env=HF_HUB_OFFLINE=1"]
        # This user can write nowhere but in the cache and the temporary folders, which are checked below.
        command = [*config["Entrypoint"], *config["Cmd"], "--host=127.0.0.1", "--port=0", "--log-format=text", *flags]
        with (tmp_path / "log").open("w") as log:
            process = psutil.Popen([*run, container, "--", *command], stderr=log)
        try:
            server = Server(process, tmp_path / "log")
            server.wait_until_started()
            answer = server.classify(photo("chelsea.png").read_bytes())
            assert (answer["predictions"][0]["index"], answer["device"], answer["fallback"]) == (
                285,
                device,
                target == "cuda",
            )
            assert target != "cuda" or "NVIDIA driver" in server.device("cuda")["reason"]
            check = [*run, f"--env=TRIPOD_PORT={server.port}", container, "--", *config["Healthcheck"]["Test"][1:]]
            assert subprocess.run(check).returncode == 0
            next(
                each
                for each in process.children(recursive=True)
                if each.uids().real == 54321 and each.name() == "tripod"
            ).terminate()
            assert process.wait(60) == 0
            assert subprocess.run(check).returncode == 1
        finally:
            if process.poll() is None:
                for each in [*process.children(recursive=True), process]:
                    each.kill()
        assert (
            buildah(
                "run",
                "--user=0",
                container,
                "find",
                "/",
                "-xdev",
                "-path",
                "/cache",
                "-prune",
                "-o",
                "-uid",
                "54321",
                "-print",
            )
            == ""
        )
    finally:
        buildah("rm", container)
