"""The public Array."""

from __future__ import annotations

import contextlib
import math
import weakref
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from warpstore.arrays.gather import gather, gather_again
from warpstore.arrays.indexing import HostIndices, Selection, row_shape, uploaded
from warpstore.arrays.multi_axis import select
from warpstore.arrays.scatter import prefetch, scatter
from warpstore.arrays.stats import Stats
from warpstore.arrays.values import refuse_capture_of
from warpstore.compiler.parameters import Parameter, ParamKind
from warpstore.runtime import host_data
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
    """An array in a file, which a device reads and writes through a Cache.

    Get one from `Cache.open`, `Cache.create` or `Cache.concatenate`. `x[key]` is `x.take(key)`,
    `x[key] = values` assigns as in NumPy, and a kernel takes it as a `ws::Array<T>`. All of these
    can be captured in a CUDA graph. Any thread may use it. As a context manager, it closes at the
    end of the block.
    """

    def __init__(self, cache: Cache | None, page_cache: PageCache, handle: Handle) -> None:
        self._cache = cache  # which closes when it is collected
        self._page_cache, self._device, self._lock = page_cache, page_cache.device, page_cache.lock
        self._name = handle.paged.name
        self._shape, self._dtype = handle.shape, handle.dtype
        # The page cache owns it, so that closing frees its memory while this object lives on.
        self._handle = weakref.ref(handle)
        weakref.finalize(self, self._page_cache.drop, self._handle).atexit = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return self._dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        """The size of all the elements, in bytes."""
        return self.size * self._dtype.itemsize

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
        """Start gathering the elements that a key selects, as in NumPy. See `take`."""
        queue = queue_for(self._device)
        if (rows := gather_again(self, self._handle(), indices, None, queue)) is not None:
            return rows
        return self._gather(indices, None, queue)

    def __setitem__(self, indices: Any, rows: Any) -> None:
        """Start writing values to the elements that a key selects. Of equal indices the last wins.

        Args:
            indices: A key, as for `take`. If an index is out of range, nothing is written.
            rows: Values that broadcast to the selection's shape. On the host they are cast, and on
                the device they must have the array's dtype.

        Raises:
            IndexError: The key is not valid. For an index on the device, the next call raises it.
            TypeError: The values cannot be cast to the dtype.
            ValueError: They do not broadcast or fit, or the array is read-only or closed.
            DeviceError: A CUDA graph is being captured, and the call needs the host.
        """
        self._write(indices, rows, None, adds=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        """Refuse, or NumPy would fetch the rows one by one."""
        raise TypeError("an Array may not fit in memory; ask for its rows, as in x[:].numpy()")

    def take(self, indices: Any, *, out: Any = None, stream: object = None) -> Buffer:
        """Start gathering `x[indices]` on the device, and return before it has arrived.

        Args:
            indices: What NumPy takes as a key: an integer, a slice, a mask, an array of integers,
                `...` or None, or a tuple of those. Arrays may be on the host or on the device.
                As in `np.take`, a tuple of integers alone is a list of rows.
            out: A Buffer or a tensor to fill, with the result's shape and dtype.
            stream: The stream to run on. None is PyTorch's current stream if PyTorch is using the
                GPU, and else the default stream.

        Returns:
            A Buffer with a copy of the elements. With `out`, it shares that memory.

        Raises:
            IndexError: The key is not valid. An index on the device that is out of range gives
                zeros, and the next call raises it, as it does a StorageError for a failed read.
            TypeError, ValueError: `out` does not fit, or the array is closed.
            DeviceError: A CUDA graph is being captured, and the key needs the host.
        """
        queue = queue_for(self._device, stream)
        if (rows := gather_again(self, self._handle(), indices, out, queue)) is not None:
            return rows
        return self._gather(list(indices) if _is_integers(indices) else indices, out, queue)

    def add_at(self, indices: Any, rows: Any, *, stream: object = None) -> None:
        """Start adding values to the elements that a key selects, as `np.add.at` does.

        Args:
            indices: A key, as for `take`. Equal indices accumulate, in any order. If one is out of
                range, nothing is added. A tuple of several integers alone is refused as ambiguous.
            rows: Values that broadcast to the selection's shape, as for assignment.
            stream: The stream to run on, as for `take`.

        Raises:
            IndexError: The key is not valid. For an index on the device, the next call raises it.
            TypeError: The elements are not numbers, or the values cannot be cast to them.
            ValueError: They do not broadcast or fit, or the array is read-only or closed.
            DeviceError: A CUDA graph is being captured, and the call needs the host.
        """
        if _is_integers(indices) and len(indices) > 1:
            raise IndexError(
                f"{indices} could be rows or one element; pass {list(indices)} for rows, "
                "or end the tuple with ... for an element"
            )
        self._write(indices, rows, stream, adds=True)

    def prefetch(self, indices: Any, *, stream: object = None) -> None:
        """Start loading the pages that a key selects into the cache, up to the cache's size.

        Args:
            indices: A key, as for `take`. An index on the device that is out of range is ignored.
            stream: The stream that produces indices on the device. Its later work does not wait.

        Raises:
            IndexError: The key is not valid.
            ValueError: The array is closed.
            DeviceError: A CUDA graph is being captured.
        """
        queue, side = queue_for(self._device, stream), self._page_cache.prefetch_queue
        queue.refuse_capture("prefetch()")
        indices = list(indices) if _is_integers(indices) else indices
        if any(map(is_on_device, indices if isinstance(indices, tuple) else (indices,))):
            side.wait_for(queue.record())
        chosen = uploaded(self._choose(indices, side, reports=False), side)
        prefetch(self, self._opened(), chosen, side)

    def flush(self) -> None:
        """Wait for the launches on the cache, and write and sync this array's dirty pages.

        Other threads' launches go on during the sync.

        Raises:
            StorageError: A write before this call is not in the file.
            KernelError: A launch on the array failed.
            ValueError: The array is closed.
            DeviceError: A CUDA graph is being captured.
        """
        queue_for(self._device).refuse_capture("flush()")
        with self._page_cache.locked_for_io():
            self._page_cache.flush([self._opened()])

    def stats(self, *, reset: bool = False) -> Stats:
        """Wait for the launches on the cache, and return this array's counters.

        Args:
            reset: Whether to start counting from zero afterwards.

        Returns:
            The counts since the last reset. Arrays over the same bytes count each other's traffic.

        Raises:
            KernelError, StorageError: A launch on the array failed.
            ValueError: The array is closed.
            DeviceError: A CUDA graph is being captured.
        """
        queue_for(self._device).refuse_capture("stats()")
        with self._page_cache.exclusive():
            handle = self._opened()
            self._page_cache.runtime.raise_errors([handle.paged.record])
            counts, before = handle.counts(), handle.at_reset
            if reset:
                handle.at_reset = counts
        return counts.since(before, handle.paged.zero_copy.nbytes)

    def close(self) -> None:
        """Wait for the launches on the cache, flush the array, and release its pages and files.

        Closing it again does nothing. Later replays of a CUDA graph that uses it write nothing.

        Raises:
            StorageError: A write is not in the file. The array is closed all the same.
            KernelError: A launch on the array failed. The array is closed all the same.
            ValueError: A view of one of the cache's arrays is open.
        """
        with self._page_cache.locked_for_io():
            self._page_cache.close(filter(None, [self._handle()]))

    def __repr__(self) -> str:
        return f"Array({self._name}, shape={self.shape}, dtype={self.dtype})"

    def _opened(self) -> Handle:
        handle = self._handle()
        if handle is None or handle.is_closing or handle not in self._page_cache.handles:
            raise ValueError(f"the array {self._name} is closed")
        return handle

    def _refuse_if_read_only(self, advice: str = "") -> None:
        if not (handle := self._opened()).writable:
            remedy = "open it with mode='r+'"
            if len(handle.sources) > 1:
                remedy = "open each part with mode='r+' and take no bytes twice"
            raise ValueError(f"the array {self._name} is read-only; {remedy}{advice}")

    def _choose(self, key: Any, queue: Queue, *, reports: bool = True) -> Selection | HostIndices:
        queue.runtime.begin_call()
        self._opened()
        return select(self, key, queue, reports=reports)

    def _gather(self, indices: Any, out: Any, queue: Queue) -> Buffer:
        chosen = self._choose(indices, queue)
        shape = chosen.shape + row_shape(chosen, self._shape)
        if out is None:
            rows = queue.empty(shape, self._dtype)
        else:
            rows = destination(queue, out, shape, self._dtype)
        return queue.publish(rows, gather(self, self._opened(), chosen, rows, queue))

    def _write(self, indices: Any, rows: Any, stream: object, *, adds: bool) -> None:
        queue = queue_for(self._device, stream)
        self._refuse_if_read_only()
        handle = self._opened()
        if is_captured := queue.is_capturing:
            refuse_capture_of(rows, queue)
            self._page_cache.refuse_graph_conflicts(handle)
        chosen = uploaded(self._choose(indices, queue), queue)
        count = math.prod(chosen.shape + row_shape(chosen, self._shape))
        is_whole = isinstance(chosen.rows, range) and count == self.size
        replaces = is_whole and not adds and not is_captured  # a graph may never be replayed
        io_lock = self._page_cache.io_lock
        with handle.paged.replacing_all(io_lock) if replaces else contextlib.nullcontext():
            scatter(self, handle, chosen, rows, queue, adds=adds)

    def _lease(self, parameter: Parameter, arguments: Arguments) -> Lease | None:
        handle = self._opened()
        # A lease that is remembered has passed the checks of its parameter.
        known = handle.leases.get(key := (id(parameter), arguments.caller.index))
        if (
            known is None
            or handle.paged.overlaps
            or arguments.queue.runtime is not self._page_cache.runtime
        ):
            if parameter.shape not in (ParamKind.ARRAY, ParamKind.UNKNOWN):
                return None
            writes = self._check_parameter(handle, parameter, arguments)
            known = handle.remember(key, parameter, handle.lease(arguments.caller, writes=writes))
        self._page_cache.admit(handle, writes=known[1].writes, is_captured=arguments.is_captured)
        return known[1]

    def _renew(self, parameter: Parameter, caller: Caller) -> Lease | None:
        handle = self._handle()
        if handle and (known := handle.leases.get((id(parameter), caller.index))):
            return known[1] if self._page_cache.readmit(handle, known[1].writes) else None
        return None

    def _check_parameter(self, handle: Handle, parameter: Parameter, arguments: Arguments) -> bool:
        """Raise if a kernel cannot take the array so, and return whether it may write it."""
        if arguments.queue.runtime is not self._page_cache.runtime:
            raise TypeError(f"its cache is on {self._device.name}")
        writes = _is_written_by(handle, parameter)
        if parameter.shape is ParamKind.ARRAY:
            parameter.check_elements(self.dtype, self._name, handle.paged.volume.nbytes, self._name)
        if writes:
            self._refuse_if_read_only(", or make the kernel's elements const")
        for other, its, _ in arguments.containers if handle.paged.overlaps else ():
            if (
                isinstance(other, Array)
                and handle_of(other).paged in handle.paged.overlaps
                and (writes or _is_written_by(handle_of(other), its))
            ):
                raise ValueError(
                    f"{self!r} shares only a part of its bytes with {other!r}, "
                    "so a launch that writes one cannot take the other"
                )
        return writes


def handle_of(array: Array) -> Handle:
    """Return an array's handle, or raise ValueError if it is closed."""
    return array._opened()  # noqa: SLF001


def page_cache_of(array: Array) -> PageCache:
    return array._page_cache  # noqa: SLF001


def _is_written_by(handle: Handle, parameter: Parameter) -> bool:
    return parameter.writes if parameter.shape is ParamKind.ARRAY else handle.writable


def _is_integers(key: object) -> bool:
    return type(key) is tuple and bool(key) and all(map(host_data.is_integer, key))
