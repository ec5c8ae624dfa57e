"""Whole networks on every engine and at every precision."""

from functools import partial

from kit import networks
from kit.checks import Check
from kit.suites import run_tests


def checks(run):
    for name in networks.FILES:
        tests = partial(run_tests, run, "tests/gpu/test_networks.py", name)
        yield Check(f"the suite reaches its end ({name})", tests, run.problem or networks.left_out(name, run.quick))
