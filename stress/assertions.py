"""Assertions that compare results with their expected values."""

from typing import Any

import numpy as np


class WrongResultError(Exception):
    pass


def require(correct: object, what: str) -> None:
    if not correct:
        raise WrongResultError(what)


def require_equal(result: Any, expected: Any, what: str) -> None:
    result, expected = np.asarray(result), np.asarray(expected)
    require(result.shape == expected.shape, f"{what}: shape {result.shape}, not {expected.shape}")
    if len(wrong := np.flatnonzero(result != expected)):
        first = wrong[0]
        raise WrongResultError(
            f"{what}: {len(wrong):,} of {result.size:,} elements differ; "
            f"element {first} is {result.flat[first]}, not {expected.flat[first]}"
        )
