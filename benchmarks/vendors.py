"""Compiles a launch for a GPU that is not there, with its vendor's compiler, and counts what comes out.

`compilers.sh` gets the compilers. GPU_TOOLS names their folder, if it is not `.tools/gpu`.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tripod_backends.opencl.launch import Traits
from tripod_backends.opencl.sources import build_options, kernel_source

TOOLS = Path(os.environ.get("GPU_TOOLS") or Path(__file__).parents[1] / ".tools/gpu")
_CLANG = ["clang-19", "-x", "cl", "-O3", "-S", "kernel.cl"]


class Rejected(Exception):
    """The compiler's own words."""


@dataclass(frozen=True)
class Counts:
    """`share` is of multiply-adds among the main loop's instructions, and `waits` how often it waits for memory."""

    registers: int
    spilled_bytes: int
    share: float
    waits: int


@dataclass(frozen=True)
class Assembly:
    """Patterns for one instruction set. `load` gives the register that it fills, and `use` names that register."""

    label: str
    instruction: str
    branch: str
    multiply_add: str
    load: str
    use: str

    def main_loop(self, text):
        """Of the spans that a branch repeats, the shortest with the most multiply-adds; failing that, everything."""
        code, places, loops = [], {}, []
        for line in text.splitlines():
            if found := re.match(self.label, line):
                places[found[1]] = len(code)
            elif found := re.match(self.instruction, line):
                code.append(found[1].strip())
                if re.search(self.branch, found[1]):
                    loops += [code[places[word] :] for word in re.findall(r"[\w.$]+", found[1]) if word in places]
        loops = [loop for loop in loops if self._multiply_adds(loop)] or [code]
        return max(loops, key=lambda loop: (self._multiply_adds(loop), -len(loop)))

    def _multiply_adds(self, code):
        return sum(bool(re.search(self.multiply_add, line)) for line in code)

    def _waits(self, loop):
        """Loads that are in flight together cost one wait. The loop is gone round twice, for those fetched ahead."""
        pending, waits = set(), 0
        for place, line in enumerate(loop * 2):
            if any(re.search(self.use.format(register), line) for register in pending):
                pending, waits = set(), waits + (place >= len(loop))
            if found := re.search(self.load, line):
                pending.add(found[1])
        return waits

    def counts(self, text, registers, spilled_bytes):
        loop = self.main_loop(text)
        return Counts(registers, spilled_bytes, self._multiply_adds(loop) / len(loop), self._waits(loop))


SASS = Assembly(
    label=r"(\.L_x_\d+):",
    instruction=r"\s+/\*[0-9a-f]+\*/\s+(.*);",
    branch=r"\bBRA\b",
    multiply_add=r"\b(FFMA|IDP\.4A)",
    load=r"\bLDG\S* (R\d+)",
    use=r"\b{}\b",
)
GCN = Assembly(
    label=r"(\.LBB\w+):",
    instruction=r"\t([a-z][^;]*)",
    branch=r"s_c?branch",
    multiply_add=r"v_(pk_|dual_)?(fma|fmac|mac|mad)_f(32|16)|v_dot4",
    load=r"global_load\w+ (v)",
    use=r"{}mcnt",
)
GEN = Assembly(
    label=r"(\w+):",
    instruction=r"((?:\([^)]*\))?\s+[a-z].*?)(?://.*)?$",
    branch=r"\b(jmpi|goto|while)\b",
    multiply_add=r"\bmad\b.*:h?f|\bdp4a\b",
    load=r"\b(?:send\.dc[01]|load\.ugm\S*) \(\S+\)\s+(r\d+)",
    use=r"\b{}\b",
)


def _run(folder, *command, **environment):
    done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        raise Rejected((done.stdout + done.stderr)[-1500:])
    return done.stdout + done.stderr


def _number(pattern, text):
    found = re.search(pattern, text)
    assert found, f"the compiler's output has no {pattern!r}"
    return int(found[1])


def _nvidia(folder, options, architecture):
    library = ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", TOOLS / "usr/lib/clc/nvptx64--nvidiacl.bc"]
    _run(folder, *_CLANG, "-target", "nvptx64--nvidiacl", "-march=sm_80", *options, *library, "-o", "kernel.ptx")
    log = _run(folder, TOOLS / "conda/bin/ptxas", "-v", f"-arch={architecture}", "kernel.ptx", "-o", "kernel.cubin")
    text = _run(folder, TOOLS / "conda/bin/nvdisasm", "-c", "kernel.cubin")
    spilled = sum(map(int, re.findall(r"(\d+) bytes (?:spill stores|stack frame)", log)))
    return text, SASS.counts(text, _number(r"Used (\d+) reg", log), spilled)


def _amd(folder, options, architecture):
    library = f"--rocm-device-lib-path={TOOLS}/conda/lib/amdgcn/bitcode"
    _run(folder, *_CLANG, "-target", "amdgcn-amd-amdhsa", f"-mcpu={architecture}", *options, library, "-o", "kernel.s")
    text = (folder / "kernel.s").read_text()
    return text, GCN.counts(text, _number(r"; NumVgprs: (\d+)", text), _number(r"; ScratchSize: (\d+)", text))


def _intel(folder, options, architecture):
    command = [TOOLS / "usr/bin/ocloc", "compile", "-file", "kernel.cl", "-device", architecture]
    dumps = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(folder)}
    _run(folder, *command, "-options", " ".join(options), LD_LIBRARY_PATH=f"{TOOLS}/usr/lib/x86_64-linux-gnu", **dumps)
    # It gives up a width that spills before it writes any code, and tries again where the narrowest spills too.
    text = max(folder.glob("*.asm"), key=lambda path: path.stat().st_mtime_ns).read_text()
    spilled = sum(map(int, re.findall(r"//\.(?:spill size|private memory size) (\d+)", text)))
    registers = set()
    for size_bytes, first in re.findall(r"rf=r size=(\d+) .*\(r(\d+)\.\d+\)", text):
        registers.update(range(int(first), int(first) + -(-int(size_bytes) // 32)))
    return text, GEN.counts(text, len(registers), spilled)


@dataclass(frozen=True)
class Target:
    """`traits` are what Tripod would read from such a card, if it had 40 compute units."""

    vendor: str
    architecture: str
    compiler: Callable
    traits: Traits

    def __str__(self):
        return f"{self.vendor} {self.architecture}"

    def compile(self, launch):
        """The assembly, and its counts."""
        with tempfile.TemporaryDirectory() as name:
            Path(name, "kernel.cl").write_text(kernel_source(launch.file))
            return self.compiler(Path(name), build_options(launch.defines), self.architecture)


GPU = Traits(is_cpu=False, vector_width=4, compute_units=40, work_items=256, local_bytes=48 << 10, buffer_bytes=1 << 30)
_AMD = replace(GPU, local_bytes=64 << 10, half_arithmetic=True, dot="amd")
_INTEL = replace(GPU, local_bytes=64 << 10, half_arithmetic=True, sub_groups="intel")
TARGETS = [
    Target("NVIDIA", "sm_86", _nvidia, replace(GPU, dot="nvidia")),
    Target("AMD", "gfx906", _amd, _AMD),
    Target("AMD", "gfx1030", _amd, _AMD),
    Target("Intel", "tgllp", _intel, _INTEL),
    Target("Intel", "acm-g10", _intel, _INTEL),
]


def lacking():
    """How to get the compilers, or None if they are here."""
    return (
        None
        if (TOOLS / ".compilers").exists()
        else f"the GPU compilers are absent; run: benchmarks/compilers.sh {TOOLS}"
    )
