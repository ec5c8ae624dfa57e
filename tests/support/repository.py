"""Folders of models whose answers tell them apart: each multiplies an image's grey by its own gain."""

import signal

import onnx

from tests.support import graphs
from tests.support.pictures import flat
from tests.support.processes import until


def put(path, gain=1, settings=graphs.PLAIN_SETTINGS, ballast=0):
    """With `ballast`, the model has that many KiB of weights that change nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    proto = graphs.heavy(gain, ballast) if ballast else graphs.quadrants(gain=gain)
    if settings:
        path.with_suffix(".toml").write_text(settings)
    onnx.save(proto, path)
    return path


def versions(folder, *numbers, config=None, **options):
    """Each version's gain is its number."""
    for number in numbers:
        put(folder / str(number) / "model.onnx", number, **options)
    if config is not None:
        (folder / "config.pbtxt").write_text(config)
    return folder


def truncated(path):
    path.write_bytes(put(path).read_bytes()[:120])
    return path


def ask(server, model, **query):
    """The version that the answer names, and the gain of the weights that computed it."""
    response = server.post("/v1/classify", content=flat(2), params={"model": model, "top_k": 0, **query})
    assert response.status_code == 200, response.text
    return response.json()["version"], round(response.json()["results"][0]["scores"][0] / 2, 2)


def states(server):
    return {each["name"]: each["state"] for each in server.get("/v1/models").json()["models"]}


def loaded(server):
    return sorted(name for name, state in states(server).items() if state == "ready")


def rescan(server):
    before = server.log.count("Rescanned")
    server.process.send_signal(signal.SIGHUP)
    until(lambda: server.log.count("Rescanned") > before)
