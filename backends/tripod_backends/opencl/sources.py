"""What a compiler is given for a launch. Needs no device."""

import re
from functools import cache
from importlib.resources import files

from tripod_backends.opencl.launch import Defines


@cache
def kernel_source(file: str) -> str:
    return _expanded("common.cl") + _expanded(f"{file}.cl")


def _expanded(name: str) -> str:
    """Drivers differ in how they find included files, and leave them out of the keys of their caches."""
    text = (files(__package__) / "kernels" / name).read_text()

    def included(match: re.Match[str]) -> str:
        return f'{_expanded(match[1])}#line {text.count(chr(10), 0, match.end()) + 2} "{name}"'

    return f'#line 1 "{name}"\n' + re.sub(r'^#include "(.+)"$', included, text, flags=re.MULTILINE)


def build_options(defines: Defines) -> list[str]:
    named = [f"-D{key}={_literal(value)}" for key, value in sorted(defines.items())]
    # Drivers declare the standard dot product only from OpenCL C 3.0 on.
    language = "3.0" if defines.get("DOT") == "DOT_KHRONOS" else "1.2"
    # Arithmetic on denormals is a hundred times slower on CPUs, and dead channels are full of them.
    return [*named, f"-cl-std=CL{language}", "-cl-denorms-are-zero", "-w"]


def _literal(value: int | float | str) -> str:
    if isinstance(value, float):
        return f"{value:.9e}f"
    return str(int(value) if isinstance(value, bool) else value)
