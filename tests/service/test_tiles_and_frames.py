"""Tiles, frames and their combination give the same results over HTTP, from the clients, in Python and in commands."""

import base64
import csv
import io
import json
import random
import tarfile

import numpy as np
import pytest
from PIL import Image

from tests.support import graphs
from tests.support.pictures import encoded, flat
from tests.support.processes import serving, tripod
from tests.support.videos import RATE, colour_at, video
from tripod import Classifier, Client, RequestError, UserError
from tripod.config import load_settings
from tripod.images import turns
from tripod.images.tiles import AUTO, Tiles
from tripod.inference.output_options import OutputOptions, sampling_from
from tripod.jobs.classify import classify_files
from tripod.jobs.inputs import named_files
from tripod.jobs.remote import Server

pytestmark = pytest.mark.needs("av")

VIDEO = video(g=10, bf=3)
GREYS = 10, 200, 60
PAGES = encoded(
    Image.new("L", (16, 16), GREYS[0]),
    "TIFF",
    save_all=True,
    append_images=[Image.new("L", (16, 16), grey) for grey in GREYS[1:]],
)


def with_red_corner():
    frame = Image.new("RGB", (960, 540))
    frame.paste((255, 0, 0), (720, 340, 960, 540))
    return encoded(frame)


def post(server, data, route="classify", **query):
    return server.post(f"/v1/{route}", content=data, params=query)


def results(server, data, **query):
    response = post(server, data, **query)
    assert response.status_code == 200, response.text
    return response.json()["results"]


@pytest.fixture(scope="module")
def local(probe):
    with Classifier(probe, device="cpu", decoders=2) as classifier:
        yield classifier


def test_tiles_cover_any_image_and_overlap():
    rng = random.Random(0)
    for _ in range(300):
        width, height = rng.randint(40, 400), rng.randint(40, 400)
        tiles = rng.choice([AUTO, Tiles(rng.randint(1, 6), rng.randint(1, 6))])
        regions, covered = tiles.regions(width, height), np.zeros((height, width), int)
        for x, y, across, down in regions:
            assert x >= 0 and y >= 0 and x + across <= width and y + down <= height
            covered[y : y + down, x : x + across] += 1
        assert covered.min() >= 1 and len(regions) == tiles.number_in(width, height)
        if tiles == AUTO:
            assert {each[2:] for each in regions} == {(min(width, height),) * 2}
            assert (len(regions) - 1) * min(width, height) < max(width, height)
        elif len(regions) > 1:
            assert covered.max() > 1


def test_each_tile_gives_what_its_region_gives(server):
    tiled = results(server, with_red_corner(), tiles="3x2", top_k=0)
    regions = [",".join(map(str, each["region"])) for each in tiled]
    assert len(set(regions)) == 6 and tiled == results(server, with_red_corner(), region=regions, top_k=0)


def test_tiles_are_laid_out_on_the_upright_image(server):
    exif = Image.Exif()
    exif[274] = 6
    turned = encoded(Image.new("RGB", (200, 100)), "JPEG", exif=exif)
    assert [each["region"] for each in results(server, turned, tiles="auto")] == [[0, 0, 100, 100], [0, 100, 100, 100]]


def test_combining_gives_one_result_and_says_where_it_peaked(server):
    tiled = results(server, with_red_corner(), tiles="3x2", top_k=0)
    scores = np.array([each["scores"] for each in tiled])
    (most,) = results(server, with_red_corner(), tiles="3x2", combine="max", top_k=1)
    (best,) = most["predictions"]
    assert (best["label"], best["region"], best["score"]) == ("red ↘", tiled[-1]["region"], scores.max())
    (mean,) = results(server, with_red_corner(), tiles="3x2", combine="mean", top_k=0)
    assert mean["scores"] == pytest.approx(scores.mean(0)) and "region" not in mean
    # The threshold is for the combined score. Applied to each tile, it would leave the red one's.
    assert results(server, with_red_corner(), tiles="3x2", combine="mean", min_score=100)[0]["predictions"] == []


@pytest.mark.parametrize("form", ["raw", "multipart", "json"])
def test_a_video_gives_each_seconds_colour(server, form):
    body = {
        "raw": {"content": VIDEO, "params": {"top_k": 0, "every": 1}},
        "multipart": {"files": {"clip": VIDEO}, "data": {"every": "1"}, "params": {"top_k": 0}},
        "json": {"json": {"images": [base64.b64encode(VIDEO).decode()], "every": 1}, "params": {"top_k": 0}},
    }[form]
    answer = server.post("/v1/classify", **body).json()
    assert "warnings" not in answer
    assert [(each["frame"], each["seconds"]) for each in answer["results"]] == [(RATE * at, at) for at in range(4)]
    for each in answer["results"]:
        assert each["scores"][3::4] == pytest.approx(colour_at(each["seconds"]), abs=12)


def test_the_best_moment_of_each_label_is_named(server):
    (found,) = results(server, VIDEO, every=1, combine="max", classes="blue ↘")
    assert [(each["frame"], each["seconds"]) for each in found["predictions"]] == [(2 * RATE, 2)]


@pytest.mark.parametrize("data", [VIDEO, PAGES], ids=["video", "pages"])
def test_without_frames_the_first_is_used_with_a_warning(server, local, caplog, data):
    answer = server.post("/v1/classify?top_k=0", files=[("f", ("a", flat(1))), ("f", ("b", data))]).json()
    assert answer["results"][1]["scores"] == results(server, data, frames="all", top_k=0)[0]["scores"]
    assert [each[:28] for each in answer["warnings"]] == ["b has several frames or page"]
    assert "several frames" in server.post("/predictions/probe", content=data).headers["Tripod-Warning"]
    assert len(local.classify([flat(1), data])) == 2 and "image 2 has several frames" in caplog.text


def test_a_bad_video_fails_alone(server):
    files = [("f", ("cut.mp4", VIDEO[:200])), ("f", ("pages.tif", PAGES)), ("f", ("still.png", flat(7)))]
    cut, *others = server.post("/v1/classify?frames=all&top_k=0", files=files).json()["results"]
    assert cut["error"]["code"] == "damaged_image"
    assert [(each["frame"], round(each["scores"][0])) for each in others] == [*enumerate(GREYS), (0, 7)]
    assert not any("seconds" in each for each in others)


@pytest.mark.parametrize(
    ("query", "status", "words"),
    [
        ({"tiles": "3"}, 400, "such as 3x2"),
        ({"tiles": "0x2"}, 400, "such as 3x2"),
        ({"tiles": "20x20"}, 413, "the limit is 256"),
        ({"tiles": "2x2", "region": "0,0,4,4"}, 400, "either tiles or region"),
        ({"every": "0"}, 400, "seconds between frames"),
        ({"every": "nan"}, 400, "seconds between frames"),
        ({"every": "1", "frames": "all"}, 400, "only one"),
        ({"frames": "3"}, 400, "frames=all"),
        ({"combine": "sum"}, 400, "max or mean"),
        ({"frames": "all", "tiles": "16x16"}, 413, "--max-frames"),
    ],
)
def test_bad_options_name_their_remedy(server, query, status, words):
    response = post(server, VIDEO, **query)
    assert (response.status_code, words in response.json()["detail"]) == (status, True)


@pytest.mark.parametrize(
    "options",
    [{"tiles": (2, 1)}, {"every": 1.5, "tiles": "auto"}, {"frames": "all", "combine": "max"}, {"region": "0,0,9,9"}],
)
def test_the_client_gives_what_the_classifier_gives(server, local, tmp_path, options):
    (tmp_path / "clip.mp4").write_bytes(VIDEO)
    files = [tmp_path / "clip.mp4", b"no image", PAGES, tmp_path / "missing.mp4", flat(3)]
    with Client(server.url) as client:
        assert client.classify(files, 2, **options) == local.classify(files, 2, **options)


def test_python_refuses_bad_options_at_once(local):
    with pytest.raises(RequestError, match="max or mean"):
        local.classify(flat(1), combine="median")


def test_combined_embeddings_have_unit_length(tmp_path):
    with Classifier(graphs.save(tmp_path, proto=graphs.network(), settings=None), device="cpu", decoders=1) as net:
        each = np.array([found["embedding"] for found in net.embed(VIDEO, every=1)])
        (mean,) = net.embed(VIDEO, every=1, combine="mean")
    assert len(each) == 4 and mean["embedding"] == pytest.approx(each.sum(0) / np.linalg.norm(each.sum(0)), abs=1e-6)


def test_a_video_on_disk_is_streamed_in_turns_and_may_be_over_max_body(probe, tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "TURN_BYTES", 7 * 3 * graphs.SIDE**2)
    (tmp_path / "clip.mp4").write_bytes(VIDEO)
    (tmp_path / "cut.mkv").write_bytes((whole := video("matroska", g=10))[: len(whole) * 3 // 4])
    settings = load_settings({"model": [str(probe)], "device": "cpu", "decoders": 2, "max_body": len(VIDEO) // 2})
    options = OutputOptions(top_k=1, sampling=sampling_from(frames="all"))
    done = classify_files(settings, named_files([str(tmp_path)], with_videos=True), options, output=tmp_path / "o.csv")
    rows = [*csv.DictReader((tmp_path / "o.csv").read_text().splitlines())]
    assert [(row["name"][-8:], row["frame"]) for row in rows[:40]] == [("clip.mp4", str(n)) for n in range(40)]
    assert {row["name"][-7:] for row in rows[40:]} == {"cut.mkv"} and "cut short" in rows[-1]["error"]
    assert (done.images, done.failures) == (2, 1)


def test_the_command_reads_videos_in_folders_and_archives_and_resumes(probe, server, tmp_path):
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/a.MP4").write_bytes(VIDEO)
    with tarfile.open(tmp_path / "more.tar", "w") as archive:
        (member := tarfile.TarInfo("b.mov")).size = len(VIDEO)
        archive.addfile(member, io.BytesIO(VIDEO))
    command = "classify", "clips", "more.tar", "--model", probe, "--device", "cpu", "--top-k", 1, "-o", "o.jsonl"
    assert tripod(*command, "--every", 2, cwd=tmp_path).returncode == 0
    whole = (tmp_path / "o.jsonl").read_text()
    places = [(each["name"], each["seconds"]) for each in map(json.loads, whole.splitlines())]
    assert places == [(name, at) for name in ("clips/a.MP4", "more.tar/b.mov") for at in (0, 2)]
    (tmp_path / "o.jsonl").write_text("".join(whole.splitlines(keepends=True)[:3]))
    assert "tiles and frames asked for" in tripod(*command, "--every", 1, "--resume", cwd=tmp_path).stderr
    assert tripod(*command, "--every", 2, "--resume", cwd=tmp_path).returncode == 0
    assert (tmp_path / "o.jsonl").read_text() == whole


def test_videos_are_sorted_by_their_combined_label(server, tmp_path):
    (tmp_path / "clip.mp4").write_bytes(VIDEO)

    def sort(**sampling):
        options = OutputOptions(top_k=1, classes=("blue ↘",), sampling=sampling_from(every=1, **sampling))
        where = {"sort_into": tmp_path / "sorted", "server": Server(url=server.url)}
        classify_files(load_settings({}), [str(tmp_path / "clip.mp4")], options, **where)

    with pytest.raises(UserError, match="--combine max"):
        sort()
    sort(combine="max")
    assert [each.relative_to(tmp_path).parts for each in tmp_path.glob("sorted/*/*")] == [
        ("sorted", "blue ↘", "clip.mp4")
    ]
    with pytest.raises(UserError, match="--every"):
        named_files([str(tmp_path / "sorted")])


def test_a_servers_limits_on_frames_and_length_name_their_flags(probe):
    with serving(probe, "--device", "cpu", "--decoders", 1, "--max-frames", 5, "--max-duration", 3) as strict:
        assert "--max-duration" in post(strict, VIDEO, every=1).json()["detail"]
        twice = strict.post("/v1/classify?frames=all", files=[("f", PAGES)] * 2)
        assert (twice.status_code, "--max-frames" in twice.json()["detail"]) == (413, True)
        assert strict.device("cpu")["images"] == 0
        assert len(results(strict, PAGES, frames="all")) == 3
