"""Takes a model from its source to the point where any adapter can load it."""

import asyncio
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from tripod.errors import UserError
from tripod.images.geometry import Framing
from tripod.models import cache
from tripod.models.formats import refuse_pickled_network
from tripod.models.label_order import arrange
from tripod.models.labels import OffsetMissing, blamed_on, in_order, read_names
from tripod.models.metadata import MODEL_FILE, TFLITE_FILE, ImportOptions, ModelMetadata
from tripod.models.pruning import Lease
from tripod.models.recipe import Recipe, settle
from tripod.models.settings import read_settings
from tripod.models.sources import GRAPHS, Source, locate
from tripod.models.thresholds import Thresholds
from tripod.models.triton import CONFIG, Signature, position_in
from tripod.models.words import DEFAULT_PROMPT, MOST_CLASSES, Words
from tripod.processes.frames import Bug
from tripod.processes.parent import ChildLost, Target, run_once
from tripod.text import read_text
from tripod_backends import Model, TorchSource

if TYPE_CHECKING:
    from tripod.models.importers.entry import Importer

log = logging.getLogger(__name__)

_IMPORTER: "Target[Importer]" = Target("tripod.models.importers.entry:Importer")

WITH_TOKENS = "with tokens"
"""The override with which teaching asks for the mean of a backbone's tokens after its embedding, if it has tokens."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Prepared:
    """An imported model with its recipe and labels, ready for any adapter to load.

    `activation` is what Tripod still has to apply to its output. `notes` are what the operator should know at start-up.
    """

    source: Source
    metadata: ModelMetadata
    recipe: Recipe
    model: Model
    framing: Framing
    activation: str
    label_offset: int
    labels: Sequence[str]
    notes: Sequence[str]
    other_labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    embedding: tuple[int, int] | None = None
    """Where the embedding starts in the model's output vector, and where it ends."""
    words: Words | None = None
    """The text side of a CLIP or SigLIP model. Such a model's `labels` are used when a request gives no words."""
    lease: Lease = field(default_factory=Lease, compare=False)

    @property
    def classes(self) -> int:
        return len(self.labels)

    @property
    def is_backbone(self) -> bool:
        """Whether the model's own output is an embedding, and not scores."""
        return self.embedding == (0, self.metadata.outputs)

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds.of(self.recipe.values.get("min_score"))

    @property
    def min_score(self) -> float | None:
        """The threshold of the labels that have none of their own."""
        return self.thresholds.others


async def prepare(
    name: str,
    location: str | Source,
    overrides: Sequence[Mapping[str, Any]] = (),
    *,
    signature: Signature | None = None,
    importers: AbstractAsyncContextManager[object] | None = None,
    cache_limit_bytes: int | None = None,
) -> Prepared:
    """Import a model, or find it in the cache, and settle its recipe and labels.

    Settings are applied weakest first: Triton's `signature`, the model's settings files, then each of `overrides`.
    """
    source = await asyncio.to_thread(locate, location) if isinstance(location, str) else location
    declared = signature.settings(source.format) if signature else {}
    shared, own = (read_settings(path) for path in (source.shared_settings_path, source.settings_path))
    settings = [declared, shared.given(), own.given(), *overrides]
    merged = {key: value for given in settings for key, value in given.items()}
    options = ImportOptions(**{each.name: merged.get(each.name) for each in dataclasses.fields(ImportOptions)})
    if source.format == "onnx" and not options.output and merged.get("labels"):
        options = dataclasses.replace(options, label_count=len(read_names(merged["labels"], 0, notes=[])))
    if source.format != "state_dict":
        options = dataclasses.replace(options, architecture=None)  # One flag serves a folder of mixed models.
    else:
        await asyncio.to_thread(refuse_pickled_network, source.path)
    if source.format == "state_dict" and not options.architecture:
        raise UserError(
            f"{source.path} holds weights but no network; add --architecture torchvision:resnet50 or timm:NAME "
            "(whichever it was trained as), or export the model to ONNX"
        )

    async def build(folder: Path) -> ModelMetadata:
        async with importers or nullcontext():
            log.info("Importing %s; the result is cached", name)
            return await _import_in_child(source, options, folder)

    metadata, entry, lease = await cache.imported(source, options, build, cache_limit_bytes)
    try:
        labels, notes = signature.labels(metadata, source.format) if signature else ({}, [])
        if own_labels := labels.pop(metadata.output_name, None):
            metadata = dataclasses.replace(metadata, hints=[*metadata.hints, (CONFIG, {"labels": own_labels})])
        prepared = assemble(name, source, metadata, entry / MODEL_FILE, settings)
        if not prepared.words and (unknown := prepared.thresholds.unknown_name(prepared.labels)):
            # The versions that share a settings file need not have the same classes.
            if merged["min_score"] != shared.min_score:
                raise UserError(f"{unknown}; correct the name, or remove it")
            notes = [*notes, f"{unknown}, so that threshold has no effect on this version"]
        if own.default_version and source.settings_path != source.shared_settings_path:
            place = "it belongs in the tripod.toml that lies beside a model's numbered folders"
            notes = [*notes, f"default_version has no effect in {source.settings_path}; {place}"]
    except UserError as error:
        raise type(error)(f"{name}: {error}") from error
    return dataclasses.replace(prepared, lease=lease, other_labels=labels, notes=[*prepared.notes, *notes])


async def _import_in_child(source: Source, options: ImportOptions, folder: Path) -> ModelMetadata:
    try:
        return await run_once(_IMPORTER, lambda importer: importer.run(source, options, folder))
    except (ChildLost, Bug) as error:
        raise UserError(f"importing {source.path} failed: {error}. Export the model again, as ONNX") from error


def assemble(
    name: str, source: Source, metadata: ModelMetadata, onnx_path: Path | None, settings: Sequence[Mapping[str, Any]]
) -> Prepared:
    if metadata.unmatched and not any(key in given for given in settings for key in ("recipe", "resize")):
        raise UserError(f"{metadata.unmatched}; to serve it with a recipe that comes close, set `resize` or `recipe`")
    recipe = settle(metadata, settings)
    torch = None
    if source.format not in GRAPHS and not metadata.other_outputs and not position_in(metadata.output_name):
        torch = TorchSource(
            format=cast(Any, source.format),
            path=source.path,
            architecture=recipe.values.get("architecture"),
            features=metadata.feature_layer,
        )
    words = None
    if metadata.word_logits:
        (scale, bias), prompt = metadata.word_logits, recipe.values.get("prompt", DEFAULT_PROMPT)
        words = Words(folder=source.path, identity=str(onnx_path), prompt=prompt, scale=scale, bias=bias)
    elif "prompt" in recipe.values:
        raise UserError("prompt is for CLIP and SigLIP, and this model reads no words; remove the setting")
    model = Model(
        name=name,
        input=recipe.image_input(metadata),
        outputs=metadata.all_outputs,
        onnx_path=None if metadata.no_onnx else onnx_path,
        torch=torch,
        tflite_path=onnx_path.with_name(TFLITE_FILE) if onnx_path and metadata.tflite else None,
        fixed_batch=metadata.fixed_batch,
        torch_fixed_batch=metadata.torch_fixed_batch,
        weight_bytes=metadata.weight_bytes,
        activation_bytes_per_image=metadata.activation_bytes_per_image,
        quantised=metadata.quantised,
    )
    notes = _notes(recipe, metadata)
    if source.label_file and recipe.origins.get("labels") == source.label_file.name:
        read_text(source.label_file, notes)  # The importer has read it too, but could not note its encoding.
    labels = _words(recipe, notes) if words else _labels(recipe, metadata, notes)
    return Prepared(
        source=source,
        metadata=metadata,
        recipe=recipe,
        model=model,
        framing=recipe.framing(metadata),
        activation="none" if metadata.final_activation else recipe.values["activation"],
        label_offset=recipe.values["label_offset"],
        labels=labels,
        notes=notes,
        embedding=_embedding(recipe, metadata),
        words=words,
    )


def _embedding(recipe: Recipe, metadata: ModelMetadata) -> tuple[int, int] | None:
    wish, is_unlabelled = recipe.values.get("embedding"), "labels" not in recipe.values and metadata.outputs > 1
    is_plain = recipe.values["activation"] == "none" or (metadata.headless and recipe.origins["activation"] == "guess")
    if metadata.word_logits or (wish is None and is_unlabelled and is_plain and not metadata.final_activation):
        return 0, metadata.all_outputs if recipe.values.get(WITH_TOKENS) and metadata.pools_tokens else metadata.outputs
    return (metadata.all_outputs - metadata.feature_count, metadata.all_outputs) if metadata.feature_count else None


def _words(recipe: Recipe, notes: list[str]) -> list[str]:
    with blamed_on(setting := recipe.values.get("labels", [])):
        labels = in_order(read_names(setting, 0, notes))
    if recipe.values["label_offset"]:
        raise UserError("label_offset is for a model with classes of its own; remove the setting")
    if len(labels) > MOST_CLASSES:
        raise UserError(f"there are {len(labels)} labels, and words may be {MOST_CLASSES} at most; give fewer")
    return labels


def _labels(recipe: Recipe, metadata: ModelMetadata, notes: list[str]) -> list[str]:
    offset, outputs = recipe.values["label_offset"], metadata.outputs
    classes = outputs - offset
    if "labels" not in recipe.values:
        return [str(index) for index in range(classes)]
    setting, is_own = recipe.values["labels"], recipe.origins["labels"] != "settings"
    hinted = [values.get("labels") for _, values in metadata.hints if not is_own]
    own_lists = [own[offset:] for own in hinted if isinstance(own, list) and len(own) == outputs]
    with blamed_on(setting):
        labels = arrange(read_names(setting, classes, notes), own_lists, notes)
    if is_own and len(labels) == outputs:
        labels = labels[offset:]  # A model's own labels cover all its outputs.
    elif is_own and (len(labels), outputs) == (2, 1):
        notes.append(
            f"it has one output for its two classes, which was taken to be the score of the second, {labels[1]!r}; "
            f"a low score means {labels[0]!r}. If it is the other way round, set labels to the first alone"
        )
        labels = labels[1:]
    if len(labels) == classes:
        return [label or str(index) for index, label in enumerate(labels)]
    kind, remedy = UserError, "give one label for each output"
    if len(labels) == outputs - 1:
        kind, remedy = OffsetMissing, "if its first output is a background class, set label_offset = 1"
    elif (len(labels), outputs) == (2, 1):
        remedy = f"one output scores one class, usually the second, {labels[1]!r}; remove the other label"
    elif len(labels) == classes + 1:
        remedy = f"if the first label, {labels[0]!r}, is a heading or a background class, remove it"
    after = f" after label_offset = {offset}" if offset else ""
    raise kind(f"there are {len(labels)} labels but the model has {classes} outputs{after}; {remedy}")


def _notes(recipe: Recipe, metadata: ModelMetadata) -> list[str]:
    notes = [*metadata.notes, *recipe.notes(metadata)]
    if guessed := recipe.guessed():
        listing = ", ".join(f"{key} = {_shown(recipe.values[key])}" for key in guessed)
        notes.append(
            f"guessed {listing}. If the model was trained otherwise, say so in its settings file or with --recipe, "
            "or let `tripod eval --find-recipe` find out"
        )
    if "labels" not in recipe.values and metadata.outputs in (1000, 1001):
        notes.append(f"it has {metadata.outputs} outputs and no labels; if they are ImageNet's, add --labels imagenet")
    own = next((values for origin, values in metadata.hints if origin == "graph" and "range" in values), {})
    if own and "mean" not in own and recipe.origins["mean"] == "settings" and not recipe.gives(own["range"]):
        notes.append(
            f"the graph seems to want plain pixels of {list(own['range'])}, but the settings scale them otherwise; "
            "if it normalises them itself, remove range, mean, std and recipe"
        )
    if metadata.tflite:
        notes.append(
            f"it could not be converted to ONNX, so it runs on the cpu alone, through LiteRT: {metadata.no_onnx}"
        )
    elif metadata.no_onnx:
        notes.append(
            f"it could not be exported to ONNX, so it runs through torch and not on OpenCL: {metadata.no_onnx}"
        )
    return notes


def _shown(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value
