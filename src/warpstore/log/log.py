"""The public Log class."""

from __future__ import annotations

import operator
import os
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from warpstore.compiler.parameters import Parameter, ParamKind
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.closing import Closing
from warpstore.runtime.container import Lease
from warpstore.runtime.device import Device, as_device
from warpstore.runtime.queue import Queue, queue_for
from warpstore.runtime.shapes import parse_dtype
from warpstore.runtime.tracing import compilable
from warpstore.runtime.views import Viewable

if TYPE_CHECKING:
    from warpstore.log.state import LogState

Path = str | os.PathLike[str]


@compilable
class Log(Viewable, Closing):
    """A durable stack of bytes for each partition, which kernels take as a `ws::Log`.

    Get one from Log.create or Log.open. Each call first waits for the launches and graph replays
    that use the log, and raises their errors. Kernels on a log can be captured in a CUDA graph, but
    these calls cannot.
    """

    def __init__(self, state: LogState) -> None:
        if isinstance(state, str | bytes | os.PathLike):
            raise TypeError("get a Log from Log.create or Log.open")
        self._state, self._runtime = state, state.runtime
        self._device, self._lock = state.device, state.lock
        state.release_with(self)

    @classmethod
    def create(
        cls,
        path: Path,
        *,
        partitions: int,
        capacity: int | str = 4096,
        kind: str = "thread",
        durability: str = "always",
        overwrite: bool = False,
        device: Device | str | None = None,
    ) -> Self:
        """Create an empty log. Its file appears whole or not at all, and keeps these settings.

        Args:
            path: The file to create.
            partitions: The number of partitions, from 1 to 2**28.
            capacity: The bytes that each partition can hold, as a number or like "1MiB". All of it
                is allocated on the device.
            kind: "thread" if one thread at a time uses each partition, or "shared" if many may.
            durability: "always" if a kernel's change is on the disk when its call returns, or
                "on_commit" if it is only after a commit.
            overwrite: Whether to replace a file that exists.
            device: A Device or its name. None is the default device.

        Returns:
            The open log.

        Raises:
            TypeError, ValueError: A setting is invalid.
            FileExistsError: The file exists, and `overwrite` is false.
            StorageError: The file cannot be written, or the one to replace has a writer.
            CapacityError: The device has no room for the partitions.
            DeviceError: A CUDA graph is being captured.
        """
        # Imported late: it loads Numba, which a program with no log should not wait for.
        from warpstore.log import open

        description = open.describe(partitions, capacity, kind, durability)
        queue_for(device := as_device(device)).refuse_capture("Log.create()")
        with open.create(os.fsdecode(path), description, overwrite, device) as state:
            return cls(state)

    @classmethod
    def open(cls, path: Path, *, device: Device | str | None = None) -> Self:
        """Open a log as it was closed, or after a crash with all that had been acknowledged.

        A file that cannot be written is opened for reading, and any change to it is an error.

        Args:
            path: The log's file.
            device: A Device or its name. None is the default device.

        Returns:
            The open log.

        Raises:
            FileNotFoundError: There is no such file.
            StorageError: The file cannot be read, or has another writer.
            CorruptionError: The file is damaged.
            FormatError: The file is not a log, or is of a newer format.
            CapacityError: The device has no room for the partitions.
            DeviceError: A CUDA graph is being captured.
        """
        from warpstore.log import open

        queue_for(device := as_device(device)).refuse_capture("Log.open()")
        with open.recover(os.fsdecode(path), device) as state:
            return cls(state)

    @property
    def partitions(self) -> int:
        """The number of partitions."""
        return self._state.description.partitions

    @property
    def capacity(self) -> int:
        """The bytes that a partition can hold."""
        return self._state.description.capacity

    def sizes(self) -> NDArray[np.int64]:
        """Return the size of each partition, including what is not committed.

        Returns:
            A NumPy array with a count of bytes for each partition.

        Raises:
            ValueError: The log is closed.
            StorageError: An earlier write or sync failed.
            DeviceError: A CUDA graph is being captured.
        """
        with self._idle("Log.sizes()"):
            return self._state.begin_call().sizes()

    def read(self, partition: int, dtype: DTypeLike = "uint8") -> NDArray[Any]:
        """Copy a partition to the host, including what is not committed.

        Args:
            partition: Its index, from 0.
            dtype: The type to view the bytes as.

        Returns:
            A flat NumPy array, with the oldest bytes first.

        Raises:
            IndexError: There is no such partition.
            ValueError: Its size is not a multiple of the dtype's, or the log is closed.
            StorageError: An earlier write or sync failed.
            DeviceError: A CUDA graph is being captured.
        """
        partition, dtype = operator.index(partition), parse_dtype(dtype)
        if not 0 <= partition < self.partitions:
            raise IndexError(f"partition {partition} is out of range for {self!r}")
        with self._idle("Log.read()"):
            data = self._state.begin_call().read(partition)
        if len(data) % dtype.itemsize:
            raise ValueError(
                f"partition {partition} has {len(data)} bytes, which is no whole number of {dtype}"
            )
        return np.frombuffer(data, dtype)

    def commit(self) -> None:
        """Write every partition's changes to the disk, atomically, and wait for the sync.

        Raises:
            StorageError: A write or sync failed, now or earlier, or the file was deleted. Open the
                log again to recover all that was acknowledged.
            ValueError: The log is closed, or a view of it is open.
            DeviceError: A CUDA graph is being captured.
        """
        with self._idle("Log.commit()"):
            self._state.commit()

    def clear(self) -> None:
        """Empty every partition, atomically, and wait until that is on the disk.

        Raises:
            StorageError: The log is read-only, a write or sync failed, or the file was deleted.
            ValueError: The log is closed, or a view of it is open.
            DeviceError: A CUDA graph is being captured.
        """
        with self._idle("Log.clear()"):
            self._state.clear()

    def close(self) -> None:
        """Commit, mark the file as closed, and free the log's memory. Closing twice does nothing.

        A CUDA graph that uses the log keeps its memory. Later replays change nothing, and make the
        next call raise KernelError.

        Raises:
            StorageError: The commit failed. The log is closed all the same.
            KernelError: A kernel had failed. The log is committed and closed all the same.
            ValueError: A view of the log is open. The log stays open.
            DeviceError: A capture is under way, and another graph uses the log. It stays open.
        """
        with self._state.exclusive():
            try:
                self._state.raise_errors()
            except Exception:
                self._release()
                raise
            self._release()

    def __repr__(self) -> str:
        return f"Log({self._state.path!r}, partitions={self.partitions})"

    def _idle(self, call: str) -> AbstractContextManager[None]:
        queue_for(self._device).refuse_capture(call)
        return self._state.idle()

    def _release(self) -> None:
        try:
            self._state.release(is_explicit=True)
        finally:
            if not self._state.writes:  # after Ctrl-C it stays open
                self._state.finish_closing()

    def _prepare(self, queue: Queue) -> None:
        self._state.prepare(queue)

    def _lease(self, parameter: Parameter, arguments: Arguments) -> Lease | None:
        if parameter.shape not in (ParamKind.LOG, ParamKind.UNKNOWN):
            return None
        if arguments.queue.runtime is not self._runtime:
            raise TypeError(f"the log is on {self._device.name}")
        return self._state.lease(arguments)


def state_of(log: Log) -> LogState:
    return log._state  # noqa: SLF001
