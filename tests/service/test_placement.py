"""Which device a real server picks, and how much memory it takes there."""

import onnx
import onnxruntime
import pytest

from tests.support import graphs
from tests.support.pictures import flat
from tests.support.processes import plugins, serving, tripod

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize("device", ["cuda", "opencl:7", "opencl:no such card", "tpu"])
def test_an_absent_device_fails_with_the_devices_there_are(probe, device):
    done = tripod("serve", probe, "--port", 0, "--device", device, env=NO_GPU)
    assert done.returncode == 1
    assert device in done.stderr
    assert "devices here are: cpu (" in done.stderr


def test_an_absent_device_with_a_fallback_serves_degraded(probe):
    with serving(
        probe, "--device", "cuda", "--fallback", "cpu", env=NO_GPU | {"TRIPOD_PORT": "tcp://10.0.0.1:80"}
    ) as server:
        answer = server.classify(flat(1))
        assert (answer["device"], answer["fallback"], server.health()) == ("cpu", True, "degraded")
        assert server.device("cuda")["state"] == "unavailable"
        assert server.post("/v1/classify?device=cuda", content=flat(1)).status_code == 503


def test_auto_says_why_it_passed_over_a_card(probe, tmp_path):
    (tmp_path / "old-driver").touch()
    with serving(probe, env=plugins(tmp_path, cuda="fake_cuda:Adapter")) as server:
        assert (server.classify(flat(1))["fallback"], server.health()) == (True, "degraded")
        assert "install driver 525" in server.log


@pytest.mark.needs("torch")
def test_auto_passes_over_a_gpu_that_is_slower_than_the_cpu(probe, tmp_path):
    (tmp_path / "slow").touch()
    with serving(probe, "--max-batch", 1, env=plugins(tmp_path, cuda="fake_cuda:Adapter")) as server:
        answer, card = server.classify(flat(1)), server.device("cuda:0")
        assert (answer["device"], answer["fallback"], server.health()) == ("cpu", False, "ok")
        assert (card["state"], card["pid"]) == ("unused", None)
        assert "ms on the cpu" in card["reason"]


@pytest.mark.needs("opencl")
def test_a_model_that_opencl_cannot_run_goes_to_the_fallback_at_fp32(tmp_path):
    proto = graphs.quadrants()
    proto.graph.node[-1].output[0] = "flat"
    proto.graph.node.append(graphs.node("Hardmax", "flat", "scores"))
    path = graphs.save(tmp_path, proto=proto)
    with serving(path, "--device", "opencl", "--fallback", "cpu") as server:
        assert (server.classify(flat(1))["fallback"], server.health()) == (True, "degraded")
        assert "Hardmax_scores" in server.device("opencl:0")["reason"]


@pytest.mark.needs("opencl")
def test_a_precision_is_never_emulated(probe):
    refused = tripod("serve", probe, "--port", 0, "--device", "opencl", "--precision", "bf16")
    assert "offers only fp32, fp16" in refused.stderr
    with serving(probe, "--device", "cuda", "--fallback", "opencl", "--precision", "bf16", env=NO_GPU) as server:
        assert server.get("/v1/models/probe").json()["placements"][0]["precision"] == "fp32"


@pytest.mark.needs("opencl")
def test_every_model_fits_before_any_grows(tmp_path):
    path = graphs.save(tmp_path, proto=graphs.network())
    with serving(f"a={path}", f"b={path}", f"c={path}", "--device", "opencl", "--memory-limit", "1MiB") as server:
        sizes = [model["placements"][0]["max_batch"] for model in server.get("/v1/models").json()["models"]]
        assert len(sizes) == 3 and 1 < max(sizes) < 8
        assert server.post("/v1/classify?model=c", files=[("f", flat(1))] * 9).status_code == 200
        memory = server.device("opencl:0")["memory"]
        assert 800 << 10 < memory["used_bytes"] <= memory["limit_bytes"] == 1 << 20
    refused = tripod("serve", path, "--port", 0, "--device", "opencl", "--memory-limit", "opencl=10KiB")
    assert refused.returncode == 1
    assert "(10240 bytes) is left" in refused.stderr


@pytest.mark.needs("torch", "openvino", "opencl")
def test_each_model_runs_on_the_engine_that_is_named(probe, tmp_path):
    tables = {
        "torch": "",
        "openvino": "engine = 'OpenVINO'",
        "onnxruntime": "engine = 'auto'",
        "opencl": "devices = 'opencl'",
    }
    text = "".join(f"[models.{name}]\nsource = '{probe}'\n{line}\n" for name, line in tables.items())
    (tmp_path / "config.toml").write_text(text)
    with serving("--config", tmp_path / "config.toml", "--device", "cpu", "--engine", "torch") as server:
        for name in tables:
            (placement,) = server.get(f"/v1/models/{name}").json()["placements"]
            assert placement["engine"] == name
            assert ("has no effect" in " ".join(placement["notes"])) == (name == "opencl")
            assert server.classify(flat(3), model=name, top_k=0)["scores"] == pytest.approx([3] * 12)


def test_an_adapter_that_cannot_give_features_gets_the_bare_graph(faulty, tmp_path):
    path, cache = (
        graphs.save(tmp_path, proto=graphs.heavy(1, 2), settings=graphs.PLAIN_SETTINGS.replace("none", "softmax")),
        tmp_path / "cache",
    )
    with serving(path, "--device", "faulty,cpu", env=faulty | {"TRIPOD_CACHE_DIR": str(cache)}) as server:
        assert server.classify(flat(1), device="faulty:0")["device"] == "faulty:0"
        assert "runs without its features" in server.log
        assert {server.post("/v1/embed", content=flat(1)).json()["results"][0]["device"] for _ in range(4)} == {"cpu"}
    (bare,) = cache.rglob("scores.onnx")
    assert [each.op_type for each in onnx.load(bare).graph.node][-3:] == ["MatMul", "Relu", "MatMul"]
    assert onnxruntime.InferenceSession(bare).get_outputs()[0].name == "scores"
