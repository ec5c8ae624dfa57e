"""The `tripod` command."""

import gc
import io
import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.metadata import version
from typing import Annotated

import typer

from tripod.cli.options import ByTopic
from tripod.errors import RequestError, UserError
from tripod.processes import system
from tripod.text import printable

# Each command, in the order of `--help`, and the name of its module in this package and of its function there.
_COMMANDS = {
    "serve": "serve",
    "classify": "classify",
    "embed": "embed",
    "teach": "teach",
    "inspect": "inspect",
    "devices": "devices",
    "doctor": "doctor",
    "eval": "evaluate",
    "compare": "compare",
    "promote": "promote",
    "quantize": "quantize",
    "tune": "tune",
    "bench": "bench",
    "key": "key",
    "cache": "cache",
}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tripod {version('tripod-server')}")
        raise typer.Exit


def _tripod(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Serve image classifiers on CUDA, OpenCL or the CPU. To begin, run: tripod serve"""


def create_app(commands: Iterable[str] = _COMMANDS) -> typer.Typer:
    """Import these commands, and return the application that has them."""
    app = typer.Typer(callback=_tripod, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    for command in commands:
        name = _COMMANDS[command]
        function = getattr(import_module(f"{__name__}.{name}"), name)
        app.command(command, cls=ByTopic if command == "serve" else None)(function)
    return app


def main() -> None:
    system.fill_standard_streams()
    system.raise_open_files_limit()
    system.reuse_buffers()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A label may not fit the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    # A command starts sooner without the others' imports. Help, completion and a misspelt name need them all.
    app = create_app([each for each in sys.argv[1:2] if each in _COMMANDS] or _COMMANDS)
    gc.freeze()
    gc.enable()  # `__main__` has turned it off for the imports.
    try:
        app()
    except (UserError, RequestError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
