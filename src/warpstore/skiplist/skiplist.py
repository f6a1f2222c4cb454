"""The public skip list."""

import enum
import math
import operator
import os
import struct
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from warpstore.compiler.parameters import Element, Kind, Parameter, ParamKind
from warpstore.errors import CapacityError, FormatError
from warpstore.primitives import cast
from warpstore.primitives.columns import MOST_KEYS, Column
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.container import Lease
from warpstore.runtime.device import Device, as_device
from warpstore.runtime.queue import BLOCK_THREADS, Queue, blocks_for, queue_for, runtime_of
from warpstore.runtime.resource import Resource
from warpstore.runtime.tracing import compilable
from warpstore.runtime.views import Viewable
from warpstore.skiplist.columns import KeyColumn, OperationColumn
from warpstore.skiplist.key_types import Kinds
from warpstore.skiplist.merge import Batch
from warpstore.skiplist.state import ListArgument, ListState


class Op(enum.IntEnum):
    """What `SkipList.apply` does with a key."""

    INSERT = 0
    ERASE = 1
    FIND = 2


_OPS = OperationColumn(int(max(Op)))


@compilable
class SkipList(Viewable):
    """An ordered map that any thread of a kernel can change. With `value=None` it is a set.

    Kernels can add keys up to `capacity`. Batch calls grow it. Their results have the shape of
    their keys, with zero where nothing was found, and a set gives None for values.
    """

    def __init__(
        self,
        *,
        key: DTypeLike = "uint64",
        value: DTypeLike | None = "uint64",
        capacity: int = 0,
        device: Device | str | None = None,
    ) -> None:
        kinds, capacity = Kinds.parse(key, value), _parse_capacity(capacity)
        device = as_device(device)
        runtime_of(device).raise_errors()
        self._attach(ListState(device, kinds, capacity))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, device: Device | str | None = None) -> Self:
        """A list from a file of `save`."""
        from warpstore.skiplist import npz  # it brings Numba, which a list can do without

        keys, values = npz.read(path)
        index = cls(key=keys.dtype, value=None if values is None else values.dtype, device=device)
        index.insert(keys, values)
        if repeated := len(keys) - len(index):
            raise FormatError(f"{os.fspath(path)} repeats {repeated:,} of its keys")
        return index

    @property
    def capacity(self) -> int:
        """A kernel can insert this many keys, less those that are there when it starts."""
        with self._contents.alone():
            self._contents.tidy()
            return self._contents.capacity

    def reserve(self, capacity: int) -> None:
        """Make room for this many keys in all."""
        capacity = _parse_capacity(capacity)
        with self._contents.alone():
            self._contents.reserve(capacity)

    def insert(self, keys: Any, values: Any = None, *, stream: object = None) -> Buffer:
        """Add the keys that are not there, and say which. Of equal keys the first is added."""
        queue, keys = self._begin(keys, stream)
        added = queue.empty(keys.shape, bool)
        self._add(queue, keys, self._values(queue, values, keys), added)
        queue.publish(added)
        return added

    def assign(self, keys: Any, values: Any, *, stream: object = None) -> None:
        """Add the keys, or replace their values. Of equal keys the last wins."""
        if self._kinds.value is None:
            raise TypeError("a set has no values to assign; use insert")
        queue, keys = self._begin(keys, stream)
        self._add(queue, keys, self._values(queue, values, keys), None)

    def erase(self, keys: Any, *, stream: object = None) -> Buffer:
        """Says which keys were erased. Of equal keys only one is."""
        queue, keys = self._begin(keys, stream)
        erased = queue.empty(keys.shape, bool)
        self._launch(queue, "erase", keys, (), (erased,), changes=True)
        return erased

    def contains(self, keys: Any, *, stream: object = None) -> Buffer:
        queue, keys = self._begin(keys, stream)
        found = queue.empty(keys.shape, bool)
        self._launch(queue, "find", keys, (), (None, found))
        return found

    def find(self, keys: Any, *, stream: object = None) -> tuple[Buffer | None, Buffer]:
        """The values, and whether each key was found."""
        queue, keys = self._begin(keys, stream)
        results = self._results(queue, keys)
        self._launch(queue, "find", keys, (), results)
        return results

    def lower_bound(
        self, keys: Any, *, stream: object = None
    ) -> tuple[Buffer, Buffer | None, Buffer]:
        """For each key the first that is not less, its value, and whether there is one."""
        queue, keys = self._begin(keys, stream)
        results = queue.empty(keys.shape, self._kinds.key), *self._results(queue, keys)
        self._launch(queue, "lower_bound", keys, (), results)
        return results

    def range(
        self, lo: Any = None, hi: Any = None, *, limit: int | None = None, stream: object = None
    ) -> tuple[Buffer, Buffer | None]:
        """The keys with `lo <= key < hi` in order, and their values. None leaves an end open.

        With a `limit`, at most that many of the first.
        """
        bounds = self._key_column.bounds(lo, hi)
        if limit is not None and (limit := operator.index(limit)) < 0:
            raise ValueError(f"a limit cannot be negative: {limit}")
        most = MOST_KEYS if limit is None else min(limit, MOST_KEYS)
        queue = queue_for(self._device, stream)
        with self._contents.alone(queue):
            self._contents.tidy()
            return self._contents.between(queue, bounds, most)

    def apply(
        self, ops: Any, keys: Any, values: Any = None, *, stream: object = None
    ) -> tuple[Buffer | None, Buffer]:
        """Run every operation at once. Gives the values found, and which operations succeeded."""
        queue, keys = self._begin(keys, stream)
        given = cast.fit(queue, ops, _OPS, keys.shape), self._values(queue, values, keys)
        results, count = self._results(queue, keys), math.prod(keys.shape)
        inserts = queue.zeros(1, np.uint64)
        queue.run("skiplist/batches.count_inserts", count, given[0], count, inserts)
        room = int(queue.read(inserts)[0])
        with self._contents.alone(queue):
            self._contents.tidy(room)
            self._launch(queue, "apply", keys, given, results, changes=True)
        return results

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz of `keys` and `values`, in order. It replaces a file all at once."""
        from warpstore.skiplist import npz

        keys, values = self.range()
        npz.write(path, keys.numpy(), None if values is None else values.numpy())

    def __len__(self) -> int:
        with self._contents.alone():
            return self._contents.size()

    def __contains__(self, key: Any) -> bool:
        found = self.contains(key)
        if found.shape:
            raise TypeError("`in` takes one key; use contains for several")
        return bool(found.numpy())

    def __repr__(self) -> str:
        key, value = (None if each is None else str(each) for each in self._kinds)
        return f"SkipList(key={key!r}, value={value!r}, device={self._device.name!r})"

    def _attach(self, state: ListState) -> None:
        self._contents, self._kinds, self._key_column = (
            state,
            state.kinds,
            KeyColumn(state.kinds.key),
        )
        self._device, self._lock = state.device, state.lock

    def _prepare(self, queue: Queue) -> None:
        self._contents.prepare(queue)

    def _lease(self, parameter: Parameter, arguments: Arguments) -> Lease | None:
        if parameter.shape not in (ParamKind.SKIP_LIST, ParamKind.UNKNOWN):
            return None
        if arguments.queue.runtime is not self._contents.runtime:
            raise TypeError(f"the list is on {self._device.name}")
        if parameter.shape is ParamKind.SKIP_LIST and not self._suits(parameter):
            raise TypeError(f"it takes {parameter}, but the list has {self._kinds}")
        return self._contents.lease(arguments.caller, changes=True)

    def _suits(self, parameter: Parameter) -> bool:
        (key, value), wanted = self._kinds, parameter.value
        if parameter.element != Element.of(key) or (wanted is None) != (value is None):
            return False
        if wanted is None or value is None:
            return True
        stored = Element.of(value)
        # A dtype that C++ does not have, such as a time, may be read as any type of its size.
        opaque = stored.kind is Kind.OPAQUE
        return wanted.nbytes == stored.nbytes and (opaque or wanted.accepts(stored))

    def _begin(self, keys: Any, stream: object) -> tuple[Queue, Buffer]:
        self._contents.raise_errors()
        queue = queue_for(self._device, stream)
        return queue, cast.fit(queue, keys, self._key_column)

    def _values(self, queue: Queue, values: Any, keys: Buffer) -> Buffer | None:
        if self._kinds.value is None:
            if values is not None:
                raise TypeError("a set takes no values")
            return None
        if values is None:
            raise TypeError(f"the keys need values of {self._kinds.value}")
        return cast.fit(queue, values, Column("value", self._kinds.value), keys.shape)

    def _results(self, queue: Queue, keys: Buffer) -> tuple[Buffer | None, Buffer]:
        value = self._kinds.value
        return None if value is None else queue.empty(keys.shape, value), queue.empty(
            keys.shape, bool
        )

    def _add(self, queue: Queue, keys: Buffer, values: Buffer | None, added: Buffer | None) -> None:
        count, replaces = math.prod(keys.shape), added is None
        with self._contents.alone(queue):
            if self._contents.is_worth_merging(count):
                if values is not None:
                    queue.wait_for_contents(values)  # the merge sees only its address
                try:
                    return self._contents.compact(
                        Batch(count, keys, values, replaces, added), queue
                    )
                except CapacityError:  # with no memory for a merge, the nodes may still do
                    if self._contents.size() + count > MOST_KEYS:
                        raise
            if count:
                self._contents.tidy(count)
                cells = queue.zeros(1 << (2 * count - 1).bit_length(), np.uint32)
                election = struct.pack("<2IQ", len(cells) - 1, count, replaces)
                self._launch(queue, "elect", keys, (cells, election), ())
                self._launch(queue, "add", keys, (cells, election, values, added), (), changes=True)

    def _launch(
        self,
        queue: Queue,
        name: str,
        keys: Buffer,
        given: tuple[object, ...],
        results: tuple[Buffer | None, ...],
        *,
        changes: bool = False,
    ) -> None:
        if count := math.prod(keys.shape):
            args = ListArgument(self._contents, changes=changes), keys, count, *given, *results
            queue.prepare(f"skiplist/batches.{name}", blocks_for(count), BLOCK_THREADS)(args)
        for result in results:
            if result is not None:
                queue.publish(result)


def state_of(index: SkipList) -> ListState:
    return index._contents  # noqa: SLF001


def list_within(parent: Resource) -> SkipList:
    """Return an empty list of uint64 keys and values that shares another resource's lock."""
    index = SkipList.__new__(SkipList)
    index._attach(ListState(parent.device, Kinds.parse("uint64", "uint64"), 0, parent))  # noqa: SLF001
    return index


def _parse_capacity(capacity: Any) -> int:
    try:
        capacity = operator.index(capacity)
    except TypeError:
        raise TypeError(f"a capacity is a whole number of keys, not {capacity!r}") from None
    if not 0 <= capacity <= MOST_KEYS:
        raise ValueError(f"a capacity is between 0 and {MOST_KEYS:,} keys, not {capacity:,}")
    return int(capacity)
