"""`tripod embed`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tripod.cli.images import (
    FLAGS,
    CombineFlag,
    EveryFlag,
    FramesFlag,
    FromList,
    ImagesArgument,
    RegionFlag,
    ResumeFlag,
    ShardFlag,
    TilesFlag,
    exit_after,
)
from tripod.cli.options import settings_from, with_settings
from tripod.cli.remote import CaFileFlag, ServerFlag, VersionFlag, server_from
from tripod.inference.output_options import OutputOptions, regions_from, sampling_from
from tripod.jobs.embed import embed_files
from tripod.jobs.inputs import named_files
from tripod.jobs.shards import Shard


@with_settings(*FLAGS, "api_key", "api_key_file")
def embed(
    images: ImagesArgument = None,
    model: Annotated[
        str | None,
        typer.Option(help="A file, folder or hub id: a backbone or a classifier. With --server, a model's name."),
    ] = None,
    from_list: FromList = None,
    region: RegionFlag = None,
    tiles: TilesFlag = None,
    frames: FramesFlag = None,
    every: EveryFlag = None,
    combine: CombineFlag = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="An .npz file for numpy, or a .parquet or .jsonl file."),
    ] = None,
    resume: ResumeFlag = False,
    shard: ShardFlag = None,
    server: ServerFlag = None,
    version: VersionFlag = None,
    ca_file: CaFileFlag = None,
    **flags: Any,
) -> None:
    """Give each image a vector of unit length, as JSON lines or in a file. If one fails, the exit status is 1.

    \b
    Examples:
      tripod embed photos/ --model facebook/dinov2-small -o photos.npz
      tripod embed shards/ --server http://gpu-host:8000 -o vectors.parquet --resume
    """
    settings = settings_from(flags, model=[model] if model and not server else None)
    options = OutputOptions(
        embed=True,
        regions=regions_from(region or None, settings.max_images),
        sampling=sampling_from(tiles, frames, every, combine),
    )
    done = embed_files(
        settings,
        named_files(images, from_list, with_videos=options.sampling.has_frames),
        options,
        output=output,
        resume=resume,
        shard=Shard.parse(shard),
        server=server_from(server, model, version, ca_file, flags),
    )
    exit_after(done)
