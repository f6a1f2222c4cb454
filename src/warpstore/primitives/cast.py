"""Casts a batch to a column's dtype, on the device if it is there already.

An eager call waits for the range check, and raises what the host's cast would. In a CUDA graph, a
number that does not fit is reported in an error record.
"""

import math
import struct
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.backends.protocol import Event
from warpstore.compiler.parameters import Element, Parameter
from warpstore.primitives.columns import Column, check_length
from warpstore.runtime import cast_checks
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.buffer import Buffer, is_on_device
from warpstore.runtime.container import Container, Lease
from warpstore.runtime.memory import as_numpy
from warpstore.runtime.queue import BLOCK_THREADS, Queue, blocks_for
from warpstore.runtime.resource import Resource

_NULL = bytes(8)
_NO_FAULTS = bytes(32)
_FLAGS_PER_PAGE = 1024


class _Plan(NamedTuple):
    fields: bytes  # of a Cast in cast.cuh, all but the last
    can_fail: bool


class _Flag(NamedTuple):
    """A word of host memory that a kernel can set, so that reading it takes no copy."""

    address: bytes
    word: NDArray[np.uint32]
    page: object


# By runtime. They are reused, since freeing pinned memory would wait for every kernel.
_free_flags = weakref.WeakKeyDictionary[object, list[_Flag]]()


class Input(NamedTuple):
    """A batch on the device that a kernel casts as it reads it, with a Cast of cast.cuh."""

    buffer: Buffer
    column: Column
    plan: _Plan

    def read_with(self, queue: Queue, launch: Callable[[bytes], Event]) -> Event:
        """Call `launch` with the Cast, and raise if its kernel meets a number that does not fit."""
        if not self.plan.can_fail or queue.is_capturing:
            return launch(self.plan.fields + _NULL)
        flag = _take_flag(queue)  # which is not reused if this raises, as the kernel may still run
        event = launch(self.plan.fields + flag.address)
        queue.runtime.wait([event])
        is_rejected, flag.word[0] = flag.word[0], 0
        _free_flags[queue.runtime].append(flag)
        if is_rejected:
            self.column.cast(self.buffer.numpy())  # to say which number it is
            raise ValueError(f"the {self.column.noun}s changed while they were being read")
        return event


def as_input(queue: Queue, given: Any, column: Column) -> Input:
    """Return a batch of numbers on the device, unchecked and uncast if a kernel can do that."""
    buffer = _shared(queue, given)
    if buffer is not None and (plan := _plan(buffer.dtype, column)):
        return Input(buffer, column, plan)
    buffer = _through_host(queue, given if buffer is None else buffer, column, None)
    plan = _plan(column.dtype, column)
    assert plan
    return Input(buffer, column, _Plan(plan.fields, can_fail=False))


def to_device(
    queue: Queue,
    given: Any,
    column: Column,
    shape: tuple[int, ...] | None = None,
    *,
    owner: Resource | None = None,
) -> Buffer:
    """Return a batch as a Buffer with the column's bits. Its dtype may differ in sign.

    The batch is broadcast to `shape`. A range check can be captured in a CUDA graph only with an
    `owner`, in whose record a replay reports a number that does not fit.
    """
    buffer = _shared(queue, given)
    if buffer is None:
        return _through_host(queue, given, column, shape)
    if shape in (None, buffer.shape):
        if buffer.dtype == column.dtype and not column.is_key:
            return buffer
        if plan := _plan(buffer.dtype, column):
            return _convert(queue, Input(buffer, column, plan), owner)
    return _through_host(queue, buffer, column, shape)


def depend_on(queue: Queue, first: Buffer | None, second: Buffer | None = None) -> None:
    """Make a stream follow the launches that have filled Buffers, and this thread get their errors.

    Any launch does so for its arguments. This is for Buffers that are read in another way.
    """
    queue.run("primitives/cast.depend_on", 1, first, second)


def on_device(queue: Queue, given: Any) -> Buffer | None:
    """Return data that is on a device as a Buffer, and None for data on the host."""
    if (tensor := queue.share_tensor(given)) is not None:
        return tensor
    return queue.asarray(given) if is_on_device(given) else None


def _shared(queue: Queue, given: Any) -> Buffer | None:
    if (buffer := on_device(queue, given)) is not None:
        check_length(buffer.shape)
    return buffer


def _through_host(
    queue: Queue, given: Any, column: Column, shape: tuple[int, ...] | None
) -> Buffer:
    if isinstance(given, Buffer):
        advice = f"give {column.noun}s of {column.dtype}"
        queue.refuse_capture(f"a cast of {given.dtype} {column.noun}s on the host", advice)
        queue.synchronize()
        given = given.numpy()
    array = column.cast(given)
    if shape is not None and shape != array.shape:
        try:
            array = np.broadcast_to(array, shape)
        except ValueError:
            raise ValueError(
                f"the {column.noun}s have the shape {array.shape}, and the keys {shape}"
            ) from None
    return queue.upload(array)


def _convert(queue: Queue, batch: Input, owner: Resource | None) -> Buffer:
    source, dtype = batch.buffer, batch.column.dtype
    keeps_bits = source.dtype.itemsize == dtype.itemsize
    if keeps_bits and not batch.plan.can_fail:
        return source
    faults: object = _NO_FAULTS
    if batch.plan.can_fail and queue.is_capturing:
        if owner is None:
            advice = f"give {batch.column.noun}s of {dtype}"
            queue.refuse_capture(f"the range check of {source.dtype} numbers", advice)
        else:
            faults = _RecordArgument(owner)
    target = None if keeps_bits else queue.empty(source.shape, dtype)
    if count := math.prod(source.shape):
        launch = queue.prepare(
            "primitives/cast.convert", blocks_for(count), BLOCK_THREADS, internal=True
        )
        event = batch.read_with(
            queue, lambda cast: launch((source, count, cast, target, dtype.itemsize, faults))
        )
        if target is not None:
            queue.publish(target, event)
    return source if target is None else target


def _plan(source: np.dtype[Any], column: Column) -> _Plan | None:
    """Return how a kernel casts this dtype, or None if only the host can."""
    plans: dict[np.dtype[Any], _Plan | None] = column.device_casts
    return plans.get(source) or plans.setdefault(source, _new_plan(source, column))


def _new_plan(source: np.dtype[Any], column: Column) -> _Plan | None:
    least = greatest = check = 0
    if source.kind in "iu" and column.dtype.kind in "iu":
        least, greatest = column.limits()
        can_fail = np.iinfo(source).min < least or greatest < np.iinfo(source).max
        place = "a batch call in a CUDA graph"
        check = cast_checks.register(
            cast_checks.CastCheck(column.noun, source.kind, str(column.dtype), place)
        )
    elif source == column.dtype and column.is_key:
        can_fail = True  # for NaN
    else:
        return None
    kind = Element.of(source).kind
    return _Plan(struct.pack("<2Iq2Q", kind, source.itemsize, least, greatest, check), can_fail)


def _take_flag(queue: Queue) -> _Flag:
    free = _free_flags.setdefault(queue.runtime, [])
    while True:
        try:
            return free.pop()
        except IndexError:
            page = queue.allocate_host(4 * _FLAGS_PER_PAGE)
            words = as_numpy(page, "u4")
            free += [
                _Flag(struct.pack("<Q", page.address + 4 * at), words[at : at + 1], page)
                for at in range(_FLAGS_PER_PAGE)
            ]


class _RecordArgument(Container):
    """A resource's error record, as a kernel's ws::detail::Faults."""

    def __init__(self, owner: Resource) -> None:
        self._owner, self._lock = owner, owner.lock

    def _lease(self, parameter: Parameter, arguments: Arguments) -> Lease:
        record = self._owner.record
        return Lease(record.describe(arguments.caller), (self._owner,), (record,), writes=False)
