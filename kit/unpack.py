"""What run.sh starts. Unpacks the kit's wheels, which takes no pip, and runs the kit on them."""

import json
import os
import shutil
import sys
import tempfile
import zipfile
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main():
    built = json.loads((ROOT / "kit.json").read_text())
    here = {"python": "{}.{}".format(*sys.version_info), "machine": os.uname().machine}
    if any(built[key] != value for key, value in here.items()):
        sys.exit(
            "This kit is for Python {python} on {machine}. Set PYTHON to such an interpreter, ".format(**built)
            + "or build another with: make gpu-kit KIT_PYTHON={python} KIT_MACHINE={machine}".format(**here)
        )
    if missing := [package for module, package in built["host"].items() if not find_spec(module)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}; install them, or set PYTHON to one that has them")
    site = ROOT / "work/site"
    try:
        if not site.exists():
            site.parent.mkdir(exist_ok=True)
            partial = tempfile.mkdtemp(dir=site.parent)
            for wheel in (ROOT / "wheels").glob("*.whl"):
                with zipfile.ZipFile(wheel) as archive:
                    archive.extractall(partial)
            shutil.move(partial, site)
    except OSError as error:
        sys.exit(f"The kit cannot write to its own folder ({error}); copy it to one that is writable")
    paths = [str(site), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-P", "-m", "kit", *sys.argv[1:]]
    os.execve(sys.executable, command, {**os.environ, "PYTHONPATH": os.pathsep.join(paths)})


if __name__ == "__main__":
    main()
