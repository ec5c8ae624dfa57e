"""Runs Ray Data jobs on two nodes. The second node has a card, which is faked at NVIDIA's libraries."""

import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.pictures import flat
from tests.support.processes import ROOT, until
from tripod import RayClassifier

GREYS, BATCH = range(1, 241), 8


class Doomed(RayClassifier):
    """The first actor to finish its third batch is killed before it can hand that batch over."""

    calls = 0

    def __call__(self, batch, note):
        import ray

        found = super().__call__(batch)
        self.calls += 1
        # Both actors must have begun, or the first to start would do the whole job.
        Path(f"{note}.{ray.get_runtime_context().get_node_id()}").touch()
        until(lambda: len([*note.parent.glob(f"{note.name}.*")]) == 2, 300)
        if self.calls == 3:
            try:
                with note.open("x") as file:
                    file.write(" ".join(str(each.pid) for each in psutil.Process().children()))
            except FileExistsError:
                return found
            os.kill(os.getpid(), signal.SIGKILL)
        return found


def checked(labels, device):
    """Each image has one row, with its own grey as its score, and every file has the same types."""
    (schema,) = {pq.read_schema(each).remove_metadata() for each in labels.iterdir()}
    added = {"label": pa.string(), "score": pa.float32(), "device": pa.string(), "error": pa.string()}
    assert dict(zip(schema.names, schema.types, strict=True)) == {"path": pa.string(), **added}
    rows = pq.read_table(labels).to_pylist()
    by_name = {Path(row["path"]).stem: row for row in rows}
    assert len(rows) == len(by_name) == len(GREYS) + 1
    bad = by_name.pop("bad")
    assert bad["error"] and bad["label"] is bad["score"] is bad["device"] is None
    assert {name: (round(row["score"]), row["device"], row["error"]) for name, row in by_name.items()} == {
        str(grey): (grey, device, None) for grey in GREYS
    }


def a_killed_actor_loses_and_doubles_no_row(ray, model, folder):
    """The actors ask for no GPU, so the one beside the card must leave it alone."""
    ray.data.read_binary_files(folder / "photos", include_paths=True, override_num_blocks=15).map_batches(
        Doomed,
        fn_constructor_kwargs={"model": model, "decoders": 1},
        fn_kwargs={"note": folder / "killed"},
        compute=ray.data.ActorPoolStrategy(size=2),
        resources={"classifier": 1},
        batch_size=BATCH,
    ).drop_columns(["bytes"]).write_parquet(folder / "survived")
    checked(folder / "survived", "cpu")
    orphans = [*map(int, (folder / "killed").read_text().split())]
    assert orphans and not any(map(is_running, orphans))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def the_manuals_job_runs_on_the_card_that_ray_gives(model, folder):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/bulk.md").read_text(), re.DOTALL)
    for theirs, ours in {"/mnt": str(folder), "microsoft/resnet-50": model, "size=4": "size=1"}.items():
        code = code.replace(theirs, ours)
    exec(code, {})
    checked(folder / "labels", "cuda:0")


def pixels_come_in_each_of_rays_formats(ray, model, folder):
    pixels = ray.data.read_images([str(folder / f"photos/{grey}.png") for grey in (3, 4)]).materialize()
    classifier = RayClassifier(model, device="cpu", decoders=1)
    try:
        for batch_format in ("numpy", "pandas", "pyarrow"):
            found = classifier(pixels.take_batch(batch_format=batch_format))
            assert sorted(found["score"].to_pylist()) == pytest.approx([3, 4])
    finally:
        classifier.close()


def main(model):
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray
    from ray.cluster_utils import Cluster

    folder = Path(model).parent
    (folder / "photos").mkdir()
    (folder / "photos/bad.png").write_bytes(b"bad")
    for grey in GREYS:
        (folder / f"photos/{grey}.png").write_bytes(flat(grey))
    node = {"num_cpus": 2, "resources": {"classifier": 1}, "object_store_memory": 200 << 20}
    cluster = Cluster(initialize_head=True, head_node_args={**node, "num_gpus": 0, "include_dashboard": False})
    cluster.add_node(**node, num_gpus=1)
    ray.init(address=cluster.address, logging_level="error")
    a_killed_actor_loses_and_doubles_no_row(ray, model, folder)
    the_manuals_job_runs_on_the_card_that_ray_gives(model, folder)
    pixels_come_in_each_of_rays_formats(ray, model, folder)
    ray.shutdown()
    cluster.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
