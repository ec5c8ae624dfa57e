"""Computes the embeddings of many images, here or on a running server, and writes and resumes them."""

from collections.abc import Iterable
from pathlib import Path

from tripod.config import Settings
from tripod.errors import UserError
from tripod.inference.output_options import OutputOptions
from tripod.jobs.inputs import Inputs
from tripod.jobs.layout import Format
from tripod.jobs.remote import Server
from tripod.jobs.run import Counts, Job, run
from tripod.jobs.shards import WHOLE, Shard


def embed_files(
    settings: Settings,
    names: Iterable[str],
    options: OutputOptions,
    *,
    output: Path | None = None,
    resume: bool = False,
    shard: Shard = WHOLE,
    server: Server | None = None,
) -> Counts:
    """Embed the named images and archives, with `options` that have `embed` set.

    The suffix of `output` chooses the format, and without `output` JSON lines go to standard output. An image that
    fails is logged and left out.
    """
    output_format = Format.of(output) if output else Format.JSONL
    if output_format not in (Format.NPZ, Format.PARQUET, Format.JSONL):
        raise UserError(f"-o is {output}; give a file whose name ends in .npz, .parquet or .jsonl")
    job = Job(
        settings=settings,
        options=options,
        # An image that is listed twice gets two rows, so that the rows line up with the list.
        inputs=Inputs(names, shard, is_unique=resume, with_videos=options.sampling.has_frames),
        output=output,
        output_format=output_format,
        resume=resume,
        server=server,
    )
    return run(job)
