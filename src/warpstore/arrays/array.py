"""An open file, as Python sees it."""

from __future__ import annotations

import contextlib
import weakref
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from warpstore.arrays.gather import gather, gather_again
from warpstore.arrays.indexing import HostIndices, Selection, choose, first_axis, uploaded
from warpstore.arrays.scatter import prefetch, scatter
from warpstore.arrays.stats import Stats
from warpstore.compiler.parameters import Parameter, ParamKind
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.buffer import Buffer, is_on_device
from warpstore.runtime.caller import Caller
from warpstore.runtime.closing import Closing
from warpstore.runtime.container import Lease
from warpstore.runtime.queue import Queue, destination, queue_for
from warpstore.runtime.tracing import compilable
from warpstore.runtime.views import Viewable

if TYPE_CHECKING:
    from warpstore.arrays.cache import Cache
    from warpstore.arrays.handle import Handle
    from warpstore.arrays.page_cache import PageCache


@compilable
class Array(Viewable, Closing):
    """A file that kernels take as a `ws::Array<T>`. Get one from a Cache."""

    def __init__(self, cache: Cache | None, page_cache: PageCache, handle: Handle) -> None:
        self._cache = cache  # which closes when it is collected
        self._pool, self._device, self._lock = page_cache, page_cache.device, page_cache.lock
        self._name = handle.paged.name
        self._shape, self._dtype = handle.shape, handle.dtype
        # The page cache owns it, so that closing frees its memory while this object lives on.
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
        return self.take(
            first_axis(indices, len(self._shape)) if type(indices) is tuple else indices
        )

    def __setitem__(self, indices: Any, rows: Any) -> None:
        self._write(first_axis(indices, len(self.shape)), rows, None, adds=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        """Else NumPy would fetch the rows one by one."""
        raise TypeError("an Array may not fit in memory; ask for its rows, as in x[:].numpy()")

    def take(self, indices: Any, *, out: Any = None, stream: object = None) -> Buffer:
        """The rows at `indices`, in a new Buffer or in `out`. It returns before they arrive."""
        queue = queue_for(self._device, stream)
        if (rows := gather_again(self, self._handle(), indices, out, queue)) is not None:
            return rows
        chosen = self._choose(indices, queue)
        shape = chosen.shape + self._shape[1:]
        if out is None:
            rows = queue.empty(shape, self._dtype)
        else:
            rows = destination(queue, out, shape, self._dtype)
        return queue.publish(rows, gather(self, self._opened(), chosen, rows, queue))

    def add_at(self, indices: Any, rows: Any, *, stream: object = None) -> None:
        """Add `rows` to those at `indices`. An index that is there twice gets both."""
        self._write(indices, rows, stream, adds=True)

    def prefetch(self, indices: Any, *, stream: object = None) -> None:
        """Start loading the rows into the cache. Later work on `stream` does not wait for that."""
        queue, side = queue_for(self._device, stream), self._pool.prefetch_queue
        queue.refuse_capture("prefetch()")
        if is_on_device(indices):
            side.wait_for(queue.record())
        prefetch(self, self._opened(), uploaded(self._choose(indices, side), side), side)

    def flush(self) -> None:
        """Wait for the launches on the cache, and return when this array's writes are on disk.

        Raises StorageError if any write before it is not in the file.
        """
        with self._pool.exclusive():
            self._pool.flush([self._opened()])

    def stats(self, *, reset: bool = False) -> Stats:
        """Counts since the last reset, once the launches on the cache are done."""
        with self._pool.exclusive():
            handle = self._opened()
            self._pool.runtime.raise_errors([handle.paged.record])
            tally, before = handle.tally(), handle.at_reset
            if reset:
                handle.at_reset = tally
        return tally.since(before)

    def close(self) -> None:
        """Wait for the launches on the cache, flush, and let go of this array's pages and files."""
        with self._pool.exclusive():
            self._pool.close(filter(None, [self._handle()]))

    def __repr__(self) -> str:
        return f"Array({self._name}, shape={self.shape}, dtype={self.dtype})"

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

    def _choose(self, indices: Any, queue: Queue) -> Selection | HostIndices:
        queue.runtime.begin_call()
        self._opened()
        if not self._shape:
            raise IndexError("an Array with no axes has no rows")
        return choose(indices, self._shape[0], queue)

    def _write(self, indices: Any, rows: Any, stream: object, *, adds: bool) -> None:
        queue = queue_for(self._device, stream)
        with self._pool.lock:
            self._refuse_if_read_only()
            chosen = uploaded(self._choose(indices, queue), queue)
            is_whole = isinstance(chosen.rows, range) and len(chosen.rows) == len(self)
            handle = self._opened()
            replaces = is_whole and not adds
            with handle.paged.replacing_all() if replaces else contextlib.nullcontext():
                scatter(self, handle, chosen, rows, queue, adds=adds)

    def _lease(self, parameter: Parameter, arguments: Arguments) -> Lease | None:
        handle = self._opened()
        # Checked before, so that nothing is left but what the cache itself must do.
        known = handle.leases.get(key := (id(parameter), arguments.caller.index))
        if (
            known is None
            or handle.paged.overlaps
            or arguments.queue.runtime is not self._pool.runtime
        ):
            if parameter.shape not in (ParamKind.ARRAY, ParamKind.UNKNOWN):
                return None
            writes = self._check_parameter(handle, parameter, arguments)
            known = handle.remember(key, parameter, handle.lease(arguments.caller, writes=writes))
        self._pool.admit(handle, writes=known[1].writes)
        return known[1]

    def _renew(self, parameter: Parameter, caller: Caller) -> Lease | None:
        handle = self._handle()
        if handle and (known := handle.leases.get((id(parameter), caller.index))):
            return known[1] if self._pool.readmit(handle, known[1].writes) else None
        return None

    def _check_parameter(self, handle: Handle, parameter: Parameter, arguments: Arguments) -> bool:
        """Raise if a kernel cannot take the array so, and return whether it may write it."""
        if arguments.queue.runtime is not self._pool.runtime:
            raise TypeError(f"its cache is on {self._device.name}")
        writes = _is_written_by(handle, parameter)
        if parameter.shape is ParamKind.ARRAY:
            parameter.check_elements(self.dtype, self._name, handle.paged.volume.nbytes, self._name)
        if writes:
            self._refuse_if_read_only(", or make the kernel's elements const")
        for other, its, _ in arguments.containers if handle.paged.overlaps else ():
            shares = isinstance(other, Array) and handle_of(other).paged in handle.paged.overlaps
            if (
                isinstance(other, Array)
                and shares
                and (writes or _is_written_by(handle_of(other), its))
            ):
                raise ValueError(
                    f"{self!r} shares only a part of its bytes with {other!r}, "
                    "so a launch that writes one cannot take the other"
                )
        return writes


def handle_of(array: Array) -> Handle:
    """Return what an array has of its cache, or raise ValueError if it is closed."""
    return array._opened()  # noqa: SLF001


def page_cache_of(array: Array) -> PageCache:
    return array._pool  # noqa: SLF001


def _is_written_by(handle: Handle, parameter: Parameter) -> bool:
    return parameter.writes if parameter.shape is ParamKind.ARRAY else handle.writable
