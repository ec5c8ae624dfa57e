"""What a real server says to the socket that systemd gives it. `test_systemd.py` has the real systemd."""

import os
import socket
import sys

import psutil
import pytest

from tests.support import graphs
from tests.support.pictures import flat
from tests.support.processes import serving
from tripod.server.systemd import Notifier

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="systemd is Linux's")


def test_ready_is_said_once_an_image_can_be_answered_and_stopping_on_sigterm(tmp_path):
    name = f"tripod-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0{name}")
        manager.settimeout(120)
        with serving(graphs.save(tmp_path), "--device", "cpu", env={"NOTIFY_SOCKET": f"@{name}"}, wait=False) as server:
            assert manager.recv(1024).decode() == f"READY=1\nSTATUS=Serving on {server.url}"
            assert server.classify(flat(3), top_k=0)["scores"] == [3] * 12
            assert "NOTIFY_SOCKET" not in psutil.Process(server.device("cpu")["pid"]).environ()
        assert manager.recv(1024).startswith(b"STOPPING=1\n")


def test_a_socket_that_is_not_there_is_only_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "gone"))
    Notifier().tell("READY=1")
    assert "Cannot tell systemd READY=1" in caplog.text
