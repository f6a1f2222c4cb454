"""Splits the arguments of `warpstore check` into options, files, nvcc's flags and the program's."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

SOURCE_SUFFIXES = (".cu", ".cpp", ".cc", ".cxx", ".c")
_LINKED_SUFFIXES = (".o", ".a", ".so")
_INPUT_SUFFIXES = (*SOURCE_SUFFIXES, *_LINKED_SUFFIXES, ".py")
# nvcc's flags whose value may look like an input or like an option of ours.
_TAKE_ANY_VALUE = frozenset(
    {"-D", "--define-macro", "-I", "--include-path", "-include", "--pre-include", "-isystem"}
    | {"-L", "-o", "-Xcompiler", "--compiler-options", "-Xlinker", "--linker-options", "-Xptxas"}
)


class SplitArguments(NamedTuple):
    options: list[str]
    files: list[str]
    flags: list[str]
    arguments: list[str]


def split_arguments(words: Sequence[str], takes_value: Mapping[str, bool]) -> SplitArguments:
    """Split a command line. `takes_value` lists the command's options, and any other is nvcc's."""
    found = SplitArguments([], [], [], [])
    rest = iter(words)
    after_flag = False
    for word in rest:
        name, equals, _ = word.partition("=")
        may_be_value, after_flag = after_flag, False
        if word == "--":
            found.arguments.extend(rest)
        elif name in takes_value:
            found.options.append(word)
            if takes_value[name] and not equals:
                found.options.append(_value_of(word, next(rest, None)))
        elif word in _TAKE_ANY_VALUE:
            found.flags.extend((word, _value_of(word, next(rest, None))))
        elif word.startswith("-"):
            found.flags.append(word)
            after_flag = not equals
        elif may_be_value and not word.endswith(_INPUT_SUFFIXES):
            found.flags.append(word)
        else:
            found.files.append(word)
    return found


def find_command(file: Path) -> Path:
    """Resolve a bare name that is not a local file: on PATH, and then beside this Python."""
    if file.exists() or len(file.parts) != 1 or file.name.endswith(_INPUT_SUFFIXES):
        return file
    places = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    return Path(shutil.which(file.name, path=places) or file)


def kind_of(files: Sequence[Path], flags: Sequence[str]) -> Literal["source", "script", "binary"]:
    if not files:
        hint = f"; {' '.join(flags)} was taken as nvcc's flags" if flags else ""
        raise ValueError(f"name CUDA sources, a Python script or a binary to check{hint}")
    for file in files:
        if not file.is_file():
            problem = "is not a file" if file.exists() else "does not exist"
            hint = "" if file == files[0] else "; the program's arguments go after --"
            raise ValueError(f"{file} {problem}{hint}")
    others = [each for each in files if not each.name.endswith(SOURCE_SUFFIXES + _LINKED_SUFFIXES)]
    if not others:
        return "source"
    if len(files) > 1:
        raise ValueError(
            f"{others[0]} is not a source file, and only sources can be given together; "
            "the program's arguments go after --"
        )
    if files[0].suffix != ".py" and not os.access(files[0], os.X_OK):
        raise ValueError(f"{files[0]} is not a .cu file, a .py file or an executable")
    if flags:
        raise ValueError(
            f"there is no option {flags[0]}, and nothing to give to nvcc; "
            "the program's arguments go after --"
        )
    return "script" if files[0].suffix == ".py" or _is_python_command(files[0]) else "binary"


def _is_python_command(file: Path) -> bool:
    """Return whether the file is Python, or a command that a package installed, like torchrun."""
    if re.fullmatch(r"python[\d.]*", file.name):
        return True
    with file.open("rb") as opened:
        shebang = opened.readline(1024) + opened.readline(1024)  # a long path takes two lines
    is_installed = file.with_name("python3").exists() or str(file.parent) in os.get_exec_path()
    return is_installed and shebang.startswith(b"#!") and b"python" in shebang


def _value_of(option: str, value: str | None) -> str:
    if value is None or value == "--":
        raise ValueError(f"{option} needs a value")
    return value
