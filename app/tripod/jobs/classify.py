"""Classifies many images, here or on a running server, and writes, resumes and sorts the results."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tripod.config import Settings
from tripod.errors import UserError
from tripod.evaluation.confusion import NONE_OF_THESE
from tripod.inference.methods import Results
from tripod.inference.output_options import OutputOptions
from tripod.jobs.archives import is_archive
from tripod.jobs.inputs import Inputs
from tripod.jobs.layout import Format
from tripod.jobs.name_list import NameList
from tripod.jobs.remote import Server
from tripod.jobs.run import Counts, Job, run
from tripod.jobs.shards import WHOLE, Shard
from tripod.jobs.sorting import Sorter


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary(Counts):
    """What a job did. `placed` and `in_other_folders` are the `Sorter`'s counts, or empty and 0 without sorting."""

    placed: Counter[str]
    in_other_folders: int


def classify_files(
    settings: Settings,
    names: Iterable[str],
    options: OutputOptions,
    *,
    output: Path | None = None,
    output_format: Format | None = None,
    resume: bool = False,
    shard: Shard = WHOLE,
    sort_into: Path | None = None,
    server: Server | None = None,
) -> Summary:
    """Classify the named images and archives, and write their results to `output` or else to standard output.

    Without `output_format`, the suffix of `output` chooses the format. A bad image gets an error as its result, and
    the job goes on.
    """
    output_format = output_format or Format.of(output) or Format.TABLE
    if output_format == Format.NPZ:
        raise UserError("an .npz file holds embeddings; run tripod embed, or give -o FILE.csv or FILE.parquet")
    sorter = Sorter(sort_into) if sort_into else None
    job = Job(
        settings=settings,
        options=options,
        inputs=Inputs(
            _sortable(names, options, sorter) if sorter else names,
            shard,
            is_unique=bool(output),
            with_videos=options.sampling.has_frames,
        ),
        output=output,
        output_format=output_format,
        resume=resume,
        server=server,
        before_writing=partial(_place, sorter) if sorter else None,
    )
    counts = run(job)
    return Summary(
        images=counts.images,
        failures=counts.failures,
        placed=sorter.counts if sorter else Counter(),
        in_other_folders=sorter.in_other_folders if sorter else 0,
    )


def _sortable(names: Iterable[str], options: OutputOptions, sorter: Sorter) -> NameList:
    """Return the names of the images that are not sorted already. Raises `UserError` if any cannot be sorted."""
    if options.sampling.has_frames and not options.sampling.combine:
        raise UserError("--sort-into needs one label for each file, and frames have one each; add --combine max")
    outside = NameList()
    for name in names:
        if name == "-" or not options.top_k:
            raise UserError("--sort-into needs files and their best labels; leave out - and --top-k 0")
        if is_archive(name):
            raise UserError(f"--sort-into links files, and {name} is an archive; unpack it first")
        if not Path(name).resolve().is_relative_to(sorter.root):
            outside.append(name)
    if not outside:
        raise UserError(f"all the images are inside {sorter.root}; sort them into another folder")
    return outside


def _place(sorter: Sorter, name: str, results: Results) -> None:
    if answers := [each["predictions"] for each in results if "predictions" in each]:
        sorter.place(Path(name), *(best[0]["label"] if best else NONE_OF_THESE for best in answers))
