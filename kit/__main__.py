"""Tests and measures Tripod on one device, in stages that go on after a failure, and writes one report."""

import argparse
import asyncio
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil

from kit import report
from kit.checks import FAILED, Run
from kit.stages import STAGES
from tripod.supervisor.inventory import discover
from tripod_backends import Unavailable, select_device
from tripod_backends.selection import backend_of

ROOT = Path(__file__).parents[1]
_STAGE_SECONDS = 510


def run_stage(run, seconds):
    """In a process of its own, so that neither a crash nor a hang reaches the next stage."""
    run.journal.unlink(missing_ok=True)
    # A missing runtime is then skipped, and so "not run". No setting of the host's reaches the servers.
    inherited = {key: value for key, value in os.environ.items() if key != "CI" and not key.startswith("TRIPOD_")}
    own = {"KIT_RUN": run.encoded(), "TRIPOD_CACHE_DIR": str(run.work / "cache"), "HF_HUB_OFFLINE": "1"}
    log_path = run.journal.with_suffix(".log")
    with log_path.open("w") as log:
        command = [sys.executable, "-u", "-m", "kit.stage"]
        process = psutil.Popen(command, cwd=ROOT, env=inherited | own, stdout=log, stderr=subprocess.STDOUT)
        try:
            ending = process.wait(seconds) and f"its process ended with status {process.returncode}"
        except psutil.TimeoutExpired:
            ending = f"it was stopped after {seconds:g} s"
        finally:
            _end(process)
    if ending:
        run.record("the stage reaches its end", FAILED, f"{ending}; see stages/{log_path.name}")


def _end(process):
    with suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def _subject(selector, quick):
    """What a report is about. Stages that ran for another subject do not belong in it."""
    inventory = asyncio.run(discover([backend_of(selector)]))
    try:
        device = select_device(selector, inventory.devices)
        found = {"device": device.id, "name": device.name, "problem": None}
    except Unavailable as error:
        found = {"device": selector, "name": None, "problem": inventory.absent.get(backend_of(selector), str(error))}
    built = json.loads(path.read_text()) if (path := ROOT / "kit.json").exists() else {}
    return found | {"quick": quick, "commit": built.get("commit"), "torch": version("torch")}


def main():
    parser = argparse.ArgumentParser(prog="run.sh", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:1, opencl or cpu (default: cuda)")
    parser.add_argument("--stage", action="append", choices=STAGES, help="run only this; may be repeated")
    parser.add_argument(
        "--out", type=Path, default=Path("gpu-report"), help="the report's folder (default: gpu-report)"
    )
    parser.add_argument("--quick", action="store_true", help="small networks and short runs, to try the kit itself")
    parser.add_argument("--seconds", type=float, default=_STAGE_SECONDS, help="a stage's limit (default: %(default)s)")
    parser.add_argument("--work", type=Path, default=ROOT / "work", help="where the models go, about 1.5 GB")
    given = parser.parse_args()

    out, subject = given.out.absolute(), _subject(given.device, given.quick)
    work = given.work.absolute() / ("quick" if given.quick else "full")
    kept = out / "stages/subject.json"
    try:
        if kept.exists() and json.loads(kept.read_text()) != subject:
            print(f"{out} held a report on another device or build, and starts afresh")
            shutil.rmtree(kept.parent)
        for folder in (work, kept.parent):
            folder.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(subject))
    except OSError as error:
        sys.exit(f"The kit cannot write its files ({error}); choose other folders with --out and --work")
    stages = list(dict.fromkeys(given.stage or STAGES))
    for stage in stages:
        started = time.monotonic()
        journal = out / f"stages/{stage}.jsonl"
        run_stage(Run(stage, subject["device"], subject["problem"], given.quick, work, journal), given.seconds)
        written = report.write(out, subject)
        print(f"{stage}: {report.counted(written['stages'][stage])}, in {time.monotonic() - started:.0f} s", flush=True)
    print(f"The report is {out / 'report.md'}: {written['verdict']}")
    failed = any(check["status"] == FAILED for stage in stages for check in written["stages"][stage])
    sys.exit(subject["problem"] or int(failed))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
