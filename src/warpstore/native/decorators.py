"""Numba decorators for hot host loops: no GIL, cached on disk, and visible to the type checker."""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, ccallback
from numba.core.runtime import rtsys

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy"}
_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(rb"^from warpstore([\w.]*) import (\([^)]*\)|.*)", re.M)


def jit(function: F) -> F:
    return _dispatcher(function)


def inlined(function: F) -> F:
    """For the steps of a loop that counts nanoseconds."""
    return _dispatcher(function, forceinline=True)


def c_function(function: Callable[..., int]) -> Callable[[], int]:
    """A C function of int64s. Calling this compiles it, once, and gives its address."""
    signature = (numba.int64,) * function.__code__.co_argcount, numba.int64
    _stamp(function)

    @functools.cache
    def compiled() -> Any:
        made: Any = ccallback.CFunc(function, signature, {}, dict(_OPTIONS))
        made._cache = _Cache(function)
        made.compile()
        return made

    return lambda: int(compiled().address)


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba's own first imports all that it could compile, and SciPy's BLAS too.

        That takes longer than the rest of a start, and machine code needs only the runtime.
        """
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def _dispatcher(function: F, **options: bool) -> F:
    """Left to itself, Numba compiles a function again for each constant that a caller passes."""
    made = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS, **options)(_stamp(function))
    if typed := getattr(made, "get_call_template", None):
        made._cache = _Cache(function)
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
    unread = [source] if source.is_file() else []
    while unread:
        if (path := unread.pop()) not in texts:
            texts[path], imported = _read(path)
            unread += imported
    return hashlib.sha256(b"".join(texts.values())).hexdigest()[:8]


@functools.cache
def _read(path: Path) -> tuple[bytes, list[Path]]:
    """A module's text, and the modules of the package that it imports."""
    text, imported = path.read_bytes(), []
    for module, names in _IMPORT.findall(text):
        place = _PACKAGE.joinpath(*module.decode().split("."))
        if place.is_dir():
            imported += [place / f"{name}.py" for name in re.findall(r"\w+", names.decode())]
        else:
            imported.append(place.with_suffix(".py"))
    return text, [each for each in imported if each.is_file()]
