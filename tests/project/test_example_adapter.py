"""An outside adapter, written with public names alone, can do what the manual's page on adapters says."""

import pickle
import re

import numpy as np
import pytest

from tests.support import graphs
from tests.support.pictures import flat
from tests.support.processes import ROOT, plugins, serving
from tripod_backends import OutOfMemory

EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs/adapters.md").read_text(), re.DOTALL)[1]
RESTARTING = """
from dataclasses import replace
from tripod_backends import RestartRequired

class Restarting(ReferenceAdapter):
    def load(self, model):
        if not model.memo.adapter_data:
            raise RestartRequired("the first way failed", replace(model.memo, adapter_data=b"took the second way"))
        session = super().load(model)
        session.notes = [model.memo.adapter_data.decode()]
        return session
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    (folder / "my_package.py").write_text(EXAMPLE + RESTARTING)
    env = plugins(folder)
    next(folder.glob("*.dist-info/entry_points.txt")).write_text("[tripod.backends]\nreference = my_package:Restarting")
    (folder / "labels.txt").write_text("\n".join("abcdefghij"))
    settings = f'labels = "labels.txt"\n{graphs.PLAIN_SETTINGS}'
    model = graphs.save(folder, proto=graphs.network(side=graphs.SIDE), settings=settings)
    with serving(model, "--device", "reference", env=env) as server:
        yield server


def test_the_example_adapter_gives_the_embedding_that_the_last_layer_reads(server):
    (result,) = server.post("/v1/embed", content=flat(3)).json()["results"]
    assert (result["device"], len(result["embedding"])) == ("reference:0", 16)
    expected = graphs.network_scores(np.full((1, 3, graphs.SIDE, graphs.SIDE), 3))[0]
    np.testing.assert_allclose(server.classify(flat(3), top_k=0)["scores"], expected, rtol=1e-4, atol=1e-5)
    # The embedding has unit length, so the last layer turns it into the scores divided by some number.
    scores = graphs.network_weights()["w3"] @ result["embedding"]
    np.testing.assert_allclose(scores / np.linalg.norm(scores), expected / np.linalg.norm(expected), atol=1e-5)


def test_an_adapters_own_state_reaches_the_next_worker(server):
    assert "took the second way" in server.get("/v1/models/probe").text


def test_a_shortfall_of_memory_survives_the_way_out_of_the_worker():
    error = pickle.loads(pickle.dumps(OutOfMemory("it does not fit", shortfall_bytes=7)))
    assert (str(error), error.shortfall_bytes, OutOfMemory("unknown").shortfall_bytes) == ("it does not fit", 7, 0)
