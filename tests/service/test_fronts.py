"""Several fronts behave as one server."""

import asyncio
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import psutil
import pytest

from tests.support import graphs
from tests.support.pictures import flat
from tests.support.plugins import faulty as greys
from tests.support.processes import busy, serving, tripod, until
from tripod.config import Settings
from tripod.errors import UserError
from tripod.processes.frames import Unpacker
from tripod.server.credentials import read_credentials
from tripod.server.front_client import FrontClient
from tripod.server.fronts import FrontPool, usual_fronts
from tripod.supervisor.supervisor import Supervisor
from tripod.worker.link import FrontLink
from tripod.worker.messages import Finished

TWO = "--fronts", "2", "--decoders", "2"


@contextmanager
def one_client_each(server):
    """A kept-alive client on each front, made while only that front can accept."""
    fronts = server.fronts()
    with ExitStack() as stack:
        clients = []
        for other in reversed(fronts):
            other.suspend()
            until(lambda other=other: other.status() == "stopped")
            limits = httpx.Limits(keepalive_expiry=None)
            client = stack.enter_context(httpx.Client(base_url=server.url, timeout=60, trust_env=False, limits=limits))
            assert client.get("/health/live").status_code == 200
            other.resume()
            clients.append(client)
        yield clients


def scores(client, grey, **query):
    return client.post("/v1/classify", content=flat(grey), params={"top_k": 0, **query}).json()["results"][0]["scores"]


def test_the_default_follows_the_cores_and_needs_a_gpu():
    assert [usual_fronts(cores, has_gpu=True) for cores in (1, 4, 5, 16, 192)] == [1, 1, 2, 4, 8]
    assert usual_fronts(64, has_gpu=False) == 1


@pytest.mark.parametrize(("device", "fronts"), [("faulty", 2), ("cpu", 0)])
def test_a_host_of_eight_cores_gets_front_processes_only_for_a_gpu(probe, faulty, device, fronts):
    start = "from tripod_backends import host; host.cpu_count = lambda: 8; from tripod.cli import main; main()"
    flags = "--device", device, "--decoders", "2"
    with serving(probe, *flags, env=faulty, command=[sys.executable, "-c", start]) as server:
        assert (len(server.fronts()), len(server.decoders())) == (fronts, 2)
        assert server.classify(flat(3), top_k=0)["scores"] == [3] * 12


def test_every_front_shows_the_same_server_and_control_reaches_all_before_it_answers(tmp_path):
    graphs.save(tmp_path, "one")
    with (
        serving(tmp_path, "--device", "cpu", "--allow-model-control", *TWO) as server,
        one_client_each(server) as clients,
    ):
        first, second = clients
        assert [scores(client, 3) for client in (first, second, second)] == [[3] * 12] * 3
        for client in clients:
            assert 'tripod_images_total{device="cpu",model="one"} 3.0' in client.get("/metrics").text
            assert client.get("/health").json()["devices"][0]["images"] == 3
        assert first.get("/v1/models").json() == second.get("/v1/models").json()
        with busy(server, clients=4, models=["one"], gains=(1, 2, 3)):
            for gain, (asking, other) in [(2, clients), (3, clients[::-1])]:
                graphs.save(tmp_path, "one", graphs.quadrants(gain=gain))
                assert asking.post("/v1/models/one/load").json()["ready"]
                assert scores(other, 3) == [3 * gain] * 12
        assert first.post("/v1/models/absent/load").json()["code"] == "model_not_found"
        server.fronts()[1].suspend()
        with ThreadPoolExecutor(1) as pool:
            unloading = pool.submit(first.post, "/v1/models/one/unload")
            with pytest.raises(TimeoutError):
                unloading.result(1)
            server.fronts()[1].resume()
        assert (unloading.result().status_code, second.get("/v1/models").json()) == (200, {"models": []})
        held_by = {each.pid for each in psutil.net_connections("tcp") if each.raddr and each.laddr.port == server.port}
        assert held_by - {None} == {each.pid for each in server.fronts()}
        assert "cannot listen" in tripod("serve", tmp_path, "--port", server.port, *TWO).stderr


def test_the_limits_are_the_whole_servers_and_a_dead_front_gives_its_part_back(probe, faulty, tmp_path):
    flags = "--device", "faulty", "--max-queue", "1", "--batch-timeout", "60", *TWO
    with serving(probe, *flags, env=faulty) as server, one_client_each(server) as (first, second):
        worker = psutil.Process(server.device("faulty:0")["pid"])
        worker.suspend()
        with ThreadPoolExecutor(1) as pool:
            held = pool.submit(scores, first, 1)
            until(lambda: "tripod_admitted_requests 1.0" in second.get("/metrics").text)
            assert second.post("/v1/classify", content=flat(2)).json()["code"] == "queue_full"
            server.fronts()[0].kill()
            assert isinstance(held.exception(), httpx.TransportError)
        worker.resume()
        until(lambda: "tripod_admitted_requests 0.0" in second.get("/metrics").text)
        assert scores(second, 2) == [2] * 12


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_front_costs_only_its_own_connections_and_no_counter_falls(probe, tmp_path, number):
    (key := tmp_path / "key").write_text("secret")
    flags = "--device", "cpu", "--batch-timeout", "2", "--api-key-file", key, *TWO
    with serving(probe, *flags, headers={"X-API-Key": "secret"}) as server, one_client_each(server) as (first, second):
        first.headers["X-API-Key"] = second.headers["X-API-Key"] = "secret"
        key.unlink()
        assert scores(first, 1) == [1] * 12
        assert 'model="probe"} 1.0' in second.get("/metrics").text
        lost, kept = server.fronts()
        family = [lost, *lost.children()]
        lost.send_signal(number)
        answered = 1
        while "tripod_front_restarts_total 1.0" not in second.get("/metrics").text:
            assert scores(second, 2) == [2] * 12
            answered += 1
        until(lambda: not any(each.is_running() and each.status() != "zombie" for each in family))
        until(lambda: len(server.decoders()) == 2)
        kept.suspend()
        assert server.classify(flat(3), top_k=0)["scores"] == [3] * 12
        kept.resume()
        assert server.metric("tripod_images_total") == answered + 1
        assert (server.device("cpu")["restarts"], "Replacing a front" in server.log) == (0, True)


def test_a_paused_front_is_not_taken_for_idle_and_one_that_misses_a_worker_is_replaced(probe):
    with serving(probe, "--device", "cpu", "--idle-unload", 3, *TWO) as server:
        with busy(server, clients=2) as answers:
            evictions, fronts = server.metric("tripod_model_evictions_total"), server.fronts()
            time.sleep(3)  # Until then, the model has been in memory too briefly to count as idle.
            for front in fronts:
                front.suspend()
            time.sleep(2)
            for front in fronts:
                front.resume()
            enough = len(answers) + 20
            until(lambda: len(answers) > enough)
            assert server.metric("tripod_model_evictions_total") == evictions
        worker = psutil.Process(server.device("cpu")["pid"])
        for front in fronts:
            front.rlimit(psutil.RLIMIT_NOFILE, (3, 3))
        worker.kill()
        until(lambda: server.log.count("raise the limit on open files") == 2)
        assert "Replacing a front" in server.log
        assert httpx.post(f"{server.url}/v1/classify", content=flat(1), timeout=120, trust_env=False).status_code == 200


def test_a_front_that_fails_as_it_begins_to_accept_is_forgotten(monkeypatch):
    """Otherwise its closed arena's number, which another file may have by then, would go to each new worker."""
    told = []

    async def accept(front):
        raise UserError("the gRPC port is taken")

    async def start_and_publish():
        supervisor = Supervisor(settings := Settings(decoders=1))
        pool = FrontPool(settings, supervisor, socket.create_server(("127.0.0.1", 0)), 1)
        with pytest.raises(UserError, match="port is taken"):
            await pool.start(read_credentials(settings))
        monkeypatch.setattr(FrontClient, "publish", lambda front, routes: told.append(front))
        await supervisor.stop()
        await pool.stop()

    monkeypatch.setattr(FrontClient, "accept", accept)
    asyncio.run(start_and_publish())
    assert not told


def test_a_worker_batches_what_all_fronts_send_and_its_loss_costs_none_of_them_a_request(probe, faulty):
    with (
        serving(probe, "--device", "faulty", *TWO, env=faulty) as server,
        one_client_each(server) as clients,
        ThreadPoolExecutor(3) as pool,
    ):
        for restarts in range(2):
            worker = psutil.Process(server.device("faulty:0")["pid"])
            slow = pool.submit(server.classify, flat(greys.SLOW))
            until(lambda: server.metric("tripod_admitted_requests") == 1 and not server.metric("tripod_queue_depth"))
            worker.suspend()
            answers = [pool.submit(scores, client, grey) for grey, client in enumerate(clients, 1)]
            until(lambda: server.metric("tripod_queue_depth") >= 2)
            worker.kill() if restarts else worker.resume()
            assert [each.result()[0] for each in answers] == [1, 2] and slow.result()["device"] == "faulty:0"
        assert server.metric("tripod_batch_size_sum") == server.metric("tripod_images_total") == 6
        assert server.device("faulty:0")["restarts"] == 1


def test_a_frozen_front_with_unread_answers_does_not_hold_up_the_device():
    near, far = socket.socketpair()
    link, reports = FrontLink(far, None), [Finished([n], [os.urandom(1 << 20)], 0, 1) for n in range(8)]
    for report in reports:
        link.send(report)
    unpacker, received = Unpacker(), []
    with near:
        while len(received) < len(reports):
            received += unpacker.feed(near.recv(1 << 20))
    assert received == reports


def test_one_signal_drains_every_front(probe, faulty):
    flags = "--device", "faulty", "--max-batch", "1", "--drain-delay", "1", *TWO
    with serving(probe, *flags, env=faulty) as server, one_client_each(server) as clients:
        family = server.family()
        with ThreadPoolExecutor(2) as pool:
            files = [("f", flat(greys.SLOW))] * 4
            accepted = [pool.submit(client.post, "/v1/classify", files=files) for client in clients]
            until(lambda: server.metric("tripod_admitted_requests") == 2)
            for process in family:
                process.terminate()
            until(lambda: server.get("/health/ready").status_code == 503)
        assert [len(each.result().json()["results"]) for each in accepted] == [4, 4]
        assert server.process.wait(30) == 0
        assert not any(process.is_running() for process in family)


def test_what_stops_a_front_from_starting_stops_the_server(probe, tmp_path):
    done = tripod("serve", probe, "--device", "cpu", "--port", "0", "--tls-cert", tmp_path / "absent.pem", *TWO)
    assert (done.returncode, "cannot use --tls-cert" in done.stderr) == (1, True)
