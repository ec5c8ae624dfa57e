"""`tripod cache`."""

from datetime import datetime
from typing import Annotated, Any

import typer

from tripod.cli.options import JsonFlag, settings_from, with_settings
from tripod.cli.output import print_json, print_table
from tripod.models import pruning
from tripod.text import printable
from tripod_backends.toolkit import cache_folder, size_text


@with_settings("cache_limit")
def cache(
    prune: Annotated[
        bool, typer.Option("--prune", help="Drop all that is not in use, or with --cache-limit, only down to that.")
    ] = False,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Show what the cache of imported models holds, and shrink it. It is safe while servers run.

    \b
    Example:
      tripod cache --prune --cache-limit 1GiB
    """
    limit_bytes = settings_from(flags).cache_limit
    dropped = pruning.prune(limit_bytes if flags["cache_limit"] else 0)[0] if prune else []
    items = pruning.items()[::-1]
    size_bytes, freed_bytes = (sum(item.size_bytes for item in each) for each in (items, dropped))
    used = [datetime.fromtimestamp(item.used_at).astimezone() for item in items]
    if as_json:
        entries = [
            {"source": item.source, "size_bytes": item.size_bytes, "used": at.isoformat(), "in_use": item.in_use}
            for item, at in zip(items, used, strict=True)
        ]
        sizes = {"size_bytes": size_bytes, "limit_bytes": limit_bytes, "freed_bytes": freed_bytes}
        print_json({"folder": str(cache_folder()), **sizes, "entries": entries})
        return
    rows = [
        (item.source, size_text(item.size_bytes), "in use" if item.in_use else f"{at:%Y-%m-%d %H:%M}")
        for item, at in zip(items, used, strict=True)
    ]
    if rows:
        print_table(("model", "size", "last used"), rows)
    freed = f"; {size_text(freed_bytes)} was freed" if prune else ""
    print(
        printable(f"{cache_folder()} holds {size_text(size_bytes)}, and its limit is {size_text(limit_bytes)}{freed}")
    )
