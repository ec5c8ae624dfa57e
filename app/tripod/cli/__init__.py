"""The `tripod` command."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from tripod.cli import (
    bench,
    cache,
    classify,
    compare,
    devices,
    doctor,
    embed,
    evaluate,
    inspect,
    promote,
    quantize,
    serve,
    teach,
    tune,
)
from tripod.cli.options import ByTopic
from tripod.errors import RequestError, UserError
from tripod.processes import system
from tripod.text import printable

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tripod {version('tripod-server')}")
        raise typer.Exit


@app.callback()
def _tripod(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Serve image classifiers on CUDA, OpenCL or the CPU. To begin, run: tripod serve"""


app.command(cls=ByTopic)(serve.serve)
app.command()(classify.classify)
app.command()(embed.embed)
app.command()(teach.teach)
app.command()(inspect.inspect)
app.command()(devices.devices)
app.command()(doctor.doctor)
app.command("eval")(evaluate.evaluate)
app.command()(compare.compare)
app.command()(promote.promote)
app.command()(quantize.quantize)
app.command()(tune.tune)
app.command()(bench.bench)
app.command()(cache.cache)


def main() -> None:
    system.fill_standard_streams()
    system.raise_open_files_limit()
    system.reuse_buffers()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A label may not fit the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (UserError, RequestError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
