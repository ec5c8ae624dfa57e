"""What a stage is made of, and how it writes down its results."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tripod_backends.selection import backend_of

PASSED, FAILED, RECORDED, NOT_RUN = STATUSES = "passed", "failed", "recorded", "not run"
_MOST_DETAIL = 2000


class NotRun(Exception):
    """This host cannot show what the check is for."""


@dataclass(frozen=True)
class Finding:
    """`RECORDED` is for facts and speeds, which neither pass nor fail."""

    detail: str
    figures: dict = field(default_factory=dict)
    status: str = PASSED


@dataclass(frozen=True)
class Check:
    """`function` gives a `Finding`, or raises to fail. `lacking` says why it cannot run here."""

    name: str
    function: Callable[[], Finding]
    lacking: str | None = None


@dataclass(frozen=True)
class Run:
    """One stage on one device. `problem` says why the device cannot be used."""

    stage: str
    device: str
    problem: str | None
    quick: bool
    work: Path
    journal: Path

    @classmethod
    def current(cls):
        values = json.loads(os.environ["KIT_RUN"])
        return cls(**values | {key: Path(values[key]) for key in ("work", "journal")})

    def encoded(self):
        return json.dumps(asdict(self), default=str)

    @property
    def backend(self):
        return backend_of(self.device)

    @property
    def unless_cuda(self):
        return self.problem or (None if self.backend == "cuda" else "needs --device cuda")

    @property
    def unless_torch(self):
        return self.problem or (None if self.backend in ("cuda", "cpu") else f"{self.backend} decodes no JPEGs")

    def record(self, name, status, detail="", figures=None):
        """At once, so that it outlives a crash. A check's last record is the one that counts."""
        line = {"check": name, "status": status, "detail": detail[:_MOST_DETAIL], "figures": figures or {}}
        with self.journal.open("a") as file:
            print(json.dumps(line), file=file)

    def plan(self, name):
        self.record(name, NOT_RUN, "the stage ended before it")

    def begin(self, name):
        self.record(name, FAILED, "the stage ended in the middle of it")
