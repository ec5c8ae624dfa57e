"""Builds each image and runs it."""

import json
import subprocess
import sys
import time

import httpx
import numpy as np
import pytest
from PIL import Image

from tests.deploy import engine
from tests.deploy.clients import CAT, over_http
from tests.deploy.engine import podman, started, status_of
from tests.support.pictures import photo
from tests.support.processes import ROOT, until
from tripod_backends import host

pytestmark = pytest.mark.deploy

STRANGER = "--user=54321:54321", "--read-only", "--cap-drop=ALL"
URL = "http://127.0.0.1:8123"


def run(*arguments):
    return podman("run", "--rm", "--network=none", "--read-only-tmpfs=false", "--passwd=false", *arguments)


def size_bytes(image):
    size = int(run("--user=0", "--entrypoint=du", image, "-sxb", "--exclude=/baked", "/").split()[0])
    print(f"{image}: {size / 1e6:.0f} MB without the model")
    return size


@pytest.fixture(scope="module")
def image(base, request):
    return engine.build(base, *request.param.split())


@pytest.mark.parametrize(
    ("image", "flags", "device"),
    [
        ("cpu", [], "cpu"),
        ("opencl", ["--device=opencl"], "opencl:0"),
        ("cuda", ["--device=cuda", "--fallback=cpu"], "cpu"),
    ],
    indirect=["image"],
    ids=["cpu", "opencl", "cuda"],
)
def test_an_image_classifies_as_a_stranger_and_stops_cleanly(image, isolated, flags, device):
    size_bytes(image)
    with started(*STRANGER, "--network=host", "--env=TRIPOD_PORT=8123", image, "serve", *flags) as container:
        until(lambda: not engine.is_running(container) or status_of(f"{URL}/health/ready") == 200, 900)
        answer, has_fallen_back = over_http(URL), "--fallback=cpu" in flags
        assert (answer["predictions"][0]["index"], answer["device"]) == (CAT, device)
        assert answer["fallback"] == has_fallen_back
        assert not has_fallen_back or "NVIDIA driver" in httpx.get(f"{URL}/v1/devices", trust_env=False).text
        podman("healthcheck", "run", container)
        podman("stop", "--time=60", container)
        assert engine.exit_status(container) == 0
        entrypoint, *check = engine.inspect(container)["Config"]["Healthcheck"]["Test"][1:]
        with pytest.raises(subprocess.CalledProcessError) as unhealthy:
            run(f"--entrypoint={entrypoint}", image, *check)
        assert unhealthy.value.returncode == 1


@pytest.mark.parametrize(
    ("image", "most_bytes", "news"),
    [("cpu", 1400e6, "the OpenCL engine ran"), ("cpu POCL=0", 700e6, "install PoCL")],
    indirect=["image"],
)
def test_the_cpu_image_times_its_own_kernels_unless_pocl_is_left_out(image, isolated, most_bytes, news):
    assert size_bytes(image) < most_bytes
    with started(*STRANGER, "--network=host", "--env=TRIPOD_PORT=8123", image) as container:
        # Reading the log takes a core, which would disturb the timing if it were done without a pause.
        until(lambda: time.sleep(3) or news in engine.log_of(container), 300)
        print(engine.log_of(container))
        assert over_http(URL)["predictions"][0]["index"] == CAT


def test_openvino_can_be_built_in(base, tmp_path):
    size_bytes(image := engine.build(base, "cpu", "OPENVINO=1"))
    tmp_path.chmod(0o777)
    for name in ("chelsea.png", "coffee.png", "astronaut.png", "rocket.jpg"):
        (tmp_path / name).write_bytes(photo(name).read_bytes())
    options = *STRANGER, f"--volume={tmp_path}:/work"
    run(*options, "--entrypoint=python", image, "-c", "import tripod_backends.engines.open_vino.session")
    run(*options, image, "quantize", "/baked/resnet-50", "--images=/work", "-o", "/work/int8.onnx")
    report = run(*options, image, "bench", "/work/int8.onnx", "--device=cpu", "--seconds=0")
    assert ("openvino" if host.has_vnni() else "onnxruntime") in report


def test_tensorflows_formats_can_be_built_in(base, tmp_path):
    size_bytes(image := engine.build(base, "cpu", "EXTRAS=tflite,keras"))
    tmp_path.chmod(0o755)
    subprocess.run([sys.executable, "-m", "tests.support.keras_files", tmp_path], cwd=ROOT, check=True)
    known = json.loads((tmp_path / "scores.json").read_text())
    Image.fromarray(np.uint8(known["pixels"])).save(tmp_path / "image.png")
    for model in ("teachable", "teachable-lite"):
        command = "classify", "/work/image.png", f"--model=/work/{model}", "--device=cpu", "--format=jsonl"
        best = json.loads(run(*STRANGER, f"--volume={tmp_path}:/work:ro", image, *command))["predictions"][0]
        assert (best["index"], best["score"]) == (np.argmax(known[model]), pytest.approx(max(known[model]), abs=1e-3))


def refusal(*arguments):
    done = subprocess.run([*engine.building(*arguments), ROOT], capture_output=True, text=True)
    assert done.returncode != 0
    return [line for line in (done.stdout + done.stderr).splitlines() if "STEP" not in line]


def test_an_unknown_extra_stops_the_build(base):
    assert any(line.startswith("EXTRAS takes grpc, keras,") for line in refusal(base, "cpu", "EXTRAS=tflight"))


def test_a_base_whose_mesa_lacks_radeonsi_stops_the_build(base, tmp_path):
    assert any("has no radeonsi" in line for line in refusal(engine.debian("bookworm", tmp_path), "opencl"))


def test_radeonsi_offers_an_amd_card_once(base, tmp_path):
    """Mesa's shim plays the kernel's driver. The card that it shows computes nothing."""
    image = engine.with_packages(engine.build(base, "opencl"), ["mesa-drm-shim"], tmp_path)
    shim = "--env=LD_PRELOAD=libamdgpu_noop_drm_shim.so", "--env=AMDGPU_GPU_ID=navi21"
    listed = json.loads(run(*STRANGER, *shim, image, "devices", "--json"))["devices"]
    (card,) = (each for each in listed if each["kind"] == "gpu")
    assert (card["id"], "radeonsi, navi21" in card["name"]) == ("opencl:0", True)


def test_intels_compiler_from_the_older_debian_works(base, tmp_path):
    (tmp_path / "kernel.cl").write_text("kernel void twice(global float *x) { x[get_global_id(0)] *= 2; }")
    command = "compile", "-file", "kernel.cl", "-device", "dg2"
    run(
        "--user=0",
        f"--volume={tmp_path}:/work",
        "--workdir=/work",
        "--entrypoint=ocloc",
        engine.build(base, "opencl"),
        *command,
    )
    assert next(tmp_path.glob("*.bin")).read_bytes().startswith(b"\x7fELF")
