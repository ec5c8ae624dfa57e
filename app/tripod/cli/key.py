"""`tripod key`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tripod import logs
from tripod.text import printable


def key(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The server's --access-file. It is created if need be.")],
    name: Annotated[str, typer.Argument(metavar="NAME", help="What logs will call the key.")],
    models: Annotated[
        list[str] | None,
        typer.Option("--model", metavar="NAME", help="A model that the key may use; repeat for more. Without it, all."),
    ] = None,
    control: Annotated[bool, typer.Option("--control", help="Let the key load and unload its models.")] = False,
) -> None:
    """Make an API key: print it, and add its hash to an access file.

    \b
    Example:
      tripod key keys.toml shop --model birds
    """
    from tripod.inference.keys import add_key

    logs.configure()
    print(add_key(file, name, models or None, control=control))
    note = f"Added {name} to {file}, which holds only its hash, so keep the key now. SIGHUP makes a server read it."
    print(printable(note), file=sys.stderr)
