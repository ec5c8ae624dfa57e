"""The CUDA adapter beside eager torch on the same card, from host pixels to host scores, on a seeded ResNet-50.

Needs torch and timm only. From a checkout that is not installed: PYTHONPATH=backends python -m benchmarks.gpu
"""

import tempfile
from collections import deque
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.timing import in_turns, milliseconds, ratio
from tests.support import architectures
from tripod_backends import ImageInput, Limits, Model, TorchSource, Unavailable
from tripod_backends.cuda.adapter import CudaAdapter
from tripod_backends.tolerance import relative_difference, tolerance

IMAGE = ImageInput(name="x", height=224, width=224, scale=(1 / 64,), bias=(-2,))
BATCHES = 8


def compare(adapter, model, module, images):
    """The peer gets its best eager settings: cuDNN's search, uint8 upload, and channels-last below fp32."""
    pixels, dtype = IMAGE.sample(images), {"fp32": torch.float32, "fp16": torch.float16}[model.precision]
    order = torch.contiguous_format if model.precision == "fp32" else torch.channels_last
    peer = module.to("cuda", dtype, memory_format=order)
    session = adapter.load(replace(model, max_batch=images))

    def eager():
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            for _ in range(BATCHES):
                batch = (torch.from_numpy(pixels).cuda().permute(0, 3, 1, 2) / 64 - 2).to(dtype, memory_format=order)
                scores = peer(batch).float().cpu().numpy()
        return scores

    def tripod():
        started = deque()
        for _ in range(BATCHES):
            if len(started) == session.in_flight:
                started.popleft()()
            started.append(session.start(pixels))
        return [collect() for collect in started][-1]

    assert relative_difference(tripod(), eager()) <= tolerance(model.precision)
    times = in_turns({"tripod": tripod, "eager": eager}, rounds=7)
    print(
        f"{model.precision}, batch {images}: {milliseconds([each / BATCHES for each in times['tripod']])} a batch, "
        f"{ratio(times['eager'], times['tripod']):.2f}x eager torch's speed",
        *session.notes,
    )
    session.close()


def main():
    try:
        adapter = CudaAdapter.open("cuda", Limits())
    except Unavailable as error:
        raise SystemExit(f"This benchmark needs an NVIDIA GPU: {error}") from error
    print(adapter.device.name, "with torch", torch.__version__)
    module = architectures.timm_network("resnet50")
    with tempfile.TemporaryDirectory() as folder:
        source = TorchSource(format="torchscript", path=architectures.scripted(module, Path(folder, "resnet50.pt")))
        for precision in (each for each in ("fp32", "fp16") if each in adapter.precisions()):
            for images in (1, 16, 64):
                compare(
                    adapter,
                    Model(name="resnet50", input=IMAGE, outputs=1000, torch=source, precision=precision),
                    module,
                    images,
                )


if __name__ == "__main__":
    main()
