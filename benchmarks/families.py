"""Counts the classifier families of timm and transformers that Tripod's kernels and its torch engine can run.

Each family's smallest model is exported once, with random weights and at most two of each run of equal blocks. The
exports are kept in a folder, so a later run only lowers and compares them.
"""

import argparse
import dataclasses
import json
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper

from tripod_backends import ImageInput, Limits, Model, UnsupportedModel
from tripod_backends.graph.lowering import lower_file
from tripod_backends.registry import adapter_class
from tripod_backends.tolerance import relative_difference, tolerance

GRAPH, DESCRIPTION = "model.onnx", "model.json"
ENGINES = {"torch": ("cpu", "torch"), "opencl": ("opencl", "auto")}


def every_family():
    import timm
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES as NAMES

    from tests.support.families import REFUSED

    names = [f"transformers-{name}" for name in NAMES if name not in REFUSED]
    return [*(f"timm-{name}" for name in timm.list_modules()), *names]


def drop_repeated_blocks(module):
    """Exporting takes time in proportion to depth. Two blocks of a kind stay, since every second one may be shifted."""
    for parent in [each for each in module.modules() if isinstance(each, torch.nn.Sequential | torch.nn.ModuleList)]:
        forms = [(type(block), [(name, each.shape) for name, each in block.named_parameters()]) for block in parent]
        for index in reversed(range(2, len(forms))):
            if forms[index][1] and forms[index] == forms[index - 1] == forms[index - 2]:
                del parent[index]


def imported(folder, *, shortened):
    from tests.support import families
    from tripod.models.importers.torch_export import open_module

    def opened(*arguments):
        module = open_module(*arguments)
        if shortened:
            drop_repeated_blocks(module)
        # Many blocks start with a gain of zero, which would hide any error inside them.
        torch.manual_seed(0)
        for values in module.parameters():
            if values.is_floating_point() and values.abs().max() < 1e-3:
                values.data.normal_(0, 0.1)
        return module

    shutil.rmtree(folder / "made", ignore_errors=True)
    with mock.patch("tripod.models.importers.torch_export.open_module", opened):
        return families.imported(folder)


def export(name, folder):
    from tests.support import families

    library, _, family = name.partition("-")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        saved = Path(temporary)
        {"timm": families.save_timm, "transformers": families.save_transformers}[library](family, saved)
        try:
            prepared = imported(saved, shortened=True)
        except Exception as error:  # A model that counts its blocks fails in its own way without some of them.
            print(f"{name} is exported at full depth, because of {error!r:.100}")
            prepared = imported(saved, shortened=False)
        shutil.copytree(saved / "made", folder, dirs_exist_ok=True)
    model = prepared.model
    described = {"input": dataclasses.asdict(model.input), "outputs": model.outputs, "fixed_batch": model.fixed_batch}
    (folder / DESCRIPTION).write_text(json.dumps({**described, "no_onnx": prepared.metadata.no_onnx}))


def reference(model, pixels):
    """ONNX Runtime's scores and features."""
    session = onnxruntime.InferenceSession(model.onnx_path, providers=["CPUExecutionProvider"])
    halves = np.split(model.input.tensor(pixels), 2)
    return np.stack([session.run(None, {model.input.name: half})[0] for half in halves]).reshape(len(pixels), -1)


def restore_gain(path):
    """Some initialisations shrink the signal at every convolution, until the image no longer reaches the scores."""
    proto = onnx.load(path)
    names = {node.input[1] for node in proto.graph.node if node.op_type == "Conv"}
    for tensor in proto.graph.initializer:
        if tensor.name in names and (weights := numpy_helper.to_array(tensor)).std():
            scaled = weights / weights.std() * (1.5 / weights[0].size) ** 0.5
            tensor.CopyFrom(numpy_helper.from_array(scaled, tensor.name))
    onnx.save(proto, path)


def scores(model, pixels, device, engine):
    model = dataclasses.replace(model, engine=engine, max_batch=len(pixels))
    session = adapter_class(device).open(device, Limits()).load(model)
    try:
        return np.array(session.run(pixels))
    finally:
        session.close()


def check(folder, engines):
    """Returns the stages that the export in `folder` passes, and a remark for each stage that it reaches."""
    described = json.loads((folder / DESCRIPTION).read_text())
    if reason := described.pop("no_onnx"):
        return [], [f"not exported: {reason}"]
    image = {key: tuple(value) if isinstance(value, list) else value for key, value in described.pop("input").items()}
    model = Model(name=folder.name, input=ImageInput(**image), onnx_path=folder / GRAPH, **described)
    passed, remarks = ["exported"], []
    try:
        lower_file(model)
        passed.append("lowered")
        pixels = model.input.sample(2 * (model.fixed_batch or 1))
        expected = reference(model, pixels)
        if relative_difference(expected[0], expected[-1]) < tolerance("fp32") / 10:
            restore_gain(model.onnx_path)
            expected = reference(model, pixels)
        # An error must also be small beside the difference that another image makes, or agreeing proves nothing.
        allowed = min(tolerance("fp32"), relative_difference(expected[0], expected[-1]) / 20)
        for engine in engines:
            found = relative_difference(scores(model, pixels, *ENGINES[engine]), expected)
            passed += [f"agree on {engine}"] * (found < allowed)
            remarks.append(f"{engine} {'agrees' if found < allowed else 'is UNPROVEN'} ({found:.1g} of {allowed:.1g})")
    except UnsupportedModel as error:
        remarks.append(f"refused: {error!s:.300}")
    return passed, remarks or ["lowered"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the exports are kept")
    parser.add_argument("families", nargs="*", help="such as timm-resnet or transformers-vit (default: all)")
    parser.add_argument("--engines", nargs="*", choices=ENGINES, default=["torch"])
    options = parser.parse_args()
    names, counts = options.families or every_family(), Counter()
    for name in names:
        if not (options.folder / name / DESCRIPTION).exists():
            export(name, options.folder / name)
        passed, remarks = check(options.folder / name, options.engines)
        counts.update(passed)
        print(f"{name}: {', '.join(remarks)}", flush=True)
    stages = ["exported", "lowered", *(f"agree on {engine}" for engine in options.engines)]
    print(f"Of {len(names)} families, " + ", ".join(f"{counts[stage]} {stage}" for stage in stages))


if __name__ == "__main__":
    main()
