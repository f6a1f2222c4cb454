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
    """Compile a function to native code that runs without the GIL."""
    return _dispatcher(function)


def inlined(function: F) -> F:
    """Compile as `jit` does, and inline the function into its callers. Use it in hot loops."""
    return _dispatcher(function, forceinline=True)


def c_function(function: Callable[..., int]) -> Callable[[], int]:
    """Wrap a function of int64s as a C function.

    The result compiles it once and returns its address.
    """
    signature = (numba.int64,) * function.__code__.co_argcount, numba.int64
    _add_digest(function)

    @functools.cache
    def compiled() -> Any:
        wrapper: Any = ccallback.CFunc(function, signature, {}, dict(_OPTIONS))
        wrapper._cache = _Cache(function)  # noqa: SLF001
        wrapper.compile()
        return wrapper

    return lambda: int(compiled().address)


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load cached machine code, initialising only Numba's runtime.

        Numba's own version first imports all of its compiler support and SciPy's BLAS, which takes
        longer than the rest of start-up.
        """
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def _dispatcher(function: F, **options: bool) -> F:
    """Make a cached Numba dispatcher that does not recompile for each literal argument."""
    wrapper = numba.njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS, **options)(
        _add_digest(function)
    )
    if typed := getattr(wrapper, "get_call_template", None):
        wrapper._cache = _Cache(function)  # noqa: SLF001
        wrapper.get_call_template = lambda args, kws: typed(
            tuple(map(numba.types.unliteral, args)), kws
        )
    return cast(F, wrapper)


def _add_digest(function: F) -> F:
    """Append a digest of the function's module and its imports to its name.

    Numba's cache detects edits to a function's own file, but not to code that it inlines from
    others. The cache file is named after the function, so the digest invalidates it.
    """
    function.__qualname__ += "_" + _digest(Path(function.__code__.co_filename))
    return function


@functools.cache
def _digest(source: Path) -> str:
    """Return a digest of a module and every warpstore module that it imports, transitively."""
    texts: dict[Path, bytes] = {}
    unread = [source] if source.is_file() else []
    while unread:
        if (path := unread.pop()) not in texts:
            texts[path], imported = _read(path)
            unread += imported
    return hashlib.sha256(b"".join(texts.values())).hexdigest()[:8]


@functools.cache
def _read(path: Path) -> tuple[bytes, list[Path]]:
    """Return a module's text, and the paths of the warpstore modules that it imports."""
    text, imported = path.read_bytes(), []
    for module, names in _IMPORT.findall(text):
        place = _PACKAGE.joinpath(*module.decode().split("."))
        if place.is_dir():
            imported += [place / f"{name}.py" for name in re.findall(r"\w+", names.decode())]
        else:
            imported.append(place.with_suffix(".py"))
    return text, [each for each in imported if each.is_file()]
