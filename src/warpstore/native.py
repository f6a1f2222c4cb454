"""Numba decorators for hot host loops: no GIL, cached on disk, and visible to the type checker."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def jit(function: F) -> F:
    return cast(F, numba.njit(nogil=True, cache=True, error_model="numpy")(function))


def c_function(arguments: int) -> Callable[[Callable[..., int]], Any]:
    """A C function of int64s, compiled at once. Its `.address` is for native code to call."""
    signature = numba.int64(*[numba.int64] * arguments)
    decorator = numba.cfunc(signature, cache=True, error_model="numpy")
    return cast(Callable[[Callable[..., int]], Any], decorator)
