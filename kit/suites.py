"""Runs pytest for a stage. As a plugin inside pytest, it makes each test a check."""

import os
import subprocess
import sys

import pytest

from kit.checks import FAILED, NOT_RUN, PASSED, Finding, NotRun, Run
from kit.servers import only_card


def run_tests(run, path, keywords):
    """In a process of its own, since a test may leave the card's context dead."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", __name__, "-p", "no:cacheprovider", "-m", "", "--tb=short"]
    mask = only_card(run)
    own = {**mask, "GPU_DEVICE": "cuda" if mask else run.device, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    before = len(run.journal.read_text().splitlines())
    status = subprocess.run([*command, path, "-k", keywords], env=os.environ | own).returncode
    # A failed test is a check of its own. Any other ending has hidden some.
    assert status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), f"pytest ended with status {status}"
    if f'"status": "{PASSED}"' not in "".join(run.journal.read_text().splitlines()[before:]) and not status:
        raise NotRun("none of its tests can run here")
    return Finding("")


def _name(node_id):
    return node_id.partition("::test_")[2].replace("_", " ")


def pytest_collection_finish(session):
    run = Run.current()
    for item in session.items:
        run.plan(_name(item.nodeid))
        if run.backend != "cuda" and item.name.partition("[")[2].startswith("cuda"):
            item.add_marker(pytest.mark.skip(run.unless_cuda))


def pytest_runtest_logstart(nodeid):
    Run.current().begin(_name(nodeid))


def pytest_runtest_logreport(report):
    run, name = Run.current(), _name(report.nodeid)
    if report.failed:
        run.record(name, FAILED, report.longreprtext[-1500:])
    elif report.skipped:
        run.record(name, NOT_RUN, report.longrepr[2].removeprefix("Skipped: "))
    elif report.when == "call":
        run.record(name, PASSED, "; ".join(str(value) for _, value in report.user_properties))
