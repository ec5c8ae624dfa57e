"""`tripod teach` from examples, `tripod embed`, and what `tripod eval` suggests."""

import json
import tomllib

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.support import graphs
from tests.support.processes import tripod
from tripod import Classifier
from tripod.config import Settings
from tripod.jobs.teach import teach_model
from tripod.models import pruning

TINTS = {"red": (230, 30, 30), "=green ü": (30, 230, 30), "pink": (230, 30, 230)}


def tinted(colour, seed):
    rng = np.random.default_rng(seed)
    return Image.fromarray((colour + rng.integers(-25, 26, 3) * np.ones((32, 32, 1))).astype(np.uint8))


@pytest.fixture
def folder(tmp_path):
    graphs.save(tmp_path, "net", graphs.network(), 'range = [-1, 1]\nresize = "squash"')
    for name, colour in TINTS.items():
        (tmp_path / "examples" / name).mkdir(parents=True)
        for seed in range(6):
            tinted(colour, seed).save(tmp_path / "examples" / name / f"{seed}.png")
    return tmp_path


@pytest.mark.needs("opencl")
def test_a_taught_model_names_its_classes_and_refuses_others(folder):
    tinted(TINTS["red"], 77).save(folder / "examples/pink/stray.png")
    (folder / "examples/red/broken.jpg").write_bytes(b"broken")
    done = tripod("teach", "net.onnx", "examples", "-o", "new.onnx", "--device", "cpu", cwd=folder)
    assert done.returncode == 1 and "broken.jpg" in done.stderr and "89.5%, cross-validated" in done.stdout
    assert done.stdout.splitlines()[-1].split() == ["examples/pink/stray.png", "pink", "red"]
    onnx.checker.check_model(folder / "new.onnx", full_check=True)
    images = [*(tinted(colour, 50) for colour in TINTS.values()), tinted((30, 200, 230), 0)]
    with Classifier(folder / "new.onnx", device="cpu,opencl") as model:
        for device in ("cpu", "opencl"):
            found = [[each["label"] for each in r["predictions"]] for r in model.classify(images, device=device)]
            assert found == [*([name] for name in TINTS), []]
        assert len(model.embed(images[0])[0]["embedding"]) == 16


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("examples -o net.onnx", "would overwrite the backbone"),
        ("examples/red -o new.onnx", "one for each class"),
        ("examples -o absent/new.onnx", "make its folder"),
        ("--classes a,b -o new.onnx", "reads no words"),
        ("-o new.onnx", "give either"),
    ],
)
def test_teaching_that_cannot_work_says_why(folder, arguments, cause):
    done = tripod("teach", "net.onnx", *arguments.split(), cwd=folder)
    assert done.returncode == 1 and cause in done.stderr and not (folder / "new.onnx").exists()


def test_teaching_again_replaces_only_what_was_taught(folder):
    asked, model, settings = (
        ("teach", "net.onnx", "examples", "--device", "cpu", "-o"),
        folder / "new.onnx",
        folder / "new.toml",
    )
    mine = graphs.save(folder, "mine").read_bytes()
    done = tripod(*asked, "mine.onnx", cwd=folder)
    assert done.returncode == 1 and "did not write it" in done.stderr and (folder / "mine.onnx").read_bytes() == mine
    assert tripod(*asked, model, cwd=folder).returncode == 0
    released = onnx.load(model)
    del released.metadata_props[:]  # The releases recorded nothing in the model.
    onnx.save(released, model)
    settings.write_text(
        "# From the north field\n" + settings.read_text().replace("min_score = 0.5", "min_score = 0.25")
    )
    (folder / "examples/pink").rename(folder / "examples/rose")
    assert tripod(*asked, model, cwd=folder).returncode == 0
    found = tomllib.loads(settings.read_text())
    assert (found["labels"], found["min_score"]) == (["=green ü", "red", "rose"], 0.25)
    assert "# From the north field" in settings.read_text()


def test_bursts_of_unrelated_pictures_in_arbitrary_classes_give_about_chance(tmp_path):
    rng, rows = np.random.default_rng(0), ["Bursts, May", "name,label"]
    graphs.save(tmp_path, "net", graphs.quadrants(), 'range = [-1, 1]\nresize = "squash"\nactivation = "none"')
    for scene in range(60):
        picture = np.kron(rng.integers(20, 236, (2, 2, 3)), np.ones((10, 10, 1)))
        for shot in range(4):
            moved = picture[shot // 2 :, shot % 2 :] + rng.integers(-8, 9)
            Image.fromarray(moved.astype(np.uint8)).save(tmp_path / f"{scene}-{shot}.png")
            rows.append(f"{scene}-{shot}.png,{'abc'[scene % 3]}")
    (tmp_path / "bursts.csv").write_text("\n".join(rows))
    asked = "teach net.onnx bursts.csv -o new.onnx --device cpu --json --report r.html"
    found = json.loads(tripod(*asked.split(), cwd=tmp_path).stdout)
    low, high = found["accuracy_interval"]
    assert low < 1 / 3 < high and found["accuracy"] < 0.5
    assert all(18 <= scenes <= 20 for scenes in found["scenes"].values())
    assert (tmp_path / "r.html").read_text().count("data:image/jpeg") == min(len(found["mistakes"]), 200)


def test_vectors_are_cached_by_content_backbone_and_recipe(folder, monkeypatch, caplog):
    monkeypatch.setenv("TRIPOD_CACHE_DIR", str(folder / "cache"))

    def embedded(**options):
        settings = Settings(model=[str(folder / "net.onnx")], device="cpu")
        return teach_model(settings, folder / "examples", [], folder / "new.onnx", **options)["embedded"]

    assert embedded() == 18
    first = onnx.load(folder / "new.onnx").graph
    (folder / "examples/red/0.png").rename(folder / "examples/red/0-renamed.png")
    assert embedded() == 0 and onnx.load(folder / "new.onnx").graph == first
    tinted(TINTS["red"], 99).save(folder / "examples/red/1.png")
    assert embedded() == 1
    (saved,) = folder.glob("cache/vectors/*/*")
    assert saved.parent in pruning.items()[0].folders
    saved.write_bytes(saved.read_bytes()[:-100])
    assert embedded() == 18 and "are damaged" in caplog.text
    assert embedded(resize="pad") == 18 and tomllib.loads((folder / "new.toml").read_text())["resize"] == "pad"
    onnx.save(graphs.network(seed=1), folder / "net.onnx")
    assert embedded() == 18


def test_embed_replaces_no_other_file(folder):
    np.savez(folder / "mine.npz", weights=[1])
    done = tripod("embed", "examples/red", "--model", "net.onnx", "-o", "mine.npz", cwd=folder)
    assert "did not write it" in done.stderr and np.load(folder / "mine.npz")["weights"] == [1]


def test_embed_writes_vectors_with_their_names(folder):
    done = tripod(
        "embed", "examples/red", "gone.png", "--model", "net.onnx", "--device", "cpu", "-o", "v.npz", cwd=folder
    )
    assert done.returncode == 1 and "gone.png" in done.stderr
    saved = np.load(folder / "v.npz")
    assert saved["names"].tolist() == [f"examples/red/{seed}.png" for seed in range(6)]
    with Classifier(folder / "net.onnx", device="cpu") as model:
        np.testing.assert_allclose(
            saved["embeddings"][3], model.embed(tinted(TINTS["red"], 3))[0]["embedding"], atol=1e-6
        )


def test_eval_draws_the_confusion_and_suggests_a_min_score(folder):
    tripod("teach", "net.onnx", "examples", "-o", "new.onnx", "--device", "cpu", cwd=folder)
    tinted((230, 110, 30), 0).save(folder / "examples/pink/orange.png")
    lines = tripod("eval", "new.onnx", "examples", "--device", "cpu", cwd=folder).stdout.splitlines()
    assert next(line for line in lines if "pink" in line).split() == ["2", "pink", ".", "6", "1"]
    assert "94.7% of these images, and 100.0% of those answers" in lines[-1]
