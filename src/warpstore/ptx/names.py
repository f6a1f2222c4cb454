"""Demangling of PTX symbols to their names in the source."""

import ctypes
import functools
import re
import subprocess
from typing import Any

# The prefix that nvcc adds to make a `static` symbol unique across translation units.
_STATIC_PREFIX = re.compile(r"__nv_static_(\d+)_")
_FILE_NAMESPACE = re.compile(r"_INTERNAL_\w+::")
# libstdc++ refuses a longer symbol, and CUTLASS's kernels have them.
_LONGEST_SYMBOL = 1024
_FILTER_SECONDS = 5
_LONGEST_ARGUMENTS = 120


def readable(symbol: str) -> str:
    """Return the demangled name without its signature, or the symbol if it cannot be demangled."""
    if prefix := _STATIC_PREFIX.match(symbol):
        symbol = symbol[prefix.end() + int(prefix[1]) + 1 :]
    name = _FILE_NAMESPACE.sub("", _demangle(symbol)).removeprefix("void ")
    if name.endswith(")"):
        depth = 0
        for index in reversed(range(len(name))):
            depth += (name[index] == ")") - (name[index] == "(")
            if not depth:
                return name[:index]
    return name


def abbreviate(text: str) -> str:
    """Shorten each long list of template arguments in a text, by leaving out its deepest levels."""
    pieces, start, depth = [], 0, 0
    for index, character in enumerate(text):
        if character == "<":
            if not depth:
                pieces.append(text[start:index])
                start = index
            depth += 1
        elif character == ">" and depth:
            depth -= 1
            if not depth:
                pieces.append(_abbreviate_arguments(text[start : index + 1]))
                start = index + 1
    return "".join(pieces) + text[start:]


def _abbreviate_arguments(arguments: str) -> str:
    if len(arguments) <= _LONGEST_ARGUMENTS:
        return arguments
    levels = 0
    while len(_outer_levels(arguments, levels + 1)) <= _LONGEST_ARGUMENTS:
        levels += 1
    return _outer_levels(arguments, levels)


def _outer_levels(arguments: str, levels: int) -> str:
    kept, depth = [], 0
    for character in arguments:
        depth -= character == ">"
        if depth <= levels:
            kept.append("<..." if character == "<" and depth == levels else character)
        depth += character == "<"
    return "".join(kept)


def _demangle(symbol: str) -> str:
    if not symbol.startswith("_Z"):
        return symbol
    if len(symbol) > _LONGEST_SYMBOL:
        return _demangle_with_binutils(symbol)
    if (library := _cpp_library()) is None:
        return symbol
    demangle = library["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    pointer = ctypes.c_void_p(demangle(symbol.encode(), None, None, None))
    try:
        return ctypes.string_at(pointer).decode(errors="replace") if pointer else symbol
    finally:
        ctypes.CDLL(None).free(pointer)


@functools.lru_cache(maxsize=256)
def _demangle_with_binutils(symbol: str) -> str:
    command = ["c++filt", "--no-recurse-limit", "--no-verbose", symbol]
    try:
        done = subprocess.run(command, capture_output=True, check=True, timeout=_FILTER_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return symbol
    return done.stdout.decode(errors="replace").strip()


@functools.cache
def _cpp_library() -> Any:
    try:
        return ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None
