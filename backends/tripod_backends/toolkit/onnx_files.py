"""For importing and quantising: reading, repairing and running ONNX graphs."""

from tripod_backends.engines.batches import in_fixed_batches, padded
from tripod_backends.engines.ort import OrtSession, Provider, create_session, translated
from tripod_backends.graph import ends, repair, signature
from tripod_backends.graph.choice import score_output
from tripod_backends.graph.ir import Graph, Node
from tripod_backends.graph.signature import DeclaredInput, layouts_for
from tripod_backends.graph.static import default_opset, specialise

__all__ = [
    "DeclaredInput",
    "Graph",
    "Node",
    "OrtSession",
    "Provider",
    "create_session",
    "default_opset",
    "ends",
    "in_fixed_batches",
    "layouts_for",
    "padded",
    "repair",
    "score_output",
    "signature",
    "specialise",
    "translated",
]
