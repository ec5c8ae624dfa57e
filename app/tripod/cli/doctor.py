"""`tripod doctor`."""

import typer

from tripod.cli.output import print_table
from tripod.jobs.doctor import check_host


def doctor() -> None:
    """Run a real computation on every device, and explain what is wrong. The exit status is 1 if anything is."""
    rows = check_host()
    print_table(None, rows)
    raise typer.Exit(int(any(verdict == "problem" for verdict, *_ in rows)))
