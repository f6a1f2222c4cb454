"""One column of a batch, such as its keys, and the limit on its length."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpstore.runtime.casting import Caster

MOST_KEYS = 2_000_000_000  # a position in a batch, or a skip list's link, has 31 bits


class Column(Caster):
    """Casts one column of a batch on the host."""

    @functools.cached_property
    def device_casts(self) -> dict[np.dtype[Any], Any]:
        """How kernels cast each dtype that has been met so far."""
        return {}

    def cast(self, given: Any) -> NDArray[Any]:
        check_length(getattr(given, "shape", ()))
        return super().cast(given)

    def limits(self) -> tuple[int, int]:
        """Return the least and the greatest number of an integer column."""
        assert self.number
        return self.number.least, self.number.greatest


def check_length(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_KEYS:
        raise ValueError(f"a batch has at most {MOST_KEYS:,} keys, not {math.prod(shape):,}")
