"""A store, as Python sees it."""

from __future__ import annotations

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
from warpstore.errors import LostWritesError, PendingWritesError
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.closing import Closing
from warpstore.runtime.container import Lease
from warpstore.runtime.device import Device, as_device
from warpstore.runtime.queue import Queue, queue_for, runtime_of
from warpstore.runtime.tracing import compilable
from warpstore.runtime.views import Viewable
from warpstore.store import inputs, tags
from warpstore.store.format import PAGE, Geometry

if TYPE_CHECKING:
    from warpstore.store.state import StoreState

Size = int | str


@compilable
class Store(Viewable, Closing):
    """Rows on disk under uint64 keys, in order, which kernels take as a `ws::Store<T>`.

    Get one from Store.create or Store.open. Each write is atomic, and durable when it returns.
    """

    def __init__(self, state: StoreState) -> None:
        if isinstance(state, str | bytes | os.PathLike):
            raise TypeError("get a Store from Store.create or Store.open")
        # These load Numba, which a program with no store need not wait for.
        from warpstore.store.reader import Reader
        from warpstore.store.transaction import Transactions

        self._state, self._runtime = state, state.runtime
        self._writing = Transactions(state)
        self._reading = Reader(state, self._writing)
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
        """An empty store in the folder `path`, whose rows have this dtype and shape.

        `cache` is the device's memory for rows, and `staging` for kernels' writes until a commit.
        """
        from warpstore.store.creation import creating
        from warpstore.store.staging import room_in

        geometry, device = Geometry.new(dtype, shape), as_device(device)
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
        """A store as it was closed, or after a crash with every batch that had been acknowledged.

        It has one writer, or with `mode="r"` any number of readers.
        """
        from warpstore.store.state import StoreState

        if mode not in ("r", "r+"):
            raise ValueError(f"mode must be 'r' or 'r+', not {mode!r}; create() makes a new store")
        device = as_device(device)
        runtime_of(device).raise_errors()
        return cls(StoreState(device, _absolute(path), cache, staging, is_writer=mode == "r+"))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._state.geometry.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one row."""
        return self._state.geometry.shape

    @property
    def tag(self) -> tags.Tag:
        """That of the last batch that had one, or None."""
        return tags.decode(self._reading.state().tag)

    def __len__(self) -> int:
        return self._reading.state().size

    def get(self, keys: Any, *, stream: object = None) -> tuple[Buffer, Buffer]:
        """The rows, with zeros for a missing key, and whether each key was found."""
        queue = self._begin(stream)
        return self._reading.get(queue, inputs.keys_on_device(queue, keys))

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
        """The keys with `lo <= key < hi` in order, and their rows. None leaves an end open.

        With `chunk` it gives an iterator of such pairs, each of at most that many keys.
        """
        queue = self._begin(stream)
        inputs.check_bounds(lo, hi)
        if chunk is None:
            return self._reading.range(queue, lo, hi, None)
        if (chunk := operator.index(chunk)) < 1:
            raise ValueError(f"a chunk has at least one key, not {chunk}")
        return self._chunks(lo, hi, chunk, stream)

    def put(self, keys: Any, rows: Any, *, stream: object = None) -> None:
        """Add the keys, or replace their rows. Of equal keys the last wins."""
        queue = self._begin(stream)
        parts = inputs.parts(queue, inputs.keys_on_device(queue, keys), rows, self._state.geometry)
        self._writing.write(lambda batch: batch.put(queue, parts))

    def add_at(self, keys: Any, rows: Any, *, stream: object = None) -> None:
        """Add `rows` to those of the keys, in the order given. A new key starts from zeros."""
        queue, adds_as = self._begin(stream), addend(self.dtype)
        parts = inputs.parts(queue, inputs.keys_on_device(queue, keys), rows, self._state.geometry)
        self._writing.write(lambda batch: batch.add(queue, parts, adds_as))

    def erase(self, keys: Any, *, stream: object = None) -> None:
        """A key that is missing is no error."""
        queue = self._begin(stream)
        keys = inputs.flat(inputs.keys_on_device(queue, keys))
        self._writing.write(lambda batch: batch.erase(queue, keys))

    def batch(self, *, tag: tags.Tag = None) -> AbstractContextManager[None]:
        """A `with` block whose writes, and `tag`, are committed together at its end or not at all.

        This thread's calls inside it see its writes, as do those from a PyTorch backward pass that
        it starts. Other threads' writes wait for it.
        """
        return self._writing.scope(tags.encode(tag))

    def commit(self, *, tag: tags.Tag = None) -> None:
        """Wait for the launches on the store, and make their writes, and `tag`, one batch."""
        self._writing.commit(tags.encode(tag))

    def compact(self) -> None:
        """Shrink the folder to little more than its live rows and their keys."""
        self._writing.compact()

    def close(self) -> None:
        """Wait for the launches on the store. If their writes are pending, it closes and raises."""
        self._writing.alone("close()", self._close)

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        try:
            super().__exit__(kind, exception, traceback)
        except PendingWritesError as lost:
            if exception is None:
                raise
            exception.add_note(str(lost))  # which is why they were never committed

    def __repr__(self) -> str:
        return f"Store({self._state.path!r}, dtype={str(self.dtype)!r}, shape={self.shape})"

    def _close(self) -> None:
        with self._state.exclusive():
            try:
                self._state.raise_errors()
                self._state.require_names()
            except Exception as error:
                self._finish(error)
                raise
            self._finish(None)

    def _finish(self, earlier: Exception | None) -> None:
        try:
            self._state.release()
        except (LostWritesError, PendingWritesError) as lost:
            if earlier is None:
                raise
            earlier.add_note(str(lost))
        finally:
            self._state.finish_closing()

    def _begin(self, stream: object) -> Queue:
        self._state.raise_errors()
        self._state.version()
        return queue_for(self._state.device, stream)

    def _chunks(
        self, lo: Any, hi: Any, size: int, stream: object
    ) -> Iterator[tuple[Buffer, Buffer]]:
        while True:
            queue = self._begin(stream)
            keys, rows = self._reading.range(queue, lo, hi, size)
            if not len(keys):
                return
            lo = int(queue.read(keys, len(keys) - 1)[0]) + 1
            yield keys, rows
            del keys, rows  # or two chunks would be on the device at once

    def _prepare(self, queue: Queue) -> None:
        self._state.prepare(queue)

    def _lease(self, parameter: Parameter, arguments: Arguments) -> Lease | None:
        if parameter.shape not in (ParamKind.STORE, ParamKind.UNKNOWN):
            return None
        if arguments.queue.runtime is not self._runtime:
            raise TypeError(f"the store is on {self._state.device.name}")
        if parameter.shape is ParamKind.STORE:
            nbytes = self._state.geometry.row_bytes
            parameter.check_elements(self.dtype, "the store", nbytes, "a row of the store")
        return self._state.lease(parameter, arguments)


def state_of(store: Store) -> StoreState:
    return store._state  # noqa: SLF001


def _absolute(path: str | os.PathLike[str]) -> str:
    """The files may have to be opened again, after the program has changed its folder."""
    if not (text := os.fsdecode(path)):
        raise ValueError("a store's path cannot be empty")
    return str(Path(text).absolute())
