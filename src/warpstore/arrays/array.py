"""An open file, as Python sees it."""

from __future__ import annotations

import contextlib
import weakref
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from warpstore.arrays.gather import gather
from warpstore.arrays.indexing import HostIndices, Selection, choose, first_axis, uploaded
from warpstore.arrays.scatter import prefetch, scatter
from warpstore.arrays.stats import Stats
from warpstore.backends.protocol import Stream
from warpstore.compiler.parameters import Parameter, ParamKind
from warpstore.runtime import dlpack
from warpstore.runtime.arguments import Earlier
from warpstore.runtime.buffer import Buffer, is_on_device
from warpstore.runtime.closing import Closing
from warpstore.runtime.device import Device
from warpstore.runtime.resource import Resource
from warpstore.runtime.runtime import Runtime
from warpstore.runtime.views import Viewable

if TYPE_CHECKING:
    from warpstore.arrays.cache import Cache
    from warpstore.arrays.handle import Handle


class Array(Viewable, Closing):
    """A file that kernels take as a `ws::Array<T>`. Get one from a Cache."""

    def __init__(self, cache: Cache, handle: Handle) -> None:
        self._cache = cache  # which closes when it is collected
        self._pool = cache._pool
        self._name = handle.paged.name
        self._shape, self._dtype = handle.shape, handle.dtype
        # The pool owns it, so that closing frees its memory while this handle lives on.
        self._handle = weakref.ref(handle)
        weakref.finalize(self, self._pool.drop, self._handle).atexit = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an Array with no axes has no length")
        return self.shape[0]

    def __bool__(self) -> NoReturn:
        raise TypeError("an Array has no truth value; use len(x), or test a row, as in `if x[0]:`")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Viewable | None):  # else `x == 0` would be a silent False
            raise TypeError("an Array does no comparison; ask for its rows, as in x[:].numpy()")
        return self is other

    __hash__ = object.__hash__

    def __getitem__(self, indices: Any) -> Buffer:
        return self.take(first_axis(indices, len(self.shape)))

    def __setitem__(self, indices: Any, rows: Any) -> None:
        self._write(first_axis(indices, len(self.shape)), rows, None, adds=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        """Else NumPy would fetch the rows one by one."""
        raise TypeError("an Array may not fit in memory; ask for its rows, as in x[:].numpy()")

    def take(self, indices: Any, *, out: Any = None, stream: object = None) -> Buffer:
        """The rows at `indices`, in a new Buffer or in `out`. It returns before they arrive."""
        device = self._pool.device
        handle = device._stream(stream)
        with self._pool.runtime.lock:
            chosen = self._choose(indices, handle)
            shape = chosen.shape + self.shape[1:]
            if out is None:
                rows = device._allocate(shape, self.dtype, handle)
            else:
                rows = self._destination(out, shape, handle)
            gather(self, chosen, rows, handle)
            rows._fill(handle)
        return rows

    def add_at(self, indices: Any, rows: Any, *, stream: object = None) -> None:
        """Add `rows` to those at `indices`. An index that is there twice gets both."""
        self._write(indices, rows, stream, adds=True)

    def prefetch(self, indices: Any, *, stream: object = None) -> None:
        """Start loading the rows into the cache. Later work on `stream` does not wait for that."""
        backend = self._pool.runtime.backend
        side = backend.side_stream(slow=True)
        with self._pool.runtime.lock:
            if is_on_device(indices):
                backend.record(self._pool.device._stream(stream)).hold(side)
            prefetch(self, self._select(indices, side), side)

    def flush(self) -> None:
        """Wait for the launches on the cache, and return when this array's writes are on disk.

        Raises StorageError if any write before it is not in the file.
        """
        with self._pool.runtime.exclusive(self._pool):
            self._pool.flush([self._opened()])

    def stats(self, *, reset: bool = False) -> Stats:
        """Counts since the last reset, once the launches on the cache are done."""
        with self._pool.runtime.idle(self._pool):
            handle = self._opened()
            tally, before = handle.tally(), handle.at_reset
            if reset:
                handle.at_reset = tally
        return tally.since(before)

    def close(self) -> None:
        """Wait for the launches on the cache, flush, and let go of this array's pages and files."""
        with self._pool.runtime.exclusive(self._pool):
            self._pool.close(filter(None, [self._handle()]))

    def __repr__(self) -> str:
        return f"Array({self._name}, shape={self.shape}, dtype={self.dtype})"

    @property
    def _home(self) -> Device:
        return self._pool.device

    def _opened(self) -> Handle:
        handle = self._handle()
        if handle is None or handle not in self._pool.handles:
            raise ValueError(f"the array {self._name} is closed")
        return handle

    def _refuse_if_read_only(self, advice: str = "") -> None:
        if not (handle := self._opened()).writable:
            remedy = "open it with mode='r+'"
            if len(handle.sources) > 1:
                remedy = "open each part with mode='r+' and take no bytes twice"
            raise ValueError(f"the array {self._name} is read-only; {remedy}{advice}")

    def _select(self, indices: Any, stream: Stream) -> Selection:
        return uploaded(self._choose(indices, stream), self._pool.device, stream)

    def _choose(self, indices: Any, stream: Stream) -> Selection | HostIndices:
        self._pool.runtime.raise_errors()
        self._opened()
        if not self.shape:
            raise IndexError("an Array with no axes has no rows")
        return choose(indices, self.shape[0], self._pool.device, stream)

    def _write(self, indices: Any, rows: Any, stream: object, *, adds: bool) -> None:
        handle = self._pool.device._stream(stream)
        with self._pool.runtime.lock:
            self._refuse_if_read_only()
            chosen = self._select(indices, handle)
            is_whole = isinstance(chosen.rows, range) and len(chosen.rows) == len(self)
            paged = self._opened().paged
            with paged.replacing_all() if is_whole and not adds else contextlib.nullcontext():
                scatter(self, chosen, rows, handle, adds=adds)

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

    def _lease(
        self, parameter: Parameter, runtime: Runtime, earlier: Earlier
    ) -> tuple[bytes, Resource, Resource] | None:
        if parameter.shape not in (ParamKind.ARRAY, ParamKind.UNKNOWN):
            return None
        if runtime is not self._pool.runtime:
            raise TypeError(f"its cache is on {self._pool.device.name}")
        handle, writes = self._opened(), self._is_written_by(parameter)
        if parameter.shape is ParamKind.ARRAY:
            nbytes = handle.paged.volume.nbytes
            parameter.check_elements(self.dtype, self._name, nbytes, self._name)
        if writes:
            self._refuse_if_read_only(", or make the kernel's elements const")
        for other, its in earlier if handle.paged.overlaps else ():
            shares = isinstance(other, Array) and other._opened().paged in handle.paged.overlaps
            if isinstance(other, Array) and shares and (writes or other._is_written_by(its)):
                raise ValueError(
                    f"{self!r} shares only a part of its bytes with {other!r}, "
                    "so a launch that writes one cannot take the other"
                )
        return self._pool.lease(handle, writes=writes), self._pool, handle.paged

    def _is_written_by(self, parameter: Parameter) -> bool:
        return parameter.writes if parameter.shape is ParamKind.ARRAY else self._opened().writable
