"""Images are built on the host's network. Whatever is then started has a network of its own, with only loopback."""

import ctypes
import os
import subprocess

import pytest

from tests.deploy import engine, kubernetes
from tests.support.processes import plugins

_CLONE_NEWNET = 0x40000000


@pytest.fixture(scope="session")
def _podman(tmp_path_factory):
    """runc, since crun does not take every layout of cgroups."""
    engine.require("podman", "runc")
    path = tmp_path_factory.mktemp("podman") / "containers.conf"
    path.write_text(f'[containers]\ndefault_ulimits = {engine.LIMITS}\n[engine]\nruntime = "runc"\n')
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTAINERS_CONF", str(path))
        yield


@pytest.fixture(scope="session")
def base(_podman, tmp_path_factory):
    """BASE names another."""
    return os.environ.get("BASE") or engine.debian("trixie", tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def cpu_image(base):
    return engine.build(base, "cpu")


@pytest.fixture
def isolated():
    """Moves the test's thread, and so all that it starts. Every port is free there, and no other host exists."""
    engine.require("ip")
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as home:
        assert libc.unshare(_CLONE_NEWNET) == 0, f"{os.strerror(ctypes.get_errno())}; these tests need root"
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(home.fileno(), _CLONE_NEWNET) == 0


@pytest.fixture
def cluster(isolated, tmp_path):
    with kubernetes.control_plane(tmp_path / "cluster") as running:
        yield running


@pytest.fixture
def faulty(tmp_path):
    """The environment in which `WornCard` is the device `faulty`, and looks for its faults in `tmp_path`."""
    env = plugins(tmp_path)
    entry_points = "[tripod.backends]\nfaulty = tests.deploy.worn_card:WornCard"
    next(tmp_path.glob("*.dist-info/entry_points.txt")).write_text(entry_points)
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, [env["PYTHONPATH"], os.environ.get("PYTHONPATH")]))}
