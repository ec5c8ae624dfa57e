"""What can happen to the served models, and the commands that may be decided in return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tripod.supervisor.catalogue import Entry, Listed
from tripod.supervisor.devices import events as device_events
from tripod.supervisor.devices.state import Deployment
from tripod.supervisor.routes import ServedModel

Need = Literal["import", "load_if_room", "load"]
"""How far a version has to come. Only `load` may evict other models."""


@dataclass(frozen=True, slots=True)
class Wanted:
    """A caller waits for one version of a model, or for its default. Equal requests share one `Reply`."""

    name: str
    number: str | None
    need: Need


@dataclass(frozen=True, slots=True, eq=False)
class Change:
    """A model's files are now as `listed`, or the model is to go. The caller waits for a `Reply`."""

    name: str
    listed: Listed | None
    cause: Literal["client", "rescan", "watch"]
    """A rescan also tries failed versions again."""
    number: str | None = None
    """The version that the client wants as the default."""


@dataclass(frozen=True, slots=True)
class Started:
    """The devices are open, and these imported versions are to share their memory fairly."""

    version_ids: Sequence[int]


@dataclass(frozen=True, slots=True)
class Imported:
    """An import has ended, with a deployment or with the reason why there is none."""

    version_id: int
    result: Deployment | str


@dataclass(frozen=True, slots=True)
class UseReported:
    """Every front has answered a `Survey`, with the time of each key's last request, or `BUSY`."""

    device_id: str | None
    asked_at: float
    used_at: Mapping[str, float]


@dataclass(frozen=True, slots=True)
class Drained:
    """No front has a request for this version any more."""

    version_id: int


Event = Wanted | Change | Started | Imported | UseReported | Drained | Literal["devices_changed", "time_passed"]


@dataclass(frozen=True, slots=True)
class Import:
    """Import a version, unless its `earlier` import is still intact. `Imported` answers this."""

    version_id: int
    entry: Entry
    earlier: Deployment | None


@dataclass(frozen=True, slots=True)
class TellDevice:
    """Have one device load, resize or unload a model."""

    device_id: str
    event: device_events.Event


@dataclass(frozen=True, slots=True)
class Survey:
    """Ask the fronts for their use, for an eviction on one device or to find idle models. `UseReported` answers."""

    device_id: str | None
    after_seconds: float


@dataclass(frozen=True, slots=True)
class Drain:
    """Wait until the fronts have finished their requests for a version. `Drained` answers this."""

    version_id: int
    key: str


@dataclass(frozen=True, slots=True, eq=False)
class Reply:
    """End a caller's wait. With no error and no model, the routes say what became of the version."""

    request: Wanted | Change
    error: str | None = None
    model: ServedModel | None = None


@dataclass(frozen=True, slots=True)
class Count:
    """Add one load or eviction to the metrics."""

    kind: Literal["load", "eviction"]
    entry: Entry


Command = Import | TellDevice | Survey | Drain | Reply | Count | device_events.Log
