"""Finds which of a graph's outputs holds the scores."""

from collections.abc import Callable, Mapping, Sequence

import onnx

from tripod_backends.errors import UnsupportedModel
from tripod_backends.graph.signature import describe, dims_of, holds_floats

_WEIGHTED = frozenset({"Conv", "Gemm", "MatMul", "QLinearConv", "QLinearMatMul", "QGemm", "Einsum"})
_PASSED = frozenset({
    "Add", "Cast", "DequantizeLinear", "Div", "Flatten", "Identity", "Mul", "QuantizeLinear", "Reshape", "Squeeze",
    "Transpose", "Unsqueeze",
})  # fmt: skip
_FEATURE_WORDS = ("aux", "feat", "embed", "pool", "hidden")
_SCORE_WORDS = ("logit", "prob", "score", "softmax", "pred", "class")


def score_output(model: onnx.ModelProto, wanted: str | None, labels: int | None = None) -> str:
    """Returns the name of the output that holds the scores. `labels` is the number of labels, if it is known."""
    outputs = list(model.graph.output)
    listing = ", ".join(map(describe, outputs)) or "none"
    if wanted is not None:
        if wanted not in [value.name for value in outputs]:
            raise UnsupportedModel(f"it has no output called {wanted!r}; its outputs are: {listing}. Correct `output`")
        return wanted
    sizes = {
        value.name: max((dim or 1 for dim in (dims_of(value) or ())[1:]), default=0)
        for value in outputs
        if holds_floats(value) and sum((dim or 1) > 1 for dim in (dims_of(value) or ())[1:]) <= 1
    }
    if not sizes:
        raise UnsupportedModel(
            f"it gives no vector of scores; its outputs are: {listing}. Tripod serves classifiers and embedding models"
        )
    if len(found := _likeliest(model, sizes, labels)) > 1:
        raise UnsupportedModel(
            f"several of its outputs could be the scores: {listing}; name one with the `output` setting"
        )
    return found[0]


def _likeliest(model: onnx.ModelProto, sizes: Mapping[str, int], labels: int | None) -> list[str]:
    """Returns the outputs that are likeliest to be the scores.

    Each test narrows the choice, unless it would leave none. Names are tested last, since they mislead.
    """
    makers = {name: node for node in model.graph.node for name in node.output}
    weights = {tensor.name for tensor in model.graph.initializer}
    weights |= {name for name, node in makers.items() if node.op_type == "Constant"}

    def last_step(name: str) -> str:
        while (node := makers.get(name)) and node.op_type in _PASSED:
            if len(computed := [each for each in node.input if each not in weights]) != 1:
                break
            name = computed[0]
        return node.op_type if node else ""

    def has_word(name: str, words: Sequence[str]) -> bool:
        return any(word in name.lower() for word in words)

    features = _read_by_layers(model, [name for name in sizes if not has_word(name, ["aux"])])
    tests: list[Callable[[str], bool]] = [
        lambda name: sizes[name] == labels,
        lambda name: labels is not None and abs(sizes[name] - labels) == 1,  # A background class, or a heading.
        lambda name: name not in features,
        lambda name: not has_word(name, ["aux"]),
        lambda name: last_step(name) in ("Softmax", "LogSoftmax", "Sigmoid", *_WEIGHTED),
        lambda name: not has_word(name, _FEATURE_WORDS),
        lambda name: last_step(name) == "Softmax",
    ]
    left = list(sizes)
    for test in tests:
        left = [name for name in left if test(name)] or left
    # A sigmoid of another output says how the scores are meant.
    activated = [name for name in left if (node := makers.get(name)) and node.op_type in ("Sigmoid", "LogSoftmax")]
    if twins := {makers[name].input[0] for name in activated}.intersection(left):
        left = [name for name in left if name not in twins]
    return [name for name in left if has_word(name, _SCORE_WORDS)] or left


def _read_by_layers(model: onnx.ModelProto, outputs: Sequence[str]) -> set[str]:
    """Returns the tensors that reach one of `outputs` through a layer with weights. Features do; scores do not."""
    needed, early = set(outputs), set[str]()
    for node in reversed(model.graph.node):
        if needed.intersection(node.output) and node.op_type != "Shape":
            needed.update(node.input)
            if node.op_type in _WEIGHTED or early.intersection(node.output):
                early.update(node.input)
    # An exporter may give an output its name through a copy.
    copies = (
        node for node in model.graph.node if node.op_type in ("Identity", "Cast", "Flatten", "Reshape", "Squeeze")
    )
    for node in copies:
        if node.input[0] in early:
            early.update(node.output)
    return early
