"""`make gpu-kit`: gathers what a host with only torch and its usual companions lacks."""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
MOST_BYTES = 64 << 20
HOST = {name: name for name in ("torch", "torchvision", "timm", "numpy", "onnx", "onnxruntime")} | {"PIL": "pillow"}
"""The modules that the host must have, each with its package."""
_LEFT_TO_THE_HOST = {*HOST.values(), "onnxruntime-gpu", "huggingface-hub", "safetensors", "protobuf", "pyyaml"}
# Without their dependencies, which are the host's or are listed here.
_ALONE = ["onnxscript", "onnx-ir", "pyopencl", "pytools", "siphash24", "pi-heif", "tifffile", "torchcodec"]
_UNUSED = {"imagecodecs"}  # It is nearly as large as the whole kit, which decodes no TIFF.
_FOR_THE_KIT = ["pytest", "httpx"]
_SOURCES = [
    *("kit", "pyproject.toml", "benchmarks/__init__.py", "benchmarks/peers.py", "benchmarks/timing.py"),
    *("tests/conftest.py", "tests/support", "tests/gpu", "tests/backends/test_contract.py"),
]


def build(folder, python, machine):
    wheels = folder / "wheels"
    target = {"python_version": python, "platform_machine": machine, "sys_platform": "linux"}
    listed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    wanted = [each.name for each in listed if not each.marker or each.marker.evaluate(target)]
    platforms = [f"--platform=manylinux{glibc}_{machine}" for glibc in ("_2_28", "_2_27", "_2_24", "_2_17", "2014")]
    download = ["download", "-c", ROOT / "constraints.txt", "-d", wheels, "--only-binary=:all:", *platforms]
    packed = set(wanted) - _LEFT_TO_THE_HOST - _UNUSED - set(_ALONE)
    _pip(*download, f"--python-version={python}", *packed, *_FOR_THE_KIT)
    _pip(*download, f"--python-version={python}", "--no-deps", *_ALONE)
    _pip("wheel", "--no-deps", "-w", wheels, ROOT)
    for name in _SOURCES:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder / name)
    (folder / "kit/run.sh").rename(folder / "run.sh")
    shutil.copy(ROOT / "docs/gpu-kit.md", folder / "README.md")
    described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    facts = {"python": python, "machine": machine, "commit": described.stdout.strip() or None, "host": HOST}
    (folder / "kit.json").write_text(json.dumps(facts, indent=1))


def _pip(command, *arguments):
    if subprocess.run([sys.executable, "-m", "pip", command, "-q", *arguments]).returncode:
        sys.exit("pip could not get the kit's wheels; check the network, KIT_PYTHON and KIT_MACHINE")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", required=True, help="the host's version, such as 3.12")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])
    given = parser.parse_args()
    if given.folder.exists() and not (given.folder / "kit.json").exists():
        sys.exit(f"{given.folder} exists and is no kit; move it away")
    with tempfile.TemporaryDirectory() as name:
        build(fresh := Path(name, "kit"), given.python, given.machine)
        size_bytes = sum(path.stat().st_size for path in fresh.rglob("*") if path.is_file())
        if size_bytes > MOST_BYTES:
            sys.exit(f"The kit would be {size_bytes >> 20} MiB, over {MOST_BYTES >> 20}; leave more to the host")
        shutil.rmtree(given.folder, ignore_errors=True)
        shutil.move(fresh, given.folder)
    script = shlex.quote(f"{given.folder.name}/run.sh")
    print(f"{given.folder} holds {size_bytes / 2**20:.1f} MiB. On the host, run: sh {script}")


if __name__ == "__main__":
    main()
