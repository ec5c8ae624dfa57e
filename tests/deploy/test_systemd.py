"""The unit, under a real systemd that is the first process of a container. The image has Tripod in /opt/tripod."""

import httpx
import pytest

from tests.deploy import engine
from tests.deploy.kubernetes import empty_dir
from tests.support.pictures import flat
from tests.support.processes import ROOT, until
from tests.support.repository import put

pytestmark = pytest.mark.deploy

KEY = {"X-API-Key": "sesame"}
UNIT = "/etc/systemd/system/tripod.service"
URL = "http://127.0.0.1:8000"


@pytest.fixture(scope="module")
def image(base, tmp_path_factory):
    return engine.with_packages(
        engine.build(base, "opencl"), ["systemd", "dbus", "udev"], tmp_path_factory.mktemp("systemd")
    )


@pytest.fixture
def run(image, isolated, tmp_path):
    """Runs a command on the booted host."""
    settings, models = empty_dir(tmp_path / "etc"), empty_dir(tmp_path / "models")
    (settings / "environment").write_text("TRIPOD_MODEL=/srv/models\nTRIPOD_DEVICE=opencl\nTRIPOD_API_KEY=sesame\n")
    (settings / "environment").chmod(0o600)
    mounts = {ROOT / "deploy/systemd/tripod.service": UNIT, settings: "/etc/tripod", models: "/srv/models"}
    # systemd needs this capability for the unit's private mounts.
    options = "--systemd=always", "--cap-add=SYS_ADMIN", "--network=host", "--no-healthcheck"
    volumes = (f"--volume={source}:{target}:ro" for source, target in mounts.items())
    boot = "--env=container=podman", "--entrypoint=/usr/lib/systemd/systemd", image, "--unit=basic.target"
    with engine.started(*options, *volumes, *boot) as container:

        def run(*command):
            return engine.podman("exec", container, "sh", "-c", f"{' '.join(command)} 2>&1", timeout=300)

        until(lambda: run("systemctl is-active basic.target 2>&1 || true") == "active")
        try:
            yield run
        finally:
            print(run("journalctl --no-pager --unit=tripod"))


def scores(model, content=None):
    query = {"model": model, "top_k": 0}
    response = httpx.post(
        f"{URL}/v1/classify", content=content or flat(2), params=query, headers=KEY, timeout=60, trust_env=False
    )
    return response.status_code == 200 and response.json()["results"][0]["scores"]


def test_the_unit_is_ready_when_started_reloads_restarts_and_drains(run, tmp_path):
    def show(name):
        return run(f"systemctl show --value --property={name} tripod")

    assert run("systemd-analyze verify --recursive-errors=yes", UNIT) == ""
    put(tmp_path / "models/a.onnx")
    run("systemctl start tripod")
    assert scores("a") == [2] * 12
    assert engine.status_of(f"{URL}/v1/models") == 401
    assert show("StatusText") == f"Serving on {URL}"
    first = show("MainPID")
    assert int(run(f"stat -c %u /proc/{first}")) > 0

    put(tmp_path / "models/b.onnx", 3)
    assert not scores("b")
    run("systemctl reload tripod")
    assert until(lambda: scores("b")) == [6] * 12
    assert show("MainPID") == first

    run("systemctl kill --kill-whom=main --signal=KILL tripod")
    until(lambda: show("MainPID") != first and show("SubState") == "running", 120)
    assert scores("a") == [2] * 12

    def upload_that_spans_the_stop():
        yield flat(2)[:20]
        until(lambda: "tripod_admitted_bytes 20" in httpx.get(f"{URL}/metrics", headers=KEY, trust_env=False).text)
        run("systemctl stop --no-block tripod")
        until(lambda: show("StatusText") == "Answering the accepted requests")
        yield flat(2)[20:]

    assert scores("a", upload_that_spans_the_stop()) == [2] * 12
    until(lambda: show("ActiveState") == "inactive")
    assert show("Result") == "success"


def test_a_start_without_a_model_fails(run):
    assert "failed" in run("systemctl start tripod 2>&1 || true")
    assert "holds no model" in run("journalctl --unit=tripod")
