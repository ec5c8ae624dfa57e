"""`tripod promote`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tripod.cli.options import DEVICE_FLAGS, MODEL_FLAGS, JsonFlag, settings_from, with_settings
from tripod.cli.output import print_json
from tripod.jobs.promote import promote_version
from tripod.text import printable


@with_settings(*DEVICE_FLAGS, *MODEL_FLAGS)
def promote(
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="A model's folder, with a subfolder for each version.")
    ],
    version: Annotated[str, typer.Argument(metavar="VERSION", help="The version's number. An older one rolls back.")],
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Check that a version of a model loads, and make it the default until another is promoted.

    \b
    Example:
      tripod promote models/birds 2
    """
    report = promote_version(settings_from(flags), folder, version)
    if as_json:
        print_json(report)
        return
    before = f", in place of version {report['previous']}" if report["previous"] not in (None, version) else ""
    print(printable(f"Version {version} is the default of {report['model']}{before}."))
    print(printable(f"This is written in {report['written']}."))
    print("A server that runs with --watch follows now. Any other follows at its next SIGHUP or restart.")
