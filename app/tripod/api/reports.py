"""Builds the bodies of responses from the server's state and from results."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from tripod.api import schemas
from tripod.api.calls import Call
from tripod.errors import RequestError
from tripod.inference.metrics import images_on
from tripod.inference.request import Chunk, Part, Result
from tripod.models.prepare import Prepared
from tripod.supervisor.fronts import DeviceSummary, ServerSnapshot
from tripod.supervisor.routes import ModelRoute, Routes, ServedModel
from tripod_backends import Device


async def health(call: Call) -> schemas.Health:
    server_snapshot, routes = await call.front.supervisor.server_snapshot(), call.routes
    failed: list[schemas.FailedModel] = [
        {"name": each.name, "version": each.version, "reason": each.failure}
        for model in routes.models.values()
        for each in model.versions.values()
        if each.failure
    ]
    sound = all(each.phase in ("ready", "unused") for each in server_snapshot.devices) and all(
        each.phase != "failed" for model in routes.placed() for each in model.placements
    )
    return {
        "status": "down" if not call.front.is_ready else "ok" if sound and not failed else "degraded",
        "starting": not (routes.started or routes.draining),
        "devices": devices(server_snapshot, routes),
        "failed_models": failed,
    }


def devices(server_snapshot: ServerSnapshot, routes: Routes) -> list[schemas.Device]:
    return [
        *(_wanted(each, server_snapshot, routes) for each in server_snapshot.devices),
        *map(idle_device, server_snapshot.others),
    ]


def idle_device(device: Device) -> schemas.Device:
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


def _wanted(summary: DeviceSummary, server_snapshot: ServerSnapshot, routes: Routes) -> schemas.Device:
    device_id = summary.device.id
    here = [(model.name, p) for model in routes.placed() for p in model.placements if p.device.id == device_id]
    report: schemas.Device = {
        **idle_device(summary.device),
        "state": summary.phase,
        "reason": summary.reason or "; ".join(each.reason for _, each in here if each.reason) or None,
        "pid": summary.pid,
        "restarts": summary.restarts,
        "models": [*dict.fromkeys(name for name, each in here if each.phase == "ready")],
        "images": images_on(device_id, server_snapshot.metrics_snapshot),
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


def details(prepared: Prepared) -> schemas.ModelDetails:
    image, span = prepared.model.input, prepared.embedding
    by_label = {prepared.labels[index]: each for index, each in prepared.thresholds.by_index(prepared.labels).items()}
    tensor = None if prepared.is_backbone else prepared.metadata.features
    return {
        "input": {"name": image.name, "shape": [-1, *image.shape(1)[1:]], "layout": image.layout, "dtype": image.dtype},
        "classes": prepared.classes,
        "labelled": "labels" in prepared.recipe.values,
        "takes_words": prepared.words is not None,
        "min_score": prepared.min_score,
        "min_score_by_label": dict(prepared.thresholds.by_name) if prepared.words else by_label,
        "embedding": {"tensor": tensor or prepared.metadata.output_name, "size": span[1] - span[0]} if span else None,
        "recipe": {
            key: {"value": each["value"], "origin": each["origin"]} for key, each in prepared.recipe.described().items()
        },
        "repairs": list(prepared.metadata.repairs),
        "notes": list(prepared.notes),
    }


def models(routes: Routes, on_disk: Sequence[ServedModel]) -> schemas.Models:
    known = {(each.name, each.version): each for each in (*on_disk, *routes.placed())}
    listed = routes.models.items() if routes.started else ()
    body = schemas.Models(models=[model(each, None, known.get((name, each.default.version))) for name, each in listed])
    if routes.skipped:
        body["skipped"] = [{"name": name, "reason": reason} for name, reason in routes.skipped.items()]
    return body


def model(route: ModelRoute, version: str | None, served: ServedModel | None) -> schemas.Model:
    own, placements = route.version(version), served.placements if served else ()
    report: schemas.Model = {
        "name": own.name,
        "version": own.version,
        "default_version": route.default.version,
        "versions": list(route.versions),
        "state": own.state,
        "reason": own.failure or own.reason,
        "version_states": {
            number: {"state": each.state, "reason": each.failure or each.reason}
            for number, each in route.versions.items()
        },
        "ready": own.state == "ready",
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
            for each in placements
            if each.loaded and each.phase in ("ready", "loading")
        ],
        "refusals": [{"device": each.device.id, "reason": each.reason} for each in placements if each.reason],
    }
    return cast(schemas.Model, {**report, **details(served.prepared)}) if served else report


def results(name: str | None, chunk: Chunk, labels: Sequence[str]) -> Iterator[schemas.ImageResult]:
    """Yield a file's results as `/v1/classify` gives them, each with its place in the file."""
    for part, answer, best_at in chunk.results:
        found = _result(name, answer, labels)
        _add_place(found, part)
        for prediction, peak in zip(cast(schemas.Predictions, found).get("predictions", ()), best_at, strict=False):
            _add_place(prediction, peak)
        yield found


def _add_place(found: schemas.Place, part: Part) -> None:
    if part.region:
        found["region"] = list(part.region)
    if part.frame is not None:
        found["frame"] = part.frame
    if part.seconds is not None:
        found["seconds"] = part.seconds


def _result(name: str | None, answer: Result, labels: Sequence[str]) -> schemas.ImageResult:
    if isinstance(answer, RequestError):
        return schemas.FailedImage(name=name, error={"code": answer.code, "detail": answer.detail})
    if isinstance(answer.outcome, list):
        return schemas.AllScores(name=name, device=answer.device, fallback=answer.fallback, scores=answer.outcome)
    if isinstance(answer.outcome, bytes):
        vector = np.frombuffer(answer.outcome, "<f4").tolist()
        return schemas.Embedding(name=name, device=answer.device, fallback=answer.fallback, embedding=vector)
    assert isinstance(answer.outcome, tuple)
    best = zip(*answer.outcome, strict=True)
    return schemas.Predictions(
        name=name,
        device=answer.device,
        fallback=answer.fallback,
        predictions=[{"index": index, "label": labels[index], "score": score} for index, score in best],
    )
