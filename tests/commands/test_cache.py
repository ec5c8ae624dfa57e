"""The cache keeps to its limit, and never drops what a server is using."""

import json
import resource

import pytest

from tests.support.processes import serving, tripod, until
from tests.support.repository import ask, put


@pytest.fixture
def env(tmp_path):
    return {"TRIPOD_CACHE_DIR": str(tmp_path / "cache")}


def held(env, *flags):
    report = json.loads(tripod("cache", "--json", *flags, env=env).stdout)
    return {entry["source"].rpartition("/")[2][0]: entry["in_use"] for entry in report["entries"]}


def test_the_least_recently_used_is_dropped_and_imported_again_when_needed(tmp_path, env):
    for gain, name in enumerate("abc", 1):
        put(tmp_path / f"models/{name}.onnx", gain, ballast=1024)
    flags = "--device", "cpu", "--max-batch", 1, "--memory-limit", "1250KiB", "--load", "on-demand"
    with serving(tmp_path / "models", *flags, "--cache-limit", "2500KiB", env=env) as server:
        assert [ask(server, name)[1] for name in "abc"] == [1, 2, 3]
        until(lambda: held(env) == {"c": True, "b": False})
        assert held(env, "--prune", "--cache-limit", "3MiB") == {"c": True, "b": False}
        assert held(env, "--prune") == {"c": True}
        assert [ask(server, name)[1] for name in "ba"] == [2, 1]
        assert server.log.count("Importing") == 5
    assert held(env, "--prune") == {}
    assert "holds 0 bytes, and its limit is 4.0 GiB" in tripod("cache", env=env).stdout


def test_an_optimised_copy_counts_and_goes_with_its_model(tmp_path, env):
    with serving(put(tmp_path / "a.onnx", ballast=33 << 10), "--device", "cpu", "--cache-limit", "1MiB", env=env):
        (entry,) = json.loads(tripod("cache", "--json", "--prune", env=env).stdout)["entries"]
        assert entry["size_bytes"] > 64 << 20
    assert held(env, "--prune") == {}
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.stat().st_size]


@pytest.mark.parametrize("kind", ["onnx", pytest.param("torchscript", marks=pytest.mark.needs("torch"))])
def test_a_full_cache_is_named_as_the_cause_and_leaves_nothing_behind(tmp_path, env, kind):
    if kind == "onnx":
        path = put(tmp_path / "a.onnx", ballast=1024)
    else:
        import torch

        network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 60_000))
        torch.jit.trace(network, torch.zeros(1, 3, 8, 8)).save(path := tmp_path / "a.pt")
    done = tripod(
        "inspect", path, env=env, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 18,) * 2)
    )
    assert (done.returncode, "cache is full" in done.stderr, "xport" in done.stderr) == (1, True, False), done.stderr
    assert held(env) == {}
