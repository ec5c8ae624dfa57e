"""`tripod classify`."""

import asyncio
import logging
import sys
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, aclosing, contextmanager
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from tripod import loop
from tripod.api import reports
from tripod.cli.images import FLAGS, FromList, ImagesArgument, RegionFlag, named_images, sources
from tripod.cli.options import MODEL_FLAGS, settings_from, with_settings
from tripod.cli.origin import Origin, fingerprint
from tripod.cli.resume import Progress, cut, only_writer, progress_in
from tripod.cli.sorting import Sorter
from tripod.cli.writers import WRITERS, Heading, Table
from tripod.config import Settings
from tripod.devices.catalogue import only_entry
from tripod.errors import RequestError, UserError
from tripod.evaluation.confusion import NONE_OF_THESE
from tripod.inference.heads import caveats
from tripod.inference.question import Question, classes_from, regions_from, score_from
from tripod.inference.service import Service
from tripod.inference.stream import classify_all, head_for, in_order
from tripod.progress import progress_bar

log = logging.getLogger(__name__)

Results = AsyncGenerator[tuple[Heading, list[dict[str, Any]]]]
"""For each image, its model, and the results of its regions or its one result."""


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    JSONL = "jsonl"
    CSV = "csv"


@with_settings(*FLAGS, "api_key", "api_key_file")
def classify(
    images: ImagesArgument = None,
    model: Annotated[str | None, typer.Option(help="A file, folder or hub id; with --server, a model's name.")] = None,
    from_list: FromList = None,
    top_k: Annotated[int, typer.Option(min=0, help="How many classes to give; 0 gives every score.")] = 5,
    classes: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="For CLIP and SigLIP, words to choose among; otherwise, the labels to keep."),
    ] = None,
    min_score: Annotated[float | None, typer.Option(help="Drop predictions below this.")] = None,
    region: RegionFlag = None,
    output_format: Annotated[
        Format | None, typer.Option("--format", help="How to write the results. Without it, as -o ends, or a table.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format json.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="A new file for them.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Carry on with a .csv or .jsonl file.")] = False,
    sort_into: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Link or copy each image into a folder named by its label.")
    ] = None,
    server: Annotated[str | None, typer.Option(metavar="URL", help="Use a running Tripod.")] = None,
    **flags: Any,
) -> None:
    """Classify images. A bad file is reported, the rest go on, and the exit status is then 1.

    \b
    Examples:
      tripod classify cat.jpg
      tripod classify photos/ --model birds.onnx -o birds.csv --resume --sort-into sorted/
      tripod classify cat.jpg --model google/siglip-base-patch16-224 --classes cat,dog,fox
      find . -name '*.png' | tripod classify --from-list - --server http://gpu-host:8000
    """
    settings = settings_from(flags, model=[model] if model and not server else None)
    question = Question(
        top_k=top_k,
        classes=classes_from(classes or None),
        min_score=score_from(min_score),
        regions=regions_from(region or None, settings.max_images),
    )
    names, sorter = named_images(images, from_list), Sorter(sort_into) if sort_into else None
    if sorter:
        if not top_k or "-" in names:
            raise UserError("--sort-into needs files and their best labels; leave out - and --top-k 0")
        if not (names := [name for name in names if not Path(name).resolve().is_relative_to(sorter.root)]):
            raise UserError(f"all the images are inside {sort_into}; sort them into another folder")
    if output:
        names = [*dict.fromkeys(names)]
    ending = output.suffix.lower().lstrip(".") if output else ""
    chosen = Format.JSON if as_json else output_format or Format(ending if ending in WRITERS else "table")
    server_flags = *MODEL_FLAGS, "precision", "engine", "memory_limit", "max_batch", "fallback"
    if server and (local := [key for key in server_flags if flags[key]]):
        raise UserError(f"--{local[0].replace('_', '-')} has no effect with --server; give it to tripod serve")
    is_resumable = bool(output) and chosen in (Format.CSV, Format.JSONL)
    with only_writer(output):
        progress = _progress(output, names, chosen, question, resume=resume)
        if server:
            query = {"model": model, "device": ",".join(flags["device"] or ()) or None}
            query["version"] = (progress.origin and progress.origin.version) or None
            results = _remote(settings, server, query, question, progress.left)
        else:
            results = _local(settings, question, progress.left, has_origin=is_resumable)
        if progress.origin:
            results = _of_one_model(results, progress.origin, output)
        failures, writing = progress.failures, partial(_writing, output, chosen, question, progress)
        if progress.left:
            failures += loop.run(_write(results, progress.left, writing, sorter))
    if sorter and sorter.counts:
        log.info("In %s: %s", sort_into, ", ".join(f"{count} {how}" for how, count in sorter.counts.items()))
    if sorter and sorter.in_other_folders:
        log.warning(
            "%d images are now in the folders of two labels, since nothing is removed; to have each in one, sort into "
            "a new folder",
            sorter.in_other_folders,
        )
    if failures:
        print(f"{failures} of {len(names)} images failed", file=sys.stderr)
    raise typer.Exit(min(failures, 1))


def _progress(output: Path | None, names: list[str], chosen: Format, question: Question, *, resume: bool) -> Progress:
    if resume and (not output or chosen not in (Format.CSV, Format.JSONL) or "-" in names):
        raise UserError("--resume carries on with a file of results for named images; add -o FILE.csv or FILE.jsonl")
    try:
        if not (output and output.is_file() and output.stat().st_size):
            return Progress(names)
        if not resume:
            raise UserError(f"{output} exists; add --resume to carry on with it, or remove it")
        found = progress_in(output, names, is_csv=chosen == Format.CSV, has_regions=bool(question.regions))
    except OSError as error:
        raise UserError(f"cannot read {output}: {error.strerror}; check its permissions") from error
    log.info("%s has %d of the %d images already", output, len(names) - len(found.left), len(names))
    if found.end and not found.origin:
        log.warning("%s does not say which model its rows are from; make sure that it is still the same one", output)
    return found


@contextmanager
def _writing(output: Path | None, chosen: Format, question: Question, progress: Progress) -> Iterator[Table]:
    writer = partial(WRITERS[chosen], has_regions=bool(question.regions), is_new=not progress.end)
    if output is None:
        yield writer(sys.stdout)
        return
    try:
        cut(output, progress)
        with output.open("a", buffering=1, encoding="utf-8", newline="") as file:
            yield writer(file, has_origin=progress.can_hold_origin)
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}; mend that, and carry on with --resume") from error


async def _local(settings: Settings, question: Question, names: Sequence[str], *, has_origin: bool) -> Results:
    async with Service(settings, [only_entry(settings)]) as front:
        model = front.pinned()
        head = await head_for(front, model, question)
        heading: Heading = {"model": model.name, "version": model.version}
        if has_origin:
            heading["fingerprint"] = await asyncio.to_thread(fingerprint, model.prepared, question.classes)
        for warning in caveats(model, question):
            heading["warnings"] = [*heading.get("warnings", ()), warning]
            log.warning("%s", warning)
        async for results in classify_all(front, model, sources(names), head, regions=question.regions):
            yield heading, reports.parts(None, results, head.labels, question)


async def _remote(
    settings: Settings, url: str, query: dict[str, Any], question: Question, names: Sequence[str]
) -> Results:
    from tripod.cli.remote import CONNECTIONS, Remote

    async with Remote(url, settings.key(), query, question, settings.request_timeout) as remote:
        async for found in in_order(sources(names), remote.classify, CONNECTIONS, settings.max_body):
            if isinstance(found, RequestError):
                found = reports.parts(None, [found] * len(question.parts), (), question)
            yield remote.heading, found


async def _of_one_model(results: Results, earlier: Origin, output: Path | None) -> Results:
    """Passes results on only while they come from the model that wrote the file's earlier rows."""
    async with aclosing(results):
        async for heading, parts in results:
            if (origin := Origin.of(heading)) and (difference := origin.difference_from(earlier)):
                raise UserError(
                    f"{output} holds another model's rows: {difference}; "
                    "go back to that model, or start a new file with another -o"
                )
            yield heading, parts


async def _write(
    results: Results,
    names: Sequence[str],
    writing: Callable[[], AbstractContextManager[Table]],
    sorter: Sorter | None,
) -> int:
    """How many images failed. Each is sorted before it is written, so that a row shows that both are done."""
    failures = 0
    async with aclosing(results):
        # The first result comes before the bar and the heading, since loading has progress and errors of its own.
        model, parts = await anext(results)
        with writing() as writer, progress_bar("Classifying", len(names)) as advance:
            for done, name in enumerate(names):
                if done:
                    model, parts = await anext(results)
                failures += any("error" in each for each in parts)
                if sorter and (answers := [each["predictions"] for each in parts if "predictions" in each]):
                    sorter.place(Path(name), *(best[0]["label"] if best else NONE_OF_THESE for best in answers))
                for result in parts:
                    writer.write(model, {**result, "name": None if name == "-" else name})
                advance(done + 1, len(names))
            writer.finish()
    return failures
