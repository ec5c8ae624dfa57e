"""Tripod's OpenCL engine beside ONNX Runtime and tinygrad, at batch 1 in fp32. Meant for PoCL, which shares their cores."""

import argparse
import asyncio
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps
from skimage import data

from benchmarks.timing import in_turns, milliseconds, ratio
from tests.support import architectures
from tests.support.processes import serving
from tripod.models.prepare import prepare
from tripod_backends import Limits, host
from tripod_backends.opencl.adapter import OpenClAdapter
from tripod_backends.tolerance import relative_difference

MODELS = {
    "resnet-18": "timm/resnet18.a1_in1k",
    "resnet-50": "microsoft/resnet-50",
    "mobilenet-v2": None,
    "vit-b-16": "google/vit-base-patch16-224",
}


def tinygrad_run(model, tensor):
    os.environ.setdefault("DEV", "CL")
    from tinygrad import Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    runner = OnnxRunner(model.onnx_path)
    jitted = TinyJit(lambda x: next(iter(runner({model.input.name: x}).values())).realize())
    return lambda: jitted(Tensor(tensor)).numpy()


def photo(image):
    """A real one, because the time depends on how many activations are zero."""
    return np.asarray(ImageOps.fit(Image.fromarray(data.chelsea()), (image.width, image.height)))[None]


def compare(name, folder, with_tinygrad):
    source = MODELS[name] or architectures.scripted(architectures.timm_network("mobilenetv2_100"), folder / "a.pt")
    model = replace(asyncio.run(prepare(name, str(source))).model, max_batch=1)
    adapter, pixels = OpenClAdapter.open("opencl", Limits()), photo(model.input)
    session, tensor = adapter.load(model), model.input.tensor(pixels)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = host.compute_threads()
    peer = onnxruntime.InferenceSession(model.onnx_path, options, providers=["CPUExecutionProvider"])
    runs = {"opencl": lambda: session.run(pixels), "onnxruntime": lambda: peer.run(None, {model.input.name: tensor})[0]}
    if with_tinygrad and name == "resnet-50":
        runs["tinygrad"] = tinygrad_run(model, tensor)
    for run in [*runs.values()] * 3:
        assert relative_difference(run(), runs["onnxruntime"]()) < 1e-3
    times = in_turns(runs)
    print(
        f"{name}: {milliseconds(times['opencl'])} against {milliseconds(times['onnxruntime'])}, "
        f"{ratio(times['opencl'], times['onnxruntime']):.2f}x ONNX Runtime's time; "
        f"memory {adapter.memory().used_bytes / model.weight_bytes:.2f}x its weights"
    )
    if "tinygrad" in times:
        print(
            f"  tinygrad: {milliseconds(times['tinygrad'])}, {ratio(times['tinygrad'], times['opencl']):.1f}x Tripod's time"
        )
    session.close()


def start_up(folder):
    caches = {name: str(folder / name) for name in ("TRIPOD_CACHE_DIR", "POCL_CACHE_DIR")}
    for state in ("cold", "warm"):
        started = time.perf_counter()
        with serving("--device", "opencl", env=caches, quiet=True):
            print(f"resnet-50 is ready after {time.perf_counter() - started:.1f} s with {state} caches")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--quick", action="store_true", help="leave out tinygrad and start-up")
    arguments = parser.parse_args()
    print(OpenClAdapter.devices()[0].name, f"with {host.compute_threads()} threads")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.models:
            compare(name, Path(folder), not arguments.quick)
        if not arguments.quick:
            start_up(Path(folder))


if __name__ == "__main__":
    main()
