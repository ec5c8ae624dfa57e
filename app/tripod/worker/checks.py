"""Loads a model on a device, and checks its answers there. Runs in the worker."""

import math
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from tripod.worker.messages import Loaded, LoadRequest, Tuning
from tripod_backends import Adapter, Device, Model, OutOfMemory, RestartRequired, Scores, Session, UnsupportedModel
from tripod_backends.toolkit import relative_difference, tolerance

_SAMPLES = 2
# A CPU's time grows in step with the batch, so small ones tell as much. Its threads may take an image each, but for
# any number of threads, one of these sizes has two images run together.
_CPU_BATCHES = (2, 4)


def load_checked(adapter: Adapter, load_request: LoadRequest) -> tuple[Session, Loaded]:
    if load_request.model.tflite_path and adapter.device.backend != "cpu":
        raise UnsupportedModel(
            f"{load_request.model.name} could not be converted to ONNX, and so runs only on cpu; use that"
        )
    session, loaded = _load_with_features(adapter, load_request)
    if load_request.device_framing is None or load_request.decode == "auto":
        return session, loaded
    from tripod.worker import jpegs  # Other workers need no Pillow.

    try:
        return session, jpegs.checked(session, loaded, load_request.device_framing)
    except BaseException:
        session.close()
        raise


def load_challenger(
    adapter: Adapter, load_request: LoadRequest, incumbent: Session, loaded: Loaded
) -> tuple[Session, Loaded]:
    """Load another variant of a loaded model, and prove that it can take the place of the `incumbent`."""
    session = adapter.load(load_request.model)
    try:
        if session.max_batch < loaded.max_batch:
            raise OutOfMemory(f"only batches of {session.max_batch} fit beside the engine that is in use")
        # The incumbent is answering meanwhile, so the time that these checks take means nothing.
        found = _check(session, replace(load_request, longest_seconds=math.inf), adapter.device)
        if (difference := loaded.difference(found.sample)) > loaded.tolerance:
            raise UnsupportedModel(f"its scores differ from those of {loaded.engine} by {difference:.2g} of their size")
    except BaseException:
        session.close()
        raise
    return session, replace(
        loaded,
        engine=session.engine,
        in_flight=session.in_flight,
        notes=(*session.notes, *(note for note in loaded.notes if note not in incumbent.notes)),
        sample=found.sample[:, : loaded.sample.shape[1]],
    )


def _load_with_features(adapter: Adapter, load_request: LoadRequest) -> tuple[Session, Loaded]:
    """Loads a model in a form that gives its embedding, if this adapter can run such a form.

    The last resort gives only scores: a torch module that cannot be hooked, or the bare graph for an outside adapter.
    """
    model, source = load_request.model, load_request.model.torch
    if not load_request.features or (adapter.extracts_features and (not source or source.features)):
        return _load_at_precision(adapter, load_request)
    try:
        return _load_at_precision(adapter, replace(load_request, model=replace(model, torch=None)))
    except UnsupportedModel as error:
        refusal = error
    try:
        own = replace(
            model,
            onnx_path=None if adapter.extracts_features else _bare_graph(model),
            torch=source and replace(source, features=None),
            outputs=model.outputs - load_request.features,
        )
        embedding = (
            load_request.embedding if load_request.embedding and load_request.embedding[1] <= own.outputs else None
        )
        session, loaded = _load_at_precision(adapter, replace(load_request, model=own, embedding=embedding))
    except (UnsupportedModel, OSError):
        raise refusal from None
    embeds = loaded.embeds and embedding is not None
    form = "the model's own module" if adapter.extracts_features else "without its features"
    note = f"runs {form}, because {str(refusal).partition('; ')[0]}" + "; it gives no embedding" * (not embeds)
    return session, replace(loaded, embeds=embeds, notes=(*loaded.notes, note))


def _bare_graph(model: Model) -> Path:
    from tripod.models.importers.features import without  # Other workers need no ONNX Runtime.

    assert model.onnx_path
    return without(model.onnx_path)


def _load_at_precision(adapter: Adapter, load_request: LoadRequest) -> tuple[Session, Loaded]:
    model = load_request.model
    if model.precision == "fp32":
        session, loaded = _load(adapter, load_request)
        if (fastest := adapter.precisions()[0]) != "fp32" and not model.quantised and model.engine == "auto":
            loaded = replace(
                loaded, notes=(*loaded.notes, f"--precision fast would run {fastest}, which is faster here")
            )
        return session, loaded
    plain = replace(load_request, model=replace(model, precision="fp32"))
    try:
        return _load_reduced(adapter, load_request, plain)
    except UnsupportedModel as error:
        if model.precision != "fast" and not load_request.fp32_if_lacking:
            raise
        session, loaded = _load(adapter, plain)
        return session, replace(loaded, notes=(*loaded.notes, f"runs fp32, because {str(error).partition('; ')[0]}"))


def _load_reduced(adapter: Adapter, load_request: LoadRequest, plain: LoadRequest) -> tuple[Session, Loaded]:
    """Loads a model below fp32, and checks its answer against fp32.

    Only one of the two sessions is open at a time, so the check needs no extra memory.
    """
    device_id, offered = adapter.device.id, adapter.precisions()
    precision = offered[0] if load_request.model.precision == "fast" else load_request.model.precision
    if precision not in offered or precision == "fp32":
        raise UnsupportedModel(f"{device_id} offers only {', '.join(offered)}; choose one with --precision, or fast")
    if load_request.model.quantised:
        raise UnsupportedModel(f"{load_request.model.name} is quantised already; leave --precision out")
    # What is known at this precision has been held against fp32 already.
    expected = (
        load_request.known
        if load_request.known and load_request.known.precision == precision
        else _reference(adapter, plain)
    )
    session, loaded = _load(adapter, replace(load_request, model=replace(load_request.model, precision=precision)))
    start = (
        load_request.embedding[0]
        if load_request.embedding and load_request.embedding[0] >= (load_request.scores or 1)
        else None
    )
    difference = expected.difference(loaded.sample)
    if difference <= loaded.tolerance and (expected.embeds or start is None):
        return session, loaded
    # Where the operator leaves the choice to Tripod, fp32 keeps the embedding.
    is_named = load_request.model.precision == precision and not load_request.fp32_if_lacking
    if is_named and start and expected.difference(loaded.sample[:, :start]) <= loaded.tolerance:
        note = f"gives no embedding, because {precision} spoils it; use --precision fp32 for embeddings"
        return session, replace(loaded, sample=loaded.sample[:, :start], embeds=False, notes=(*loaded.notes, note))
    session.close()
    raise UnsupportedModel(
        f"{load_request.model.name} at {precision} differs from fp32 by {difference:.0%} on {device_id}; "
        "use --precision fp32"
    )


def _reference(adapter: Adapter, plain: LoadRequest) -> Loaded:
    memo = plain.model.memo
    try:
        session, loaded = _load(
            adapter,
            replace(plain, model=replace(plain.model, max_batch=1, variant=None, memo=replace(memo, short_lived=True))),
        )
    except RestartRequired as error:
        raise RestartRequired(str(error), replace(error.memo, short_lived=memo.short_lived)) from error
    session.close()
    return loaded


def _load(adapter: Adapter, load_request: LoadRequest) -> tuple[Session, Loaded]:
    session = adapter.load(load_request.model)
    try:
        return session, _recognised(session, load_request) or _check(session, load_request, adapter.device)
    except BaseException:
        session.close()
        raise


def _recognised(session: Session, load_request: LoadRequest) -> Loaded | None:
    """Returns the earlier record of a model that is loaded again as it was, or None if it needs every check.

    With the same engine, the same precision and no larger batches, one known answer is check enough.
    """
    known, model = load_request.known, load_request.model
    if not known or (known.engine, known.precision) != (session.engine, _precision(session, model)):
        return None
    size = _within(load_request.longest_seconds, known.seconds_per_image, min(session.max_batch, model.max_batch))
    if size > known.max_batch or not still_right(session, model, known):
        return None
    notes = _notes(session, model, size)
    memo = session.memo or model.memo
    return replace(known, max_batch=size, in_flight=session.in_flight, notes=notes, memo=memo, tuning=Tuning())


def _precision(session: Session, model: Model) -> str:
    return "int8" if model.quantised else session.precision


def _notes(session: Session, model: Model, size: int) -> tuple[str, ...]:
    notes = list(session.notes)
    if model.engine not in ("auto", session.engine):
        notes.append(f"--engine {model.engine} is for cuda and cpu, and has no effect here")
    if size < min(session.max_batch, model.max_batch):
        notes.append(f"max_batch is {size}, so that a batch takes at most a third of --batch-timeout")
    return tuple(notes)


def _check(session: Session, load_request: LoadRequest, device: Device) -> Loaded:
    model = load_request.model
    allowed = tolerance(session.precision, model.input.dtype, quantised=model.quantised)
    images = model.input.sample(_SAMPLES)
    singles, single_seconds = zip(*(_timed(session, images[i : i + 1]) for i in range(_SAMPLES)), strict=True)
    sample = np.concatenate(singles)
    where = f"{model.name} on {device.id}"
    if sample.shape != (_SAMPLES, model.outputs) or not np.isfinite(sample).all():
        raise UnsupportedModel(f"{where} gives no finite scores; check its weights, and its range, mean and std")
    if relative_difference(session.run(images[:1]), sample[:1]) > allowed:
        raise UnsupportedModel(f"{where} answers one image differently each time; call eval() and export it again")

    max_batch = min(session.max_batch, model.max_batch)
    seconds_per_image = min(single_seconds)
    size = _within(load_request.longest_seconds, seconds_per_image, max_batch)
    if size > 1:
        for count in sorted({min(each, max_batch) for each in _CPU_BATCHES}) if device.kind == "cpu" else [size]:
            picks = np.arange(count) % _SAMPLES
            together, seconds = _timed(session, images[picks])
            if (
                max(relative_difference(together[:, :n], sample[picks, :n]) for n in (load_request.scores, None))
                > allowed
            ):
                raise UnsupportedModel(
                    f"{where} lets the images of a batch change each other's scores; call eval() and export it "
                    "again, or serve it with --max-batch 1"
                )
            seconds_per_image = seconds / count
        size = _within(load_request.longest_seconds, seconds_per_image, max_batch)
    if min(single_seconds) > 3 * load_request.longest_seconds:
        raise UnsupportedModel(f"{where} takes {min(single_seconds):.2g} s for one image; raise --batch-timeout")
    return Loaded(
        engine=session.engine,
        precision=_precision(session, model),
        max_batch=size,
        in_flight=session.in_flight,
        notes=_notes(session, model, size),
        seconds_per_image=seconds_per_image,
        sample=sample,
        tolerance=allowed,
        memo=session.memo or model.memo,
        scores=load_request.scores,
    )


def _within(seconds: float, seconds_per_image: float, most: int) -> int:
    return max(1, int(min(most, seconds / max(seconds_per_image, 1e-9))))


def _timed(session: Session, batch: np.ndarray) -> tuple[Scores, float]:
    started = time.perf_counter()
    scores = session.run(batch)
    return scores, time.perf_counter() - started


def still_right(session: Session, model: Model, loaded: Loaded) -> bool:
    return loaded.difference(session.run(model.input.sample(_SAMPLES)[:1]), [0]) <= loaded.tolerance
