"""Writes an int8 copy of a model, and compares its answers and its speed with the original's."""

import logging
import random
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tripod import loop
from tripod.config import Settings
from tripod.errors import RequestError, UserError
from tripod.images.files import images_in
from tripod.inference.decoders import pool_for
from tripod.inference.request import Unreadable, Upload
from tripod.inference.stream import in_order
from tripod.jobs.output_files import check_writable, replacing
from tripod.models.prepare import Prepared, prepare
from tripod.processes.channel import ChildLost
from tripod.processes.parent import Target, run_once
from tripod.progress import progress_bar
from tripod.supervisor.catalogue import only_entry
from tripod.supervisor.inventory import discover
from tripod.trials import runs
from tripod_backends import Limits, select_device

if TYPE_CHECKING:
    from tripod.quantising.quantiser import Quantiser

log = logging.getLogger(__name__)

_QUANTISER: "Target[Quantiser]" = Target("tripod.quantising.quantiser:Quantiser")
_FEWEST_IMAGES = 4
_MOST_TO_CALIBRATE = 64
_MOST_TO_CHECK = 1000
TIMED_BATCH = 8


def quantize_model(settings: Settings, images: Path, output: Path, *, portable: bool = False) -> dict[str, Any]:
    """Write the int8 model and its settings file, and return the report that `tripod quantize --json` prints.

    Some of the images in the folder `images` calibrate the model, and the others check it.
    """
    check_writable(output, ".onnx")
    return loop.run(_quantise(settings, images, output.absolute(), portable))


async def _quantise(settings: Settings, folder: Path, output: Path, portable: bool) -> dict[str, Any]:
    from tripod.models.generated import check_replaceable, write_record_and_settings

    entry = only_entry(settings)
    prepared = await replace(entry, overrides=(*entry.overrides, {"embedding": False})).prepare()
    if prepared.words:
        raise UserError(f"{entry.name} takes its classes from words; make a classifier with tripod teach first")
    if prepared.metadata.quantised or prepared.metadata.no_onnx or prepared.metadata.dtype == "float16":
        raise UserError(f"{prepared.model.name} has no float32 ONNX form to quantise; start from the float32 model")
    own_settings = prepared.source.settings_path
    if output.resolve() == prepared.source.path.resolve() or output.with_suffix(".toml") == own_settings:
        raise UserError(f"-o {output.name} would overwrite the model or its settings; choose another name")
    check_replaceable(output, "quantize")
    pixels = await _decoded(settings, prepared, folder)
    split = min(len(pixels) // 3, _MOST_TO_CALIBRATE)
    log.info("Calibrating on %d images", split)
    values = prepared.recipe.preprocessing()
    values |= {
        key: v for key, v in prepared.recipe.values.items() if key in ("activation", "label_offset", "min_score")
    }
    labels = {"labels": prepared.labels} if "labels" in prepared.recipe.values else {}
    with replacing(output) as path, replacing(output.with_suffix(".toml")) as settings_path:
        try:
            portable = await run_once(
                _QUANTISER, lambda quantiser: quantiser.run(prepared.model, pixels[:split], path, portable)
            )
        except ChildLost as error:
            raise UserError(f"quantising failed ({error}); free some memory and try again") from error
        write_record_and_settings(output, "quantize", values | labels, new_model=path, new_settings=settings_path)
    agreement, speedup = await _compare(prepared, await prepare(output.stem, str(output)), pixels[split:])
    return {
        "calibrated": split,
        "checked": len(pixels) - split,
        "agreement": agreement,
        "speedup": speedup,
        "portable": portable,
    }


async def _decoded(settings: Settings, prepared: Prepared, folder: Path) -> list[bytes]:
    """Return the pixels of a random sample of the folder's images. A bad image is logged and left out."""
    paths = [*map(Path, images_in(folder))]
    random.Random(0).shuffle(paths)  # Folders are often sorted by class.
    del paths[_MOST_TO_CALIBRATE + _MOST_TO_CHECK :]
    decoders = pool_for(settings)

    async def decode(file: Upload) -> bytes | RequestError:
        if isinstance(file, Unreadable):
            return file.error
        try:
            return bytes(await decoders.decode(file.data, prepared.framing))
        except RequestError as error:
            return error

    await decoders.start()
    try:
        results = [each async for each in in_order(paths, decode, 2 * decoders.size, settings.max_body)]
    finally:
        await decoders.stop()
    for path, result in zip(paths, results, strict=True):
        if isinstance(result, RequestError):
            log.warning("Passing over %s: %s", path, result)
    pixels = [result for result in results if isinstance(result, bytes)]
    if len(pixels) < _FEWEST_IMAGES:
        raise UserError(
            f"{folder} holds {len(pixels)} usable images; give at least {_FEWEST_IMAGES}, and 200 if you can"
        )
    return pixels


async def _compare(original: Prepared, quantised: Prepared, pixels: list[bytes]) -> tuple[float, float]:
    """Return the two models' top-1 agreement, and the int8 model's speed-up. They are timed in turns in one process."""
    models = {"original": original, "int8": quantised}
    same, times = 0, dict.fromkeys(models, float("inf"))
    async with runs.laboratory(select_device("cpu", (await discover({"cpu"})).devices), Limits()) as child:
        trials = [await runs.load(child, each, "fp32", TIMED_BATCH, key) for key, each in models.items()]
        size = min(trial.loaded.max_batch for trial in trials)
        with progress_bar("Comparing", len(pixels)) as advance:
            for start in range(0, len(pixels), size):
                batch = pixels[start : start + size]
                first, second = [await child.best(key, batch) for key in models]
                same += sum(
                    isinstance(a, tuple) and isinstance(b, tuple) and _decision(original, a) == _decision(original, b)
                    for a, b in zip(first, second, strict=True)
                )
                advance(start + len(batch), len(pixels))
        for key in [*models] * 3:
            times[key] = min(times[key], await child.seconds_per_image(size, 0.3, key))
    return same / len(pixels), times["original"] / times["int8"]


def _decision(prepared: Prepared, outcome: tuple[list[int], list[float]]) -> int:
    """Return the class that a model chose. A model with one output chooses by whether its score is above 0.5."""
    return outcome[0][0] if prepared.classes > 1 else outcome[1][0] > 0.5
