"""An imported model's output is its scores, and then any features."""

from dataclasses import replace

import numpy as np

from tripod_backends.engines.ort import OrtSession
from tripod_backends.tolerance import relative_difference


def judge(model, pixels, scores):
    """Gives a function for how far some rows of output are from the original's scores and ONNX Runtime's features."""
    parts, count = [scores], scores.shape[1]
    if model.outputs > count:
        session = OrtSession(replace(model, precision="fp32"), threads=2, max_batch=len(pixels))
        parts.append(session.run(pixels)[:, count:])

    def difference(found, rows=slice(None), features=True):
        pairs = zip(np.split(found, [count] * (len(parts) - 1), axis=1), parts, strict=True)
        differences = [relative_difference(own, expected[rows]) for own, expected in pairs]
        return max(differences) if features else differences[0]

    return difference


def as_module(model, classes):
    """The model with no ONNX form. A module that cannot be hooked gives only its scores."""
    return replace(model, onnx_path=None, outputs=model.outputs if model.torch.features else classes)
