"""The public Store."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
from numpy.typing import DTypeLike

from warpstore.arrays.addends import addend
from warpstore.arrays.cache import pages_in
from warpstore.compiler.parameters import Parameter, ParamKind
from warpstore.errors import PendingWritesError
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.closing import Closing
from warpstore.runtime.container import Lease
from warpstore.runtime.device import Device, as_device
from warpstore.runtime.queue import Queue, destination, queue_for, runtime_of
from warpstore.runtime.tracing import compilable
from warpstore.runtime.views import Viewable
from warpstore.store import inputs, tags
from warpstore.store.format import PAGE, Geometry

if TYPE_CHECKING:
    from warpstore.store.state import StoreState

Size = int | str


@compilable
class Store(Viewable, Closing):
    """A durable, ordered table of rows on disk under uint64 keys.

    Get one from Store.create or Store.open. Each write is atomic, and durable when it returns.
    Kernels take it as a `ws::Store<T>`.
    """

    def __init__(self, state: StoreState) -> None:
        if isinstance(state, str | bytes | os.PathLike):
            raise TypeError("get a Store from Store.create or Store.open")
        # These load Numba, which a program with no store need not wait for.
        from warpstore.store.reader import Reader
        from warpstore.store.transaction import Transactions
        from warpstore.store.write_batch import WriteBatch

        self._state, self._runtime = state, state.runtime
        self._transactions, self._batch_class = Transactions(state), WriteBatch
        self._reader = Reader(state, self._transactions)
        self._device, self._lock = state.device, state.lock
        state.release_with(self)

    @classmethod
    def create(
        cls,
        path: str | os.PathLike[str],
        *,
        dtype: DTypeLike,
        shape: int | Sequence[int] = (),
        cache: Size = "1GiB",
        staging: Size = "256MiB",
        overwrite: bool = False,
        device: Device | str | None = None,
    ) -> Self:
        """Create an empty store, and open it for writing.

        Args:
            path: A new or empty folder.
            dtype: The type of the rows' elements.
            shape: The shape of one row, which takes from 4 B to 64 KiB.
            cache: The device memory for cached rows, in bytes or as text such as "1GiB".
            staging: The device memory for kernels' writes until a commit. It is allocated when a
                kernel first needs it.
            overwrite: Whether to replace a store that is already there.
            device: The device, or its name. None is the default device.

        Returns:
            The open store.

        Raises:
            FileExistsError: The folder is not empty, and is not a store that may be overwritten.
            ValueError, TypeError: The rows' type or shape, or a size, is not supported.
            StorageError: The old store is open, or the files cannot be written.
            CapacityError: The device has no room for the cache.
        """
        from warpstore.store.creation import creating
        from warpstore.store.staging import room_in

        geometry, device = Geometry.new(dtype, shape), as_device(device)
        queue_for(device).refuse_capture("Store.create()")
        room_in(staging, geometry)
        # This also closes a store that has been collected, and fails before one is overwritten.
        device.empty(pages_in(cache, PAGE) * PAGE, np.uint8)
        with creating(_absolute(path), geometry, overwrite=overwrite):
            return cls.open(path, cache=cache, staging=staging, device=device)

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        *,
        mode: str = "r+",
        cache: Size = "1GiB",
        staging: Size = "256MiB",
        device: Device | str | None = None,
    ) -> Self:
        """Open a store. After a crash it has every batch that had been acknowledged.

        Args:
            path: The store's folder. No file in it changes until the first write.
            mode: "r+" for the one writer, or "r" for any number of readers.
            cache: The device memory for cached rows, in bytes or as text such as "1GiB".
            staging: The device memory for kernels' writes until a commit. It is allocated when a
                kernel first needs it.
            device: The device, or its name. None is the default device.

        Returns:
            The open store.

        Raises:
            FileNotFoundError: There is no such folder.
            FormatError: It is not a store, or is of a newer format.
            CorruptionError: Its keys or its log are damaged, or a file is missing or cut short.
            StorageError: A writer has it open, or this is a writer and a reader has.
            CapacityError: The device has no room for the cache or the index.
        """
        from warpstore.store.state import StoreState

        if mode not in ("r", "r+"):
            raise ValueError(f"mode must be 'r' or 'r+', not {mode!r}; create() makes a new store")
        device = as_device(device)
        queue_for(device).refuse_capture("Store.open()")
        runtime_of(device).raise_errors()
        return cls(StoreState(device, _absolute(path), cache, staging, is_writer=mode == "r+"))

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the rows' elements."""
        return self._state.geometry.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row."""
        return self._state.geometry.shape

    @property
    def tag(self) -> tags.Tag:
        """The tag of the last batch that had one, or None."""
        return tags.decode(self._reader.current().tag)

    def __len__(self) -> int:
        """Return the number of keys."""
        return self._reader.current().size

    def get(self, keys: Any, *, out: Any = None, stream: object = None) -> tuple[Buffer, Buffer]:
        """Read the keys' rows, and wait until their checksums have been verified.

        It can be captured in a CUDA graph, with keys on the GPU. Each replay then reads the last
        committed rows, and a later call raises its errors. A damaged row reads as a missing one.

        Args:
            keys: Non-negative integers of any shape, on the host or the device.
            out: A contiguous Buffer or tensor on the device to hold the rows. After an error it may
                have been partly written, but never with a damaged row.
            stream: The stream to work on. None is PyTorch's current stream if PyTorch is using the
                GPU, and else the default stream.

        Returns:
            The rows, of the shape `keys.shape + store.shape`, with zeros for a missing key; and
            whether each key was found.

        Raises:
            ValueError, TypeError: A key or `out` does not fit, or the store is closed.
            CorruptionError: A row does not match its checksum.
            StorageError: A read failed.
        """
        queue, (dtype, shape, _) = queue_for(self._device, stream), self._state.geometry
        self._runtime.begin_call()
        keys = inputs.keys_to_read(queue, keys)
        shape = keys.shape + shape
        rows = queue.empty(shape, dtype) if out is None else destination(queue, out, shape, dtype)
        found = queue.empty(keys.shape, bool)
        self._reader.get(queue, keys, rows, found, self)
        return rows, found

    @overload
    def range(
        self, lo: Any = None, hi: Any = None, *, chunk: None = None, stream: object = None
    ) -> tuple[Buffer, Buffer]: ...

    @overload
    def range(
        self, lo: Any = None, hi: Any = None, *, chunk: int, stream: object = None
    ) -> Iterator[tuple[Buffer, Buffer]]: ...

    def range(
        self, lo: Any = None, hi: Any = None, *, chunk: int | None = None, stream: object = None
    ) -> tuple[Buffer, Buffer] | Iterator[tuple[Buffer, Buffer]]:
        """Read the keys with `lo <= key < hi` in order, and their rows.

        Args:
            lo: The least key, or None for no bound.
            hi: The key to stop before, or None for no bound.
            chunk: The most keys to read at a time, or None for all at once.
            stream: The stream to work on. None is PyTorch's current stream if PyTorch is using the
                GPU, and else the default stream.

        Returns:
            The keys and their rows, or with `chunk` an iterator of such pairs. Each pair reads the
            store as it is at that time.

        Raises:
            ValueError, TypeError: A bound or `chunk` does not fit, or the store is closed.
            CorruptionError: A row does not match its checksum.
            DeviceError: The stream is being captured into a CUDA graph.
        """
        queue = self._begin("range()", stream)
        inputs.check_bounds(lo, hi)
        if chunk is None:
            return self._reader.range(queue, lo, hi, None)
        if (chunk := operator.index(chunk)) < 1:
            raise ValueError(f"a chunk has at least one key, not {chunk}")
        return self._chunks(lo, hi, chunk, stream)

    def put(self, keys: Any, rows: Any, *, stream: object = None) -> None:
        """Add the keys, or replace their rows. Of equal keys the last wins.

        Outside `batch()` it is a batch of its own, and is on the disk when it returns.

        Args:
            keys: Non-negative integers of any shape, on the host or the device.
            rows: A row for each key, so of the shape `keys.shape + store.shape`. On the host they
                are cast; on the device they must have the store's dtype.
            stream: The stream to work on. None is PyTorch's current stream if PyTorch is using the
                GPU, and else the default stream.

        Raises:
            ValueError, TypeError: An argument does not fit, the store is closed or read-only, or
                kernels' writes are pending. Nothing has changed.
            CapacityError: The store or the device is full.
            StorageError: A write or a sync failed. The store stays open, without this batch.
            DeviceError: The stream is being captured into a CUDA graph.
        """
        queue, geometry = self._begin("put()", stream), self._state.geometry
        if buffers := inputs.matching_buffers(queue, keys, rows, geometry):
            keys, rows = buffers
            is_small = inputs.is_small(math.prod(keys.shape), geometry)
            if is_small and self._transactions.write(self._batch_class.put_small, queue, *buffers):
                return
        parts = inputs.parts(queue, inputs.keys_to_write(queue, keys), rows, geometry)
        self._transactions.write(self._batch_class.put, queue, parts)

    def add_at(self, keys: Any, rows: Any, *, stream: object = None) -> None:
        """Add `rows` to those of the keys, in the order given. A new key starts from zeros.

        Outside `batch()` it is a batch of its own, and is on the disk when it returns.

        Args:
            keys: Non-negative integers of any shape, on the host or the device.
            rows: A row for each key, so of the shape `keys.shape + store.shape`. On the host they
                are cast; on the device they must have the store's dtype.
            stream: The stream to work on. None is PyTorch's current stream if PyTorch is using the
                GPU, and else the default stream.

        Raises:
            ValueError, TypeError: An argument does not fit, the store is closed or read-only, or
                kernels' writes are pending. Nothing has changed.
            CorruptionError: A key's present row does not match its checksum.
            CapacityError: The store or the device is full.
            StorageError: A write or a sync failed. The store stays open, without this batch.
            DeviceError: The stream is being captured into a CUDA graph.
        """
        queue, adds_as = self._begin("add_at()", stream), addend(self.dtype)
        parts = inputs.parts(queue, inputs.keys_to_write(queue, keys), rows, self._state.geometry)
        self._transactions.write(self._batch_class.add, queue, parts, adds_as)

    def erase(self, keys: Any, *, stream: object = None) -> None:
        """Remove the keys. One that is missing is no error.

        Outside `batch()` it is a batch of its own, and is on the disk when it returns.

        Args:
            keys: Non-negative integers of any shape, on the host or the device.
            stream: The stream to work on. None is PyTorch's current stream if PyTorch is using the
                GPU, and else the default stream.

        Raises:
            ValueError, TypeError: An argument does not fit, the store is closed or read-only, or
                kernels' writes are pending. Nothing has changed.
            StorageError: A write or a sync failed. The store stays open, without this batch.
            DeviceError: The stream is being captured into a CUDA graph.
        """
        queue = self._begin("erase()", stream)
        keys = inputs.flat(inputs.keys_to_write(queue, keys))
        self._transactions.write(self._batch_class.erase, queue, keys)

    def batch(self, *, tag: tags.Tag = None) -> AbstractContextManager[None]:
        """Group the writes in a `with` block, to be committed at its end or not at all.

        This thread's calls inside it see its writes, as do those from a PyTorch backward pass that
        it starts. Other threads and kernels see the last commit, and other threads' writes wait.

        Args:
            tag: An int, a str or bytes of at most 4,096 bytes, to commit with the writes.

        Returns:
            A context manager for one `with` block. An exception that leaves it discards the batch.

        Raises:
            ValueError: The store is closed or read-only, kernels' writes are pending, or this
                thread has a batch open.
            StorageError: A write or a sync failed. The store stays open, without this batch.
            DeviceError: The stream is being captured into a CUDA graph.
        """
        return self._transactions.scope(tags.encode(tag))

    def commit(self, *, tag: tags.Tag = None) -> None:
        """Wait for the launches and replays on the store, and commit their writes as one batch.

        Inside `batch()` it adds them to that batch. If it fails, they are discarded.

        Args:
            tag: An int, a str or bytes of at most 4,096 bytes, to commit with the writes.

        Raises:
            ValueError: The store is closed or read-only.
            KernelError: A kernel has failed since the batch's first launch.
            CapacityError: The writes did not fit in the staging area.
            StorageError: A write or a sync failed. The store stays open, without this batch.
            DeviceError: The stream is being captured into a CUDA graph.
        """
        self._state.refuse_capture("commit()")
        self._transactions.commit(tags.encode(tag))

    def compact(self) -> None:
        """Shrink the folder to little more than its live rows and their keys.

        Raises:
            ValueError: The store is closed or read-only, kernels' writes are pending, or this
                thread has a batch open.
            StorageError: A write or a sync failed. No row is lost.
            DeviceError: The stream is being captured into a CUDA graph.
        """
        self._state.refuse_capture("compact()")
        self._transactions.compact()

    def close(self) -> None:
        """Wait for the launches on the store, and close it. Closing it again does nothing.

        A later replay of a CUDA graph that uses it reads zeros, writes nothing and is an error.

        Raises:
            ValueError: This thread has a batch open. Or kernels' writes were pending, and then the
                store is closed without them.
            StorageError: Writes were lost, or its files were deleted. The store is closed.
        """
        self._transactions.close()

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        try:
            super().__exit__(kind, exception, traceback)
        except PendingWritesError as lost:
            if exception is None:
                raise
            exception.add_note(str(lost))  # which is why they were never committed

    def __repr__(self) -> str:
        return f"Store({self._state.path!r}, dtype={str(self.dtype)!r}, shape={self.shape})"

    def _begin(self, name: str, stream: object) -> Queue:
        """Begin a call that cannot be captured, and return its queue."""
        queue = queue_for(self._device, stream)
        queue.refuse_capture(name)
        self._state.raise_errors()
        self._state.version()
        return queue

    def _chunks(
        self, lo: Any, hi: Any, size: int, stream: object
    ) -> Iterator[tuple[Buffer, Buffer]]:
        while True:
            queue = self._begin("range()", stream)
            keys, rows = self._reader.range(queue, lo, hi, size)
            if not len(keys):
                return
            lo = int(queue.read(keys, len(keys) - 1)[0]) + 1
            yield keys, rows
            del keys, rows  # or two chunks would be on the device at once

    def _lease(self, parameter: Parameter, arguments: Arguments) -> Lease | None:
        if parameter.shape not in (ParamKind.STORE, ParamKind.UNKNOWN):
            return None
        if arguments.queue.runtime is not self._runtime:
            raise TypeError(f"the store is on {self._state.device.name}")
        if parameter.shape is ParamKind.STORE:
            nbytes = self._state.geometry.row_bytes
            parameter.check_elements(self.dtype, "the store", nbytes, "a row of the store")
        writes = parameter.writes or parameter.shape is ParamKind.UNKNOWN
        return self._state.lease(arguments, writes=writes)


def state_of(store: Store) -> StoreState:
    return store._state  # noqa: SLF001


def _absolute(path: str | os.PathLike[str]) -> str:
    """Return the path in a form that survives a change of directory, for reopening."""
    if not (text := os.fsdecode(path)):
        raise ValueError("a store's path cannot be empty")
    return str(Path(text).absolute())
