"""Cards that are not here: how their drivers describe them, and the plans that they get."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks.vendors import GPU, TARGETS
from tests.support import architectures
from tripod_backends import ImageInput, Unavailable, select_device
from tripod_backends.graph.lowering import lower
from tripod_backends.graph.static import specialise
from tripod_backends.opencl.schedule import Policy, schedule

pytestmark = pytest.mark.needs("opencl")
_ROCM = {"extensions": "cl_amd_device_attribute_query cl_khr_fp16", "topology_amd": SimpleNamespace(bus=3, device=0)}


def card(name="a card", **facts):
    import pyopencl as cl

    usual = {
        **dict.fromkeys(["available", "compiler_available"], True),
        "type": cl.device_type.GPU,
        "platform": SimpleNamespace(name="Clover"),
        "opencl_c_version": "OpenCL C 1.2 ",
        "vendor_id": 0,
        "extensions": "",
        "host_unified_memory": False,
        "native_vector_width_float": 1,
        "max_compute_units": 48,
        "max_work_group_size": 256,
        "max_work_item_sizes": [256] * 3,
        "local_mem_size": 65536,
        "local_mem_type": cl.device_local_mem_type.LOCAL,
        "global_mem_size": 8 << 30,
        "max_mem_alloc_size": 2 << 30,
    }
    return SimpleNamespace(name=name, **usual | facts)


@pytest.fixture
def listed(monkeypatch):
    import pyopencl as cl

    from tripod_backends.opencl.discovery import inventory

    def listing(*cards):
        monkeypatch.setattr(cl, "get_platforms", lambda: [SimpleNamespace(get_devices=lambda: list(cards))])
        return list(inventory())

    return listing


def test_a_radeon_is_found_by_its_name_and_by_its_architecture(listed):
    devices = listed(card("Arc"), card("gfx1100", board_name_amd="AMD Radeon RX 7900 XTX", **_ROCM))
    assert [select_device(each, devices).id for each in ("opencl:radeon", "opencl:gfx1100")] == ["opencl:1"] * 2


def test_a_driver_below_opencl_c_1_2_has_a_problem_and_is_passed_over(listed):
    devices = listed(card("Polaris", opencl_c_version="OpenCL C 1.1 "), card("Polaris"))
    assert select_device("opencl", devices).id == "opencl:1"
    with pytest.raises(Unavailable, match=r"Clover offers only OpenCL C 1\.1 for Polaris.*RUSTICL_ENABLE"):
        select_device("opencl:0", devices)


def test_an_amd_cards_budget_is_of_what_is_free(listed):
    from tripod_backends.opencl.adapter import _free_bytes

    busy = card("gfx906", board_name_amd="", global_free_memory_amd=[1 << 20, 1 << 19], **_ROCM)
    assert _free_bytes(listed(busy)[0], busy) == 1 << 30
    assert _free_bytes(listed(card())[0], card()) == 8 << 30


def nvidia(major, minor):
    capability = {"compute_capability_major_nv": major, "compute_capability_minor_nv": minor}
    return {"extensions": "cl_nv_device_attribute_query", **capability}


@pytest.mark.parametrize(
    ("facts", "units", "dot"),
    [
        ({"vendor_id": 0x8086, "max_compute_units": 512, "extensions": "cl_khr_integer_dot_product"}, 32, "khronos"),
        ({"name": "gfx1100", **_ROCM}, 96, "amd_mixed"),
        ({"name": "gfx1010:xnack-", **_ROCM}, 96, ""),
        ({"name": "gfx90a:sramecc+", **_ROCM}, 48, "amd"),
        ({"name": "gfx1030, through Rusticl"}, 48, ""),
        (nvidia(8, 6), 48, "nvidia"),
        (nvidia(6, 0), 48, ""),
        ({"extensions": "cl_arm_integer_dot_product_int8"}, 48, "arm"),
    ],
)
def test_units_and_instructions_are_read_as_each_vendor_means_them(facts, units, dot):
    from tripod_backends.opencl.vendors import traits_of

    traits = traits_of(card(**facts))
    assert (traits.compute_units, traits.dot) == (units, dot)


@pytest.fixture(scope="module")
def resnet():
    return lower(specialise(architectures.zoo("resnet50"), (1, 3, 224, 224)), (0, 2, 3, 1))


def planned(program, traits, items=16):
    return schedule(program, Policy(traits=traits, family="tiled"), ImageInput(name="x", height=224, width=224), items)


def test_a_gpu_without_real_local_memory_multiplies_in_registers(resnet):
    import pyopencl as cl

    from tripod_backends.opencl.vendors import traits_of

    mali = traits_of(card("Mali-G78", local_mem_type=cl.device_local_mem_type.GLOBAL))
    assert {launch.kernel for launch in planned(resnet, mali).launches if launch.flops} == {"product_direct"}


@pytest.mark.parametrize("traits", [GPU, TARGETS[-1].traits, replace(GPU, compute_units=132)])
def test_one_image_fills_the_card_and_a_batch_gets_large_tiles(resnet, traits):
    both = planned(resnet, traits)
    one, many = ([launch for launch in plan.launches if launch.flops] for plan in both.plans)
    work = sum(launch.flops for launch in one)
    assert min(each.work_items(1) // each.group_size for each in one if each.flops > work / 100) >= traits.compute_units
    assert sum(each.flops for each in many if each.defines["ROWS"] >= 8) > 0.9 * work
    alone = planned(resnet, traits, 1)
    assert sum(each.size_bytes for each in both.constants) < 1.01 * sum(each.size_bytes for each in alone.constants)


def test_fp16_takes_about_half_the_memory(resnet):
    from tripod_backends.graph.halving import halved

    frugal = Policy(traits=GPU, family="tiled", winograd=False)
    full, half = (schedule(each, frugal, None, 16).size_bytes(16) for each in (resnet, halved(resnet)))
    assert half < 0.56 * full
