"""`tripod classify`."""

import logging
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
from tripod.inference.output_options import OutputOptions, classes_from, regions_from, sampling_from, score_from
from tripod.jobs.classify import classify_files
from tripod.jobs.inputs import named_files
from tripod.jobs.layout import Format
from tripod.jobs.shards import Shard

log = logging.getLogger(__name__)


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
    tiles: TilesFlag = None,
    frames: FramesFlag = None,
    every: EveryFlag = None,
    combine: CombineFlag = None,
    output_format: Annotated[
        Format | None,
        typer.Option(
            "--format",
            metavar="table|json|jsonl|csv|parquet",
            help="How to write the results. Without it, as -o ends, or a table.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format json.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="A new file for them.")] = None,
    resume: ResumeFlag = False,
    shard: ShardFlag = None,
    sort_into: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Link or copy each image into a folder named by its label.")
    ] = None,
    server: ServerFlag = None,
    version: VersionFlag = None,
    ca_file: CaFileFlag = None,
    **flags: Any,
) -> None:
    """Classify images. A bad file is reported, the rest go on, and the exit status is then 1.

    \b
    Examples:
      tripod classify cat.jpg
      tripod classify photos/ --model birds.onnx -o birds.csv --resume --sort-into sorted/
      tripod classify shards/*.tar --model birds.onnx --shard 0/4 -o part-0.parquet
      tripod classify clips/ --every 1 --tiles auto --combine max
      tripod classify cat.jpg --model google/siglip-base-patch16-224 --classes cat,dog,fox
      find . -name '*.png' | tripod classify --from-list - --server http://gpu-host:8000
    """
    settings = settings_from(flags, model=[model] if model and not server else None)
    options = OutputOptions(
        top_k=top_k,
        classes=classes_from(classes or None),
        min_score=score_from(min_score),
        regions=regions_from(region or None, settings.max_images),
        sampling=sampling_from(tiles, frames, every, combine),
    )
    done = classify_files(
        settings,
        named_files(images, from_list, with_videos=options.sampling.has_frames),
        options,
        output=output,
        output_format=Format.JSON if as_json else output_format,
        resume=resume,
        shard=Shard.parse(shard),
        sort_into=sort_into,
        server=server_from(server, model, version, ca_file, flags),
    )
    if done.placed:
        log.info("In %s: %s", sort_into, ", ".join(f"{count} {how}" for how, count in done.placed.items()))
    if done.in_other_folders:
        log.warning(
            "%d images are now in the folders of two labels, since nothing is removed; to have each in one, sort into "
            "a new folder",
            done.in_other_folders,
        )
    exit_after(done)
