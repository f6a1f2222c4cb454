"""A flat array that stays in its file."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from warpstore.arrays.array import Array
from warpstore.arrays.cache import Cache
from warpstore.errors import FormatError


class FlatFile:
    """`count` values in a file, starting at byte `offset`. Reads are thread-safe."""

    def __init__(self, path: Path, dtype: DTypeLike, offset: int, count: int) -> None:
        self.path = path
        self.dtype = np.dtype(dtype)
        self.count = count
        self.nbytes = count * self.dtype.itemsize
        self._offset = offset
        self._absolute = path.absolute()  # the working directory may change
        self._version = self._current_version()

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        count = (self.count if stop is None else min(stop, self.count)) - start
        position = self._offset + start * self.dtype.itemsize
        values = np.fromfile(self._absolute, self.dtype, count, offset=position)
        if len(values) < count:
            raise FormatError(f"{self.path} was cut short while it was being read")
        return values

    def open(self, cache: Cache) -> Array:
        # The kernels trust the values that were checked when the graph was loaded.
        if self._current_version() != self._version:
            raise FormatError(f"{self.path} has changed since the graph was loaded")
        return cache.open(self._absolute, dtype=self.dtype, offset=self._offset, shape=self.count)

    def _current_version(self) -> tuple[int, int, int]:
        status = self._absolute.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
