"""Adapts a user's nvcc flags, so that it emits only PTX, with line information."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from warpstore.ptx import targets
from warpstore.ptx.targets import Target

_ARCHITECTURE = {"-arch", "--gpu-architecture", "-gencode", "--generate-code"}
# These and the above take a value, after a space or an equals sign.
_REPLACED = {"-code", "--gpu-code", "-compress-mode", "--compress-mode"}
_REPLACED |= {"-cudart", "--cudart", "-cudadevrt", "--cudadevrt"}
# Their values are for another tool, and may look like nvcc's own flags.
_PASS_THROUGH = re.compile(r"-X\w+|--\w+-options")
_DROPPED = {
    "-lcuda",
    "-lcudart",
    "-lcudart_static",
    "-lcudadevrt",
    "-dlto",
    "--dlink-time-opt",
    "-lto",
    "--lto",
}
_NO_PROGRAM = {"-o", "--output-file", "-c", "--compile", "-dc", "--device-c", "-E", "-ptx", "--ptx"}
_NO_PROGRAM |= {"-cubin", "--cubin", "-lib", "--lib", "-shared", "--shared", "-run", "--run"}
_UNNUMBERED = ("native", "all", "all-major")

# nvcc runs its tools through a shell. It puts paths and macros in double quotes, escapes only the
# quotes within macros, and passes the rest unquoted.
_UNSAFE_IN_PATH = re.compile(r'[$`"\\\n]')
_UNSAFE_IN_MACRO = re.compile(r"[$`\n]|\\(?!,)")
_UNSAFE_UNQUOTED = re.compile(r"""[$`"'\\\n;&|<>()]""")
_UNSAFE_AFTER = {"-D": _UNSAFE_IN_MACRO, "-I": _UNSAFE_IN_PATH, "-L": _UNSAFE_IN_PATH}


def check_path(path: Path) -> None:
    for form in (path, path.resolve()):
        _refuse(_UNSAFE_IN_PATH, str(form))


def adapt(flags: Sequence[str], architecture: int) -> list[str]:
    asked, kept = _split(flags)
    _check_flags(kept)
    lines = [] if {"-G", "--device-debug", "-lineinfo"} & set(kept) else ["-lineinfo"]
    # Given -arch=compute_90a, nvcc would also build for compute_90, where wgmma does not compile.
    virtual = target_for(asked, architecture).virtual
    return [f"-gencode=arch={virtual},code={virtual}", *lines, *kept]


def requested_targets(flags: Sequence[str]) -> list[Target]:
    return _split(flags)[0]


def target_for(asked: Sequence[Target], architecture: int) -> Target:
    """Return the target to build for, on a device of this architecture."""
    # The suffix of an older target names features that this device lacks.
    older = [Target(each.architecture) for each in asked if each.architecture < architecture]
    chosen = targets.closest([*asked, *older] or [Target(architecture)], architecture)
    # Portable source builds for any device. Built so, a newer one's own code would be left out.
    return chosen if chosen.suffix or chosen.runs_on(architecture) else Target(architecture)


def _split(flags: Sequence[str]) -> tuple[list[Target], list[str]]:
    """Return the targets that the flags name, and the flags to pass on."""
    kept: list[str] = []
    asked: list[Target] = []
    remaining = iter(flags)
    for flag in remaining:
        name, equals, value = flag.partition("=")
        if name in _NO_PROGRAM:
            raise ValueError(f"leave out {name}: warpstore builds the program and runs it")
        if name in _ARCHITECTURE or name in _REPLACED:
            value = value if equals else next(remaining, "")
            if name in _ARCHITECTURE and value not in _UNNUMBERED:
                asked.append(_target(name, value))
        elif _PASS_THROUGH.fullmatch(flag):
            kept += [flag, next(remaining, "")]
        elif flag not in _DROPPED:
            kept.append(flag)
    return asked, kept


def _check_flags(flags: Sequence[str]) -> None:
    for before, flag in itertools.pairwise(["", *flags]):
        option = before if before in _UNSAFE_AFTER or _PASS_THROUGH.fullmatch(before) else flag[:2]
        _refuse(_UNSAFE_AFTER.get(option, _UNSAFE_UNQUOTED), flag)


def _refuse(unsafe: re.Pattern[str], text: str) -> None:
    if found := unsafe.search(text):
        raise ValueError(
            f"nvcc would let a shell act on the {found[0]!r} in {text!r}; leave that character out"
        )


def _target(flag: str, value: str) -> Target:
    """Return the target of the PTX, which -gencode may name after that of the machine code."""
    if not (found := targets.find(value.rpartition("arch=")[2])):
        raise ValueError(f"{flag} takes an architecture such as sm_90, not {value!r}")
    return found
