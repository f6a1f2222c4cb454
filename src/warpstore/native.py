"""Numba decorators for hot host loops: no GIL, cached on disk, and visible to the type checker."""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"cache": True, "error_model": "numpy"}
_PACKAGE = Path(__file__).parent
_IMPORT = re.compile(rb"^from warpstore([\w.]*) import (\([^)]*\)|.*)", re.M)


def jit(function: F) -> F:
    return _dispatcher(function)


def inlined(function: F) -> F:
    """For the steps of a loop that counts nanoseconds."""
    return _dispatcher(function, forceinline=True)


def c_function(arguments: int) -> Callable[[Callable[..., int]], Any]:
    """A C function of int64s, compiled at once. Its `.address` is for native code to call."""
    signature = numba.int64(*[numba.int64] * arguments)
    return lambda function: numba.cfunc(signature, **_OPTIONS)(_stamp(function))


def _dispatcher(function: F, **options: bool) -> F:
    """Left to itself, Numba compiles a function again for each constant that a caller passes."""
    made = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS, **options)(_stamp(function))
    if typed := getattr(made, "get_call_template", None):
        made.get_call_template = lambda args, kws: typed(
            tuple(map(numba.types.unliteral, args)), kws
        )
    return cast(F, made)


def _stamp(function: F) -> F:
    """Numba's cache sees edits to a function's own file, but not to what it inlines from others.

    The cache's file is named after the function, so a digest in the name makes up for that.
    """
    function.__qualname__ += "_" + _digest(Path(function.__code__.co_filename))
    return function


@functools.cache
def _digest(source: Path) -> str:
    """Of a module and all of the package that it imports."""
    texts: dict[Path, bytes] = {}
    unread = [source]
    while unread:
        if (path := unread.pop()) not in texts and path.is_file():
            texts[path] = path.read_bytes()
            for module, names in _IMPORT.findall(texts[path]):
                place = _PACKAGE.joinpath(*module.decode().split("."))
                unread.append(place.with_suffix(".py"))
                unread += [place / f"{name}.py" for name in re.findall(r"\w+", names.decode())]
    return hashlib.sha256(b"".join(texts.values())).hexdigest()[:8]
