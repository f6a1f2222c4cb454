"""Adapts a user's nvcc flags, so that it emits only PTX, with line information."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

_ARCHITECTURE = {"-arch", "--gpu-architecture", "-gencode", "--generate-code"}
# These and the above take a value, after a space or an equals sign.
_REPLACED = {"-code", "--gpu-code", "-compress-mode", "--compress-mode"}
_REPLACED |= {"-cudart", "--cudart", "-cudadevrt", "--cudadevrt"}
# Their values are for another tool, and may look like nvcc's own flags.
_PASS_THROUGH = re.compile(r"-X\w+|--\w+-options")
_DROPPED = {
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
_VERSION = re.compile(r"(?:sm|compute|lto)_(\d+)([af]?)")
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
    _check_flags(flags)
    kept: list[str] = []
    asked: list[tuple[int, str]] = []
    remaining = iter(flags)
    for flag in remaining:
        name, equals, value = flag.partition("=")
        if name in _NO_PROGRAM:
            raise ValueError(f"leave out {name}: warpstore builds the program and runs it")
        if name in _ARCHITECTURE or name in _REPLACED:
            value = value if equals else next(remaining, "")
            if name in _ARCHITECTURE and value not in _UNNUMBERED:
                asked.append(_version(name, value))
        elif _PASS_THROUGH.fullmatch(flag):
            kept += [flag, next(remaining, "")]
        elif flag not in _DROPPED:
            kept.append(flag)
    runnable = [each for each in asked if each[0] <= architecture]
    number, suffix = max(runnable, default=(architecture, ""))
    lines = [] if {"-G", "--device-debug", "-lineinfo"} & set(kept) else ["-lineinfo"]
    # A suffix such as the "a" of sm_90a applies only to that exact architecture.
    return [f"-arch=compute_{number}{suffix * (number == architecture)}", *lines, *kept]


def _check_flags(flags: Sequence[str]) -> None:
    for before, flag in itertools.pairwise(["", *flags]):
        option = before if before in _UNSAFE_AFTER or _PASS_THROUGH.fullmatch(before) else flag[:2]
        _refuse(_UNSAFE_AFTER.get(option, _UNSAFE_UNQUOTED), flag)


def _refuse(unsafe: re.Pattern[str], text: str) -> None:
    if found := unsafe.search(text):
        raise ValueError(
            f"nvcc would let a shell act on the {found[0]!r} in {text!r}; leave that character out"
        )


def _version(flag: str, value: str) -> tuple[int, str]:
    if not (found := _VERSION.search(value)):
        raise ValueError(f"{flag} takes an architecture such as sm_90, not {value!r}")
    return int(found[1]), found[2]
