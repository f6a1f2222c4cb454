"""Demangling of PTX symbols to their names in the source."""

import ctypes
import functools
import re
from typing import Any

# The prefix that nvcc adds to make a `static` symbol unique across translation units.
_STATIC_PREFIX = re.compile(r"__nv_static_(\d+)_")
_FILE_NAMESPACE = re.compile(r"_INTERNAL_\w+::")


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


def _demangle(symbol: str) -> str:
    library = _cpp_library() if symbol.startswith("_Z") else None
    if library is None:
        return symbol
    demangle = library["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    pointer = ctypes.c_void_p(demangle(symbol.encode(), None, None, None))
    try:
        return ctypes.string_at(pointer).decode(errors="replace") if pointer else symbol
    finally:
        ctypes.CDLL(None).free(pointer)


@functools.cache
def _cpp_library() -> Any:
    try:
        return ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None
