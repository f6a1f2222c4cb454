"""The public skip list."""

import enum
import errno
import math
import operator
import os
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from warpstore.compiler.parameters import Element, Kind, Parameter, ParamKind
from warpstore.errors import FormatError, LostWritesError
from warpstore.primitives import cast
from warpstore.primitives.columns import MOST_KEYS, Column
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.container import Lease
from warpstore.runtime.device import Device, as_device
from warpstore.runtime.queue import Queue, queue_for, runtime_of
from warpstore.runtime.resource import Resource
from warpstore.runtime.tracing import compilable
from warpstore.runtime.views import Viewable
from warpstore.skiplist import batches
from warpstore.skiplist.columns import KeyColumn, OperationColumn
from warpstore.skiplist.key_types import Dtypes
from warpstore.skiplist.merge import Batch
from warpstore.skiplist.state import ListState


class Op(enum.IntEnum):
    """What `SkipList.apply` does with a key."""

    INSERT = 0
    ERASE = 1
    FIND = 2


_OPS = OperationColumn(int(max(Op)))
_BOOL = np.dtype(bool)
_INSERT_IN_A_KERNEL = "make it outside the capture, or capture a kernel that inserts"


@compilable
class SkipList(Viewable):
    """An ordered map in a device's memory, which any thread of a kernel can read and change.

    Python works on it in batches. A batch of keys or values is a NumPy array, a list, one number,
    a Buffer or a tensor. Results are Buffers in the shape of the keys, with zero where nothing was
    found. A set takes no values, and returns None for them.

    A `stream` is a stream object or its handle. None is PyTorch's current stream if PyTorch is
    using the GPU, and else the default stream. Any call may raise an earlier kernel's error.

    `find`, `contains`, `lower_bound`, `erase` and kernels that take the list can be captured in a
    CUDA graph, with keys that are on the GPU. Other calls raise DeviceError during a capture.

    Args:
        key: The keys' dtype: uint32, int32, float32, uint64, int64 or float64.
        value: The values' dtype, which has 4 or 8 bytes. None makes a set.
        capacity: The number of keys up to which kernels can insert. Batch calls raise it.
        device: A Device or its name. None is the default device.

    Raises:
        TypeError: A list cannot hold these dtypes, or the capacity is not an integer.
        ValueError: The capacity is negative, or more than 2,000,000,000.
        CapacityError: The device has no memory for that capacity.
    """

    def __init__(
        self,
        *,
        key: DTypeLike = "uint64",
        value: DTypeLike | None = "uint64",
        capacity: int = 0,
        device: Device | str | None = None,
    ) -> None:
        dtypes, capacity = Dtypes.parse(key, value), _parse_capacity(capacity)
        device = as_device(device)
        queue_for(device).refuse_capture("SkipList()")
        runtime_of(device).raise_errors()
        self._attach(ListState(device, dtypes, capacity))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: Device | str | None = None) -> Self:
        """Read a list from a file that `save` or `numpy.savez` wrote.

        Args:
            path: An .npz file with `keys`, and for a map `values`.
            device: A Device or its name. None is the default device.

        Returns:
            A new list with the file's dtypes.

        Raises:
            FormatError: The file is not a saved list, or it repeats a key.
            CorruptionError: The file is damaged.
            StorageError: The file cannot be read.
            CapacityError: The device has no memory for the keys.
        """
        from warpstore.skiplist import npz  # it imports Numba, which a list can do without

        device = as_device(device)
        queue_for(device).refuse_capture("SkipList.load()")
        keys, values = npz.read(path)
        index = cls(key=keys.dtype, value=None if values is None else values.dtype, device=device)
        index.insert(keys, values)
        if repeated := len(keys) - len(index):
            raise FormatError(f"{os.fspath(path)} repeats {repeated:,} of its keys")
        return index

    @property
    def capacity(self) -> int:
        """The number of keys up to which a kernel can insert. It waits for the list's launches."""
        queue_for(self._device).refuse_capture("SkipList.capacity")
        with self._state.idle():
            self._state.maintain()
            return self._state.capacity

    def reserve(self, capacity: int) -> None:
        """Wait for the list's launches, and make room for kernels to insert more keys.

        Args:
            capacity: The number of keys in all, with those that are there. It never falls.

        Raises:
            TypeError, ValueError: The capacity is not an integer from 0 to 2,000,000,000.
            CapacityError: The device has no memory for it. The list is as it was.
        """
        capacity = _parse_capacity(capacity)
        queue_for(self._device).refuse_capture("SkipList.reserve()")
        with self._state.idle():
            self._state.reserve(capacity)

    def insert(self, keys: Any, values: Any = None, *, stream: object = None) -> Buffer:
        """Add the keys that are not in the list. Of equal keys, the first is added.

        It runs after every earlier launch on the list, and raises the capacity as needed.

        Args:
            keys: A batch of keys.
            values: Their values, which broadcast to the keys. None for a set.
            stream: The stream to run on.

        Returns:
            A Buffer of bool that says which keys were added.

        Raises:
            TypeError, ValueError: A key or a value does not fit the list. Nothing has changed.
            CapacityError: The device has no memory for the keys. Nothing has changed.
        """
        queue = self._begin(stream)
        queue.refuse_capture("SkipList.insert()", _INSERT_IN_A_KERNEL)
        keys = cast.to_device(queue, keys, self._key_column)
        values, added = self._values(queue, values, keys), queue.empty(keys.shape, bool)
        batches.add(self._state, queue, Batch(math.prod(keys.shape), keys, values, False, added))
        return added

    def assign(self, keys: Any, values: Any, *, stream: object = None) -> None:
        """Add the keys, or replace their values. Of equal keys, the last wins.

        It runs after every earlier launch on the list, and raises the capacity as needed.

        Args:
            keys: A batch of keys.
            values: Their values, which broadcast to the keys.
            stream: The stream to run on.

        Raises:
            TypeError, ValueError: The list is a set, or a key or a value does not fit it. Nothing
                has changed.
            CapacityError: The device has no memory for the keys. Nothing has changed.
        """
        if self._dtypes.value is None:
            raise TypeError("a set has no values to assign; use insert")
        queue = self._begin(stream)
        queue.refuse_capture("SkipList.assign()", _INSERT_IN_A_KERNEL)
        keys = cast.to_device(queue, keys, self._key_column)
        values = self._values(queue, values, keys)
        batches.add(self._state, queue, Batch(math.prod(keys.shape), keys, values, True))

    def erase(self, keys: Any, *, stream: object = None) -> Buffer:
        """Remove keys from the list.

        Args:
            keys: A batch of keys. Those that are not in the list are ignored.
            stream: The stream to run on.

        Returns:
            A Buffer of bool that says which keys were erased. Of equal keys, only one is.

        Raises:
            TypeError, ValueError: A key does not fit the list. Nothing has changed.
        """
        queue = self._begin(stream)
        keys = cast.to_device(queue, keys, self._key_column, owner=self._state)
        erased = queue.empty(keys.shape, _BOOL)
        batches.erase(self._state, queue, keys, erased)
        return erased

    def contains(self, keys: Any, *, stream: object = None) -> Buffer:
        """Test which keys are in the list.

        Args:
            keys: A batch of keys.
            stream: The stream to run on.

        Returns:
            A Buffer of bool.

        Raises:
            TypeError, ValueError: A key does not fit the list.
        """
        queue = self._begin(stream)
        batch = cast.as_input(queue, keys, self._key_column)
        found = queue.empty(batch.buffer.shape, _BOOL)
        batches.look_up(self._state, queue, "skiplist/batches.find", batch, (None, found))
        return found

    def find(self, keys: Any, *, stream: object = None) -> tuple[Buffer | None, Buffer]:
        """Look up the values of keys.

        Args:
            keys: A batch of keys.
            stream: The stream to run on.

        Returns:
            `(values, found)`: each key's value, and whether it is in the list.

        Raises:
            TypeError, ValueError: A key does not fit the list.
        """
        queue = self._begin(stream)
        batch = cast.as_input(queue, keys, self._key_column)
        results = self._results(queue, batch.buffer.shape)
        batches.look_up(self._state, queue, "skiplist/batches.find", batch, results)
        return results

    def lower_bound(
        self, keys: Any, *, stream: object = None
    ) -> tuple[Buffer, Buffer | None, Buffer]:
        """Find, for each key, the list's first key that is not less.

        Args:
            keys: A batch of keys.
            stream: The stream to run on.

        Returns:
            `(keys, values, found)`: that first key, its value, and whether there is one.

        Raises:
            TypeError, ValueError: A key does not fit the list.
        """
        queue = self._begin(stream)
        batch = cast.as_input(queue, keys, self._key_column)
        shape = batch.buffer.shape
        results = queue.empty(shape, self._dtypes.key), *self._results(queue, shape)
        batches.look_up(self._state, queue, "skiplist/batches.lower_bound", batch, results)
        return results

    def range(
        self, lo: Any = None, hi: Any = None, *, limit: int | None = None, stream: object = None
    ) -> tuple[Buffer, Buffer | None]:
        """Wait for the list's launches, and return the keys with `lo <= key < hi` in order.

        Args:
            lo: The lower end. None leaves it open. It may lie beyond the range of the keys' dtype.
            hi: The upper end, which is left out. It may be None or beyond that range too.
            limit: The most keys to return, counted from the first. None returns all.
            stream: The stream to run on.

        Returns:
            `(keys, values)`, each with one axis.

        Raises:
            TypeError: An end is not one number of the keys' kind.
            ValueError: An end is NaN, or the limit is negative.
            CapacityError: The device has no memory for the result.
        """
        queue = queue_for(self._device, stream)
        queue.refuse_capture("SkipList.range()")
        bounds = self._key_column.bounds(lo, hi)
        if limit is not None and (limit := operator.index(limit)) < 0:
            raise ValueError(f"a limit cannot be negative: {limit}")
        most = MOST_KEYS if limit is None else min(limit, MOST_KEYS)
        with self._state.idle(queue):
            self._state.maintain()
            return self._state.between(queue, bounds, most)

    def apply(
        self, ops: Any, keys: Any, values: Any = None, *, stream: object = None
    ) -> tuple[Buffer | None, Buffer]:
        """Wait for the list's launches, and run a mix of operations at once, in no set order.

        Args:
            ops: A `ws.Op` for each key. They broadcast to the keys.
            keys: A batch of keys.
            values: The values for the inserts, which broadcast to the keys. None for a set.
            stream: The stream to run on.

        Returns:
            `(values, ok)`: the values that the finds found, and which operations succeeded.

        Raises:
            TypeError, ValueError: An operation is unknown, or a key or a value does not fit the
                list. Nothing has changed.
            CapacityError: The device has no memory for the inserts. Nothing has changed.
        """
        queue = self._begin(stream)
        queue.refuse_capture("SkipList.apply()", _INSERT_IN_A_KERNEL)
        keys = cast.to_device(queue, keys, self._key_column)
        ops, values = (
            cast.to_device(queue, ops, _OPS, keys.shape),
            self._values(queue, values, keys),
        )
        results = self._results(queue, keys.shape)
        batches.apply(self._state, queue, ops, keys, values, results)
        return results

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a snapshot of the list to an .npz file, as `keys` in order and their `values`.

        The file is replaced atomically and durably. Other threads can use the list meanwhile.

        Args:
            path: The file to write. No suffix is added.

        Raises:
            StorageError: The file cannot be written, or the list may hold what a kernel read from
                a file that was cut short. An old one is as it was.
            ValueError: An .npz file cannot describe the values' dtype.
        """
        from warpstore.skiplist import npz

        queue_for(self._device).refuse_capture("SkipList.save()")
        keys, values = (None if each is None else each.numpy() for each in self.range())
        assert keys is not None
        if self._state.is_poisoned:
            reason = (
                "the list is not saved: a file was cut short under kernels that read it, so keys "
                "or values may hold its zeros. Build the list again, or load an earlier save"
            )
            raise LostWritesError(errno.EIO, reason, os.fsdecode(path))
        npz.write(path, keys, values)

    def __len__(self) -> int:
        """Wait for the list's launches, and return the number of keys."""
        queue_for(self._device).refuse_capture("len() of a SkipList")
        with self._state.idle():
            return self._state.size()

    def __contains__(self, key: Any) -> bool:
        """Return whether one key is in the list. It waits for the lookup."""
        queue_for(self._device).refuse_capture("`in` on a SkipList", "use contains()")
        found = self.contains(key)
        if found.shape:
            raise TypeError("`in` takes one key; use contains for several")
        return bool(found.numpy())

    def __repr__(self) -> str:
        key, value = (None if each is None else str(each) for each in self._dtypes)
        return f"SkipList(key={key!r}, value={value!r}, device={self._device.name!r})"

    def _attach(self, state: ListState) -> None:
        self._state, self._device, self._lock = state, state.device, state.lock
        key, value = self._dtypes = state.dtypes
        self._key_column = KeyColumn(key)
        self._value_column = None if value is None else Column("value", value)

    def _prepare(self, queue: Queue) -> None:
        if queue.runtime is self._state.runtime:  # else the lease refuses it
            self._state.prepare(queue)

    def _lease(self, parameter: Parameter, arguments: Arguments) -> Lease | None:
        if parameter.shape not in (ParamKind.SKIP_LIST, ParamKind.UNKNOWN):
            return None
        if arguments.queue.runtime is not self._state.runtime:
            raise TypeError(f"the list is on {self._device.name}")
        if parameter.shape is ParamKind.SKIP_LIST and not self._matches(parameter):
            raise TypeError(f"it takes {parameter}, but the list has {self._dtypes}")
        return self._state.lease(arguments.caller, changes=True)

    def _matches(self, parameter: Parameter) -> bool:
        (key, value), wanted = self._dtypes, parameter.value
        if parameter.element != Element.of(key) or (wanted is None) != (value is None):
            return False
        if wanted is None or value is None:
            return True
        stored = Element.of(value)
        # A dtype that C++ does not have, such as a time, may be read as any type of its size.
        opaque = stored.kind is Kind.OPAQUE
        return wanted.nbytes == stored.nbytes and (opaque or wanted.accepts(stored))

    def _begin(self, stream: object) -> Queue:
        """Raise this thread's errors. The launch raises any other that the list has."""
        self._state.runtime.begin_call()
        return queue_for(self._device, stream)

    def _values(self, queue: Queue, values: Any, keys: Buffer) -> Buffer | None:
        if self._value_column is None:
            if values is not None:
                raise TypeError("a set takes no values")
            return None
        if values is None:
            raise TypeError(f"the keys need values of {self._dtypes.value}")
        return cast.to_device(queue, values, self._value_column, keys.shape)

    def _results(self, queue: Queue, shape: tuple[int, ...]) -> tuple[Buffer | None, Buffer]:
        value = self._dtypes.value
        return None if value is None else queue.empty(shape, value), queue.empty(shape, _BOOL)


def state_of(index: SkipList) -> ListState:
    return index._state  # noqa: SLF001


def list_within(parent: Resource) -> SkipList:
    """Return an empty list of uint64 keys and values that shares another resource's lock.

    Users' kernels may only read it. After changing it, the parent calls its own `update_graphs` if
    the list's `view_version` has changed.
    """
    index = SkipList.__new__(SkipList)
    index._attach(ListState(parent.device, Dtypes.parse("uint64", "uint64"), 0, parent))  # noqa: SLF001
    return index


def _parse_capacity(capacity: Any) -> int:
    try:
        capacity = operator.index(capacity)
    except TypeError:
        raise TypeError(f"a capacity is a whole number of keys, not {capacity!r}") from None
    if not 0 <= capacity <= MOST_KEYS:
        raise ValueError(f"a capacity is between 0 and {MOST_KEYS:,} keys, not {capacity:,}")
    return int(capacity)
