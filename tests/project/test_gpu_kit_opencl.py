"""The kit's comparison of OpenCL with cuDNN, as far as it can go without a card."""

import pytest

from tripod_backends import Device

pytestmark = pytest.mark.needs("torch", "torchvision", "timm")


def listed(name, address, problem=None):
    backend = name.partition(":")[0]
    return Device(id=name, backend=backend, name=name, kind="gpu", total_bytes=1, pci_address=address, problem=problem)


def test_a_card_is_paired_with_itself_and_no_other():
    from kit.checks import NotRun
    from kit.stages.engine_speed import both_drivers

    devices = [listed("cuda:0", "a"), listed("cuda:1", "b"), listed("opencl:0", "b", "broken"), listed("opencl:1", "b")]
    devices += [listed("opencl:2", None), listed("cuda:2", None)]
    assert both_drivers(devices[1], devices) == both_drivers(devices[3], devices) == (devices[1], devices[3])
    for alone in (devices[0], devices[4]):
        with pytest.raises(NotRun, match="not offered by both"):
            both_drivers(alone, devices)


@pytest.mark.slow
@pytest.mark.needs("opencl")
def test_opencl_is_timed_beside_plain_torch(tmp_path, monkeypatch):
    from kit.checks import RECORDED, Run
    from kit.stages.engine_speed import compare
    from tripod_backends.opencl.adapter import OpenClAdapter

    monkeypatch.setenv("TRIPOD_CACHE_DIR", str(tmp_path / "cache"))
    run = Run("engine-speed", "cuda", None, True, tmp_path, tmp_path / "journal")
    finding = compare(run, "resnet", "fp32", "cpu", {}, {"Tripod": {"device": OpenClAdapter.devices()[0]}})
    assert (finding.status, finding.figures["notes"]["Tripod"][0]) == (RECORDED, "opencl")
    assert [row["images"] for row in finding.figures["batches"] if row["over_plain_torch"]["Tripod"] > 0] == [1, 8]
