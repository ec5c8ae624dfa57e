"""The server's state and answers, in the shapes that the HTTP contract gives them."""

from collections.abc import Sequence
from typing import Any

from tripod.devices.fronts import Census, DeviceSummary
from tripod.devices.routes import Routes, ServedModel
from tripod.errors import RequestError
from tripod.inference.front import Front
from tripod.inference.metrics import images_on
from tripod.inference.request import Result
from tripod.models.prepare import Prepared
from tripod_backends import Device

Json = dict[str, Any]


async def health(front: Front) -> Json:
    census = await front.supervisor.census()
    sound = all(each.phase in ("ready", "unused") for each in census.devices) and all(
        each.phase != "failed" for model in front.routes.models.values() for each in model.placements
    )
    status = "down" if not front.is_ready else "ok" if sound else "degraded"
    return {"status": status, "devices": devices(census, front.routes)}


def devices(census: Census, routes: Routes) -> list[Json]:
    return [*(_wanted(each, census, routes) for each in census.devices), *map(idle_device, census.others)]


def idle_device(device: Device) -> Json:
    return {
        "id": device.id,
        "backend": device.backend,
        "name": device.name,
        "kind": device.kind,
        "state": "unavailable" if device.problem else "unused",
        "reason": device.problem,
        "pid": None,
        "restarts": 0,
        "models": [],
        "images": 0,
        "memory": {
            "limit_bytes": None,
            "used_bytes": 0,
            "enforced": False,
            "covers": "",
            "total_bytes": device.total_bytes,
        },
        "sensors": {},
    }


def _wanted(summary: DeviceSummary, census: Census, routes: Routes) -> Json:
    device_id = summary.device.id
    here = {name: p for name, model in routes.models.items() for p in model.placements if p.device.id == device_id}
    report: Json = idle_device(summary.device) | {
        "state": summary.phase,
        "reason": summary.reason or "; ".join(each.reason for each in here.values() if each.reason) or None,
        "pid": summary.pid,
        "restarts": summary.restarts,
        "models": [name for name, each in here.items() if each.phase == "ready"],
        "images": images_on(device_id, census.tally),
    }
    if summary.status:
        memory = summary.status.memory
        report["sensors"] = dict(summary.status.sensors)
        report["memory"] |= {
            "limit_bytes": memory.limit_bytes,
            "used_bytes": memory.used_bytes if report["pid"] else 0,
            "enforced": memory.enforced,
            "covers": memory.covers,
        }
    return report


def prepared_model(prepared: Prepared) -> Json:
    image = prepared.model.input
    return {
        "name": prepared.model.name,
        "input": {"name": image.name, "shape": [-1, *image.shape(1)[1:]], "layout": image.layout, "dtype": image.dtype},
        "classes": prepared.classes,
        "recipe": prepared.recipe.described(),
        "repairs": list(prepared.facts.repairs),
        "notes": list(prepared.notes),
    }


def model(served: ServedModel) -> Json:
    return prepared_model(served.prepared) | {
        "ready": served.ready,
        "placements": [
            {
                "device": each.device.id,
                "engine": each.loaded.engine,
                "precision": each.loaded.precision,
                "max_batch": each.max_batch,
                "fallback": each.fallback,
                "ready": each.ready,
                "notes": list(each.loaded.notes),
            }
            for each in served.placements
            if each.loaded and each.phase in ("ready", "loading")
        ],
        "refusals": [{"device": each.device.id, "reason": each.reason} for each in served.placements if each.reason],
    }


def result(name: str | None, answer: Result, labels: Sequence[str]) -> Json:
    if isinstance(answer, RequestError):
        return {"name": name, "error": {"code": answer.code, "detail": answer.detail}}
    report: Json = {"name": name, "device": answer.device, "fallback": answer.fallback}
    if isinstance(answer.outcome, tuple):
        best = zip(*answer.outcome, strict=True)
        report["predictions"] = [{"index": index, "label": labels[index], "score": score} for index, score in best]
    else:
        report["scores"] = answer.outcome
    return report
