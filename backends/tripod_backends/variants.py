"""The different ways in which one device can run one model. Private to the built-in adapters."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Variant:
    """An engine with one choice of its options. `name` identifies the variant, in notes and in the cache."""

    engine: str
    name: str
    slow_build: bool = False
    """The first load is slow, so autotuning does that load in a child process, which fills the caches on disk."""
