"""The model of a skip list or a store: a dense table over a fixed choice of keys."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stress.assertions import require_equal
from stress.soak.context import JobContext, Keys, last_of_each

_KEYS_A_WORKER = 1 << 48


class Table:
    """Keys are identified by their positions. Each worker has its own range of keys."""

    def __init__(self, context: JobContext, dtype: DTypeLike, shape: tuple[int, ...] = ()) -> None:
        self._context = context
        self.bounds = context.worker * _KEYS_A_WORKER, (context.worker + 1) * _KEYS_A_WORKER
        self.keys: Keys = np.unique(
            context.random.integers(*self.bounds, 2 * context.size, np.uint64)
        )
        self.values = np.zeros((len(self.keys), *shape), dtype)
        self.present = np.zeros(len(self.keys), bool)

    def draw(self) -> NDArray[np.int64]:
        """Return random keys' positions: sometimes few, since small batches take other paths."""
        count = self._context.count() // self._context.choose([1, 1, 64]) + 1
        return self._context.random.integers(0, len(self.keys), count)

    def given(self, numbers: NDArray[np.int64]) -> Any:
        return self._context.anywhere(self.keys[numbers])

    def assign(self, numbers: NDArray[np.int64], values: NDArray[Any]) -> None:
        winners = last_of_each(numbers)
        self.values[numbers[winners]], self.present[numbers] = values[winners], True

    def erase(self, numbers: NDArray[np.int64]) -> None:
        self.values[numbers], self.present[numbers] = 0, False

    def compare_lookup(self, numbers: NDArray[np.int64], got: tuple[Any, Any], what: str) -> None:
        require_equal(got[1], self.present[numbers], f"which keys {what} has")
        require_equal(got[0], self.values[numbers], f"the values that {what} found")

    def compare_range(self, got: tuple[Any, Any], what: str) -> None:
        require_equal(got[0], self.keys[self.present], f"the keys of {what}")
        require_equal(got[1], self.values[self.present], f"the values of {what}")
