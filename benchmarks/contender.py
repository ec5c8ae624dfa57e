"""One server under test. All are started once, and all but the one being measured are frozen."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import httpx
import numpy as np
import psutil

from tests.support.processes import until

# Time spent frozen would otherwise count against a worker.
_PATIENT = {"TRIPOD_BATCH_TIMEOUT": "3600"}
_FORM = b'--edge\r\nContent-Disposition: form-data; name="image"; filename="a.jpg"\r\n\r\n%b\r\n--edge--\r\n'


def _summary(lines):
    """Each client's rate runs from its first answer to its last, so work cut off at either end biases nothing."""
    assert all(lines), "a client got no answer; raise --seconds"
    clients = [np.array([record.split(",") for record in line], float) for line in lines]
    everyone = np.concatenate(clients)
    all_started = max(records[0, 0] for records in clients)
    steady = [kept for records in clients if len(kept := records[records[:, 1] > all_started]) > 1]
    p50, p99 = 1000 * np.percentile(
        np.concatenate([each[1:, 1] - each[1:, 0] for each in steady] or [[np.nan]]), [50, 99]
    )
    rate = sum(each[1:, 2].sum() / (each[-1, 1] - each[0, 1]) for each in steady)
    return {"rate": rate, "p50": p50, "p99": p99, "right": everyone[:, 2].sum(), "wrong": (1 - everyone[:, 2]).sum()}


def load(url, content_type, cases, clients, seconds):
    """`cases` are pairs of a body's file and its right class."""
    script = Path(__file__).with_name("load.lua")
    options = [f"-t{clients}", f"-c{clients}", f"-d{seconds}s", "--timeout", "60s", "-s", script]
    parts = [str(part) for case in cases for part in case]
    text = subprocess.check_output(["wrk", *options, url, "--", content_type, *parts], text=True)
    return _summary([line.split()[1:] for line in text.splitlines() if line.startswith("client ")])


class Contender:
    def __init__(self, server, model, cases, folder, *flags, cold=False, env=None, **setting):
        """`cases` are pairs of a JPEG and its right class. A `cold` Tripod starts with empty caches."""
        self._cold = cold
        self.server, self.rounds = server, []
        self.setting = " ".join(f"{key}={value}" for key, value in setting.items())
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}/{'v1/classify' if server == 'tripod' else 'inference'}"
        takes_forms = server in ("litserve", "fastapi")
        self._content_type = "multipart/form-data; boundary=edge" if takes_forms else "image/jpeg"
        self._cases = [(folder / f"{port}-{number}", index) for number, (_, index) in enumerate(cases)]
        for (path, _), (data, _) in zip(self._cases, cases, strict=True):
            path.write_bytes(_FORM % data if takes_forms else data)
        command = {
            "tripod": f"tripod serve {model} --device {setting.get('device', 'cpu')} --port {port} {' '.join(flags)}",
            "mosec": f"benchmarks.peers --address 127.0.0.1 --port {port} --timeout 60000 --log-level error",
        }.get(server, "benchmarks.peers")
        peer = json.dumps({"server": server, "model": str(model), "port": port, **setting})
        caches = {name: str(folder / name) for name in ("TRIPOD_CACHE_DIR", "POCL_CACHE_DIR") if cold}
        with (folder / f"{port}.log").open("w") as log:
            self._process = psutil.Popen(
                [sys.executable, "-m", *command.split()],
                env={**os.environ, "PEER": peer, **_PATIENT, **caches, **(env or {})},
                stdout=log,
                stderr=log,
            )
        self._log = Path(log.name)

    def warm(self):
        """A cold server is kept busy until it has tried every engine."""
        until(self._answers, 300)
        if self._cold:
            self._load_until_tuned()
        self.load(8, 3)
        self._each("suspend")

    def _load_until_tuned(self):
        started, wrong, engines = (
            time.monotonic(),
            0,
            ["the OpenCL engine", *["OpenVINO"] * bool(find_spec("openvino"))],
        )
        while engines and time.monotonic() < started + 600:
            wrong += self.load(16, 3)["wrong"]
            for line in self._log.read_text().splitlines():
                if engines and engines[0] in line:
                    print(
                        f"After {time.monotonic() - started:.0f} s under load, with {wrong:.0f} requests lost: {line}"
                    )
                    del engines[0]
        assert not engines, self._log.read_text()

    def _answers(self):
        assert self._process.poll() is None, self._log.read_text()
        with suppress(httpx.TransportError):
            body, headers = self._cases[0][0].read_bytes(), {"Content-Type": self._content_type}
            return httpx.post(self._url, content=body, headers=headers, timeout=120, trust_env=False).status_code == 200

    def _family(self):
        return [self._process, *self._process.children(recursive=True)]

    def _each(self, action):
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                getattr(process, action)()

    @contextmanager
    def running(self):
        self._each("resume")
        try:
            self._answers()
            yield
        finally:
            self._each("suspend")

    def load(self, clients, seconds):
        before = sum(self._process.cpu_times()[:2])
        found = load(self._url, self._content_type, self._cases, clients, seconds)
        found["own_cpu_ms"] = 1000 * (sum(self._process.cpu_times()[:2]) - before) / max(1, found["right"])
        found["memory_mib"] = sum(process.memory_info().rss for process in self._family()) >> 20
        self._answers()  # Queues behind what wrk left unanswered.
        return found

    def column(self, key):
        return [found[key] for found in self.rounds]

    def median(self, key):
        return float(np.median(self.column(key)))

    def stop(self):
        self._each("kill")
        self._process.wait()
