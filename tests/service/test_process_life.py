"""Starting and stopping in unkind surroundings."""

import os
import re
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from tests.support.pictures import flat
from tests.support.plugins.faulty import SLOW
from tests.support.processes import COMMAND, serving, tripod, until
from tripod import Classifier, UserError


def survives_losing_its_worker(get):
    os.kill(get("/v1/devices").json()["devices"][0]["pid"], signal.SIGKILL)
    return until(lambda: (found := get("/v1/devices").json()["devices"][0])["restarts"] and found["state"] == "ready")


@pytest.mark.parametrize("redirection", ["2>&-", ">&- 2>&- <&-", ""], ids=["closed", "all closed", "no reader"])
def test_it_serves_without_standard_error(probe, redirection):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["sh", "-c", f'exec "$@" {redirection}', "-", *COMMAND, "serve", probe, "--device=cpu", f"--port={port}"]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", transport=httpx.HTTPTransport(retries=8)) as http,
    ):
        try:
            until(lambda: http.get("/health/ready", timeout=30).status_code == 200)
            process.stderr.close()
            assert survives_losing_its_worker(http.get)
            assert http.post("/v1/classify", content=flat(1)).status_code == 200
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_a_low_soft_limit_on_open_files_is_raised(probe):
    command = ["sh", "-c", 'ulimit -Sn 128; exec "$@"', "-", *COMMAND]
    with serving(probe, "--device", "cpu", command=command) as server, ExitStack() as connections:
        for _ in range(200):
            connections.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        assert survives_losing_its_worker(server.get)


def test_decoders_that_cannot_start_end_the_start(probe, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os, sys\nif 'Decoder' in sys.orig_argv[-1]: os._exit(7)")
    done = tripod("serve", probe, "--device", "cpu", "--port", 0, env={"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 1
    assert "an image decoder cannot start (it exited with 7)" in done.stderr


def test_a_second_interrupt_ends_the_server_at_once_and_quietly(probe, faulty):
    with serving(probe, "--device", "faulty", "--max-batch", "1", env=faulty) as server, ThreadPoolExecutor(1) as pool:
        long = pool.submit(server.post, "/v1/classify", files=[("f", flat(SLOW))] * 150)
        until(lambda: server.metric("tripod_queue_depth"))
        server.process.send_signal(signal.SIGINT)
        until(lambda: "Stopping" in server.log)
        while server.process.poll() is None:
            server.process.send_signal(signal.SIGINT)
            time.sleep(0.01)
        assert isinstance(long.exception(), httpx.TransportError)
        assert not re.search("Traceback|error", server.log)


def test_closing_a_classifier_releases_the_threads_that_wait_in_it(probe):
    with ThreadPoolExecutor(3) as pool:
        with Classifier(probe, device="cpu") as classifier:
            calls = [pool.submit(classifier.classify, [flat(1)] * 200_000) for _ in range(3)]
            until(lambda: all(call.running() for call in calls) and classifier.classify(flat(1)))
        for call in calls:
            with pytest.raises(UserError, match="is closed"):
                call.result(30)
