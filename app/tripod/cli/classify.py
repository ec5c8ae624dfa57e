"""`tripod classify`."""

import sys
from collections.abc import AsyncIterator, Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tripod import loop
from tripod.api import reports
from tripod.cli.options import DEVICE_FLAGS, MODEL_FLAGS, settings_from, with_settings
from tripod.cli.writers import WRITERS, Heading
from tripod.config import Settings
from tripod.devices.catalogue import only_entry
from tripod.errors import RequestError, UserError
from tripod.images import files
from tripod.inference.service import Service
from tripod.inference.stream import Image, classify_all, in_order
from tripod.progress import progress_bar

Results = AsyncIterator[tuple[Heading, dict[str, Any]]]


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    JSONL = "jsonl"
    CSV = "csv"


@with_settings(
    *DEVICE_FLAGS,
    "fallback",
    *MODEL_FLAGS,
    "max_body",
    "max_pixels",
    "decode_memory",
    "request_timeout",
    "api_key",
    "api_key_file",
)
def classify(
    images: Annotated[
        list[str] | None, typer.Argument(metavar="IMAGE...", help="Files, folders, globs, or - for standard input.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="A file, folder or hub id; with --server, a model's name.")] = None,
    from_list: Annotated[
        str | None, typer.Option(metavar="FILE", help="A file with a path on each line, or - for standard input.")
    ] = None,
    top_k: Annotated[int, typer.Option(min=0, help="How many classes to give; 0 gives every score.")] = 5,
    output_format: Annotated[Format, typer.Option("--format", help="How to print the results.")] = Format.TABLE,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format json.")] = False,
    server: Annotated[str | None, typer.Option(metavar="URL", help="Use a running Tripod.")] = None,
    **flags: Any,
) -> None:
    """Classify images. A bad file is reported, the rest go on, and the exit status is then 1.

    \b
    Examples:
      tripod classify cat.jpg
      tripod classify photos/ --model birds.onnx --format csv > birds.csv
      find . -name '*.png' | tripod classify --from-list - --server http://gpu-host:8000
    """
    settings = settings_from(flags, model=[model] if model and not server else None)
    names = [name for argument in images or () for name in files.expand(argument)]
    if from_list == "-" and "-" in names:
        raise UserError("standard input cannot hold both an image and the list; give one of them as a file")
    names += files.listed(from_list) if from_list else []
    if not names:
        raise UserError("there is no image to classify; name files or a folder that holds some, or use --from-list")
    if server:
        server_flags = *MODEL_FLAGS, "precision", "engine", "memory_limit", "max_batch", "fallback"
        if local := [key for key in server_flags if flags[key]]:
            raise UserError(f"--{local[0].replace('_', '-')} has no effect with --server; give it to tripod serve")
        query = {"model": model, "top_k": top_k, "device": ",".join(flags["device"] or ()) or None}
        results = _remote(settings, server, query, names)
    else:
        results = _local(settings, top_k, names)
    raise typer.Exit(loop.run(_write(results, names, Format.JSON if as_json else output_format)))


def _sources(names: list[str]) -> Iterator[Image]:
    return (sys.stdin.buffer.read() if name == "-" else Path(name) for name in names)


async def _local(settings: Settings, top_k: int, names: list[str]) -> Results:
    entry = only_entry(settings)
    async with Service(settings, [entry]) as front:
        model = front.pinned()
        async for result in classify_all(front, model, _sources(names), top_k):
            yield (
                {"model": model.name, "version": model.version},
                dict(reports.result(None, result, model.prepared.labels)),
            )


async def _remote(settings: Settings, url: str, query: dict[str, Any], names: list[str]) -> Results:
    from tripod.cli.remote import CONNECTIONS, Remote

    remote = Remote(url, settings.key(), query, settings.request_timeout)
    async for result in in_order(_sources(names), remote.classify, CONNECTIONS, settings.max_body):
        yield remote.heading, dict(reports.result(None, result, ())) if isinstance(result, RequestError) else result


async def _write(results: Results, names: list[str], output_format: Format) -> int:
    # The first result comes before the bar and the heading, since loading has progress and errors of its own.
    model, result = await anext(results)
    writer, failures = WRITERS[output_format](), 0
    with progress_bar("Classifying", len(names)) as advance:
        for done, name in enumerate(names):
            if done:
                model, result = await anext(results)
            result["name"] = None if name == "-" else name.encode(errors="replace").decode()
            failures += "error" in result
            writer.write(model, result)
            advance(done + 1, len(names))
    writer.finish()
    await anext(results, None)
    if failures:
        print(f"{failures} of {len(names)} images failed", file=sys.stderr)
    return min(failures, 1)
