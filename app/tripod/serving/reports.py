"""The service's state and answers, in the shapes that the HTTP contract gives them."""

from collections.abc import Sequence
from typing import Any

from tripod.errors import RequestError
from tripod.models.prepare import Prepared
from tripod.serving.served import ServedModel
from tripod.serving.service import Result, Service
from tripod.serving.supervisor import Supervisor
from tripod_backends import Device

Json = dict[str, Any]


def is_ready(service: Service) -> bool:
    models = service.models.values()
    if not (service.started and models) or service.draining:
        return False
    if service.settings.ready == "primary":
        return all(model.on_primary for model in models)
    return (all if service.settings.ready == "all" else any)(model.ready for model in models)


def health(service: Service) -> Json:
    sound = all(host.state in ("ready", "unused") for host in service.fleet.hosts.values()) and all(
        placement.state != "failed" for model in service.models.values() for placement in model.placements
    )
    return {"status": "down" if not is_ready(service) else "ok" if sound else "degraded", "devices": devices(service)}


def devices(service: Service) -> list[Json]:
    hosts = service.fleet.hosts
    idle = [device for device in service.fleet.inventory.devices if device.id not in hosts]
    return [*(_hosted(host, service) for host in hosts.values()), *map(idle_device, idle)]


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


def _hosted(host: Supervisor, service: Service) -> Json:
    current = [each for each in host.placements if service.models.get(each.model.name) is each.model]
    report: Json = idle_device(host.device) | {
        "state": host.state,
        "reason": host.reason or "; ".join(each.reason for each in current if each.reason) or None,
        "pid": host.child.pid if host.child and not host.child.lost.done() else None,
        "restarts": host.restarts,
        "models": [each.model.name for each in current if each.state == "ready"],
        "images": host.dispatcher.images,
    }
    if host.status:
        memory = host.status.memory
        report["sensors"] = dict(host.status.sensors)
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
                "device": each.host.device.id,
                "engine": each.loaded.engine,
                "precision": each.loaded.precision,
                "max_batch": each.max_batch,
                "fallback": each.fallback,
                "ready": each.ready,
                "notes": list(each.loaded.notes),
            }
            for each in served.placements
            if each.loaded and each.state in ("ready", "loading")
        ],
        "refusals": [
            {"device": each.host.device.id, "reason": each.reason} for each in served.placements if each.reason
        ],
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
