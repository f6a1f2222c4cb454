"""Loops that are compiled only when there is enough work to repay it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

F = TypeVar("F", bound=Callable[..., Any])
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

# In steps of a few array operations each. Python does these in a second or two, and the first
# compilation on a machine takes several times as long.
INTERPRETED_STEPS = 2_000_000

_steps_so_far = 0
_helpers: list[Callable[..., Any]] = []


def helper(function: F) -> F:
    """A function that such loops call."""
    _helpers.append(function)
    return function


def sized(function: F, steps: int) -> F:
    """The function as it is, until the process has given such loops enough work."""
    global _steps_so_far
    _steps_so_far += steps
    return function if _steps_so_far < INTERPRETED_STEPS else cast(F, _compiled(function))


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    from numba.extending import register_jitable

    from warpstore.native.decorators import jit

    while _helpers:
        # They allocate nothing, and counting references to their arrays would be most of the work.
        register_jitable(_nrt=False)(_helpers.pop())
    return jit(function)


def numbered(values: Ints) -> tuple[Ints, int]:
    """Each value's rank among the distinct ones, and how many those are."""
    distinct, ranks = np.unique(values, return_inverse=True)
    return ranks, len(distinct)


def first_from(keys: Ints, wanted: Ints, shift: int) -> Ints:
    """The index of the first sorted key from each one wanted that agrees above `shift`, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    found = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where((keys[found] >= wanted) & (keys[found] >> shift == wanted >> shift), found, -1)
