"""The flags of the commands that can send their images to a running server."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tripod.cli.options import MODEL_FLAGS
from tripod.errors import UserError
from tripod.jobs.remote import Server

_SERVERS_OWN = (*MODEL_FLAGS, "precision", "engine", "memory_limit", "max_batch", "fallback")

ServerFlag = Annotated[str | None, typer.Option(metavar="URL", help="Use a running Tripod.")]
VersionFlag = Annotated[
    str | None, typer.Option("--version", metavar="N", help="With --server, the version of the model to ask for.")
]
CaFileFlag = Annotated[
    Path | None, typer.Option(metavar="FILE", help="With --server, a PEM file with a private CA's certificate.")
]


def server_from(
    url: str | None, model: str | None, version: str | None, ca_file: Path | None, flags: dict[str, Any]
) -> Server | None:
    """Return the server that a command's flags name, if any. Raises `UserError` for a flag that would do nothing."""
    if url is None:
        if version is not None or ca_file:
            raise UserError(f"--{'ca-file' if ca_file else 'version'} needs a running server; add --server URL")
        return None
    if local := [key for key in _SERVERS_OWN if flags.get(key)]:
        raise UserError(f"--{local[0].replace('_', '-')} has no effect with --server; give it to tripod serve")
    return Server(url=url, model=model, version=version, devices=flags["device"] or (), ca_file=ca_file)
