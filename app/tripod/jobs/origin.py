"""Which model computed the rows of a results file, so that `--resume` never adds another model's rows to them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tripod.errors import UserError
from tripod.models.cache import digest
from tripod.models.external import external_files
from tripod.models.prepare import Prepared

ORIGIN_FIELDS = ("model", "version", "fingerprint")
# Files of results outlive releases, so this list must not change.
_SETTINGS = ("size", "resize", "crop_fraction", "channel_order", "range", "mean", "std", "activation", "output")


@dataclass(frozen=True, slots=True)
class Origin:
    """`fingerprint` stands for the model's files and settings. It is empty for a server's model, which hides them."""

    model: str
    version: str
    fingerprint: str

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Self | None:
        """None if the fields name no model, as for a file that failed before a server had answered."""
        return cls(*(str(fields.get(key, "")) for key in ORIGIN_FIELDS)) if fields.get("model") else None

    def difference_from(self, earlier: "Origin") -> str | None:
        """How this model differs from the earlier one, or None if it gives the same results."""
        same_title = (self.model, self.version) == (earlier.model, earlier.version)
        if self.fingerprint == earlier.fingerprint if self.fingerprint and earlier.fingerprint else same_title:
            return None
        if same_title:
            return f"the files, settings or classes of {self} have changed since"
        return f"they are from {earlier}, and the model is now {self}"

    def __str__(self) -> str:
        return f"{self.model} version {self.version}"


def fingerprint(prepared: Prepared, classes: Sequence[str]) -> str:
    source = prepared.source
    try:
        files = [*map(digest, source.files() + (external_files(source.path) if source.format == "onnx" else []))]
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}; check its permissions") from error
    settings = [prepared.recipe.values[key] for key in _SETTINGS]
    found = hashlib.sha256(json.dumps([files, settings, [*prepared.labels], [*classes]]).encode()).hexdigest()
    return f"sha256:{found[:12]}"
