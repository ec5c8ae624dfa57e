"""Classifies many images, here or on a running server, and writes, resumes and sorts the results."""

import asyncio
import logging
import sys
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, aclosing, contextmanager
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any

from tripod import loop
from tripod.api import reports
from tripod.config import Settings
from tripod.errors import UserError
from tripod.evaluation.confusion import NONE_OF_THESE
from tripod.inference.heads import caveats
from tripod.inference.output_options import OutputOptions
from tripod.inference.service import Service
from tripod.inference.stream import classify_all, head_for
from tripod.jobs.inputs import sources
from tripod.jobs.origin import Origin, fingerprint
from tripod.jobs.remote import Server, remote_results
from tripod.jobs.resume import Progress, cut, only_writer, progress_in
from tripod.jobs.sorting import Sorter
from tripod.jobs.writers import WRITERS, Heading, Table
from tripod.progress import progress_bar
from tripod.supervisor.catalogue import only_entry

log = logging.getLogger(__name__)

Results = AsyncGenerator[tuple[Heading, list[dict[str, Any]]]]
"""Yields for each image the heading that names its model, and its one result or those of its regions."""


class Format(StrEnum):
    """How the results are written."""

    TABLE = "table"
    JSON = "json"
    JSONL = "jsonl"
    CSV = "csv"


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary:
    """What a job did. `failures` includes those of the earlier run that it resumed.

    `placed` and `in_other_folders` are the `Sorter`'s counts, and are empty and 0 if nothing was sorted.
    """

    images: int
    failures: int
    placed: Counter[str]
    in_other_folders: int


def classify_files(
    settings: Settings,
    names: list[str],
    options: OutputOptions,
    *,
    output: Path | None = None,
    output_format: Format | None = None,
    resume: bool = False,
    sort_into: Path | None = None,
    server: Server | None = None,
) -> Summary:
    """Classify the named images, and write their results to `output` or else to standard output.

    Without `output_format`, the suffix of `output` chooses the format. A bad image gets an error as its result, and
    the job goes on.
    """
    sorter = Sorter(sort_into) if sort_into else None
    if sorter:
        if not options.top_k or "-" in names:
            raise UserError("--sort-into needs files and their best labels; leave out - and --top-k 0")
        if not (names := [name for name in names if not Path(name).resolve().is_relative_to(sorter.root)]):
            raise UserError(f"all the images are inside {sort_into}; sort them into another folder")
    if output:
        names = [*dict.fromkeys(names)]
    ending = output.suffix.lower().lstrip(".") if output else ""
    chosen = output_format or Format(ending if ending in WRITERS else "table")
    is_resumable = bool(output) and chosen in (Format.CSV, Format.JSONL)
    with only_writer(output):
        progress = _progress(output, names, chosen, options, resume=resume)
        if server:
            version = server.version or (progress.origin and progress.origin.version) or None
            results = remote_results(settings, replace(server, version=version), options, sources(progress.left))
        else:
            results = _local(settings, options, progress.left, has_origin=is_resumable)
        if progress.origin:
            results = _of_one_model(results, progress.origin, output)
        failures, writing = progress.failures, partial(_writing, output, chosen, options, progress)
        if progress.left:
            failures += loop.run(_write(results, progress.left, writing, sorter))
    return Summary(
        images=len(names),
        failures=failures,
        placed=sorter.counts if sorter else Counter(),
        in_other_folders=sorter.in_other_folders if sorter else 0,
    )


def _progress(
    output: Path | None, names: list[str], chosen: Format, options: OutputOptions, *, resume: bool
) -> Progress:
    """Find which images `output` has results for already. Raises `UserError` if the job may not write to it."""
    if resume and (not output or chosen not in (Format.CSV, Format.JSONL) or "-" in names):
        raise UserError("--resume carries on with a file of results for named images; add -o FILE.csv or FILE.jsonl")
    try:
        if not (output and output.is_file() and output.stat().st_size):
            return Progress(names)
        if not resume:
            raise UserError(f"{output} exists; add --resume to carry on with it, or remove it")
        found = progress_in(output, names, is_csv=chosen == Format.CSV, has_regions=bool(options.regions))
    except OSError as error:
        raise UserError(f"cannot read {output}: {error.strerror}; check its permissions") from error
    log.info("%s has %d of the %d images already", output, len(names) - len(found.left), len(names))
    if found.end and not found.origin:
        log.warning("%s does not say which model its rows are from; make sure that it is still the same one", output)
    return found


@contextmanager
def _writing(output: Path | None, chosen: Format, options: OutputOptions, progress: Progress) -> Iterator[Table]:
    """Yield the writer of the chosen format, on standard output or after the finished rows of `output`."""
    writer = partial(WRITERS[chosen], has_regions=bool(options.regions), is_new=not progress.end)
    if output is None:
        yield writer(sys.stdout)
        return
    try:
        cut(output, progress)
        with output.open("a", buffering=1, encoding="utf-8", newline="") as file:
            yield writer(file, has_origin=progress.can_hold_origin)
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}; mend that, and carry on with --resume") from error


async def _local(settings: Settings, options: OutputOptions, names: Sequence[str], *, has_origin: bool) -> Results:
    """Classify the images in this process. With `has_origin`, the heading includes the model's fingerprint."""
    async with Service(settings, [only_entry(settings)]) as front:
        model = front.pinned()
        head = await head_for(front, model, options)
        heading: Heading = {"model": model.name, "version": model.version}
        if has_origin:
            heading["fingerprint"] = await asyncio.to_thread(fingerprint, model.prepared, options.classes)
        for warning in caveats(model, options):
            heading["warnings"] = [*heading.get("warnings", ()), warning]
            log.warning("%s", warning)
        async for results in classify_all(front, model, sources(names), head, regions=options.regions):
            yield heading, reports.parts(None, results, head.labels, options)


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
    """Write and sort each image's results, and return how many images failed.

    An image is sorted before its rows are written, so a row in the file shows that both steps are done.
    """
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
