"""Answers a parent's calls inside a child process. Run as `python -m tripod.processes.child MODULE:CLASS`."""

import gc
import os
import pkgutil
import signal
import socket
import sys
import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import attrgetter

from tripod.processes import system
from tripod.processes.blocking import BlockingChannel
from tripod.processes.frames import Answer, Bug, Call, read, sendable
from tripod.processes.garbage import rare_collections


def _serve_on_threads(served: object, connection: socket.socket) -> None:
    """Runs each call on the thread that it names, or else on this one, until the parent closes the connection."""
    channel, incoming = BlockingChannel[Answer](connection, may_wait=True), connection.makefile("rb")
    threads: defaultdict[str, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))

    def answer(call: Call) -> None:
        number, _, method, arguments, options = call
        try:
            channel.send((number, attrgetter(method)(served)(*arguments, **options), None))
        except BaseException as error:
            if isinstance(sent := sendable(error), Bug):
                with suppress(OSError):
                    traceback.print_exc()
            channel.send((number, None, sent))

    with suppress(EOFError, ConnectionError):
        while call := read(incoming):
            threads[thread].submit(answer, call) if (thread := call[1]) else answer(call)
            del call  # An idle child would otherwise keep the last image in memory.


def main() -> None:
    # A terminal or systemd signals the whole group, but accepted work must finish: only the parent ends a child.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    system.die_with_parent()
    system.reuse_buffers()
    if sys.platform == "win32":
        connection = socket.fromshare(sys.stdin.buffer.read())
    else:
        connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with rare_collections():
        served = pkgutil.resolve_name(sys.argv[1])()
        gc.freeze()  # What the imports made is never garbage.
    if hasattr(served, "serve_on_loop"):  # A front has an event loop, and also makes calls of its own.
        served.serve_on_loop(connection)
    else:
        _serve_on_threads(served, connection)
    os._exit(0)


if __name__ == "__main__":
    main()
