"""More models than memory: loading on request, eviction, and sharing a full device."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import graphs
from tests.support.importing import prepared
from tests.support.pictures import flat
from tests.support.processes import busy, plugins, serving, until
from tests.support.repository import ask, loaded, put, rescan, states
from tripod.config import Settings
from tripod.inference.service import Service
from tripod.models import pruning

# Each takes 1 MiB and about 170 KiB for each image of a batch.
BALLAST = 1024


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    for gain, name in enumerate("abcd", 1):
        put(folder / f"{name}.onnx", gain, ballast=BALLAST)
    return folder


def holding(count):
    return "--device", "cpu", "--max-batch", 1, "--memory-limit", f"{count * 1250}KiB"


def moves(server, kind, name=""):
    return server.metric(f'tripod_model_{kind}_total{{model="{name}')


def hammer(server, gains, requests):
    """16 clients ask at random. Returns the most memory that the device ever reported."""

    def client(seed):
        rng = random.Random(seed)
        for name in rng.choices(sorted(gains), k=requests):
            assert ask(server, name) == ("1", gains[name])

    with ThreadPoolExecutor(16) as pool:
        running, most = [pool.submit(client, seed) for seed in range(16)], 0
        while not all(each.done() for each in running):
            most = max(most, server.metric("tripod_device_memory_used_bytes"))
            time.sleep(0.05)
        for each in running:
            each.result()
    return most


@pytest.mark.parametrize(
    ("count", "flags"),
    [
        (10, ("--fronts", 2)),
        pytest.param(50, (), marks=pytest.mark.slow),
        pytest.param(50, ("--load", "on-demand", "--fronts", 2), marks=pytest.mark.slow),
        pytest.param(50, ("--device", "opencl"), marks=[pytest.mark.slow, pytest.mark.needs("opencl")]),
    ],
    ids=str,
)
def test_many_models_under_a_limit_that_holds_five_all_answer_rightly(tmp_path, count, flags):
    gains = {f"m{gain}": gain for gain in range(1, count + 1)}
    for name, gain in gains.items():
        prepared(put(tmp_path / f"{name}.onnx", gain, ballast=BALLAST))
    with serving(tmp_path, "--memory-limit", "6250KiB", *flags, env={"TRIPOD_DEVICE": "cpu"}) as server:
        assert 0 < hammer(server, gains, count) <= 6250 << 10
        assert 3 <= len(loaded(server)) <= 5 and moves(server, "evictions") >= count - 5
        assert (server.health(), server.metric("tripod_worker_restarts_total")) == ("ok", 0)


def test_a_model_that_does_not_fit_waits_on_disk_and_replaces_the_least_recently_used(folder, tmp_path):
    (tmp_path / "config.toml").write_text("[models.d]\npinned = true")
    put(tmp_path / "huge.onnx", ballast=6 * BALLAST)
    with serving(folder, tmp_path, *holding(3), "--config", tmp_path / "config.toml") as server:
        assert states(server) == {"a": "ready", "b": "ready", "c": "on_disk", "d": "ready", "huge": "failed"}
        refused = server.post("/v1/classify?model=huge", content=flat(1))
        assert (refused.status_code, "--memory-limit" in refused.text) == (503, True)
        (tmp_path / "huge.onnx").unlink()
        put(tmp_path / "new.onnx", 2, ballast=BALLAST)
        rescan(server)
        assert states(server) == {"a": "ready", "b": "ready", "c": "on_disk", "d": "ready", "new": "on_disk"}
        assert (server.health(), server.get("/v2/models/c/ready").status_code) == ("ok", 200)
        assert (server.get("/v1/models/c").json()["classes"], states(server)["c"]) == (12, "on_disk")
        for name, left in [("b", "abd"), ("a", "abd"), ("c", "acd"), ("b", "bcd"), ("c", "bcd"), ("a", "acd")]:
            assert ask(server, name)[1] == "abcd".index(name) + 1
            assert "".join(loaded(server)) == left


def test_two_models_that_evict_each_other_both_get_work_done(folder):
    with serving(folder, *holding(1), "--ready", "all") as server, busy(server, 8, ("a", "b"), (1, 2)) as answers:
        assert server.get("/health/ready").status_code == 200
        until(lambda: moves(server, "evictions") > 30)
        loads = {name: moves(server, "loads", name) for name in "ab"}
    for name in "ab":
        assert sum(each["model"] == name for each in answers) >= loads[name] - 1 > 10


def test_many_requests_cause_one_load_while_the_loaded_models_answer(folder, faulty, tmp_path):
    flags = "--device", "faulty", "--load", "on-demand", "--fronts", 2, "--max-queue", 24
    with serving(folder, *flags, env=faulty) as server, ThreadPoolExecutor(30) as pool:
        assert set(states(server).values()) == {"on_disk"} and "Importing" not in server.log
        assert server.get("/health/ready").status_code == 200
        ask(server, "a")
        (tmp_path / "loading").touch()
        waiting = []
        for _ in range(20):
            waiting.append(pool.submit(server.post, "/v1/classify?model=b", content=flat(1)))
            time.sleep(0.02)
        until(lambda: sum(each.done() for each in waiting) == 8)
        assert (states(server)["b"], ask(server, "a")) == ("loading", ("1", 1))
        (tmp_path / "loading").unlink()
        assert sorted(each.result().status_code for each in waiting) == [200] * 12 + [429] * 8
        assert moves(server, "loads", "b") == 1


def test_a_hung_load_holds_up_no_other_device_and_goes_on_past_its_requests_deadline(folder, faulty, tmp_path):
    (config := tmp_path / "config.toml").write_text('[models.b]\ndevices = "cpu"\n[models.c]\ndevices = "cpu"')
    flags = "--device", "faulty", "--load", "on-demand", "--request-timeout", 1, "--allow-model-control"
    with serving(folder, *flags, "--config", config, env=faulty) as server:
        (tmp_path / "loading").touch()
        late = server.post("/v1/classify?model=a", content=flat(1))
        assert (late.status_code, "had to be loaded" in late.text) == (504, True)
        until(lambda: server.get("/v1/models/a").status_code == 200)
        until(lambda: server.post("/v1/classify?model=b", content=flat(1)).status_code == 200, 30)
        assert (server.post("/v1/models/c/load").status_code, states(server)["a"]) == (200, "loading")
        (tmp_path / "loading").unlink()
        until(lambda: loaded(server) == ["a", "b", "c"])


def test_batches_shrink_before_anything_is_evicted_and_grow_back(folder):
    flags = "--device", "cpu", "--memory-limit", "2600KiB", "--load", "on-demand", "--allow-model-control"

    def batch(name):
        return server.get(f"/v1/models/{name}").json()["placements"][0]["max_batch"]

    with serving(folder, *flags) as server, busy(server, 4, ("a",)):
        assert batch("a") == 8
        assert ask(server, "b") == ("1", 2)
        assert (loaded(server), moves(server, "evictions")) == (["a", "b"], 0)
        assert batch("a") < 4
        server.post("/v1/models/b/unload")
        until(lambda: batch("a") == 8)
        assert server.post("/v1/classify?model=b", content=flat(1)).status_code == 404


def test_a_full_device_keeps_its_model_if_the_replacement_fails(tmp_path):
    path = put(tmp_path / "a.onnx", ballast=BALLAST)
    with serving(tmp_path, *holding(1), "--allow-model-control") as server, busy(server, 4, gains=(1, 2)):
        put(path, float("inf"), ballast=BALLAST)
        refused = server.post("/v1/models/a/load")
        assert (refused.status_code, "still serving" in refused.text, ask(server, "a")[1]) == (422, True, 1)
        put(path, 2, ballast=BALLAST)
        assert (server.post("/v1/models/a/load").status_code, ask(server, "a")[1]) == (200, 2)


def test_an_idle_model_is_unloaded_and_comes_back(folder, tmp_path):
    (tmp_path / "config.toml").write_text("[models.d]\npinned = true")
    with serving(folder, "--device", "cpu", "--idle-unload", 1, "--config", tmp_path / "config.toml") as server:
        with busy(server, 1, ("a",)):
            until(lambda: loaded(server) == ["a", "d"])
        until(lambda: loaded(server) == ["d"])
        assert (ask(server, "b"), moves(server, "evictions", "a")) == (("1", 2), 1)


def test_idle_models_are_unloaded_even_if_the_cache_cannot_be_pruned(folder, monkeypatch, caplog):
    def refuse(limit_bytes):
        raise PermissionError(13, "Permission denied")

    async def wait_for_the_unload():
        settings = Settings(model=[str(folder / "a.onnx")], device=["cpu"], decoders=1, idle_unload=0.1)
        async with Service(settings) as front:
            await asyncio.to_thread(until, lambda: front.loaded("a") is None, 20)

    monkeypatch.setattr(pruning, "keep_within", refuse)
    asyncio.run(wait_for_the_unload())
    assert "cannot be kept within --cache-limit" in caplog.text


def test_a_model_on_disk_is_loaded_into_a_new_worker(folder):
    with serving(folder, *holding(2)) as server, busy(server, 4, tuple("abcd"), (1, 2, 3, 4)) as answers:
        for restarts in range(1, 4):
            enough = len(answers) + 20
            until(lambda enough=enough: len(answers) > enough)
            psutil.Process(until(lambda: server.device("cpu")["pid"])).kill()
            until(lambda count=restarts: server.device("cpu")["restarts"] >= count)
        until(lambda: server.health() == "ok")


@pytest.mark.needs("torch")
def test_a_card_evicts_too(tmp_path):
    for name in "ab":
        graphs.save(tmp_path, name, graphs.heavy(1 + "ab".index(name), 24 * BALLAST))
    flags = "--device", "cuda", "--engine", "torch", "--max-batch", 1, "--memory-limit", "470MiB"
    with serving(
        tmp_path / "a.onnx", tmp_path / "b.onnx", *flags, env=plugins(tmp_path, cuda="fake_cuda:Adapter")
    ) as server:
        assert [ask(server, name)[1] for name in "abab"] == [1, 2, 1, 2]
        assert (loaded(server), moves(server, "evictions")) == (["b"], 3)
