"""A fake card in every process of an environment, for code that names the device `cuda` itself, as the GPU kit does."""

import sys
from functools import cache

import pytest

from tests.support.plugins import fake_cuda


@cache  # A virtual environment reads its .pth files twice.
def install():
    if sys.orig_argv[-1].endswith((":Decoder", ":Importer")):
        return
    patch = pytest.MonkeyPatch()
    fake_cuda.fake_nvml(patch)
    if "serve" not in sys.orig_argv:
        _answer_to_cuda(patch, fake_cuda.fake_runtimes(patch))


def _answer_to_cuda(patch, card):
    import torch

    def on_cpu(value):
        return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

    def redirected(function):
        return lambda *given, **named: function(*map(on_cpu, given), **{key: on_cpu(named[key]) for key in named})

    class Asserting(torch.Tensor):
        def __getitem__(self, index):
            if index.max() >= len(self):
                card.dead = "device-side assert triggered"

    def zeros(*given, plain=torch.zeros, **named):
        return plain(*given).as_subclass(Asserting) if named.get("device") == "cuda" else plain(*given, **named)

    def empty(*given, plain=torch.empty, **named):
        if named.get("device") != "cuda":
            return plain(*given, **named)
        if not hasattr(card, "hoarded"):
            card.hoarded = card.full = True
        raise torch.OutOfMemoryError("CUDA out of memory")

    def widened(function):
        """A CPU takes a hundred times as long in fp16."""

        def call(x, weights, bias=None, *more):
            if x.dtype == torch.float32:
                return function(x, weights, bias, *more)
            return function(x.float(), weights.float(), None if bias is None else bias.float(), *more).to(x.dtype)

        return call

    for name in ("conv2d", "linear"):
        patch.setattr(torch.nn.functional, name, widened(getattr(torch.nn.functional, name)))
    # With nothing to gain from large batches, the default stays small.
    card.cost, card.provider_cost = lambda _, result: 1e-9 * result.numel(), lambda images: 0.01 * images
    for owner, name in [(torch, "ones"), (torch, "tensor"), (torch.Tensor, "to")]:
        patch.setattr(owner, name, redirected(getattr(owner, name)))
    patch.setattr(torch, "zeros", zeros)
    patch.setattr(torch, "empty", empty)
