"""`tripod serve`."""

from typing import Annotated, Any

import typer

from tripod import loop
from tripod.cli.options import settings_from, with_settings
from tripod.config import KEYS
from tripod.processes.garbage import rare_collections


@with_settings(*(key for key in KEYS if key != "model"))
def serve(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="Files, folders or hub ids, each optionally NAME=SOURCE."),
    ] = None,
    **flags: Any,
) -> None:
    """Serve models over HTTP, and gRPC if asked; microsoft/resnet-50 if none is named.

    \b
    Examples:
      tripod serve
      tripod serve birds.onnx --labels birds.txt --device cuda --fallback cpu
      tripod serve models/ --watch --grpc-port 8001 --host 0.0.0.0 --api-key-file key.txt
    """
    settings = settings_from(flags, model=models)
    with rare_collections():
        from tripod.server import main_process

    raise typer.Exit(loop.run(main_process.serve(settings)))
