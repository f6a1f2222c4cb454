"""An open file, as Python sees it."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from warpstore.arrays.gather import gather
from warpstore.arrays.indexing import first_axis, select
from warpstore.arrays.stats import Stats, as_stats
from warpstore.devices import dlpack
from warpstore.devices.arguments import Container
from warpstore.devices.backend import Stream
from warpstore.devices.buffer import Buffer
from warpstore.devices.parameters import Element, Parameter, Shape
from warpstore.devices.runtime import Lessor, Runtime

if TYPE_CHECKING:
    from warpstore.arrays.cache import Cache
    from warpstore.arrays.paged_file import PagedFile


class Array(Container):
    """A file that kernels take as a `ws::Array<T>`. Get one from Cache.open."""

    def __init__(self, cache: Cache, paged: PagedFile) -> None:
        self._cache = cache  # which closes when it is collected
        self._pool = cache._pool
        self._path = paged.file.path
        self._layout = paged.layout
        # The pool owns it, so that closing frees its memory while this handle lives on.
        self._paged = weakref.ref(paged)
        weakref.finalize(self, self._pool.orphans.append, self._paged).atexit = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._layout.dtype

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an Array with no axes has no length")
        return self.shape[0]

    def __getitem__(self, indices: Any) -> Buffer:
        return self.take(first_axis(indices, len(self.shape)))

    def __setitem__(self, indices: Any, rows: Any) -> NoReturn:
        raise ValueError(f"the array {self._path!r} is read-only")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        """Else NumPy would fetch the rows one by one."""
        raise TypeError("an Array may not fit in memory; ask for its rows, as in x[:].numpy()")

    def take(self, indices: Any, *, out: Any = None, stream: object = None) -> Buffer:
        """The rows at `indices`, in a new Buffer or in `out`. It returns before they arrive."""
        device, runtime = self._pool.device, self._pool.runtime
        handle = device._stream(stream)
        with runtime.lock:
            runtime.check()
            self._open_file()
            if not self.shape:
                raise IndexError("an Array with no axes has no rows")
            selection = select(indices, self.shape[0], device, handle)
            shape = selection.shape + self.shape[1:]
            if out is None:
                rows = device._allocate(shape, self.dtype, handle)
            else:
                rows = self._destination(out, shape, handle)
            gather(self, self._layout, self._pool, selection, rows, handle)
            rows._fill(handle)
        return rows

    def stats(self, *, reset: bool = False) -> Stats:
        """Counts since the last reset, once the launches on the cache are done."""
        self._pool.runtime.wait_for_leases(self._pool)
        with self._pool.runtime.lock:
            self._pool.runtime.check()
            paged = self._open_file()
            counts, before = paged.counts(), paged.counts_at_reset
            if reset:
                paged.counts_at_reset = counts
        return as_stats(counts - before)

    def close(self) -> None:
        """Wait for the launches on the cache, drop this array's pages and close its file."""
        self._pool.runtime.wait_for_leases(self._pool)
        with self._pool.runtime.lock:
            self._pool.close_file(self._paged())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: object, traceback: object) -> None:
        with self._pool.runtime.leaving(exception):
            self.close()

    def __repr__(self) -> str:
        return f"Array({self._path!r}, shape={self.shape}, dtype={self.dtype})"

    def _open_file(self) -> PagedFile:
        paged = self._paged()
        if paged is None or paged not in self._pool.files:
            raise ValueError(f"the array {self._path!r} is closed")
        return paged

    def _destination(self, out: Any, shape: tuple[int, ...], stream: Stream) -> Buffer:
        device = self._pool.device
        here = device._runtime.backend.dlpack_device
        if not dlpack.is_tensor(out) or dlpack.device_of(out) != here:
            raise TypeError(f"out must be a Buffer or a tensor on {device.name}")
        rows = device._asarray(out, stream)
        if rows.dtype != self.dtype:
            raise TypeError(f"out holds {rows.dtype}, and the array holds {self.dtype}")
        if rows.shape != shape:
            raise ValueError(f"out has the shape {rows.shape}, and the rows have {shape}")
        return rows

    def _lease(self, parameter: Parameter, runtime: Runtime) -> tuple[bytes, Lessor] | None:
        if parameter.shape not in (Shape.ARRAY, Shape.UNTOLD):
            return None
        if runtime is not self._pool.runtime:
            raise TypeError(f"its cache is on {self._pool.device.name}")
        if parameter.shape is Shape.ARRAY:
            element = parameter.element
            if not element.accepts(Element.of(self.dtype)):
                raise TypeError(f"it takes {parameter}, but {self._path!r} holds {self.dtype}")
            if element.nbytes and self._layout.nbytes % element.nbytes:
                raise TypeError(f"{self._path!r} is not a whole number of {element}s")
        return self._open_file().view, self._pool
