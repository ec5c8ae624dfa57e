"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LINE_SECONDS = 10


@contextmanager
def progress_bar(title: str, total: int | None) -> Iterator[Callable[[int, int | None], None]]:
    """Yields a function that takes how many are done, and of how many if that is known."""
    if not sys.stderr.isatty():
        last = time.monotonic()

        def line(done: int, total: int | None) -> None:
            nonlocal last
            if time.monotonic() - last > _LINE_SECONDS:
                print(f"{title}: {done}" + f" of {total}" * (total is not None), file=sys.stderr, flush=True)
                last = time.monotonic()

        yield line
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # rich would otherwise send results that are piped elsewhere to its own console.
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done, total: bar.update(task, completed=done, total=total)
