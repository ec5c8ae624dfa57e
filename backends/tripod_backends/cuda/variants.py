"""The ways in which a card can run a model."""

from tripod_backends.errors import UnsupportedModel
from tripod_backends.model import Model
from tripod_backends.variants import Variant

GRAPH = Variant("torch", "torch with the ONNX graph")
MODULE = Variant("torch", "torch with the model's own module")
ORT = Variant("onnxruntime", "ONNX Runtime")
ORT_CHANNELS_LAST = Variant("onnxruntime", "ONNX Runtime with channels last")
GRAPH_BENCHMARKED = Variant("torch", "torch with the ONNX graph and cudnn.benchmark")
MODULE_BENCHMARKED = Variant("torch", "torch with the model's own module and cudnn.benchmark")
COMPILED = Variant("torch", "torch with the compiled ONNX graph", slow_build=True)

OWN_MODULE = (MODULE, MODULE_BENCHMARKED)
"""The torch variants that run the model's own module. The others run its ONNX graph."""
BENCHMARKED = (GRAPH_BENCHMARKED, MODULE_BENCHMARKED, COMPILED)
"""The variants for which cuDNN times its algorithms, where it otherwise picks them by rule."""


def variants_for(model: Model) -> list[Variant]:
    """Returns the variants that `model.engine` allows, the quickest to start first."""
    if model.engine not in ("auto", "torch", "onnxruntime"):
        raise UnsupportedModel(f"cuda has no engine {model.engine}; use --engine auto, torch or onnxruntime")
    has_onnx = model.onnx_path is not None
    possible = {
        GRAPH: has_onnx,
        MODULE: model.torch is not None,
        ORT: has_onnx,
        # Only tensor cores gain from the layout.
        ORT_CHANNELS_LAST: has_onnx and (model.precision == "fp16" or model.input.dtype == "float16"),
        GRAPH_BENCHMARKED: has_onnx,
        MODULE_BENCHMARKED: model.torch is not None,
        COMPILED: has_onnx,
    }
    found = [variant for variant, can in possible.items() if can and model.engine in ("auto", variant.engine)]
    if not found:
        raise UnsupportedModel(f"{model.name} has no ONNX form, which ONNX Runtime needs; use --engine torch")
    return found
