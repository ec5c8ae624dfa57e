import os
from dataclasses import replace

import pytest

from tests.support import graphs
from tripod_backends import Limits, UnsupportedModel, host
from tripod_backends.cpu.adapter import CpuAdapter
from tripod_backends.tolerance import relative_difference


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000", "pod/memory.max": "1000"}, 3),
        (
            "2:cpu,memory:/",
            {
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1000",
            },
            1,
        ),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "1000"}, 8),
    ],
)
def test_a_container_gets_its_quota(tmp_path, monkeypatch, own, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    for name, text in {"proc/self/cgroup": own, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (host.cpu_count(tmp_path), host.total_bytes(tmp_path)) == (cores, 1000)


def test_a_tight_limit_lowers_the_batch(tmp_path):
    assert 1 < CpuAdapter.open("cpu", Limits(memory_bytes=1_500_000)).load(graphs.network_model(tmp_path)).max_batch < 8


@pytest.mark.parametrize("threads", [1, 2, 3, 9])
def test_a_batch_shared_among_threads_keeps_its_order(tmp_path, threads):
    from tripod_backends.engines.ort import OrtSession

    model = graphs.network_model(tmp_path)
    session = OrtSession(model, threads=threads, max_batch=8)
    for pixels in map(model.input.sample, range(1, 9)):
        assert relative_difference(session.run(pixels), graphs.network_scores(model.input.tensor(pixels))) < 1e-3


@pytest.mark.needs("openvino")
def test_openvino_is_right_and_never_emulates_bf16(tmp_path):
    from tripod_backends.engines.open_vino.session import OpenVinoSession

    model = graphs.network_model(tmp_path)
    pixels = model.input.sample(11)
    scores = OpenVinoSession(model, threads=1, max_batch=12).run(pixels)
    assert relative_difference(scores, graphs.network_scores(model.input.tensor(pixels))) < 1e-3
    if not host.has_bf16():
        with pytest.raises(UnsupportedModel):
            CpuAdapter.open("cpu", Limits()).load(replace(model, precision="bf16"))
