"""Runs the `tripod` command in a fork of a process that has done its imports, which are most of the cost of a start.

The command's own children start as they always do. Tests of how Python itself starts and ends use `COMMAND` instead.
"""

import multiprocessing
import os
import subprocess
import sys
from functools import cache
from multiprocessing import forkserver
from unittest import mock

_COMMANDS = ("serve", "classify", "embed", "teach", "evaluate", "compare", "cache")
_IMPORTED = ["tripod.server.main_process", "tripod.server.endpoints", "tripod.api.app", __name__]
_IMPORTED += [f"tripod.cli.{command}" for command in _COMMANDS]
# No test has changed this yet. The real command sets the same variable before it imports anything.
_FIRST_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", **os.environ}


def can_fork(env):
    """Returns False if the variables must reach a new interpreter. Those of `plugins` only add folders to its path."""
    changed = {name for name, value in env.items() if value != _FIRST_ENVIRONMENT.get(name)}
    changed -= {"PYTHONPATH"} if "FAULTS" in env else set()
    return "PYTEST_CURRENT_TEST" in env and not any(name.startswith(("PYTHON", "LANG", "LC_")) for name in changed)


@cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTED)
    own = {name: value for name, value in _FIRST_ENVIRONMENT.items() if not name.startswith(("TRIPOD_", "OTEL_"))}
    with mock.patch.dict(os.environ, own, clear=True):
        forkserver.ensure_running()
    return context


def _main(arguments, env, cwd, streams):
    from tripod import __main__
    from tripod.server import fronts
    from tripod.supervisor.devices.fleet import Fleet

    for number, path in streams.items():
        os.dup2(descriptor := os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv = ["tripod", *arguments]
    # Listing the backends that a server has no use for would start two more processes.
    open_devices = Fleet.open
    Fleet.open = lambda fleet, selections, list_all: open_devices(fleet, selections, list_all=False)
    fronts._HEAD_START_SECONDS = 0  # It makes way for imports that are done already.
    __main__.main()


class Forked:
    """A running `tripod` command, with the methods of `subprocess.Popen` that tests use. Its output goes to files."""

    def __init__(self, arguments, env, cwd, stdout, stderr):
        streams = {1: str(stdout), 2: str(stderr)}
        self._process = _context().Process(target=_main, args=(arguments, env, os.path.abspath(cwd or "."), streams))
        self._process.start()
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill
        self._arguments = arguments

    def send_signal(self, number):
        os.kill(self.pid, number)

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if (status := self.poll()) is None:
            raise subprocess.TimeoutExpired(self._arguments, timeout)
        return status
