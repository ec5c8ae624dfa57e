"""Workers and decoders that die, hang or lie."""

import os
import signal
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import graphs
from tests.support.pictures import flat
from tests.support.plugins import faulty as greys
from tests.support.processes import busy, plugins, serving, until


def back(server, device_id, restarts):
    return until(
        lambda: (found := server.device(device_id))["state"] == "ready" and found["restarts"] >= restarts and found
    )


def served_by(answers, device_id):
    start = len(answers)
    return until(lambda: next((each for each in answers[start:] if each["device"] == device_id), None))


@pytest.mark.needs("opencl")
def test_killing_and_freezing_a_worker_loses_no_request(probe):
    with (
        serving(probe, "--device", "opencl", "--fallback", "cpu", "--batch-timeout", "2") as server,
        busy(server) as answers,
    ):
        assert {(each["device"], each["fallback"]) for each in answers} == {("opencl:0", False)}
        for restarts, number in enumerate([signal.SIGKILL] * 3 + [signal.SIGSTOP], 1):
            os.kill(server.device("opencl:0")["pid"], number)
            until(lambda: server.health() == "degraded")
            assert served_by(answers, "cpu")["fallback"]
            back(server, "opencl:0", restarts)
            served_by(answers, "opencl:0")
        assert server.health() == "ok"
        assert server.metric("tripod_fallback_images_total") > 0


@pytest.mark.needs("opencl")
def test_two_devices_with_three_models_survive_losing_a_device_and_the_decoders(probe, tmp_path):
    places = {"both": '["opencl:0", "opencl:1"]', "first": '"opencl:0"\nfallback = "opencl:1"', "second": '"opencl:1"'}
    tables = [f"[models.{name}]\nsource = '{probe}'\ndevices = {devices}\n" for name, devices in places.items()]
    (tmp_path / "config.toml").write_text("".join(tables))
    env = {"POCL_DEVICES": "pthread pthread"}
    with serving("--config", tmp_path / "config.toml", env=env) as server, busy(server, models=list(places)) as answers:
        pairs = {("both", "opencl:0"), ("both", "opencl:1"), ("first", "opencl:0"), ("second", "opencl:1")}
        until(lambda: {(each["model"], each["device"]) for each in answers} == pairs)
        standby = server.classify(flat(1), model="first", device="opencl:1")
        assert (standby["device"], standby["fallback"]) == ("opencl:1", True)
        assert server.post("/v1/classify", content=flat(1)).status_code == 400
        for device_id in ("opencl:0", "opencl:1"):
            os.kill(server.device(device_id)["pid"], signal.SIGKILL)
            back(server, device_id, 1)
        for count, decoder in enumerate(server.decoders(), 1):
            decoder.kill()
            until(lambda count=count: server.metric("tripod_decoder_restarts_total") == count)
        served_by(answers, "opencl:0")


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    """The folder in which the shared server's device looks for its faults."""
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def shared(probe, faults):
    """A server on the faulty device, for the tests that leave it sound."""
    with serving(probe, "--device", "faulty", env=plugins(faults, faulty="faulty:FaultyAdapter")) as server:
        yield server


@pytest.mark.parametrize(("grey", "restarts"), [(greys.CRASHES, True), (greys.FAILS, False), (greys.NOT_FINITE, False)])
def test_a_harmful_image_fails_alone(shared, grey, restarts):
    before = back(shared, "faulty:0", 0)["restarts"]
    files = [("f", flat(each)) for each in (greys.SLOW, 1, 2, grey, 4, 5)]
    results = shared.post("/v1/classify?top_k=0", files=files).json()["results"]
    assert results.pop(3)["error"]["code"] == "inference_failed"
    assert [each["scores"][0] for each in results] == [greys.SLOW, 1, 2, 4, 5]
    assert (back(shared, "faulty:0", 0)["restarts"] > before) == restarts


@pytest.mark.parametrize("fault", ["nan", "wrong"])
def test_an_idle_device_that_goes_bad_is_noticed_and_later_trusted_again(shared, faults, fault):
    before = back(shared, "faulty:0", 0)["restarts"]
    (faults / fault).touch()
    try:
        until(lambda: shared.device("faulty:0")["state"] == "failed")
        assert shared.get("/health/ready").status_code == shared.get("/health").status_code == 503
        assert shared.get("/health/live").status_code == 200
        assert shared.post("/v1/classify", content=flat(1)).json()["code"] == "no_device"
    finally:
        (faults / fault).unlink()
    back(shared, "faulty:0", before + 1)
    assert shared.classify(flat(3), top_k=0)["scores"] == [3] * 12


def test_a_request_waits_out_a_hang_and_running_out_of_memory_lowers_the_batch(probe, faulty, tmp_path):
    with serving(probe, "--device", "faulty", "--batch-timeout", "1", env=faulty) as server:
        (tmp_path / "hang").touch()
        assert server.classify(flat(3), top_k=0)["scores"] == [3] * 12
        assert server.device("faulty:0")["restarts"] == 1
        (tmp_path / "tight").touch()
        results = server.post("/v1/classify", files=[("f", flat(greys.SLOW))] + [("f", flat(1))] * 15).json()["results"]
        assert all("predictions" in each for each in results)
        assert server.get("/v1/models/probe").json()["placements"][0]["max_batch"] <= 2
        (tmp_path / "tight").unlink()
        until(lambda: server.get("/v1/models/probe").json()["placements"][0]["max_batch"] > 2)


def test_an_image_is_not_blamed_for_decoders_that_hang(probe):
    with serving(probe, "--device", "cpu", "--decoders", "3", "--batch-timeout", "0.5") as server:
        for decoder in server.decoders():
            decoder.suspend()
        assert server.classify(flat(3), top_k=0)["scores"] == [3] * 12


def test_a_preview_has_the_deadline_of_any_request(probe):
    with serving(probe, "--device", "cpu", "--decoders", "1", "--request-timeout", "0.5") as server:
        (decoder,) = server.decoders()
        decoder.suspend()
        assert server.post("/v1/preview", content=flat(3)).json()["code"] == "deadline_exceeded"


def test_a_model_that_kills_its_worker_fails_there_alone(probe, faulty):
    with serving(f"a={probe}", f"killer={probe}", f"b={probe}", "--device", "faulty", env=faulty) as server:
        assert server.device("faulty:0")["models"] == ["a", "b"]
        assert server.health() == "degraded"
        assert "while loading" in server.post("/v1/classify?model=killer", content=flat(1)).json()["detail"]


def test_a_device_that_disagrees_with_the_cpu_is_left_out(probe, faulty, tmp_path):
    (tmp_path / "wrong").touch()
    with serving(probe, "--device", "faulty,cpu", env=faulty) as server:
        assert server.classify(flat(1))["device"] == "cpu"
        assert "differ from those on cpu" in server.device("faulty:0")["reason"]


def test_a_slow_model_gets_a_smaller_batch_and_nothing_waits_behind_a_long_request(probe, faulty, tmp_path):
    (tmp_path / "slow").touch()
    models = f"overlapping={probe}", f"b={probe}"
    with serving(*models, "--device", "faulty", "--batch-timeout", "1.5", env=faulty) as server:
        assert server.get("/v1/models/b").json()["placements"][0]["max_batch"] <= 10
        with ThreadPoolExecutor(1) as pool:
            pool.submit(server.post, "/v1/classify?model=overlapping", files=[("f", flat(1))] * 140)
            until(lambda: server.metric("tripod_queue_depth") > 90)
            for model in ("b", "overlapping"):
                server.classify(flat(1), model=model)
                assert server.metric("tripod_queue_depth")


def test_a_worker_is_not_reopened_on_other_hardware_that_has_its_id(probe, faulty, tmp_path):
    with serving(probe, "--device", "faulty", "--fallback", "cpu", env=faulty) as server:
        (tmp_path / "shifted").touch()
        os.kill(server.device("faulty:0")["pid"], signal.SIGKILL)
        until(lambda: "Faulty is no longer listed" in (server.device("faulty:0")["reason"] or ""))
        assert server.classify(flat(1))["fallback"]
        (tmp_path / "shifted").unlink()
        back(server, "faulty:0", 1)


@pytest.mark.parametrize(("fault", "first_id"), [("gone", "faulty:0"), ("absent", "faulty")])
def test_a_device_that_is_unusable_at_the_start_is_tried_again(probe, faulty, tmp_path, fault, first_id):
    (tmp_path / fault).touch()
    with serving(probe, "--device", "faulty", "--fallback", "cpu", env=faulty) as server:
        assert (server.device(first_id)["state"], server.classify(flat(1))["device"]) == ("unavailable", "cpu")
        (tmp_path / fault).unlink()
        until(lambda: server.health() == "ok", 180)
        assert back(server, "faulty:0", 0)["restarts"] == 0
        assert (server.classify(flat(1))["device"], server.health()) == ("faulty:0", "ok")


def test_a_worker_killed_or_frozen_during_a_load_costs_no_model(probe, faulty, tmp_path):
    flags = "--device", "faulty", "--fallback", "cpu", "--allow-model-control", "--batch-timeout", "1"
    (tmp_path / "killed").touch()
    with serving(probe, *flags, env=faulty) as server:
        assert (server.health(), server.device("faulty:0")["restarts"]) == ("ok", 1)
        for fault, restarts in [("killed", 2), ("frozen", 3), ("busy", 3)]:
            # With no model to probe, only the worker's silence can show that it is frozen.
            assert fault == "killed" or server.post("/v1/models/probe/unload").status_code == 200
            (tmp_path / fault).touch()
            assert server.post("/v1/models/probe/load", timeout=60).json()["refusals"] == []
            assert (server.classify(flat(1))["device"], server.device("faulty:0")["restarts"]) == ("faulty:0", restarts)


def test_readiness_can_demand_the_primary_and_a_long_fallback_ends_the_server(probe, faulty, tmp_path):
    flags = ["--device", "faulty", "--fallback", "cpu", "--ready", "primary", "--exit-on-fallback", "3"]
    with serving(probe, *flags, env=faulty) as server:
        assert server.get("/health/ready").status_code == 200
        (tmp_path / "gone").touch()
        os.kill(server.device("faulty:0")["pid"], signal.SIGKILL)
        until(lambda: server.get("/health/ready").status_code == 503)
        assert server.classify(flat(1))["fallback"]
        assert server.process.wait(60) == 3


@pytest.mark.needs("opencl")
def test_opencl_faults(probe, tmp_path):
    env = plugins(tmp_path, opencl="faulty_opencl:Adapter")
    with serving(probe, "--device", "opencl", "--fallback", "cpu", env=env) as server, busy(server) as answers:
        (tmp_path / "dead").touch()
        served_by(answers, "cpu")
        assert "context is dead" in server.log
        back(server, "opencl:0", 1)
        while server.get("/v1/models/probe").json()["placements"][0]["max_batch"] == 8:
            (tmp_path / "resources").touch()
            until(lambda: not (tmp_path / "resources").exists())
            served_by(answers, "opencl:0")


@pytest.mark.needs("torch")
def test_cuda_faults(probe, tmp_path):
    env = plugins(tmp_path, cuda="fake_cuda:Adapter")
    flags = ["--device", "cuda", "--fallback", "cpu", "--engine", "onnxruntime", "--max-batch", "16"]
    with serving(probe, *flags, env=env) as server:
        assert server.device("cuda:0")["sensors"] == {"utilisation_percent": 12, "temperature_celsius": 55}
        (tmp_path / "no-sensor").touch()
        until(lambda: server.device("cuda:0")["sensors"] == {"utilisation_percent": 12})
        for restarts, fault in enumerate(["sticky", "provider"], 1):
            with busy(server, clients=4) as answers:
                (tmp_path / fault).touch()
                assert served_by(answers, "cpu")["fallback"]
            back(server, "cuda:0", restarts)
        with busy(server) as answers:
            while server.get("/v1/models/probe").json()["placements"][0]["max_batch"] == 16:
                (tmp_path / "oom").touch()
                until(lambda: not (tmp_path / "oom").exists())
                served_by(answers, "cuda:0")


@pytest.mark.needs("torch")
def test_a_failed_capture_costs_one_worker_and_no_model(tmp_path):
    env = plugins(tmp_path, cuda="fake_cuda:Adapter")
    (models := tmp_path / "models").mkdir()
    graphs.save(models, "first")
    (tmp_path / "no-capture").touch()
    with serving(models, "--device", "cuda", "--engine", "torch", "--allow-model-control", env=env) as server:
        graphs.save(models, "later")
        assert server.post("/v1/models/later/load").status_code == 200
        assert server.device("cuda:0")["restarts"] == 2
        for model in server.get("/v1/models").json()["models"]:
            (placement,) = model["placements"]
            assert placement["max_batch"] == 128  # On the fake card a batch of any size costs the same.
            assert "without CUDA graphs" in " ".join(placement["notes"])
            assert server.classify(flat(3), model=model["name"], top_k=0)["scores"] == [3] * 12


def test_the_server_is_live_but_not_ready_while_it_loads(probe, faulty, tmp_path):
    (tmp_path / "loading").touch()
    with serving(probe, "--device", "faulty", env=faulty, wait=False) as server:
        assert [server.get(path).status_code for path in ("/health/live", "/health/ready", "/ping")] == [200, 503, 500]
        assert "still loading" in server.post("/v1/classify", content=flat(1)).text
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_sigterm_finishes_accepted_work_and_leaves_no_process(probe, faulty):
    with serving(probe, "--device", "faulty", "--max-batch", "1", "--drain-delay", "1", env=faulty) as server:
        family = server.family()
        with ThreadPoolExecutor(8) as pool:
            accepted = [pool.submit(server.classify, flat(greys.SLOW)) for _ in range(8)]
            until(lambda: server.metric("tripod_admitted_requests") + server.metric("tripod_images_total") >= 8)
            for process in family:  # As systemd and a terminal do.
                process.terminate()
            until(lambda: server.get("/health/ready").status_code == 503)
        assert [each.result()["device"] for each in accepted] == ["faulty:0"] * 8
        assert server.process.wait(30) == 0
        assert not any(process.is_running() for process in family)


def test_children_die_with_a_killed_server_even_when_frozen(probe):
    def gone(process):
        try:
            return process.status() == "zombie"
        except psutil.NoSuchProcess:
            return True

    with serving(probe, "--device", "cpu") as server:
        family = server.family()
        os.kill(server.device("cpu")["pid"], signal.SIGSTOP)
        server.process.kill()
        assert until(lambda: all(map(gone, family)))


def test_models_are_loaded_replaced_and_unloaded_under_load(tmp_path):
    graphs.save(tmp_path, "one")
    with serving(tmp_path, "--device", "cpu", "--allow-model-control") as server:
        with busy(server, clients=4, models=["one"], gains=(1, 2)):
            graphs.save(tmp_path, "one", graphs.quadrants(gain=2))
            assert server.post("/v1/models/one/load").json()["ready"]
            (tmp_path / "one.onnx").write_bytes(b"")
            assert "old model is still serving" in server.post("/v1/models/one/load").json()["detail"]
        assert server.classify(flat(3), top_k=0)["scores"] == [6] * 12
        used = server.device("cpu")["memory"]["used_bytes"]
        graphs.save(tmp_path, "two")
        index = server.post("/v2/repository/index").json()
        assert [(each["name"], each["state"]) for each in index] == [("one", "READY"), ("two", "UNAVAILABLE")]
        assert server.post("/v2/repository/models/two/load", json={"parameters": {"config": "{}"}}).status_code == 400
        assert server.post("/v2/repository/models/two/load").status_code == 200
        assert server.classify(flat(3), model="two", top_k=0)["scores"] == [3] * 12
        file = {"name": "images", "datatype": "BYTES", "shape": [1], "data": [b64encode(flat(3)).decode()]}
        for channels in (1, 3):  # Nothing that a front knows of the old model's outputs is kept for the new one.
            graphs.save(tmp_path, "two", graphs.quadrants(channels=channels))
            assert server.post("/v1/models/two/load").status_code == 200
            (output,) = server.post("/v2/models/two/infer", json={"inputs": [file]}).json()["outputs"]
            assert (output["shape"], output["data"]) == ([1, 4 * channels], [3] * 4 * channels)
        assert server.post("/v1/models/two/unload", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
        assert server.post("/v1/models/two/unload").status_code == 200
        assert server.device("cpu")["memory"]["used_bytes"] == used
        for name in ("..%2Fone", "two.onnx", "microsoft%2Fresnet-50"):
            assert server.post(f"/v1/models/{name}/load").status_code == 404
