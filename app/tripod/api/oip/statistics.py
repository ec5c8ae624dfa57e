"""Builds the answers of Triton's statistics extension from what all fronts have counted."""

from collections import defaultdict
from collections.abc import Mapping

from tripod.api import schemas
from tripod.api.calls import Call


async def statistics(call: Call, name: str | None, version: str | None) -> schemas.OipStatistics:
    """Return the statistics of one version, of all a model's versions, or without `name` of all the key's models."""
    models = [call.routes.model(call.permit(name))] if name else [*call.routes.models.values()]
    routes = [models[0].version(version)] if name and version else [e for m in models for e in m.versions.values()]
    metrics_snapshot = (await call.front.supervisor.server_snapshot()).metrics_snapshot
    sums: defaultdict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for (model, number, field), value in metrics_snapshot.statistics.items():
        sums[model, number][field] = value
    pairs = [(each.name, each.version) for each in routes]
    return {"model_stats": [_of_version(*pair, sums[pair], metrics_snapshot.latest.get(pair, 0)) for pair in pairs]}


def _of_version(name: str, version: str, sums: Mapping[str, float], latest: float) -> schemas.OipModelStatistics:
    def duration(count: str, seconds: str | None = None) -> schemas.OipDuration:
        return {"count": int(sums.get(count, 0)), "ns": int(1e9 * sums.get(f"{seconds} seconds", 0))}

    # Copies to and from the device overlap with its work, so they are counted in that.
    sizes = sorted(int(size) for field in sums if (size := field.removeprefix("batches of ")).isdecimal())
    batches: list[schemas.OipBatchStatistics] = [
        {
            "batch_size": size,
            "compute_input": duration(field := f"batches of {size}"),
            "compute_infer": duration(field, field),
            "compute_output": duration(field),
        }
        for size in sizes
    ]
    return {
        "name": name,
        "version": version,
        "last_inference": int(1000 * latest),
        "inference_count": int(sums.get("images", 0)),
        "execution_count": sum(each["compute_infer"]["count"] for each in batches),
        "inference_stats": {
            "success": duration("success", "success"),
            "fail": duration("fail", "fail"),
            "queue": duration("success", "queue"),
            "compute_input": duration("success"),
            "compute_infer": duration("success", "compute"),
            "compute_output": duration("success"),
            "cache_hit": {"count": 0, "ns": 0},
            "cache_miss": {"count": 0, "ns": 0},
        },
        "batch_stats": batches,
    }
