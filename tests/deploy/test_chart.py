"""The chart, against a real API server that enforces the `restricted` pod security level."""

import base64
import subprocess

import pytest

from tests.deploy import engine
from tests.deploy.clients import CAT, over_grpc, over_http
from tests.deploy.kubernetes import empty_dir, passes, podman_arguments
from tests.support.processes import ROOT, until

pytestmark = pytest.mark.deploy

CHART = "deploy/helm/tripod"
FIRST_RELEASE = "5ca3ed4"


def containers(pods):
    return [pod["spec"]["containers"][0] for pod in pods]


def test_the_first_release_is_upgraded_and_rolled_back(cluster, tmp_path):
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, CHART], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive, check=True)
    cluster.run("helm", "install", "tripod", tmp_path / CHART, "--set=apiKey.secretName=key")
    before = containers(cluster.rolled_out("tripod"))
    assert [each["image"] for each in before] == ["tripod:cuda"] * 2

    cluster.run("helm", "upgrade", "tripod", ROOT / CHART, "--reuse-values")
    assert containers(cluster.rolled_out("tripod")) == before

    values = "image.tag=0.2.0-cuda,fronts=2,service.grpcPort=9001,replicas=3,surge=false"
    cluster.run("helm", "upgrade", "tripod", ROOT / CHART, "--reuse-values", f"--set={values}")
    after = containers(cluster.rolled_out("tripod"))
    assert [(each["image"], each["args"][-1]) for each in after] == [("tripod:0.2.0-cuda", "--fronts=2")] * 3
    assert [port["port"] for port in cluster.get("service/tripod")["spec"]["ports"]] == [8000, 9001]
    until(lambda: cluster.get("poddisruptionbudget/tripod")["status"]["expectedPods"] == 3)

    cluster.run("helm", "rollback", "tripod", 1)
    assert containers(cluster.rolled_out("tripod")) == before
    assert [port["port"] for port in cluster.get("service/tripod")["spec"]["ports"]] == [8000]

    cluster.run("helm", "uninstall", "tripod")
    until(lambda: not cluster.get("pods,deployments,services,poddisruptionbudgets"))


def test_every_vendors_pods_are_admitted_and_a_host_path_is_not(cluster):
    more = "autoscaling.enabled=true,gpu.renderGroup=109,modelVolume.persistentVolumeClaim.claimName=models"
    for vendor in ("nvidia", "amd", "intel", "none"):
        cluster.run("helm", "install", vendor, ROOT / CHART, f"--set=gpu.vendor={vendor},{more}")
        until(lambda vendor=vendor: cluster.get("pods", f"--selector=app.kubernetes.io/instance={vendor}"))
    cluster.attempt("helm", "install", "refused", ROOT / CHART, "--set=modelVolume.hostPath.path=/models")
    until(lambda: "violates PodSecurity" in str(cluster.get("deployment/refused-tripod")["status"]))
    assert not cluster.get("pods", "--selector=app.kubernetes.io/instance=refused")


@pytest.mark.parametrize("vendor", ["none", "nvidia"])
def test_the_image_runs_as_the_admitted_pod_says(cpu_image, cluster, tmp_path, vendor):
    """With `nvidia` it is a pod whose card never appears."""
    cluster.run("kubectl", "create", "secret", "generic", "key", "--from-literal=api-key=sesame")
    values = f"gpu.vendor={vendor},apiKey.secretName=key,service.grpcPort=9001,fronts=2,decoders=2"
    cluster.run("helm", "install", "tripod", ROOT / CHART, f"--set={values}")
    pod = until(lambda: cluster.get("pods"))[0]["spec"]
    secret = {name: base64.b64decode(value).decode() for name, value in cluster.get("secret/key")["data"].items()}
    (spec,) = pod["containers"]
    ports = {port["name"]: port["containerPort"] for port in spec["ports"]}
    http, grpc = (f"127.0.0.1:{ports[each['targetPort']]}" for each in cluster.get("service/tripod")["spec"]["ports"])

    volumes = {"cache": empty_dir(tmp_path / "cache")}
    with engine.started(*podman_arguments(pod, cpu_image, volumes, {"key": secret})) as container:
        until(lambda: not engine.is_running(container) or passes(spec, "startupProbe"), 300)
        assert passes(spec, "livenessProbe") and passes(spec, "readinessProbe")
        assert engine.podman("exec", container, "sh", "-c", "echo $(id -u):$(id -g)") == "10001:10001"
        assert "ro" in engine.podman("exec", container, "findmnt", "-no", "OPTIONS", "/").split(",")
        assert engine.status_of(f"http://{http}/v1/models") == 401
        answer = over_http(f"http://{http}", "sesame")
        assert (answer["predictions"][0]["index"], answer["fallback"]) == (CAT, vendor == "nvidia")
        assert over_grpc(grpc, "resnet-50", "sesame") == CAT
        until(lambda: "2 fronts share the port" in engine.log_of(container))

        engine.podman("kill", "--signal=TERM", container)
        until(lambda: not passes(spec, "readinessProbe"))
        assert passes(spec, "livenessProbe")
        assert over_http(f"http://{http}", "sesame")["predictions"][0]["index"] == CAT
        assert engine.exit_status(container) == 0
