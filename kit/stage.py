"""One stage's process."""

import traceback
from importlib import import_module

from kit.checks import FAILED, NOT_RUN, Check, NotRun, Run


def run_checks(run: Run, checks: list[Check]):
    for check in checks:
        run.plan(check.name)
    for check in checks:
        print(f"== {check.name}")
        run.begin(check.name)
        try:
            if check.lacking:
                raise NotRun(check.lacking)
            finding = check.function()
            run.record(check.name, finding.status, finding.detail, finding.figures)
        except NotRun as reason:
            run.record(check.name, NOT_RUN, str(reason))
        except Exception as error:
            traceback.print_exc()
            run.record(check.name, FAILED, f"{type(error).__name__}: {str(error)[-1500:]}")


if __name__ == "__main__":
    current = Run.current()
    run_checks(current, list(import_module(f"kit.stages.{current.stage.replace('-', '_')}").checks(current)))
