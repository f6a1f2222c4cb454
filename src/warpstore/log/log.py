"""A log, as Python sees it."""

from __future__ import annotations

import operator
import os
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from warpstore.compiler.parameters import Parameter, ParamKind
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.closing import Closing
from warpstore.runtime.container import Lease
from warpstore.runtime.device import Device, as_device
from warpstore.runtime.shapes import parse_dtype
from warpstore.runtime.tracing import compilable
from warpstore.runtime.views import Viewable

if TYPE_CHECKING:
    from warpstore.log.state import LogState

Path = str | os.PathLike[str]


@compilable
class Log(Viewable, Closing):
    """A stack of bytes for each partition, which kernels take as a `ws::Log`.

    Get one from Log.create or Log.open. Each call first waits for the launches on the log.
    """

    def __init__(self, keeper: LogState) -> None:
        if isinstance(keeper, str | bytes | os.PathLike):
            raise TypeError("get a Log from Log.create or Log.open")
        self._keeper, self._runtime = keeper, keeper.runtime
        self._device, self._lock = keeper.device, keeper.lock
        keeper.release_with(self)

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
        """An empty log with `capacity` bytes for each partition.

        `kind` is "thread" or "shared", and `durability` is "always" or "on_commit".
        """
        # It loads Numba, which a program with no log need not wait for.
        from warpstore.log import open

        description = open.describe(partitions, capacity, kind, durability)
        with open.create(os.fsdecode(path), description, overwrite, as_device(device)) as keeper:
            return cls(keeper)

    @classmethod
    def open(cls, path: Path, *, device: Device | str | None = None) -> Self:
        """Open a log as it was closed, or after a crash with all that had been acknowledged.

        A file that cannot be written is opened for reading, and any change to it is an error.
        """
        from warpstore.log import open

        with open.recover(os.fsdecode(path), as_device(device)) as keeper:
            return cls(keeper)

    @property
    def partitions(self) -> int:
        return self._keeper.description.partitions

    @property
    def capacity(self) -> int:
        """The bytes that a partition can hold."""
        return self._keeper.description.capacity

    def sizes(self) -> NDArray[np.int64]:
        """The bytes in each partition, committed or not."""
        with self._keeper.idle():
            return self._keeper.begin_call().sizes()

    def read(self, partition: int, dtype: DTypeLike = "uint8") -> NDArray[Any]:
        """A copy of a partition's bytes, committed or not, oldest first."""
        partition, dtype = operator.index(partition), parse_dtype(dtype)
        if not 0 <= partition < self.partitions:
            raise IndexError(f"partition {partition} is out of range for {self!r}")
        with self._keeper.idle():
            data = self._keeper.begin_call().read(partition)
        if len(data) % dtype.itemsize:
            raise ValueError(
                f"partition {partition} has {len(data)} bytes, which is no whole number of {dtype}"
            )
        return np.frombuffer(data, dtype)

    def commit(self) -> None:
        """Return when every partition is on the disk."""
        with self._keeper.idle():
            self._keeper.commit()

    def clear(self) -> None:
        """Empty all partitions or, in a crash, none. It is on the disk when this returns."""
        with self._keeper.idle():
            self._keeper.clear()

    def close(self) -> None:
        """Commit, mark the file as closed, and free the log's memory."""
        with self._keeper.exclusive():
            try:
                self._keeper.raise_errors()
            except Exception:
                self._finish()
                raise
            self._finish()

    def __repr__(self) -> str:
        return f"Log({self._keeper.path!r}, partitions={self.partitions})"

    def _finish(self) -> None:
        try:
            self._keeper.release(is_explicit=True)
        finally:
            if not self._keeper.writes:  # else Ctrl-C came, and it stays open
                self._keeper.finish_closing()

    def _lease(self, parameter: Parameter, arguments: Arguments) -> Lease | None:
        if parameter.shape not in (ParamKind.LOG, ParamKind.UNKNOWN):
            return None
        if arguments.queue.runtime is not self._runtime:
            raise TypeError(f"the log is on {self._device.name}")
        return self._keeper.lease(arguments.caller)


def state_of(log: Log) -> LogState:
    return log._keeper  # noqa: SLF001
