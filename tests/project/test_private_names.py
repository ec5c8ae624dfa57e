"""The private names of other libraries that Tripod uses. Run these tests before raising a bound in pyproject.toml."""

import asyncio
import ctypes
import inspect
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.processes import ROOT


@pytest.mark.parametrize("library", ["ai-edge-litert", "openvino", "pyopencl", "torch", "uvicorn"])
def test_the_library_has_an_upper_bound(library):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    (requirement,) = [each for texts in lists for each in map(Requirement, texts) if each.name == library]
    assert "<" in {specifier.operator for specifier in requirement.specifier}


def test_uvicorn_has_what_the_server_overrides_and_reads():
    import uvicorn

    from tripod.server.connection import Connection
    from tripod.server.http import _Server

    for subclass in (Connection, _Server):
        assert [name for name in vars(subclass) if name[0] != "_" and not hasattr(subclass.__base__, name)] == []

    async def connect():
        server = _Server(uvicorn.Config(lambda scope, receive, send: None, log_config=None))
        state = {"config": server.config, "server_state": server.server_state, "app_state": {}}
        connection = Connection(**state, stall_seconds=1, whole_seconds=1)
        connection.on_message_begin()
        return server, connection

    server, connection = asyncio.run(connect())
    assert {"cycle", "flow", "headers", "loop", "scope", "transport", "url"} <= vars(connection).keys()
    assert {"connections", "tasks"} <= vars(server.server_state).keys()
    assert {"force_exit", "should_exit"} <= vars(server).keys()
    assert server.config.http_protocol_class


@pytest.mark.needs("torch")
def test_torch_has_what_capturing_and_compiling_call():
    import torch
    from torch._inductor import standalone_compile
    from torch.fx.experimental.proxy_tensor import make_fx

    assert {"dynamic_shapes", "options"} <= inspect.signature(standalone_compile).parameters.keys()
    assert {"tracing_mode", "_allow_non_fake_inputs"} <= inspect.signature(make_fx).parameters.keys()
    if torch.version.cuda:
        assert callable(torch._C._cuda_clearCublasWorkspaces)
    else:  # A build for the CPU lacks the function, but ships the same type stubs.
        assert (
            "def _cuda_clearCublasWorkspaces("
            in Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
        )


@pytest.mark.needs("ai_edge_litert")
def test_litert_lists_a_files_operators():
    from ai_edge_litert.interpreter import Interpreter

    assert callable(Interpreter._get_ops_details)
    assert "op_name" in inspect.getsource(Interpreter._get_op_details)


@pytest.mark.needs("openvino")
def test_openvino_folds_constants_offline():
    from tripod_backends.engines.open_vino.bf16 import apply_moc_transformations

    assert "cf:" in apply_moc_transformations.__doc__


@pytest.mark.needs("opencl")
def test_pyopencls_extension_module_leads_to_the_opencl_loader():
    import pyopencl as cl

    from tripod_backends.opencl.vendors import raw_info

    device = next(device for platform in cl.get_platforms() for device in platform.get_devices())
    assert raw_info(device, cl.device_info.MAX_COMPUTE_UNITS, ctypes.c_uint32) == [device.max_compute_units]
