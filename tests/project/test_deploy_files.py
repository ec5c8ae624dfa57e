"""The files under deploy/ are valid, and name only what the product has."""

import json
import os
import re
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml

from tests.support.processes import ROOT
from tests.support.surface import metric_families
from tripod.api.app import create_app
from tripod.config import KEYS, Settings, load_settings
from tripod.inference.service import Service

DEPLOY = ROOT / "deploy"
CHART = yaml.safe_load((DEPLOY / "helm/tripod/Chart.yaml").read_text())
EVERYTHING = (
    "autoscaling.enabled=true,serviceMonitor.enabled=true,apiKey.secretName=key,gpu.renderGroup=109,surge=false,"
    "service.grpcPort=9001,fronts=3,decoders=6,accessFile.secretName=keys"
)
VOLUMES = "modelVolume.persistentVolumeClaim.claimName=models,cacheVolume.persistentVolumeClaim.claimName=cache"
OTHER_PROGRAMS_FLAGS = {"--config.file", "--profile"}


def rendered(*values):
    sets = [part for value in values for part in ("--set", value)]
    text = subprocess.check_output(["helm", "template", "tripod", DEPLOY / "helm/tripod", *sets], text=True)
    return {each["kind"]: each for each in yaml.safe_load_all(text) if each}


@pytest.mark.skipif(sys.platform != "linux", reason="hadolint's wheel is for Linux")
def test_the_dockerfile_passes_hadolint():
    done = subprocess.run(
        [Path(sys.executable).with_name("hadolint"), "Dockerfile"], cwd=ROOT, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize("target", ["cuda", "opencl"])
def test_gpu_images_look_for_the_driver_where_gke_mounts_it(target):
    stage = (ROOT / "Dockerfile").read_text().partition(f" AS {target}\n")[2].partition("\nFROM ")[0]
    assert re.search(r"^ENV .*LD_LIBRARY_PATH=/usr/local/nvidia/lib64\b", stage, re.MULTILINE)


@pytest.mark.needs("docker-compose")
@pytest.mark.parametrize(
    ("overrides", "target"),
    [([], "cpu"), (["nvidia", "grpc"], "cuda"), (["dri"], "opencl"), (["dri", "kfd"], "opencl")],
)
def test_compose(overrides, target):
    files = [part for name in ["compose", *overrides] for part in ("-f", f"{name}.yaml")]
    command = ["docker-compose", *files, "--profile", "monitoring", "config", "--format", "json"]
    services = json.loads(
        subprocess.check_output(command, cwd=DEPLOY / "compose", env={**os.environ, "RENDER_GID": "109"})
    )["services"]
    assert services["tripod"]["build"]["target"] == target
    assert services["tripod"]["image"] == f"tripod:{CHART['appVersion']}-{target}"
    assert [port["target"] for port in services["tripod"]["ports"]] == [8000] + [8001] * ("grpc" in overrides)
    assert all(
        Path(volume["source"]).is_file() for name in ("prometheus", "grafana") for volume in services[name]["volumes"]
    )


@pytest.mark.needs("helm", "kubernetes_validate")
@pytest.mark.parametrize(
    ("vendor", "resource"),
    [("nvidia", "nvidia.com/gpu"), ("amd", "amd.com/gpu"), ("intel", "gpu.intel.com/i915"), ("none", None)],
)
def test_the_chart_fits_the_kubernetes_schemas(vendor, resource):
    import kubernetes_validate

    for more in ([], [EVERYTHING, VOLUMES]):
        objects = rendered(f"gpu.vendor={vendor}", *more)
        for kind in objects.keys() - {"ServiceMonitor"}:  # A custom resource, for which there is no schema here.
            kubernetes_validate.validate(objects[kind], "1.31", strict=True)
        pod = objects["Deployment"]["spec"]["template"]["spec"]
        assert set(pod["containers"][0]["resources"]["limits"]) == {"memory", resource} - {None}
        assert pod["enableServiceLinks"] is False
        assert all(len(volume) == 2 for volume in pod["volumes"])
    assert pod["containers"][0]["args"][1] == "/models"
    assert f"--grpc-port={pod['containers'][0]['ports'][1]['containerPort']}" in pod["containers"][0]["args"]
    assert {"--fronts=3", "--decoders=6"} < set(pod["containers"][0]["args"])
    assert objects["Deployment"]["spec"]["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert objects["ServiceMonitor"]["spec"]["endpoints"][0]["authorization"]["credentials"]["name"] == "key"
    mount, secret = pod["containers"][0]["volumeMounts"][-1], pod["volumes"][-1]["secret"]
    assert f"--access-file={mount['mountPath']}/{secret['items'][0]['path']}" in pod["containers"][0]["args"]
    assert (mount["name"], secret["secretName"]) == (pod["volumes"][-1]["name"], "keys")


def test_kserves_runtime_takes_the_example_service_and_has_this_releases_image():
    runtime, service = (yaml.safe_load((DEPLOY / f"kserve/{name}.yaml").read_text()) for name in ("runtime", "service"))
    model, (container,) = service["spec"]["predictor"]["model"], runtime["spec"]["containers"]
    assert model["runtime"] == runtime["metadata"]["name"]
    assert model["protocolVersion"] in runtime["spec"]["protocolVersions"]
    assert any(model["modelFormat"].items() <= each.items() for each in runtime["spec"]["supportedModelFormats"])
    assert container["image"] == f"tripod:{CHART['appVersion']}-cuda"


@pytest.mark.parametrize("status", [200, 503])
def test_kserves_liveness_probe_is_a_command_since_knative_would_move_an_http_one_to_grpcs_port(status):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(status if self.path == "/v2/health/live" else 404)
            self.end_headers()

    (container,) = yaml.safe_load((DEPLOY / "kserve/runtime.yaml").read_text())["spec"]["containers"]
    program, flag, code = container["livenessProbe"]["exec"]["command"]
    assert (program, "--port=8080" in container["args"], code.count("8080")) == ("python", True, 1)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.timeout = 60
        with subprocess.Popen([sys.executable, flag, code.replace("8080", str(server.server_port))]) as probe:
            server.handle_request()
    assert probe.returncode == (status != 200)


def test_every_flag_variable_route_and_metric_exists():
    text = "\n".join(path.read_text() for path in DEPLOY.rglob("*") if path.is_file())
    routes = create_app(Service(Settings()).front).openapi()["paths"]
    suffixes = {"counter": ["_total"], "histogram": ["_bucket", "_sum", "_count"], "gauge": [""]}
    metrics = {each.name + suffix for each in metric_families() for suffix in suffixes[each.type]}
    variables = re.findall(r"\bTRIPOD_\w+", text + (ROOT / "Dockerfile").read_text())
    for named, known in [
        (
            set(re.findall(r"(?<![\w-])--[a-z][\w.-]+", text)) - OTHER_PROGRAMS_FLAGS,
            {f"--{key.replace('_', '-')}" for key in KEYS},
        ),
        (set(variables), {f"TRIPOD_{key.upper()}" for key in (*KEYS, "cache_dir")}),
        (set(re.findall(r"(?<![\w./])/(?:v\d|health|metrics|ping)(?:/\w+)*", text)), set(routes)),
        (set(re.findall(r"\btripod_\w+", text)), metrics),
    ]:
        assert len(named) > 3
        assert named - known == set()


def test_rays_arguments_are_settings():
    kuberay = yaml.safe_load((DEPLOY / "ray/kuberay.yaml").read_text())["spec"]["serveConfigV2"]
    for text in (kuberay, (DEPLOY / "ray/serve.yaml").read_text()):
        arguments = yaml.safe_load(text)["applications"][0]["args"]
        rays = "num_gpus", "num_cpus", "max_queued_requests"
        assert load_settings({key: value for key, value in arguments.items() if key not in rays}).decoders == 4
