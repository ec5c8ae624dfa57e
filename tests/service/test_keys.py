"""Named keys: the access file's rules, and what each key gets from every route and gRPC method."""

import asyncio
import base64
import codecs
import hashlib
import json
import pickle
from collections import namedtuple

import grpc
import httpx
import pytest
from fastapi import FastAPI
from typer.testing import CliRunner

from tests.support import graphs
from tests.support.pictures import flat
from tests.support.processes import serving, until
from tests.support.repository import put, truncated
from tripod import cli, logs, mount
from tripod.api.app import create_app
from tripod.api.oip.grpc_calls import HEALTH, INFERENCE, METHODS
from tripod.api.oip.grpc_handlers import Handlers
from tripod.config import Settings
from tripod.errors import UserError
from tripod.inference.keys import Key, add_key, read_keys
from tripod.inference.service import Service
from tripod.protos import message
from tripod.supervisor.routes import UnknownModel

HASH = hashlib.sha256(b"sesame").hexdigest()
ONE_KEY = f'["café"]\nsha256 = "{HASH}"\nmodels = ["birds"]\n'

# public: needs no key. any: any key. list: any key, and names only that key's models.
# model: a key for that model. control: such a key, with control.
HTTP = {
    "public": [
        *("GET /", "GET /static/{file}", "GET /ping"),
        *("GET /health/live", "GET /health/ready", "GET /v2/health/live", "GET /v2/health/ready"),
    ],
    "any": ["GET /docs", "GET /openapi.json", "GET /v2", "GET /health"],
    "list": [
        *("GET /v1/devices", "GET /v1/models", "GET /metrics", "GET /models"),
        *("GET /v2/models/stats", "POST /v2/repository/index"),
    ],
    "model": [
        *("POST /v1/classify", "POST /v1/embed", "POST /v1/explain", "POST /v1/preview", "GET /v1/models/{name}"),
        *(f"{method} /predictions/{{model}}{end}" for method in ("POST", "PUT") for end in ("", "/{version}")),
        *(
            f"{'POST' if end == '/infer' else 'GET'} /v2/models/{{name}}{version}{end}"
            for version in ("", "/versions/{version}")
            for end in ("", "/ready", "/config", "/stats", "/infer")
        ),
    ],
    "control": [
        *("POST /v1/models/{name}/unload", "POST /v1/models/{name}/load"),
        *("POST /v2/repository/models/{name}/unload", "POST /v2/repository/models/{name}/load"),
    ],
}
GRPC = {
    "public": ["ServerLive", "ServerReady", "Check", "Watch"],
    "any": ["ServerMetadata"],
    "list": ["RepositoryIndex"],
    "model": ["ModelReady", "ModelMetadata", "ModelConfig", "ModelStatistics", "ModelInfer", "ModelStreamInfer"],
    "control": ["RepositoryModelUnload", "RepositoryModelLoad"],
}
CALLERS = ("none", "wrong", "other", "user", "admin", "shared")
STATUSES = {
    "public": (200, 200, 200, 200, 200, 200),
    "any": (401, 401, 200, 200, 200, 200),
    "list": (401, 401, 200, 200, 200, 200),
    "model": (401, 401, 403, 200, 200, 200),
    "control": (401, 401, 403, 403, 200, 200),
}
AS_HTTP = {"UNAUTHENTICATED": 401, "PERMISSION_DENIED": 403, "NOT_FOUND": 404, "INVALID_ARGUMENT": 400}
Reply = namedtuple("Reply", "status text")


class Callers:
    """Calls a server of the models birds and whales, over HTTP and gRPC, with the key of a given name."""

    def __init__(self, server, channel, keys):
        self.server, self.channel, self.keys = server, channel, keys

    def headers(self, caller):
        return {"authorization": f"Bearer {self.keys[caller]}"} if caller in self.keys else {}

    def ask(self, caller, route, model="birds"):
        return (self.http if " " in route else self.grpc)(caller, route, model)

    def http(self, caller, route, model):
        method, template = route.split()
        image = {"name": "files", "datatype": "BYTES", "shape": [1], "data": [base64.b64encode(flat(2)).decode()]}
        body = json.dumps({"inputs": [image]}) if route.endswith("infer") else "" if "/v2" in route else flat(2)
        response = self.server.http.request(
            method,
            template.format(name=model, model=model, version=1, file="console.css"),
            params={"model": model} if model and "{" not in template else {},
            content=body if method != "GET" else None,
            headers=self.headers(caller),
        )
        return Reply(response.status_code, response.content.decode("latin-1"))

    def grpc(self, caller, method, model):
        path = grpc_path(method)
        kind = METHODS[path].request if path in METHODS else "Empty" if method == "Watch" else "InferRequest"
        image = {"name": "files", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [flat(2)]}}
        fields = {
            "ModelReference": {"name": model},
            "ControlRequest": {"model_name": model},
            "InferRequest": {"model_name": model, "inputs": [image]},
        }
        request = message(f"inference.{kind}")(**fields.get(kind, {})).SerializeToString()
        metadata = [*self.headers(caller).items(), ("triton_grpc_error", "true")]
        call = self.channel.unary_stream(path)(request, metadata=metadata, timeout=120)
        try:
            answers = [next(call)] if method == "Watch" else list(call)
        except grpc.RpcError as error:
            return Reply(AS_HTTP.get(error.code().name, error.code()), error.details())
        call.cancel()
        return Reply(200, b"".join(answers).decode("latin-1"))


def grpc_path(method):
    return f"/{HEALTH if method in ('Check', 'Watch') else INFERENCE}/{method}"


@pytest.fixture(scope="module")
def callers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    (folder / "models/birds/1").mkdir(parents=True)
    graphs.save(folder / "models/birds/1", "model", graphs.network(), None)
    put(folder / "models/whales.onnx", 3)
    truncated(folder / "models/whales-broken.onnx")
    (folder / "models/whales-notes").mkdir()
    file = folder / "keys.toml"
    keys = {
        "wrong": "wrong-secret",
        "shared": "shared-secret",
        "other": add_key(file, "other", ["whales"], control=True),
        "user": add_key(file, "user", ["birds"], control=False),
        "admin": add_key(file, "admin", ["birds", "later"], control=True),
    }
    flags = "--device", "cpu", "--grpc-port", 0, "--allow-model-control", "--access-log", "--log-format", "json"
    with (
        serving(folder / "models", *flags, "--access-file", file, "--api-key", keys["shared"]) as server,
        grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        yield Callers(server, channel, keys)
        assert not any(key in server.log for key in keys.values())


def routes_of(router):
    for route in router.routes:
        if inner := getattr(route, "original_router", None):
            yield from routes_of(inner)
        else:
            path = route.path.replace("/static/{name}", "/static/{file}")
            yield from (f"{method} {path}" for method in route.methods - {"HEAD"})


def test_the_table_has_every_route_and_grpc_method(monkeypatch):
    front = Service(Settings()).front
    assert set(routes_of(create_app(front))) == {route for routes in HTTP.values() for route in routes}
    monkeypatch.setattr(grpc, "method_handlers_generic_handler", lambda name, of: [f"/{name}/{each}" for each in of])
    served = {path for paths in Handlers(front, None).services() for path in paths}
    assert served == {grpc_path(method) for methods in GRPC.values() for method in methods}


@pytest.mark.parametrize(
    ("need", "route"), [(need, route) for table in (HTTP, GRPC) for need in table for route in table[need]]
)
def test_each_key_gets_only_what_it_may_have(callers, need, route):
    replies = {}
    for caller in CALLERS:
        replies[caller] = callers.ask(caller, route)
        if "unload" in route.lower():
            assert (callers.ask("shared", "GET /v1/models/{name}").status == 200) == (replies[caller].status != 200)
            assert callers.ask("shared", "POST /v1/models/{name}/load").status == 200
    assert tuple(each.status for each in replies.values()) == STATUSES[need], replies
    assert "whales" not in replies["user"].text + replies["admin"].text
    if need == "list":
        assert "birds" in replies["user"].text and "birds" not in replies["other"].text
        assert "birds" in replies["shared"].text and "whales" in replies["shared"].text


@pytest.mark.parametrize("route", [*HTTP["model"], *GRPC["model"], *HTTP["control"], *GRPC["control"]])
def test_no_error_tells_of_another_model(callers, route):
    names = "whales", "whales-broken", "whales-notes", "absent"
    refusals = {callers.ask("admin", route, name).text.replace(name, "NAME") for name in names}
    assert len(refusals) == 1 and "may not use the model 'NAME'" in refusals.pop()
    missing = callers.ask("admin", route, "later")
    assert missing.status == (200 if route == "ModelReady" else 404) and "whales" not in missing.text


@pytest.mark.parametrize("route", ["POST /v1/classify", "POST /v1/embed", "POST /v1/explain", *GRPC["model"][1:]])
def test_a_request_that_names_no_model_gets_its_keys_only_one(callers, route):
    reply = callers.ask("user", route, "")
    assert reply.status == 200 and "birds" in reply.text and "whales" not in reply.text


def test_broken_models_and_skipped_entries_are_shown_only_to_their_keys(callers):
    assert "whales-broken" in callers.ask("shared", "GET /health").text
    assert "whales-notes" in callers.ask("shared", "GET /v1/models").text
    assert json.loads(callers.ask("user", "GET /health").text)["status"] == "ok"


def test_the_log_names_the_key(callers):
    for caller in ("user", "shared"):
        callers.server.get("/v2", headers={"X-API-Key": callers.keys[caller], "X-Request-ID": f"from-{caller}"})
    until(lambda: "from-shared" in callers.server.log)
    keys = {line.get("request_id"): line.get("key") for line in map(json.loads, callers.server.log.splitlines())}
    assert (keys["from-user"], keys["from-shared"]) == ("user", "api-key")


def test_a_mounted_tripod_has_keys_and_a_prediction_log(probe, tmp_path):
    key, app = add_key(tmp_path / "keys.toml", "shop", ["probe"], control=False), FastAPI()
    files = {"access_file": tmp_path / "keys.toml", "prediction_log": tmp_path / "log"}
    mount(app, "/vision", model=probe, device="cpu", decoders=1, **files)

    async def statuses():
        async with app.router.lifespan_context(app), httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            url = "http://localhost/vision/v1/classify"
            return [(await client.post(url, content=flat(2), headers={"x-api-key": k})).status_code for k in ("", key)]

    assert asyncio.run(statuses()) == [401, 200]
    assert json.loads((tmp_path / "log").read_text())["key"] == "shop"


def test_a_list_of_models_stays_apart_from_its_message_between_processes():
    error = pickle.loads(pickle.dumps(UnknownModel("no c", "it has", ["a", "b"])))
    assert (error.code, error.detail, error.names) == ("model_not_found", "no c", ["a", "b"])


@pytest.mark.parametrize(
    "data",
    [
        ONE_KEY.encode(),
        codecs.BOM_UTF8 + ONE_KEY.replace("\n", "\r\n").encode(),
        ONE_KEY.encode("utf-16"),
        ONE_KEY.encode("cp1252"),
        ONE_KEY.replace(HASH, HASH.upper()).rstrip().encode(),
    ],
)
def test_an_access_file_is_read_and_added_to_however_it_was_saved(tmp_path, monkeypatch, data):
    monkeypatch.setattr(logs, "configure", lambda: None)  # The tests that follow keep their own logging.
    (file := tmp_path / "keys.toml").write_bytes(data)
    done = CliRunner().invoke(
        cli.create_app(["key"]), ["key", str(file), "shop.eu", "--model", "a", "--model", "b", "--control"]
    )
    keys, made = read_keys(Settings(access_file=file)), done.stdout.strip()
    assert keys.find(b"sesame") == Key(name="café", models=frozenset(["birds"]), control=False)
    assert keys.find(made.encode()) == Key(name="shop.eu", models=frozenset("ab"), control=True)
    assert made not in file.read_text() and keys.find(HASH.encode()) is None
    with pytest.raises(UserError, match="already"):
        add_key(file, "shop.eu", None, control=False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" \n", "is empty"),
        ("[a\n", "not valid TOML"),
        ('a = "sesame"', "not a table"),
        ('[a]\nsha256 = "sesame"', "64 hex digits"),
        ("[a]\n", "needs sha256"),
        (f'[a]\nsha256 = "{HASH}"\nmodel = ["x"]', "did you mean 'models'"),
        (f'[a]\nsha256 = "{HASH}"\nmodels = "x"', "not a list"),
        (f'[a]\nsha256 = "{HASH}"\ncontrol = "false"', "without quotes"),
        (f'[a.b]\nsha256 = "{HASH}"', 'write ["a.b"]'),
        (f'["a\\n"]\nsha256 = "{HASH}"', "printable"),
        (f'[api-key]\nsha256 = "{HASH}"', "another name"),
        (f'[a]\nsha256 = "{HASH}"\n[b]\nsha256 = "{HASH}"', "[a] and [b]"),
        (f'[a]\nsha256 = "{HASH}"', "same key as --api-key"),
    ],
)
def test_a_mistake_in_the_access_file_is_named_and_no_key_is_quoted(tmp_path, text, words):
    (tmp_path / "keys.toml").write_text(text)
    with pytest.raises(UserError) as caught:
        read_keys(Settings(access_file=tmp_path / "keys.toml", api_key="sesame"))
    assert words in str(caught.value) and "sesame" not in str(caught.value)


@pytest.mark.parametrize("text", ["# none yet", f'[blank]\nsha256 = "{hashlib.sha256(b"").hexdigest()}"'])
def test_no_access_file_admits_a_request_without_a_key(tmp_path, text):
    (tmp_path / "keys.toml").write_text(text)
    keys = read_keys(Settings(access_file=tmp_path / "keys.toml"))
    assert keys.identify({}) is keys.identify({b"x-api-key": b"", b"authorization": b"Bearer "}) is None
