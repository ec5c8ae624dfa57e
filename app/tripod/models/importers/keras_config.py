"""Changes a Keras file's description of its network, so that Keras can open it and it converts to ONNX."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_OTHER_FLOATS = re.compile(r"(?:^|(?<=_from_))(?:(?:mixed_)?b?float16|float64)$")
_ELLIPSIS = {"class_name": "__ellipsis__", "config": {}}
_WHOLE_AXIS = {"class_name": "__slice__", "config": {"start": None, "stop": None, "step": None}}


def parts_of(value: Any) -> Iterator[dict[str, Any]]:
    """Yields every mapping in a network's description, at any depth."""
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from parts_of(inner)


def use_float32(config: Any) -> set[str]:
    """Makes every layer compute in float32, and returns the types that it replaced.

    Keras computes half precision in ways that ONNX has no operators for. A float16 input keeps its type, since
    clients send tensors of it.
    """
    parts, replaced = [*parts_of(config)], set[str]()
    inputs = [part["config"] for part in parts if part.get("class_name") == "InputLayer"][:1]
    places = [(part, "dtype") for part in parts if not (part in inputs and part.get("dtype") == "float16")]
    places += [(part["config"], "name") for part in parts if str(part.get("class_name")).endswith("Policy")]
    places += [(part["config"], "source_name") for part in parts if str(part.get("class_name")).endswith("Policy")]
    for part, key in places:
        if isinstance(name := part.get(key), str) and (found := _OTHER_FLOATS.search(name)):
            replaced.add(found[0].removeprefix("mixed_"))
            part[key] = _OTHER_FLOATS.sub("float32", name)
    return replaced


def name_modules(config: Any, operations: Mapping[str, str]) -> bool:
    """Gives each of Keras's own operations its module, from a table of them by name. Returns whether any lacked one.

    Arithmetic outside a layer, such as `preprocess_input`, is saved as operations. An `.h5` file holds only their
    names, which Keras 3 looks up among its layers: `TrueDivide` is unknown there, and `Add` is another thing.
    """
    bare = [
        part
        for part in parts_of(config)
        if "inbound_nodes" in part and "module" not in part and "trainable" not in part["config"]
        if part["class_name"] in operations
    ]
    for part in bare:
        part["module"] = operations[part["class_name"]]
        for call in part["inbound_nodes"] if part["class_name"] == "GetItem" else ():
            _spell_out_ellipsis(*call["args"])
    return bool(bare)


def _spell_out_ellipsis(tensor: dict[str, Any], index: Any) -> None:
    """Makes `x[..., 0]` into `x[:, :, :, 0]`. Keras 3 decodes the `...` in an `.h5` file twice, and fails."""
    if isinstance(index, list) and _ELLIPSIS in index:
        place, named_axes = index.index(_ELLIPSIS), sum(each not in (None, _ELLIPSIS) for each in index)
        index[place : place + 1] = [_WHOLE_AXIS] * (len(tensor["config"]["shape"]) - named_axes)
