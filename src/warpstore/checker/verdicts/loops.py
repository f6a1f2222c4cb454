"""Runs hot loops in Python until there is enough work to repay compiling them with Numba."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

F = TypeVar("F", bound=Callable[..., Any])
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

# A step is a few array operations. Python runs this many in a second or two, and the first
# compilation on a machine takes several times as long.
INTERPRETED_STEPS = 2_000_000

_steps_so_far = 0
_helpers: list[Callable[..., Any]] = []


def helper(function: F) -> F:
    """Register a function that the compiled loops call."""
    _helpers.append(function)
    return function


def compiled_if_hot(function: F, steps: int) -> F:
    """Count `steps` of work, and return the function, compiled once the total is large enough."""
    global _steps_so_far
    _steps_so_far += steps
    return function if _steps_so_far < INTERPRETED_STEPS else cast(F, _compiled(function))


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    from numba.extending import register_jitable

    from warpstore.native.decorators import jit

    while _helpers:
        # Helpers allocate nothing, and reference counting of their arrays would dominate the time.
        register_jitable(_nrt=False)(_helpers.pop())
    return jit(function)


def dense_ranks(values: Ints) -> tuple[Ints, int]:
    """Return each value's rank among the distinct values, and the number of those."""
    distinct, ranks = np.unique(values, return_inverse=True)
    return ranks, len(distinct)


def lower_bound(keys: Ints, wanted: Ints, shift: int) -> Ints:
    """Return the lower bound of each wanted key in the sorted `keys`.

    The result is -1 where there is none, or where it differs in the bits from `shift` up.
    """
    if not len(keys):
        return np.full(len(wanted), -1)
    found = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where((keys[found] >= wanted) & (keys[found] >> shift == wanted >> shift), found, -1)
