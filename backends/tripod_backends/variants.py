"""The different ways in which one device can run one model, among which autotuning chooses."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tripod_backends.errors import UnsupportedModel
from tripod_backends.model import Model

SMALL_MODEL_BYTES = 1 << 20
"""A model with fewer weights waits for the decoders on any engine, so no slow build pays off."""


@dataclass(frozen=True, slots=True)
class Variant:
    """An engine with one choice of its options. `name` identifies the variant in notes and in the cache."""

    engine: str
    name: str
    slow_build: bool = False
    """Whether the first load is slow. Autotuning then does that load in a child process, to fill caches on disk."""


@dataclass(frozen=True, slots=True)
class Candidate:
    """A variant that autotuning may try, and the `Model` that makes its adapter load exactly that variant."""

    variant: Variant
    model: Model


def candidates(model: Model, variants: Iterable[Variant]) -> tuple[Candidate, ...]:
    """Pair each variant with the model that asks for it."""
    return tuple(Candidate(each, replace(model, variant=each.name)) for each in variants)


def named(model: Model, variants: Sequence[Variant]) -> Variant:
    """Return the variant that `model.variant` asks for."""
    for variant in variants:
        if variant.name == model.variant:
            return variant
    raise UnsupportedModel(f"{model.variant} is not offered for {model.name} any more")
