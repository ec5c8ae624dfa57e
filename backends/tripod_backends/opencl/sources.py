"""Builds the source and the options that the driver's compiler is given for a launch. Needs no device."""

import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

from tripod_backends.graph.views import Storage
from tripod_backends.opencl.launch import Defines, Launch

# These let a kernel be called as a function, by one thread, with its local memory on that thread's stack.
_AS_FUNCTIONS = ("get_global_id(axis) work_item", "get_local_id(axis) 0", "local", "constant global const")


@cache
def kernel_source(file: str) -> str:
    return _expanded("common.cl") + _expanded(f"{file}.cl")


def _expanded(name: str) -> str:
    """Returns a kernel file with its includes pasted in.

    Drivers differ in how they find included files, and leave them out of the keys of their caches.
    """
    text = (files(__package__) / "kernels" / name).read_text()

    def included(match: re.Match[str]) -> str:
        return f'{_expanded(match[1])}#line {text.count(chr(10), 0, match.end()) + 2} "{name}"'

    return f'#line 1 "{name}"\n' + re.sub(r'^#include "(.+)"$', included, text, flags=re.MULTILINE)


def persistent_source(parts: Sequence[Launch]) -> str:
    """Returns the source for `persistent.cl`: each launch's file with its own constants and names, then the calls."""
    lines, calls = [f"#define {name}" for name in _AS_FUNCTIONS], []
    for number, launch in enumerate(parts):
        macros, declared = _names(launch.file)
        own = {key: _literal(value) for key, value in sorted(launch.defines.items())}
        own |= {name: f"{name}_{number}" for name in declared}
        source = re.sub(
            r"^kernel (void [^)]*)\)", r"INLINE \1, uint work_item)", kernel_source(launch.file), flags=re.M
        )
        lines += [*(f"#define {key} {value}" for key, value in own.items()), source]
        lines += [f"#undef {name}" for name in (*own, *macros)]
        at, arguments = 2, []
        for each in launch.arguments:
            arguments.append(f"BUFFER({at})" if isinstance(each, Storage) else f"VALUE({at})")
            at += 2 if isinstance(each, Storage) else len(each)
        calls.append(f"PART({number}, {launch.kernel}_{number}, ({', '.join(arguments)}, 1, id))")
    return "\n".join([*lines, f"#define PARTS {' '.join(calls)}", _expanded("persistent.cl")])


@cache
def _names(file: str) -> tuple[list[str], list[str]]:
    """Returns the macros that a file defines, and the functions, types and enum constants that it declares."""
    source = kernel_source(file)
    functions = re.findall(r"^(?:INLINE|BODY|kernel) .*?\b([a-z]\w*)\(", source, re.MULTILINE)
    types = re.findall(r"^typedef .*\b(\w+);$", source, re.MULTILINE)
    constants = re.findall(r"\w+", " ".join(re.findall(r"^enum \{(.*?)\};", source, re.MULTILINE | re.DOTALL)))
    pasted = [f"bytes_of{width}" for width in (1, 2, 4, 8, 16)]
    return re.findall(r"^#define (\w+)", source, re.MULTILINE), sorted({*functions, *types, *constants, *pasted})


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
