"""The GPU kit, on a host that has only torch and its usual companions, no pip and no network."""

import json
import os
import socket
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, distribution

import pytest
from packaging.requirements import Requirement

from kit import report
from kit.checks import Check, Finding, Run
from kit.stage import run_checks
from kit.stages import STAGES
from tests.support.processes import ROOT

pytestmark = pytest.mark.needs("torch", "torchvision", "timm")
COMPANIONS = ["torch", "timm", "onnx", "onnxruntime", "onnxruntime-gpu", "pillow"]


def link_with_dependencies(names, site):
    seen, waiting = set(), [Requirement(name) for name in names]
    while waiting:
        wanted = waiting.pop()
        if str(wanted) in seen:
            continue
        seen.add(str(wanted))
        try:
            found = distribution(wanted.name)
        except PackageNotFoundError:
            assert wanted.name.startswith("onnxruntime"), wanted  # Only one of the two is ever there.
            continue
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(found.locate_file(top))
        for each in map(Requirement, found.requires or ()):
            if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in ("", *wanted.extras)):
                waiting.append(each)


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built") / "gpu kit"
    version = "{}.{}".format(*sys.version_info)
    subprocess.run([sys.executable, "-m", "kit.build", folder, "--python", version], cwd=ROOT, check=True)
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) <= 64 << 20
    return folder


@pytest.fixture
def site(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "host"], check=True)
    (found,) = (tmp_path / "host/lib").glob("python*/site-packages")
    link_with_dependencies(COMPANIONS, found)
    return found


@pytest.fixture
def run_kit(kit, site, tmp_path):
    """Gives the finished process and the report. Whatever would reach for the network comes to a proxy, and fails."""

    def run(*flags):
        with socket.create_server(("127.0.0.1", 0)) as proxy:
            address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
            env = {"PATH": os.defpath, "HOME": str(tmp_path), "PYTHON": str(tmp_path / "host/bin/python")}
            env |= {"http_proxy": address, "https_proxy": address, "CUDA_VISIBLE_DEVICES": "0"}
            command = ["sh", kit / "run.sh", *flags]
            done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
            proxy.setblocking(False)
            with pytest.raises(BlockingIOError):
                proxy.accept()
        path = tmp_path / "gpu-report/report.json"
        return done, json.loads(path.read_text()) if path.exists() else None

    return run


def test_the_suite_that_the_kit_carries_needs_no_plugin(kit):
    (settings,) = kit.rglob("pyproject.toml")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--collect-only",
        "--disable-plugin-autoload",
        "tests/backends/test_contract.py",
    ]
    done = subprocess.run(command, cwd=settings.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def statuses(written, stage):
    return {check["check"]: check["status"] for check in written["stages"][stage]}


def failures(written):
    return [check for checks in written["stages"].values() for check in checks if check["status"] == "failed"]


@pytest.mark.parametrize(
    "stages", [("host", "answers", "faults"), pytest.param(STAGES, marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_on_a_cpu_it_runs_what_a_cpu_can_and_passes_nothing_else(run_kit, tmp_path, stages):
    done, written = run_kit("--device", "cpu", "--quick", *(f"--stage={stage}" for stage in stages))
    assert (done.returncode, failures(written), written["verdict"]) == (0, [], "incomplete"), done.stderr
    for stage in stages:
        found = statuses(written, stage)
        if stage == "variants":
            assert set(found.values()) == {"not run"}
        else:
            assert ("recorded" if "speed" in stage else "passed") in found.values(), stage
        # The contract's fp16 case passes on a CPU, by being refused.
        of_a_card = [name for name in found if "cuda" in name.lower() or ("fp16" in name and stage != "contract")]
        assert {found[name] for name in of_a_card} == (
            set() if stage in ("host", "server-speed", "fronts") else {"not run"}
        )
    assert list(statuses(written, "faults").values()) == ["passed", "not run", "passed", "not run"]
    of_fronts = ["passed", "passed", "recorded"] if "fronts" in stages else ["not run"]
    assert list(statuses(written, "fronts").values()) == of_fronts
    assert "| a sticky CUDA error | not run | needs --device cuda |" in (tmp_path / "gpu-report/report.md").read_text()

    done, again = run_kit("--device", "cpu", "--quick", "--stage", "faults", "--stage", "host", "--seconds", "0.01")
    assert done.returncode == 1
    assert [check["detail"][:20] for check in failures(again)] == ["it was stopped after"] * 2
    assert again["stages"]["answers"] == written["stages"]["answers"]

    done, absent = run_kit("--device", "cuda:99", "--stage", "host", "--stage", "answers")
    assert (done.returncode, absent["verdict"], len(failures(absent))) == (1, "failed", 1)
    assert {status for stage in STAGES[1:] for status in statuses(absent, stage).values()} == {"not run"}


@pytest.mark.slow
def test_on_a_fake_card_it_runs_everything(run_kit, kit, site):
    """A card is too rare to be spent on finding the kit's own mistakes."""
    start = "import sys; 'unpack' in ''.join(sys.orig_argv) or __import__('importlib').import_module"
    (site / "zz.pth").write_text(f"{start}('tests.support.plugins.fake_host').install()")
    done, written = run_kit("--quick", "--seconds", "1500")
    assert (done.returncode, failures(written)) == (0, []), done.stderr
    reasons = {
        each["detail"] for checks in written["stages"].values() for each in checks if each["status"] == "not run"
    }
    assert {reason for reason in reasons if "OpenCL" not in reason} <= {
        "left out by --quick",
        "none of its tests can run here",
    }


def test_a_host_that_cannot_run_it_is_told_why(run_kit, kit, site):
    (site / "timm").unlink()
    assert "lacks timm" in run_kit()[0].stderr
    built = (kit / "kit.json").read_text()
    try:
        (kit / "kit.json").write_text(json.dumps(json.loads(built) | {"python": "3.99"}))
        assert "make gpu-kit KIT_PYTHON={}.{}".format(*sys.version_info) in run_kit()[0].stderr
    finally:
        (kit / "kit.json").write_text(built)


def test_a_check_fails_alone_and_a_crash_leaves_the_rest_not_run(tmp_path):
    def wrong():
        raise ValueError("a | b\n<script>")

    (tmp_path / "stages").mkdir()
    run = Run("host", "cpu", None, True, tmp_path, tmp_path / "stages/host.jsonl")
    functions = {"wrong": wrong, "right": lambda: Finding(""), "crash": sys.exit, "late": lambda: Finding("")}
    with pytest.raises(SystemExit):
        run_checks(run, [Check(*each) for each in functions.items()])
    written = report.write(tmp_path, {"device": "cpu", "name": "CPU", "quick": True, "commit": None, "torch": "2"})
    assert statuses(written, "host") == {"wrong": "failed", "right": "passed", "crash": "failed", "late": "not run"}
    assert r"| wrong | failed | ValueError: a \| b \<script\> |" in (tmp_path / "report.md").read_text()


def test_the_load_generator_counts_lost_and_wrong_answers(tmp_path):
    from kit.cases import Case
    from kit.load import posting
    from tests.support import graphs
    from tests.support.pictures import flat
    from tests.support.processes import serving, until

    cases = [Case(flat(9), [9] * 12, 9), Case(flat(10), [9] * 12, 9), Case(b"no image", [9] * 12, 9)]
    with serving(graphs.save(tmp_path), "--device", "cpu") as server, posting(server.port, cases, 0.03, 1) as tally:
        until(lambda: tally.lost)
    assert len(tally.lost) <= len(tally.wrong) <= len(tally.answers) <= len(tally.lost) + 1
    assert {device for device, *_ in tally.answers} == {"cpu"}
