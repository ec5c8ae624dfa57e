"""Builds each image with buildah and runs it. BASE names the base image; without it, one is made with debootstrap."""

import json
import os
import subprocess

import psutil
import pytest

from tests.support.pictures import photo
from tests.support.processes import ROOT, Server
from tripod_backends import host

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


def build(base, target, tag, *settings):
    arguments = [f"--build-arg={each}" for each in (f"BASE={base}", "MODEL=microsoft/resnet-50", *settings)]
    subprocess.run(
        ["buildah", "build", "--format=docker", *arguments, f"--target={target}", f"--tag=tripod:{tag}", ROOT],
        check=True,
    )


def size_bytes(container):
    excluded = [f"--exclude=/{name}" for name in ("baked", "proc", "sys")]
    size = int(buildah("run", "--user=0", container, "du", "-sxb", *excluded, "/").split()[0])
    print(f"{container}: {size / 1e6:.0f} MB without the model")
    return size


def test_openvino_can_be_built_in(base, tmp_path):
    build(base, "cpu", "openvino", "OPENVINO=1")
    container = buildah("from", "localhost/tripod:openvino")
    try:
        size_bytes(container)
        tmp_path.chmod(0o777)
        for name in ("chelsea.png", "coffee.png", "astronaut.png", "rocket.jpg"):
            (tmp_path / name).write_bytes(photo(name).read_bytes())
        run = ["run", "--user=54321:54321", f"--volume={tmp_path}:/work", container, "--"]
        buildah(*run, "python", "-c", "import tripod_backends.engines.open_vino.session")
        buildah(*run, "tripod", "quantize", "/baked/resnet-50", "--images=/work", "-o", "/work/int8.onnx")
        report = buildah(*run, "tripod", "bench", "/work/int8.onnx", "--device=cpu", "--seconds=0")
        assert ("openvino" if host.has_vnni() else "onnxruntime") in report
    finally:
        buildah("rm", container)


@pytest.mark.parametrize(
    ("target", "flags", "device"),
    [
        ("cpu", [], "cpu"),
        ("opencl", ["--device", "opencl"], "opencl:0"),
        ("cuda", ["--device", "cuda", "--fallback", "cpu"], "cpu"),
    ],
)
def test_an_image_classifies_as_a_stranger_and_stops_cleanly(base, tmp_path, target, flags, device):
    build(base, target, target)
    config = json.loads(buildah("inspect", "--type=image", f"tripod:{target}"))["Docker"]["config"]
    container = buildah("from", f"localhost/tripod:{target}")
    try:
        assert size_bytes(container) < 600e6 or target != "cpu"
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
