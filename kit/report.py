"""Joins the stages' journals into one report, as JSON and as Markdown."""

import json
import re
from collections import Counter
from datetime import UTC, datetime

from kit.checks import FAILED, NOT_RUN, STATUSES
from kit.stages import STAGES


def write(folder, subject):
    stages = {stage: _checks(folder / f"stages/{stage}.jsonl") for stage in STAGES}
    statuses = {check["status"] for checks in stages.values() for check in checks}
    verdict = "failed" if FAILED in statuses else "incomplete" if NOT_RUN in statuses else "passed"
    report = {"format": 1, "date": f"{datetime.now(UTC):%Y-%m-%d}", **subject, "verdict": verdict, "stages": stages}
    (folder / "report.json").write_text(json.dumps(report, indent=1))
    (folder / "report.md").write_text(_markdown(report), encoding="utf-8")
    return report


def counted(checks):
    counts = Counter(check["status"] for check in checks)
    return ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status])


def _checks(journal):
    lines = journal.read_text().splitlines() if journal.exists() else []
    latest = {check["check"]: check for check in map(json.loads, lines)}
    return list(latest.values()) or [{"check": "all", "status": NOT_RUN, "detail": "it was not started", "figures": {}}]


def _cell(text):
    return re.sub(r"([\\|<>`*\[\]])", r"\\\1", " ".join(text.split()))


def _markdown(report):
    facts = f"{report['date']}, Tripod {report['commit'] or 'from a checkout'}, torch {report['torch']}"
    lines = [f"# Tripod on {_cell(report['name'] or report['device'])}: {report['verdict']}", "", f"{facts}.", ""]
    if report["quick"]:
        lines += ["This was a quick run, on small networks. Its figures mean little.", ""]
    lines += ["| Stage | Checks |", "|---|---|"]
    lines += [f"| {stage} | {counted(checks)} |" for stage, checks in report["stages"].items()]
    for stage, checks in report["stages"].items():
        lines += ["", f"## {stage}", "", "| Check | Status | Detail |", "|---|---|---|"]
        lines += [f"| {_cell(each['check'])} | {each['status']} | {_cell(each['detail'])} |" for each in checks]
    return "\n".join([*lines, ""])
