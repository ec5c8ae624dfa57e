"""Parquet, `embed`'s files, and resuming them. Most jobs here run in this process, and share one server."""

import csv
import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from tests.support import graphs
from tests.support.archives import tar_of
from tests.support.pictures import flat
from tests.support.processes import COMMAND, serving, tripod, until
from tripod import Client, RayClassifier
from tripod.config import load_settings
from tripod.errors import UserError
from tripod.images.regions import Region
from tripod.inference.output_options import OutputOptions
from tripod.jobs.classify import classify_files
from tripod.jobs.embed import embed_files
from tripod.jobs.inputs import named_files
from tripod.jobs.remote import Server
from tripod.jobs.shards import Shard
from tripod.ray_data import settings_for

pytestmark = pytest.mark.needs("pyarrow")

NAMES = ["photos/1.png", "photos/=2;@.png", "photos/z.png"]
REGION = (Region.parse("0,0,8,8"),)
# What release 168f90a wrote for these photos, with --top-k 1 --region 0,0,8,8.
_DETAIL = (
    b"these bytes are not JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP, TIFF or PPM; convert the image, or send the file's "
    b"bytes, with curl --data-binary @FILE or -F image=@FILE"
)
RELEASED = {
    "csv": b"name,rank,index,label,score,device,fallback,error,region\n"
    b'photos/1.png,,,,,,,"%s","0,0,8,8"\n'
    b'photos/=2;\'@.png,1,0,0,2,cpu,false,,"0,0,8,8"\n'
    b'photos/z.png,1,0,0,3,cpu,false,,"0,0,8,8"\n' % _DETAIL,
    "jsonl": b'{"name": "photos/1.png", "error": {"code": "not_an_image", "detail": "%s"}, "region": [0, 0, 8, 8]}\n'
    b'{"name": "photos/=2;@.png", "device": "cpu", "fallback": false, '
    b'"predictions": [{"index": 0, "label": "0", "score": 2.0}], "region": [0, 0, 8, 8]}\n'
    b'{"name": "photos/z.png", "device": "cpu", "fallback": false, '
    b'"predictions": [{"index": 0, "label": "0", "score": 3.0}], "region": [0, 0, 8, 8]}\n' % _DETAIL,
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    graphs.save(folder)
    graphs.save(folder, "net", graphs.network(side=16))
    return folder


@pytest.fixture(scope="module")
def url(models):
    with serving(models, "--device", "cpu", "--engine", "onnxruntime", "--decoders", 1) as server:
        yield server.url


@pytest.fixture(autouse=True)
def _photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("photos")
    for name, data in zip(NAMES, [b"bad", flat(2), flat(3)], strict=True):
        Path(name).write_bytes(data)


def classify(url, output, *images, regions=(), **arguments):
    options, server = OutputOptions(top_k=1, regions=regions), Server(url=url, model="probe")
    names = named_files(images or ["photos"])
    return classify_files(load_settings({}), names, options, output=Path(output), server=server, **arguments)


def embed(url, output, *images, model="net", regions=(), **arguments):
    options, server = OutputOptions(embed=True, regions=regions), Server(url=url, model=model)
    names = named_files(images or ["photos"])
    return embed_files(load_settings({}), names, options, output=Path(output), server=server, **arguments)


def table(path):
    import pyarrow.parquet as pq

    return pq.read_table(path)


def embeddings_in(path):
    """Pairs of a name and its vector."""
    if path.endswith(".npz"):
        with np.load(path) as saved:
            return [*zip(saved["names"].tolist(), saved["embeddings"].tolist(), strict=True)]
    lines = map(json.loads, Path(path).read_text().splitlines()) if path.endswith(".jsonl") else table(path).to_pylist()
    return [(row["name"], row["embedding"]) for row in lines]


def assert_embeds(url, path, images):
    names, vectors = zip(*embeddings_in(path), strict=True)
    with Client(url, model="net") as client:
        expected = [each["embedding"] for each in client.embed([*images.values()])]
    assert [*names] == [*images]
    np.testing.assert_allclose(vectors, expected, atol=1e-6)


def test_parquet_has_the_columns_of_the_csv_with_types(url):
    for output in ("r.csv", "r.parquet"):
        assert classify(url, output, regions=REGION).failures == 1
    found = table("r.parquet")
    assert found.column_names == next(csv.reader(Path("r.csv").read_text().splitlines()))
    types = {field.name: str(field.type) for field in found.schema if field.type != "string"}
    assert types == {
        "rank": "int32",
        "index": "int32",
        "score": "float",
        "fallback": "bool",
        "region": "list<element: int32>",
    }
    bad, good, _ = found.to_pylist()
    assert "not JPEG" in bad["error"] and bad["score"] is None
    assert (good["name"], good["score"], good["region"], good["error"]) == (NAMES[1], 2, [0, 0, 8, 8], None)
    assert sorted(os.listdir()) == ["photos", "r.csv", "r.parquet"]


def test_parquet_is_never_overwritten_and_resuming_adds_new_images(url):
    Path(os.fsdecode(b"photos/caf\xe9.png")).write_bytes(flat(4))
    classify(url, "r.parquet")
    with pytest.raises(UserError, match="add --resume"):
        classify(url, "r.parquet")
    Path("photos/a.png").write_bytes(flat(5))
    done = classify(url, "r.parquet", resume=True)
    assert (done.images, done.failures) == (5, 1)
    assert table("r.parquet")["score"].to_pylist() == [None, 2, 4, 5, 3]


def test_shards_of_an_archive_make_one_table_even_if_some_are_empty(url):
    Path("p.tar").write_bytes(tar_of([(f"{grey}.png", flat(grey)) for grey in (1, 2, 3)]))
    os.mkdir("labels")
    for resume in (False, True):
        for index in range(4):
            classify(url, f"labels/{index}.parquet", "p.tar", shard=Shard(index, 4), resume=resume)
        found = sorted((row["name"], row["score"]) for row in table("labels").to_pylist())
        assert found == [(f"p.tar/{grey}.png", grey) for grey in (1, 2, 3)]
    filled = next(index for index in range(4) if len(table(f"labels/{index}.parquet")))
    with pytest.raises(UserError, match="the same --shard"):
        classify(url, f"labels/{filled}.parquet", "p.tar", shard=Shard((filled + 1) % 4, 4), resume=True)


def test_resuming_adds_the_rest_of_an_archive_that_was_cut_short(url):
    whole = tar_of([(f"{grey}.png", flat(grey)) for grey in (1, 2, 3)])
    Path("p.tar").write_bytes(whole[:2100])
    assert classify(url, "r.parquet", "p.tar").failures == 1
    Path("p.tar").write_bytes(whole)
    assert classify(url, "r.parquet", "p.tar", resume=True).failures == 0
    assert table("r.parquet")["score"].to_pylist() == [1, 2, 3]


@pytest.mark.parametrize("ending", RELEASED)
@pytest.mark.parametrize("lost_bytes", [0, 9, 60, 200])
def test_a_file_that_a_release_wrote_is_resumed(url, ending, lost_bytes):
    released, path = RELEASED[ending], Path(f"r.{ending}")
    path.write_bytes(released[: len(released) - lost_bytes])
    done = classify(url, path, regions=REGION, resume=True)
    assert (done.images, done.failures) == (3, 1)
    rows = path.read_bytes().replace(b', "model": "probe", "version": "1"', b"").splitlines()
    if ending == "jsonl":
        assert [*map(json.loads, rows[1:])] == [*map(json.loads, released.splitlines()[1:])] and len(rows) == 3
    elif lost_bytes < 60:
        assert path.read_bytes() == released
    else:  # With no finished image, the file starts again with today's columns.
        found = [(row["name"], row["score"]) for row in csv.DictReader(map(bytes.decode, rows))]
        assert found == [("photos/1.png", ""), ("photos/=2;'@.png", "2"), ("photos/z.png", "3")]


def test_an_npz_file_that_a_release_wrote_is_resumed_unless_its_size_differs(url, caplog):
    def save_as_released(size):
        np.savez("v.npz", names=NAMES[1:], embeddings=[np.full(size, 0.25, np.float32)] * 2, devices=["cuda:0"] * 2)
        return Path("v.npz").read_bytes()

    with Client(url, model="net") as client:
        size = len(client.embed(flat(1))[0]["embedding"])
    before = save_as_released(size + 1)
    with pytest.raises(UserError, match=f"have {size + 1} values"):
        embed(url, "v.npz", resume=True)
    assert Path("v.npz").read_bytes() == before and sorted(os.listdir()) == ["photos", "v.npz"]
    save_as_released(size)
    embed(url, "v.npz", resume=True)
    assert embeddings_in("v.npz")[0] == (NAMES[1], [0.25] * size) and "does not say which model" in caplog.text
    with np.load("v.npz") as saved:
        assert saved["devices"].tolist() == ["cuda:0", "cpu"] and saved["embeddings"].dtype == np.float32


@pytest.mark.parametrize("output", ["v.npz", "v.parquet", "v.jsonl"])
def test_embed_resumes_with_what_failed_and_only_with_the_same_model(url, output):
    assert embed(url, output).failures == 1
    before = Path(output).read_bytes()
    with pytest.raises(UserError, match="another model's rows"):
        embed(url, output, model="probe", resume=True)
    assert Path(output).read_bytes() == before
    Path(NAMES[0]).write_bytes(flat(1))
    assert embed(url, output, resume=True).failures == 0
    assert_embeds(url, output, {NAMES[1]: flat(2), NAMES[0]: flat(1), NAMES[2]: flat(3)})


def test_embed_keeps_a_row_for_each_name_and_region(url):
    embed(url, "v.npz", NAMES[1], NAMES[1], regions=(*REGION, Region.parse("8,8,8,8")))
    with np.load("v.npz") as saved:
        assert saved["names"].tolist() == [NAMES[1]] * 4 and saved["regions"].tolist() == [[0, 0, 8, 8], [8] * 4] * 2


def test_a_run_in_which_every_image_fails_leaves_the_earlier_embeddings(url):
    embed(url, "v.npz")
    before = Path("v.npz").read_bytes()
    with pytest.raises(UserError, match="no image could be embedded"):
        embed(url, "v.npz", NAMES[0])
    assert Path("v.npz").read_bytes() == before and sorted(os.listdir()) == ["photos", "v.npz"]


@pytest.mark.parametrize("output", ["mine.npz", "mine.parquet", "mine.jsonl", "mine.txt"])
@pytest.mark.parametrize("resume", [False, True])
def test_another_file_is_left_as_it_is(url, output, resume):
    Path(output).write_text("my notes\n")
    with pytest.raises(UserError, match=output):
        embed(url, output, resume=resume)
    assert Path(output).read_text() == "my notes\n" and sorted(os.listdir()) == [output, "photos"]


def test_embed_keeps_its_results_through_ctrl_c_and_a_kill(url, models):
    images = {f"{number}.png": flat(number % 250) for number in range(600)}
    Path("p.tar").write_bytes(tar_of(images.items()))
    os.mkfifo("pipe.png")
    asked, journal = ("embed", "p.tar", "-o", "v.npz", "--resume"), Path("v.npz.partial")
    here, there = ("--model", models / "net.onnx", "--device", "cpu"), ("--server", url, "--model", "net")

    def interrupt(where, how, after_rows):
        """The run cannot finish first, since it stalls on the pipe that follows the archive."""
        with subprocess.Popen([*COMMAND, *asked, "pipe.png", *where]) as process:
            until(lambda: journal.exists() and journal.read_bytes().count(b"\n") > after_rows + 10)
            process.send_signal(how)
            while process.poll() is None:
                with suppress(OSError):  # Opening the pipe fails unless the run is waiting at its other end.
                    os.close(os.open("pipe.png", os.O_WRONLY | os.O_NONBLOCK))
                time.sleep(0.02)

    interrupt(here, signal.SIGINT, 0)
    kept = len(embeddings_in("v.npz"))
    assert 10 <= kept < len(images) and not journal.exists()
    interrupt(there, signal.SIGKILL, kept)
    assert "add --resume" in tripod(*asked[:-1], *there).stderr
    assert embed(url, "v.npz", "p.tar", resume=True).images == len(images) and not journal.exists()
    assert_embeds(url, "v.npz", {f"p.tar/{name}": data for name, data in images.items()})


@pytest.mark.parametrize(
    ("gpus", "given", "expected"),
    [
        (0, {}, {"device": "cpu"}),
        (1, {}, {"device": ["cuda:0"]}),
        (2, {}, {"device": ["cuda:0", "cuda:1"]}),
        (0.25, {}, {"device": ["cuda:0"], "memory_limit": "20%"}),
        (0.25, {"memory_limit": "1GB"}, {"device": ["cuda:0"]}),
        (1, {"device": "opencl"}, {}),
    ],
)
def test_a_ray_actor_keeps_to_the_gpus_that_it_was_given(gpus, given, expected):
    assert settings_for(gpus, load_settings(given)) == expected


def test_ray_classifier_adds_its_columns_to_a_batch(models):
    classifier = RayClassifier(models / "probe.onnx", device="cpu", engine="onnxruntime", decoders=1)
    try:
        images = [flat(2), b"bad", None, {"bytes": None, "path": NAMES[2]}, np.full((16, 16, 3), 4, np.uint8), flat(0)]
        found = classifier({"image": images, "id": range(6)}, min_score=1)
        assert [*found] == ["image", "id", "label", "score", "device", "error"]
        assert found["score"].to_pylist() == [2, None, None, 3, 4, None]
        assert found["device"].to_pylist() == ["cpu", None, None, "cpu", "cpu", "cpu"]
        assert found["error"].is_valid().to_pylist() == [False, True, True, False, False, False]
        for batch, options, cause in [
            ({"photo": [flat(1)]}, {}, "no column bytes or image, but photo"),
            ({"bytes": [flat(1)], "label": ["cat"]}, {}, "rename_columns"),
            ({"bytes": [flat(1)]}, {"region": ["0,0,8,8", "8,8,8,8"]}, "a row holds one result"),
        ]:
            with pytest.raises(UserError, match=cause):
                classifier(batch, **options)
    finally:
        classifier.close()
