"""Reading tar and zip archives, and dividing a job into shards. No model runs here."""

import asyncio
import gzip
import io
import os
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support.archives import tar_of, zip_of
from tests.support.pictures import flat
from tripod.errors import UserError
from tripod.inference.request import Unreadable
from tripod.jobs.inputs import Inputs, named_files
from tripod.jobs.shards import WHOLE, Shard

A, B, C = map(flat, (1, 2, 3))
MAKERS = {"tar": tar_of, "tar.gz": lambda members: gzip.compress(tar_of(members)), "zip": zip_of}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


def read(*arguments, shard=WHOLE):
    """Each image's name, with its bytes, its path or its error's text."""

    async def work():
        images = Inputs(named_files(arguments), shard, is_unique=True).read(lambda _: False, 1000)
        return [(name, str(each.error) if isinstance(each, Unreadable) else each) async for name, each in images]

    return asyncio.run(work())


def read_archive(name, data):
    Path(name).write_bytes(data)
    return read(name)


@pytest.mark.parametrize("ending", MAKERS)
def test_members_are_chosen_as_a_folders_files_are_and_nothing_is_unpacked(tmp_path, ending):
    long = "é" * 80 + "/b.PNG"
    passed_over = ["a.cls", "a.json", "__MACOSX/._a.png", ".git/x.png", "inner.zip"]
    members = [("./a.png", A), (long, B), ("bare", C), ("README", b"words"), ("../out.png", A), ("/root.png", B)]
    found = read_archive(f"p.{ending}", MAKERS[ending]([*members, *((name, A) for name in passed_over)]))
    expected = [("a.png", A), (long, B), ("bare", C), ("../out.png", A), ("root.png", B)]
    assert found == [(f"p.{ending}/{name}", data) for name, data in expected]
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["here", f"p.{ending}"]


@pytest.mark.parametrize("ending", MAKERS)
def test_a_member_that_is_empty_or_too_large_fails_alone(ending):
    members = [("large.png", bytes(1001)), ("empty.png", b""), ("most.png", bytes(1000))]
    large, empty, most = (each for _, each in read_archive(f"p.{ending}", MAKERS[ending](members)))
    assert "--max-body" in large and "empty" in empty and most == bytes(1000)


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_a_link_in_a_tar_is_not_followed(kind):
    Path("mine.png").write_bytes(A)
    link = tarfile.TarInfo("link.png")
    link.type, link.linkname = kind, "mine.png"
    (_, refusal), after = read_archive("p.tar", link.tobuf() + tar_of([("b.png", B)]))
    assert "--dereference" in refusal and after == ("p.tar/b.png", B)


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("ending", MAKERS)
def test_a_repeated_name_gets_a_number(ending):
    found = read_archive(f"p.{ending}", MAKERS[ending]([("a.png", A), ("a.png", B)]))
    assert found == [(f"p.{ending}/a.png", A), (f"p.{ending}/a.png#1", B)]


@pytest.mark.parametrize("ending", MAKERS)
def test_an_archive_cut_anywhere_gives_whole_images_and_says_if_any_are_lost(ending):
    whole = MAKERS[ending]([("a.png", A), ("b.png", B), ("c.png", C)])
    for size in sorted({*range(0, min(len(whole), 3600), 37), *range(0, len(whole), 512)}):
        found = read_archive(f"p.{ending}", whole[:size])
        images = [each for _, each in found if isinstance(each, bytes)]
        assert images == [A, B, C][: len(images)]
        assert len(images) == 3 or (found[-1][0] == f"p.{ending}" and "copy it again" in found[-1][1])


def test_a_damaged_header_is_not_taken_for_the_end_of_a_tar():
    data = bytearray(tar_of([("a.png", A), ("b.png", B)]))
    data[data.index(b"b.png")] = 0xFF
    first, (name, error) = read_archive("p.tar", data)
    assert first == ("p.tar/a.png", A) and name == "p.tar" and "damaged" in error


def test_tars_that_were_joined_or_unpacked_by_a_browser_are_read_whole():
    found = read_archive("p.tar.gz", tar_of([("a.png", A)]) + tar_of([("b.png", B)]))
    assert [each for _, each in found] == [A, B]


def test_a_zips_damaged_or_unusual_member_fails_alone():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.png", A)
        archive.writestr("b.png", B, zipfile.ZIP_BZIP2)
        archive.writestr("folder\\c.png", C)
    (_, damaged), (_, unusual), sound = read_archive("p.zip", file.getvalue().replace(A, A[::-1]))
    assert "damaged" in damaged and "Deflate" in unusual and sound == ("p.zip/folder/c.png", C)


def test_ranges_and_folders_name_shards():
    os.mkdir("shards")
    for number in (9, 10):
        Path(f"shards/t-{number:03}.tar").write_bytes(tar_of([("a.png", A)]))
    both = [("shards/t-009.tar/a.png", A), ("shards/t-010.tar/a.png", A)]
    *found, (name, error) = read("shards/t-{009..011}.tar")
    assert found == both == read("shards") and name == "shards/t-011.tar" and "No such file" in error
    Path("shards/b.png").write_bytes(B)
    assert read("shards") == [("shards/b.png", Path("shards/b.png"))]
    with pytest.raises(UserError, match="give a range"):
        read("t-{0..9999}-{0..9999}.tar")


def test_shards_hold_each_image_once_in_parts_of_about_one_size():
    Path("p.tar").write_bytes(tar_of([(f"{number}.png", A) for number in range(200)]))
    arguments = "p.tar", *(f"{number}.png" for number in range(100))
    parts = [[name for name, _ in read(*arguments, shard=Shard(index, 3))] for index in range(3)]
    assert sorted(name for part in parts for name in part) == sorted(name for name, _ in read(*arguments))
    assert all(75 < len(part) < 125 for part in parts)


def test_an_images_shard_never_changes():
    """Later releases resume these runs. Each number is the name's SHA-256, cut to 8 bytes, modulo 1,000."""
    assert all(
        Shard(index, 1000).holds(name) for name, index in {"a.png": 672, "./a.png": 672, "p.tar/é.jpg": 807}.items()
    )


@pytest.mark.parametrize("text", ["", "2", "2/2", "-1/2", "0/0", "a/b", "1/2/3"])
def test_a_bad_shard_is_refused_with_an_example(text):
    with pytest.raises(UserError, match="such as 0/4"):
        Shard.parse(text)
