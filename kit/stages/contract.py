"""What every adapter promises, on the real device. A card that OpenCL also sees is tested through both."""

from functools import partial

from kit.checks import Check
from kit.suites import run_tests

_CASES = {"cuda": ["cuda and not fake", "opencl and card"], "opencl": ["opencl"], "cpu": ["cpu or (cuda and not fake)"]}


def checks(run):
    for keywords in _CASES.get(run.backend, []):
        tests = partial(run_tests, run, "tests/backends/test_contract.py", keywords)
        yield Check(f"the suite reaches its end ({keywords.split()[0]})", tests, run.problem)
