"""A cache entry holds the model whose hash names it, whatever happens to the file during its import."""

import asyncio
import os

import pytest

from tripod import UserError
from tripod.models import cache, external
from tripod.models.metadata import ImportOptions, ModelMetadata
from tripod.models.sources import Source

METADATA = {"input_name": "x", "layout": "nchw", "dtype": "float32", "channels": 3, "height": 8, "width": 8}
METADATA |= {"outputs": 2, "weight_bytes": 0, "activation_bytes_per_image": 0, "origins": {}}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIPOD_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "model.onnx").write_text("old")
    return tmp_path / "model.onnx"


def imported(path, before=(), after=()):
    """The text that the cache holds for a file. Each import runs one step of `before`, reads, and one of `after`."""
    before, after = iter(before), iter(after)

    async def build(folder):
        await asyncio.sleep(0.02)  # File times move in ticks of a few milliseconds.
        next(before, lambda: None)()
        text = path.read_text()
        next(after, lambda: None)()
        if not text:
            raise UserError("it is empty")
        return ModelMetadata(output_name=text, **METADATA)

    return asyncio.run(cache.imported(Source(format="onnx", path=path), ImportOptions(), build, None))[0].output_name


def test_a_file_replaced_during_its_import_is_not_cached_under_the_old_hash(path):
    assert imported(path, before=[lambda: path.write_text("new")]) == "new"
    path.write_text("old")
    assert imported(path) == "old"


def test_a_file_that_is_put_back_with_its_old_date_before_the_import_ends(path):
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    put_back = lambda: (path.write_text("old"), os.utime(path, ns=times))  # noqa: E731
    assert imported(path, [lambda: path.write_text("new")], [put_back]) == "old"


def test_a_link_that_points_elsewhere_for_a_moment(path):
    (other := path.with_name("other.onnx")).write_text("new")
    (link := path.with_name("current.onnx")).symlink_to(path)

    def point_at(target):
        return lambda: (link.unlink(), link.symlink_to(target))

    assert imported(link, [point_at(other)], [point_at(path)]) == "old"


def test_a_file_that_was_read_half_copied_is_imported_again(path):
    assert imported(path, [lambda: path.write_text("")], [lambda: path.write_text("new")]) == "new"


def test_a_file_that_keeps_changing_is_refused_and_leaves_no_entry(path):
    with pytest.raises(UserError, match="rename it when it is complete"):
        imported(path, before=[lambda n=n: path.write_text(f"new {n}") for n in range(9)])
    assert not [*path.parent.glob("cache/models/*/")]


def test_an_entry_of_an_earlier_release_is_not_trusted(path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(cache, "_FORMAT", 4)
        imported(path)
    imports = []
    imported(path, before=[lambda: imports.append(path)])
    imported(path, before=[lambda: imports.append(path)])
    assert imports == [path]


def test_external_data_is_noticed_wherever_the_file_names_it(path, monkeypatch):
    monkeypatch.setattr(external, "_PIECE_BYTES", 32)
    for place in range(70):
        path.write_bytes(bytes(place) + b"\n\x08location\x12" + bytes(70 - place))
        assert external._has_location_key(path), place
    path.write_bytes(bytes(96))
    assert not external._has_location_key(path)
