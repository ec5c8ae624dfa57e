"""Finds adapters, built-in and third-party alike, through their entry points."""

from functools import cache
from importlib.metadata import EntryPoints, entry_points

from tripod_backends.errors import Unavailable, brief
from tripod_backends.seam import API_VERSION, Adapter

GROUP = "tripod.backends"


@cache
def _entries() -> EntryPoints:
    return entry_points(group=GROUP)


def backend_names() -> list[str]:
    """Returns the names of the installed backends, without importing any of them."""
    return sorted(_entries().names)


def adapter_class(backend: str) -> type[Adapter]:
    entries = _entries()
    if backend not in entries.names:
        raise Unavailable(f"there is no backend called {backend}; installed: {', '.join(backend_names())}")
    entry = entries[backend]
    try:
        found = entry.load()
    except Exception as error:
        raise Unavailable(f"{entry.value} failed to import: {brief(error)}; reinstall its package") from error
    if not (isinstance(found, type) and issubclass(found, Adapter)):
        raise Unavailable(f"{entry.value} is not a subclass of tripod_backends.Adapter; fix its entry point")
    version = getattr(found, "api_version", None)
    if version not in range(1, API_VERSION + 1):
        raise Unavailable(
            f"{entry.value} declares api_version {version} but this Tripod speaks {API_VERSION}; "
            "upgrade whichever of the two is older"
        )
    return found
