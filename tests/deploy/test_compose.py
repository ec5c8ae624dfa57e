"""`docker-compose up`, on podman's Docker API."""

import os
import shutil
import subprocess

import pytest
import yaml

from tests.deploy import engine
from tests.deploy.clients import CAT, over_grpc, over_http
from tests.deploy.prometheus import query
from tests.support.processes import ROOT, until

pytestmark = pytest.mark.deploy

URL = "http://127.0.0.1:8000"


@pytest.fixture(scope="module")
def prometheus_image(base, tmp_path_factory):
    """Debian's, since no registry is needed for it."""
    return engine.with_packages(base, ["prometheus"], tmp_path_factory.mktemp("prometheus"))


@pytest.fixture
def compose(cpu_image, prometheus_image, isolated, tmp_path):
    """Only the images' names differ from the files'."""
    engine.require("docker-compose", "iptables")
    folder = shutil.copytree(ROOT / "deploy/compose", tmp_path / "compose")
    images = {"tripod": {"image": cpu_image}, "prometheus": {"image": prometheus_image}}
    (folder / "images.yaml").write_text(yaml.safe_dump({"services": images}))
    address = f"unix://{tmp_path / 'engine'}"
    command = ["docker-compose", "--project-name=tripod-test", "--profile=monitoring"]
    command += [f"--file={name}.yaml" for name in ("compose", "grpc", "images")]

    def run(*arguments, **variables):
        env = {**os.environ, "DOCKER_HOST": address, **variables}
        return subprocess.check_output([*command, *arguments], cwd=folder, env=env, text=True, timeout=600)

    with subprocess.Popen(["podman", "system", "service", "--time=0", address]) as service:
        try:
            until((tmp_path / "engine").exists)
            yield run
        finally:
            try:
                print(run("logs", "--tail=30"))
                run("down", "--volumes", "--timeout=1")
            finally:
                service.terminate()


def wait_until_ready():
    until(lambda: engine.status_of(f"{URL}/health/ready") == 200, 300)


def test_with_no_variable_the_images_own_model_is_served_and_scraped(compose):
    compose("up", "--detach", "--no-build", "tripod", "prometheus")
    wait_until_ready()
    assert over_http(URL)["predictions"][0]["index"] == CAT
    until(lambda: query('tripod_ready{job="tripod"} == 1'), 120)


def test_a_folder_behind_a_key_is_served_over_both_protocols_and_scraped(compose, cpu_image, tmp_path):
    (models := tmp_path / "models").mkdir()
    copy = "--user=0", f"--volume={models}:/out", "--entrypoint=cp", cpu_image, "-r", "/baked/resnet-50", "/out/cats"
    engine.podman("run", "--rm", "--network=none", *copy)
    variables = {"MODELS": str(models), "TRIPOD_MODEL": "/models", "TRIPOD_API_KEY": "sesame", "TRIPOD_FRONTS": "2"}
    compose("up", "--detach", "--no-build", "tripod", "prometheus", **variables)
    wait_until_ready()
    container = compose("ps", "--quiet", "tripod").strip()
    engine.podman("healthcheck", "run", container)
    assert engine.status_of(f"{URL}/metrics") == 401
    assert over_http(URL, "sesame")["predictions"][0]["index"] == over_grpc("127.0.0.1:8001", "cats", "sesame") == CAT
    until(lambda: query('tripod_images_total{job="tripod", model="cats"} == 2'), 120)
    assert "2 fronts share the port" in engine.log_of(container)
    compose("stop", "tripod")
    assert engine.exit_status(container) == 0
