"""Real `tripod` processes."""

import itertools
import json
import os
import re
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

import httpx
import psutil

from tests.support.forked import Forked, can_fork
from tests.support.pictures import flat

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "tripod"]
# httpx would read every public authority's certificate for each client.
_TRUSTING_NOBODY = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def tripod(*arguments, env=None, cwd=None, **options):
    """Runs a command to its end. With any of `subprocess.run`'s `options`, it gets a new interpreter."""
    arguments, env = [*map(str, arguments)], {**os.environ, **(env or {})}
    if options or not can_fork(env):
        done = subprocess.run([*COMMAND, *arguments], capture_output=True, timeout=600, env=env, cwd=cwd, **options)
    else:
        with tempfile.TemporaryDirectory() as folder:
            process = Forked(arguments, env, cwd, *(outputs := [Path(folder, "stdout"), Path(folder, "stderr")]))
            try:
                done = subprocess.CompletedProcess(arguments, process.wait(600), *map(Path.read_bytes, outputs))
            finally:
                process.kill()
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    return done


def until(condition, seconds=60):
    """Asks less often as time passes, since asking a server takes the processor from whatever is awaited."""
    started = time.monotonic()
    while not (found := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, "the condition never came true"
        time.sleep(min(0.01 + waited / 20, 0.1))
    return found


def plugins(folder, **entry_points):
    """The environment in which these adapters are installed, and look for their faults in `folder`."""
    info = folder / "test_plugins-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: test-plugins\nVersion: 1\n")
    lines = [f"{name} = tests.support.plugins.{target}" for name, target in entry_points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[tripod.backends]", *lines]))
    paths = [folder, ROOT, ROOT / "app", ROOT / "backends"]
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), "FAULTS": str(folder)}


class Server:
    def __init__(self, process, log_path, **client_options):
        self.process, self._log_path = process, log_path
        self.url = until(lambda: self._running() and re.search(r"Listening on (\S+)", self.log))[1]
        self.port = int(self.url.rpartition(":")[2])
        client_options.setdefault("verify", _TRUSTING_NOBODY)
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, **client_options)
        self.get, self.post = self.http.get, self.http.post

    @property
    def grpc_port(self):
        return int(re.search(r"gRPC on \S+:(\d+)", self.log)[1])

    def _running(self):
        assert self.process.poll() is None, self.log
        return True

    def wait_until_started(self):
        until(lambda: self._running() and "Ready." in self.log, 900)

    @property
    def log(self):
        return self._log_path.read_text()

    def classify(self, image, **query):
        response = self.post("/v1/classify", content=image, params=query)
        assert response.status_code == 200, response.text
        return response.json()["results"][0]

    def device(self, device_id):
        return next(each for each in self.get("/v1/devices").json()["devices"] if each["id"] == device_id)

    def health(self):
        return self.get("/health").json()["status"]

    def metric(self, name):
        """The sum of the samples whose line starts so."""
        return sum(
            float(line.rpartition(" ")[2]) for line in self.get("/metrics").text.splitlines() if line.startswith(name)
        )

    def family(self):
        """Without the idle children that list unwanted backends, which come and go."""
        own, found = psutil.Process(self.process.pid), []
        for child in own.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found += [child] * (child.nice() == own.nice())
        return [own, *found]

    def decoders(self):
        return self._holding("Decoder")

    def fronts(self):
        return sorted(self._holding("FrontProcess"), key=lambda each: each.pid)

    def _holding(self, name):
        found = []
        for each in self.family():
            with suppress(psutil.NoSuchProcess):
                found += [each] * (name in "".join(each.cmdline()[-1:]))
        return found

    def resident_bytes(self):
        return sum(each.memory_info().rss for each in self.family())


@contextmanager
def serving(*arguments, env=None, wait=True, command=None, cwd=None, quiet=False, **client_options):
    """A running `tripod serve`. In a test it is `Forked`, unless it is given a `command` such as `COMMAND`."""
    arguments, env = ["serve", "--port", "0", *map(str, arguments)], {**os.environ, **(env or {})}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        if command or not can_fork(env):
            process = subprocess.Popen([*(command or COMMAND), *arguments], stderr=log, env=env, cwd=cwd)
        else:
            process = Forked(arguments, env, cwd, os.devnull, log.name)
        try:
            server = Server(process, Path(log.name), **client_options)
            if wait:
                server.wait_until_started()
            with server.http:
                yield server
            assert "Traceback" not in server.log, server.log
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
                if not quiet:
                    print(Path(log.name).read_text()[-4000:])


@contextmanager
def busy(server, clients=8, models=(None,), gains=(1,)):
    """Clients that each send their own greys to `graphs.quadrants`. Fails on any refusal or wrong answer."""
    answers, wrong, stop = [], [], threading.Event()

    def client(number):
        # httpx, or clients that never pause, would take the cores from the server's restarts and loads.
        with closing(HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
            for step in itertools.takewhile(lambda _: not stop.wait(0.01 * (1 + number)), itertools.count()):
                grey, model, body = 1 + (number * 31 + step) % 200, models[step % len(models)], b""
                try:
                    query = urlencode({"top_k": 0, **({"model": model} if model else {})})
                    connection.request("POST", f"/v1/classify?{query}", flat(grey))
                    result = json.loads(body := connection.getresponse().read())["results"][0]
                    assert any(all(abs(score - grey * gain) < 0.01 for score in result["scores"]) for gain in gains)
                    answers.append(result | {"model": model})
                except Exception as error:
                    wrong.append(f"{error!r} {body}")
                    return

    threads = [threading.Thread(target=client, args=(number,)) for number in range(clients)]
    for thread in threads:
        thread.start()
    try:
        until(lambda: answers or wrong)
        yield answers
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert not wrong, wrong
