"""Identifies the model that computed a file of results, so that `--resume` never adds another model's rows to it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from tripod.errors import UserError
from tripod.inference.output_options import OutputOptions
from tripod.models.cache import digest
from tripod.models.external import external_files
from tripod.models.prepare import Prepared

ORIGIN_FIELDS = ("model", "version", "fingerprint")
# Files of results outlive releases, so this list must not change.
_SETTINGS = ("size", "resize", "crop_fraction", "channel_order", "range", "mean", "std", "activation", "output")


@dataclass(frozen=True, slots=True)
class Origin:
    """The model that computed a row of results.

    `fingerprint` is a hash of the model's files and settings. It is empty for a model on a server, which hides them.
    """

    model: str
    version: str
    fingerprint: str

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self | None:
        """Read the origin from a row or heading.

        Returns None if it names no model, as when an image failed before the server had answered.
        """
        return cls(*(str(fields.get(key, "")) for key in ORIGIN_FIELDS)) if fields.get("model") else None

    def difference_from(self, earlier: "Origin") -> str | None:
        """Say how this model differs from the earlier one. Returns None if it gives the same results."""
        same_title = (self.model, self.version) == (earlier.model, earlier.version)
        if self.fingerprint == earlier.fingerprint if self.fingerprint and earlier.fingerprint else same_title:
            return None
        if same_title:
            return f"the files, settings or classes of {self} have changed since, or the tiles and frames asked for"
        return f"they are from {earlier}, and the model is now {self}"

    def __str__(self) -> str:
        return f"{self.model} version {self.version}"


def fingerprint(prepared: Prepared, options: OutputOptions) -> str:
    """Return a short hash of what decides a model's results: its files, recipe and labels, and the options."""
    source = prepared.source
    try:
        files = [*map(digest, source.files() + (external_files(source.path) if source.format == "onnx" else []))]
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}; check its permissions") from error
    settings = [prepared.recipe.values[key] for key in _SETTINGS]
    sampling = [str(options.sampling)] * bool(options.sampling)
    facts = [files, settings, [*prepared.labels], [*options.classes], *sampling]
    found = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    return f"sha256:{found[:12]}"
