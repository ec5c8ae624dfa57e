"""Reads sizes and memory limits as people write them."""

import re
from dataclasses import dataclass

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(text: str) -> int:
    found = _SIZE.fullmatch(text.strip())
    if not found or float(found[1]) == 0:
        raise ValueError("must be a size such as 512MiB or 4GB")
    power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryLimit:
    """`[DEVICE=]SIZE`, where the size may be a percentage of the device's total."""

    selector: str | None
    size_bytes: int = 0
    percent: float = 0

    @classmethod
    def parse(cls, text: str) -> "MemoryLimit":
        selector, _, size = (part.strip() for part in text.rpartition("="))
        if not size.endswith("%"):
            return cls(selector=selector or None, size_bytes=parse_size(size))
        if not re.fullmatch(r"\d+(\.\d+)?\s*%", size) or not 0 < float(size[:-1]) <= 100:
            raise ValueError("a percentage must be above 0 and at most 100")
        return cls(selector=selector or None, percent=float(size[:-1]))

    def of(self, total_bytes: int) -> int:
        size_bytes = self.size_bytes or int(total_bytes * self.percent / 100)
        return min(size_bytes, total_bytes or size_bytes)
