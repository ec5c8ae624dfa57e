"""Fetching from a mirror of the hub on loopback, which may serve files without listing them."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tripod import UserError
from tripod.models import hub
from tripod.models.sources import locate

COMMIT = "c" * 40
DESCRIBED = {"config.json": b"{}", "preprocessor_config.json": b"{}"}
SHARDS = [f"model-0000{part}-of-00002.safetensors" for part in (1, 2)]
OPEN_CLIP = {"open_clip_config.json": b"{}", "open_clip_model.safetensors": b"\x02\0\0\0\0\0\0\0{}"}


class Mirror(BaseHTTPRequestHandler):
    """Serves `server.files`, where a number is the status that a file gets. A listing gets `server.listing`."""

    def do_GET(self):
        files = self.server.files
        if self.path.startswith("/api/"):
            entries = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in files]
            found = json.dumps(entries).encode() if self.server.listing == 200 else self.server.listing
        else:
            found = files.get(self.path.split("/", 5)[5], 404)
        status, body = (found, b"") if isinstance(found, int) else (200, found)
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    import huggingface_hub
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        # The library reads HF_ENDPOINT and its other variables once, as it is imported.
        monkeypatch.setattr(huggingface_hub, "list_repo_files", huggingface_hub.HfApi(url).list_repo_files)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        for name, value in {"ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": False}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("TRIPOD_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")

        def fetched(files, listing=403):
            server.files, server.listing = files, listing
            folder = hub.fetch("someone/pets")
            assert folder.name == COMMIT
            return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}

        yield fetched
        server.shutdown()


@pytest.mark.parametrize("listing", [200, 403, 404, b"<html>"])
@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": b"a", "tripod.toml": b"labels = 'names.txt'", "names.txt": b"cat"},
        {"onnx/model.onnx": b"a", "onnx/model.onnx_data": b"b"},
        {"model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode()}
        | dict.fromkeys(SHARDS, b"a"),
    ],
    ids=["labels", "onnx", "shards"],
)
def test_a_model_is_fetched_whole_whether_or_not_it_can_be_listed(fetch, listing, files):
    assert fetch(DESCRIBED | files | {"modeling.py": b"code"}, listing) == DESCRIBED | files


def test_a_file_that_may_exist_is_not_taken_to_be_absent(fetch):
    with pytest.raises(UserError, match="could not be fetched"):
        fetch({"config.json": b"{}", "preprocessor_config.json": 400, "model.safetensors": b"a"})


@pytest.mark.parametrize(
    ("files", "listing", "mention"),
    [
        (OPEN_CLIP, 200, "open_clip's format"),
        (OPEN_CLIP, 403, "open_clip's format"),
        ({"best.pth": b"a"}, 200, r"its other files \(best.pth\)"),
        ({}, 403, "could not be fetched"),
    ],
)
def test_a_repository_that_cannot_be_served_is_called_what_it_is(fetch, files, listing, mention):
    with pytest.raises(UserError, match=mention):
        fetch(files, listing)


@pytest.mark.parametrize("name", ["", "open_clip_model.safetensors"])
def test_a_downloaded_open_clip_model_is_called_what_it_is(tmp_path, name):
    for file, data in OPEN_CLIP.items():
        (tmp_path / file).write_bytes(data)
    with pytest.raises(UserError, match="open_clip's format"):
        locate(str(tmp_path / name))
