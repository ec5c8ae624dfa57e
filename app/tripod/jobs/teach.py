"""Makes an ONNX classifier and its settings file from a backbone, and either examples or words."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tripod import loop
from tripod.config import Settings
from tripod.errors import UserError
from tripod.inference.service import Service
from tripod.jobs.output_files import check_writable, replacing
from tripod.models.prepare import WITH_TOKENS
from tripod.processes.parent import ChildLost, call_once
from tripod.supervisor.catalogue import only_entry
from tripod.supervisor.supervisor import Supervisor
from tripod.teaching import lessons


def teach_model(settings: Settings, folder: Path | None, classes: list[str], output: Path) -> dict[str, Any]:
    """Write the classifier to `output`, and return the report that `tripod teach --json` prints.

    It learns from the examples in `folder`. Without a folder it learns from `classes`, or else the backbone's labels.
    """
    check_writable(output, ".onnx")
    return loop.run(_teach(settings, folder, classes, output))


async def _teach(settings: Settings, folder: Path | None, words: list[str], output: Path) -> dict[str, Any]:
    from tripod.models.generated import check_replaceable, write_record_and_settings

    examples, entry = folder and lessons.examples_in(folder), only_entry(settings)
    entry = replace(entry, overrides=(*entry.overrides, {WITH_TOKENS: bool(examples)}))
    backbone, beside = await entry.prepare(), output.with_suffix(".toml")
    if backbone.metadata.no_onnx:
        raise UserError(f"{entry.name} has no ONNX form ({backbone.metadata.no_onnx}); choose another backbone")
    own = [path.resolve() for path in (backbone.source.path, backbone.source.settings_path) if path]
    if output.resolve() in own or beside.resolve() in own:
        raise UserError(f"-o {output.name} would overwrite the backbone or its settings; choose another name")
    check_replaceable(output, "teach")
    if examples:
        async with Service(settings, [entry]) as front:
            lesson = await lessons.from_examples(front, examples)
    else:
        supervisor = Supervisor(settings, [entry])  # No device is opened until it is started.
        try:
            lesson = await lessons.from_words(supervisor, backbone, words or backbone.labels)
        finally:
            await supervisor.stop()
    with replacing(output) as path, replacing(beside) as settings_path:
        try:
            tensor = await call_once("tripod.teaching.graph:Writer", "write", lesson.backbone, lesson.head, path)
        except ChildLost as error:
            raise UserError(f"writing the model failed ({error}); free some memory and try again") from error
        values = {**backbone.recipe.preprocessing(), "embedding": tensor, **lesson.settings}
        write_record_and_settings(output, "teach", values, new_model=path, new_settings=settings_path)
    return {"model": str(output), "settings": str(beside), **lesson.report}
