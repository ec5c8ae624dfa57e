"""What decoding on a device is held against, in the tests and in the GPU kit."""

import numpy as np
from PIL import Image

SIZES = [(260 + 11 * step, 600 - 9 * step) for step in range(32)]
"""Widths and heights of photos, from upright to wide."""


def as_pillow_frames_it(image, framing, across_first=False):
    """Left to itself, Pillow 13 goes down first where the height shrinks far more than the width."""
    (width, height), (left, top, _, _) = framing.scaled_size(*image.size), framing.box(*image.size)
    for size in [(width, image.height)] * across_first + [(width, height)]:
        image = image.resize(size, Image.Resampling[framing.interpolation.upper()])
    return np.asarray(image, int)[round(top * height) :, round(left * width) :][: framing.height, : framing.width]


def launches_of(work):
    """Returns the torch operations that `work` calls, but for those that only make a view, and its result."""
    from torch.utils._python_dispatch import TorchDispatchMode

    launches = []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            launches.extend([] if operation.is_view else [operation])
            return operation(*arguments, **(options or {}))

    with Listing():
        return launches, work()
