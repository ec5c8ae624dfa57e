"""Kills and freezes workers, decoders and fronts under load, and checks every answer against its own image."""

import collections
import http.client
import json
import random
import threading
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import psutil

from tests.support import graphs
from tests.support.pictures import flat
from tests.support.processes import serving, until

CLIENTS, GREYS_EACH, REQUESTS_ON_A_CONNECTION = 12, 20, 25
FRONTS, DECODERS = 2, 4
SHARES = {"worker": 0.35, "decoder": 0.4, "front": 0.25}
FROZEN_SHARE = 0.2
# One that is still starting has a minute or more to answer, so freezing it would only make the run longer.
LEAST_AGE_SECONDS = 3


class Clients:
    """No two use the same grey, so an answer shows whose it is. Each request has from one to three images."""

    def __init__(self, port):
        self.port, self.stop = port, threading.Event()
        self.answers, self.wrong, self.lost, self.excused = collections.Counter(), [], [], 0
        self.doomed_ports = set()
        self.lock = threading.Lock()

    def run(self, number):
        rng, greys = random.Random(number), range(1 + number * GREYS_EACH, 1 + (number + 1) * GREYS_EACH)
        files = {grey: b64encode(flat(grey)).decode() for grey in greys}
        while not self.stop.is_set():
            with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=90)) as connection:
                connection.connect()
                port = connection.sock.getsockname()[1]
                try:
                    for _ in range(REQUESTS_ON_A_CONNECTION):
                        sent = rng.sample(greys, rng.randint(1, 3))
                        body = json.dumps({"images": [files[grey] for grey in sent]}).encode()
                        connection.request("POST", "/v1/classify?top_k=0", body)
                        self._check(sent, json.loads(connection.getresponse().read()))
                        time.sleep(0.02)  # Leaves the cores some time to start processes.
                except (OSError, http.client.HTTPException) as error:
                    with self.lock:
                        self.excused += port in self.doomed_ports
                        self.lost += [repr(error)] * (port not in self.doomed_ports)
                with self.lock:
                    self.doomed_ports.discard(port)

    def _check(self, sent, answer):
        with self.lock:
            for grey, result in zip(sent, answer.get("results", [answer] * len(sent)), strict=True):
                if "scores" not in result:
                    self.lost.append(result)
                elif max(abs(score - grey) for score in result["scores"]) > 0.01:
                    self.wrong.append((grey, result))
                else:
                    self.answers[result["device"]] += 1


def gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == "zombie"
    return True


class Saboteur:
    """Each method harms one process, waits for its replacement, and says whether it found one to harm."""

    def __init__(self, server, clients):
        self._server, self._clients = server, clients

    def _devices(self):
        """Its own request may be on a front that is killed or frozen."""
        with suppress(httpx.TransportError):
            found = httpx.get(f"{self._server.url}/v1/devices", timeout=1, trust_env=False).json()["devices"]
            return [each for each in found if each["state"] != "unused"]
        return []

    def _all_ready(self):
        time.sleep(0.1)
        devices = self._devices()
        return devices if all(each["state"] == "ready" for each in devices) else []

    def worker(self, rng, *, freeze):
        return self._harm(psutil.Process(rng.choice(until(self._all_ready))["pid"]), freeze=freeze)

    def decoder(self, rng, *, freeze):
        old = [each for each in self._server.decoders() if time.time() - each.create_time() > LEAST_AGE_SECONDS]
        return bool(old) and self._harm(rng.choice(old), freeze=freeze)

    def front(self, rng, *, freeze):
        fronts = self._server.fronts()
        if len(fronts) < FRONTS or not all(map(self._client_ports, fronts)):
            return False
        (process := rng.choice(fronts)).suspend()
        until(lambda: process.status() == "stopped")
        with self._clients.lock:
            self._clients.doomed_ports |= self._client_ports(process)
        return self._harm(process, freeze=freeze)

    def _client_ports(self, process):
        held = (each for each in psutil.net_connections("tcp4") if each.pid == process.pid and each.raddr)
        return {each.raddr.port for each in held}

    def _harm(self, process, *, freeze):
        process.suspend() if freeze else process.kill()
        until(lambda: gone(process))
        return True


def faults(folder, count=1000):
    flags = "--device", "opencl", "--fallback", "cpu", "--batch-timeout", 3, "--fronts", FRONTS, "--decoders", DECODERS
    done = collections.Counter()
    with serving(graphs.save(folder), *flags, quiet=True) as server, ThreadPoolExecutor(CLIENTS + 3) as pool:
        clients = Clients(server.port)
        saboteur = Saboteur(server, clients)

        def harm(kind):
            rng = random.Random(kind)
            for _ in range(round(count * SHARES[kind])):
                freeze = rng.random() < FROZEN_SHARE
                while not clients.stop.wait(rng.uniform(0.05, 0.4)):
                    with suppress(psutil.NoSuchProcess):  # It went with its front.
                        if getattr(saboteur, kind)(rng, freeze=freeze):
                            done[f"{kind}s {'frozen' if freeze else 'killed'}"] += 1
                            break

        running = [pool.submit(clients.run, number) for number in range(CLIENTS)]
        try:
            list(pool.map(harm, SHARES))
        finally:
            clients.stop.set()
        for each in running:
            each.result()
        until(lambda: len(server.fronts()) == FRONTS and server.health() == "ok")
        held = server.metric("tripod_admitted_requests"), server.metric("tripod_admitted_bytes")
        replaced = {name: server.metric(f"tripod_{name}_restarts_total") for name in ("worker", "decoder", "front")}
        open_files = psutil.Process(server.process.pid).num_fds()
    print(f"{done.total()} faults: {dict(sorted(done.items()))}; replaced: {replaced}")
    print(
        f"right answers: {dict(clients.answers)}; wrong: {len(clients.wrong)}; lost: {len(clients.lost)}, besides "
        f"{clients.excused} requests on a harmed front's own connections; {open_files} files open in the main process"
    )
    assert not clients.wrong and not clients.lost and held == (0, 0), (clients.wrong[:5], clients.lost[:5], held)
