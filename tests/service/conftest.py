import pytest

from tests.support import graphs
from tests.support.processes import COMMAND, plugins, serving


@pytest.fixture(scope="session")
def probe(tmp_path_factory):
    labels = [f"{colour} {corner}" for colour in ("red", "green", "blue") for corner in ("↖", "↗", "↙", "↘")]
    return graphs.save(tmp_path_factory.mktemp("probe"), settings=f"{graphs.PLAIN_SETTINGS}labels = {labels}")


@pytest.fixture(scope="session")
def server(probe):
    """Shared by the tests that change nothing. None of them may cost it a process."""
    with serving(probe, "--device", "cpu", command=COMMAND) as running:
        yield running
        assert running.metric("tripod_worker_restarts_total") == running.metric("tripod_decoder_restarts_total") == 0


@pytest.fixture
def faulty(tmp_path):
    return plugins(tmp_path, faulty="faulty:FaultyAdapter")
