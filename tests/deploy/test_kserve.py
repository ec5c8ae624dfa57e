"""KServe's controller does not run here. Its runtime's container does, with the mounts that KServe would add."""

import subprocess
from contextlib import contextmanager

import onnx
import pytest
import yaml

from tests.deploy import engine
from tests.deploy.clients import CAT, over_grpc, over_http
from tests.deploy.kubernetes import empty_dir, passes, podman_arguments
from tests.support import graphs
from tests.support.processes import ROOT, until

pytestmark = pytest.mark.deploy

URL = "http://127.0.0.1:8080"


def pod_of_the_service(mount):
    """The service's arguments follow the runtime's, and its resources replace those of the same name."""
    runtime, service = (yaml.safe_load((ROOT / f"deploy/kserve/{n}.yaml").read_text()) for n in ("runtime", "service"))
    (container,), model = runtime["spec"]["containers"], service["spec"]["predictor"]["model"]
    container["args"] = [each.replace("{{.Name}}", service["metadata"]["name"]) for each in container["args"]]
    container["args"] += model["args"]
    container["resources"]["limits"] |= model["resources"]["limits"]
    container["volumeMounts"].append({"name": "models", **mount})
    return {"containers": [container], "volumes": [*runtime["spec"]["volumes"], {"name": "models", "emptyDir": {}}]}


def wait_until_ready(container, pod):
    until(lambda: not engine.is_running(container) or passes(pod["containers"][0], "readinessProbe"), 300)
    engine.podman("exec", container, *pod["containers"][0]["livenessProbe"]["exec"]["command"])


def test_its_pod_is_admitted_and_answers_both_protocols(cpu_image, cluster, tmp_path):
    pod = pod_of_the_service({"mountPath": "/mnt/models", "readOnly": True})
    manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "birds"}, "spec": pod}
    cluster.run("kubectl", "create", "--filename=-", given=manifest)
    volumes = {name: empty_dir(tmp_path / name) for name in ("cache", "models")}
    copy = "--entrypoint=cp", cpu_image, "-r", "/baked/resnet-50/.", "/out"
    engine.podman("run", "--rm", "--network=none", f"--volume={volumes['models']}:/out", *copy)
    with engine.started(*podman_arguments(pod, cpu_image, volumes)) as container:
        wait_until_ready(container, pod)
        assert over_http(URL)["predictions"][0]["index"] == over_grpc("127.0.0.1:9000", "birds") == CAT


@pytest.fixture
def modelcar(cpu_image, isolated, tmp_path):
    """For `oci://`, a second container links /mnt/models to its own /models, through /proc."""
    models, shared = empty_dir(tmp_path / "models"), empty_dir(tmp_path / "mnt")
    onnx.save(graphs.heavy(1, 16), models / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    (models / "tripod.toml").write_text(graphs.PLAIN_SETTINGS)
    subprocess.run(["chmod", "-R", "a+rX", models], check=True)
    pod = pod_of_the_service({"mountPath": "/mnt"})
    arguments = podman_arguments(pod, cpu_image, {"cache": empty_dir(tmp_path / "cache"), "models": shared})

    @contextmanager
    def start(own_user, servers_user):
        mounts = f"--volume={models}:/models:ro", f"--volume={shared}:/mnt"
        link = "--entrypoint=sh", cpu_image, "-c", "ln -sf /proc/$$/root/models /mnt/models && sleep infinity"
        with engine.started("--network=none", f"--user={own_user}", *mounts, *link) as car:
            until((shared / "models").is_symlink)
            with engine.started(f"--pid=container:{car}", f"--user={servers_user}", *arguments) as container:
                yield container, pod

    return start


@pytest.mark.parametrize("user", ["10001:10001", "1010:0"], ids=["the image's user", "uidModelcar"])
def test_a_model_in_an_image_is_served(modelcar, user):
    with modelcar(user, user) as (container, pod):
        wait_until_ready(container, pod)
        assert len(over_http(URL)["predictions"]) == 5


def test_a_model_image_of_another_user_is_refused_with_the_reason(modelcar):
    with modelcar("0:0", "10001:10001") as (container, _):
        assert engine.exit_status(container) != 0
        assert "/mnt/models: Permission denied" in engine.log_of(container)
