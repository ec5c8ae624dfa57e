"""Keeps Python's garbage collector from slowing down the start of a process."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """Collect garbage seldom, while a large library is imported.

    Importing torch or TensorFlow makes many lasting objects, and walking them takes about a quarter of the time.
    """
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
