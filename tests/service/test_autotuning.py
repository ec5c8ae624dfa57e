"""A model on the cpu moves to Tripod's own kernels when they are faster, and only then."""

import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from tests.support import graphs
from tests.support.pictures import flat
from tests.support.processes import busy, plugins, serving, tripod, until
from tripod.worker import process
from tripod.worker.autotuning import rounds, trial, tuner, verdict
from tripod.worker.messages import LoadRequest
from tripod_backends import Limits, UnsupportedModel, host

pytestmark = pytest.mark.needs("opencl")


@pytest.fixture
def environment(tmp_path):
    (tmp_path / "quiet").touch()
    return {**plugins(tmp_path, cpu="slow_cpu:Adapter"), "TRIPOD_CACHE_DIR": str(tmp_path / "cache")}


def placement(server):
    return server.get("/v1/models").json()["models"][0]["placements"][0]


def test_a_busy_server_moves_with_no_request_lost_and_the_next_start_goes_straight_there(tmp_path, environment):
    model = graphs.save(tmp_path, proto=graphs.heavy(1, 1100))
    (tmp_path / "hang").touch()
    with serving(model, "--device", "cpu", env=environment) as server, busy(server, 4) as answers:
        assert placement(server)["engine"] == "onnxruntime"
        (tmp_path / "hang").unlink()
        until(lambda: "now runs on opencl" in server.log, 120)
        moved_at = len(answers)
        until(lambda: len(answers) > moved_at + 20)
        assert placement(server)["engine"] == "opencl"
        assert server.metric("tripod_worker_restarts_total") == 0
    assert {each["device"] for each in answers} == {"cpu"}
    with serving(model, "--device", "cpu", env=environment) as server:
        assert "opencl, fp32" in server.log
        assert any("times as fast as ONNX Runtime" in note for note in placement(server)["notes"])
    (tmp_path / "loads").unlink()
    (photo := tmp_path / "grey.png").write_bytes(flat(100))
    assert tripod("classify", photo, "--model", model, "--device", "cpu", env=environment).returncode == 0
    assert not (tmp_path / "loads").exists()


def test_an_engine_that_kills_the_worker_loses_no_request_and_is_not_tried_again(tmp_path, environment):
    (tmp_path / "crash-in-worker").touch()
    with serving(graphs.save(tmp_path, proto=graphs.heavy(1, 1100)), "--device", "cpu", env=environment) as server:
        with busy(server, 4):
            until(lambda: "the OpenCL engine will not be tried again, because the worker crashed" in server.log, 120)
        assert placement(server)["engine"] == "onnxruntime"
        assert server.metric("tripod_worker_restarts_total") == 1
    (kept,) = (tmp_path / "cache" / "engines").iterdir()
    assert "will not be tried again" in kept.read_text()


@pytest.fixture
def start(tmp_path, environment, monkeypatch):
    """Gives a new worker in this process, which holds a model."""
    from tests.support.plugins.slow_cpu import Adapter

    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(process, "adapter_class", lambda _: Adapter)
    monkeypatch.setattr(process, "move_driver_caches", lambda: None)
    monkeypatch.setattr(rounds, "_seconds_of_other_programs", rounds._seconds_of_other_programs)
    monkeypatch.setattr(rounds, "_TURN_SECONDS", 0.05)
    model = graphs.network_model(tmp_path, weight_bytes=2 << 20, max_batch=2)
    load_request = LoadRequest(model=model, activation="none", label_offset=0, longest_seconds=1, fp32_if_lacking=False)

    def started(limit_bytes=None, autotune="manual", **changes):
        worker = process.Worker()
        worker.open(Adapter.devices()[0], Limits(memory_bytes=limit_bytes))
        worker.load("m", replace(load_request, model=replace(model, **changes), autotune=autotune))
        return worker

    return started


@pytest.mark.parametrize(
    ("fault", "note"),
    [
        ("slow-kernels", "the OpenCL engine ran 0."),
        ("wrong", "not on the OpenCL engine, because its scores differ from those of onnxruntime by 1 of"),
        ("crash-in-child", "the OpenCL engine will not be tried again, because it crashed"),
        ("hang", "the OpenCL engine will not be tried again, because it hung"),
    ],
)
def test_an_engine_that_is_slower_wrong_or_broken_is_tried_once(start, tmp_path, monkeypatch, fault, note):
    monkeypatch.setattr(trial, "_LEAST_HUNG_SECONDS", 0)
    (tmp_path / fault).touch()
    for _ in range(2):
        (tmp_path / "loads").unlink(missing_ok=True)
        worker = start()
        before = worker.status().memory.used_bytes
        loaded = worker.settle("m")
        assert (loaded.engine, loaded.notes[-1][: len(note)]) == ("onnxruntime", note)
        assert worker.status().memory.used_bytes == before
    assert not (tmp_path / "loads").exists()


@pytest.mark.parametrize("limit_mib", [4, 20])
def test_a_trial_that_would_pass_the_memory_limit_is_left_for_another_start(start, limit_mib):
    loaded = start(limit_bytes=limit_mib << 20).settle("m")
    assert loaded.engine == "onnxruntime"
    assert "is left; raise --memory-limit" in loaded.notes[-1]
    assert loaded.tuning.results.losers == loaded.tuning.results.barred == {}


def test_without_a_driver_one_line_says_what_to_install(start, tmp_path, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    loaded = start().settle("m")
    assert "usually faster than ONNX Runtime's, install PoCL" in loaded.notes[-1]
    assert (loaded.engine, loaded.tuning.results.losers) == ("onnxruntime", {})


def test_a_verdict_on_a_busy_host_is_not_kept(start, tmp_path, monkeypatch):
    (tmp_path / "quiet").unlink()
    (tmp_path / "slow-kernels").touch()
    compare, hogs = rounds.compare, []

    def on_a_busy_host(*arguments, **options):
        hogs.extend(subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) for _ in host.affinity())
        try:
            return compare(*arguments, **options)
        finally:
            for hog in hogs:
                hog.kill()
                hog.wait()

    monkeypatch.setattr(rounds, "compare", on_a_busy_host)
    monkeypatch.setattr(verdict, "_MOST_ROUNDS", 7)
    loaded = start().settle("m")
    assert "the host was busy, so they will be timed again" in loaded.notes[-1]
    assert not (tmp_path / "cache" / "engines").exists()


def test_an_unload_ends_a_trial_and_a_command_has_none_until_it_is_busy(start, tmp_path, monkeypatch):
    (tmp_path / "hang").touch()
    worker, notices = start(autotune="when_busy"), []
    threading.Thread(target=lambda: notices.extend(iter(worker.notice, None)), daemon=True).start()
    assert not worker._tuner._is_due("m", worker._batcher.residents["m"])
    monkeypatch.setattr(tuner, "_BUSY_SECONDS", -1)
    until((tmp_path / "loads").exists)
    worker.unload("m")
    assert worker.status().memory.used_bytes == 0
    assert [each.loaded.tuning.notes for each in notices] == [[]]


def test_a_named_engine_decides_alone(start):
    for engine in ("opencl", "onnxruntime"):
        worker = start(engine=engine)
        loaded = worker.settle("m")
        assert (loaded.engine, loaded.tuning.notes) == (engine, [])
        assert worker.status().memory.used_bytes > 0
        worker.unload("m")
        assert worker.status().memory.used_bytes == 0
    with pytest.raises(UnsupportedModel, match="no ONNX form"):
        start(engine="opencl", onnx_path=None)
