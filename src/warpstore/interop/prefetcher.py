"""Gathering a loader's batches on a stream of their own.

A batch is allocated on the consumer's stream, like any tensor that the consumer makes. Its gather
waits for what that stream has queued, which may be the memory's last use. So however far Python
runs ahead of the GPU, each gather runs beside the step before its own, in the same few blocks.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from warpstore.arrays.array import Array
from warpstore.arrays.gather import gather_unchecked
from warpstore.arrays.rows import Rows
from warpstore.backends.protocol import DEFAULT_STREAM, Event, Stream
from warpstore.extras import require
from warpstore.interop.sampler import Order
from warpstore.runtime.buffer import Buffer

torch = require("torch", "torch", "Loader")

_SAMPLES_AT_ONCE = 1 << 16  # whose numbers one launch computes
# Enough to keep the bus busy. They mostly wait, and more would take the GPU from the model.
_WARPS = 512


class Fetch(NamedTuple):
    tensors: list[Any]  # by which the launches keep them alive, until they are handed over
    consumer: Stream
    arrived: Event
    errors_before: int


class _Source(NamedTuple):
    array: Array
    shape: tuple[int, ...]  # of a sample
    dtype: Any
    nbytes: int
    pitch: int

    @classmethod
    def of(cls, array: Array, order: Order) -> "_Source":
        row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
        shape = array.shape[1:] if order.window is None else (order.window, *array.shape[1:])
        pitch = min(order.stride, len(array)) * row_bytes
        return cls(
            array, shape, getattr(torch, array.dtype.name), (order.window or 1) * row_bytes, pitch
        )


class Prefetcher:
    def __init__(self, arrays: Sequence[Array], order: Order, rank: int) -> None:
        self._sources = [_Source.of(array, order) for array in arrays]
        self._order, self._rank = order, rank
        self._device = arrays[0]._pool.device
        self._runtime = self._device._runtime
        self._home = torch.device(self._device.name)
        self._stream = DEFAULT_STREAM
        if self._home.type == "cuda":
            self._own_stream = torch.cuda.Stream(self._home, priority=-1)
            self._stream = self._device._stream(self._own_stream)
        self._known: tuple[int, range, Buffer] | None = None  # an epoch, and a part of its order
        self._last_handed: Event | None = None

    def start(self, epoch: int, batch: int) -> Fetch:
        order, runtime, backend = self._order, self._runtime, self._runtime.backend
        first = batch * order.batch_size
        count = min(order.batch_size, order.share - first)
        with runtime.lock:
            runtime.raise_errors()
            errors_before = runtime.record.times_taken
            numbers, start = self._numbers(epoch, first)
            consumer = self._device._stream(None)
            tensors = [
                torch.empty((count, *each.shape), dtype=each.dtype, device=self._home)
                for each in self._sources
            ]
            (arrived := backend.record(consumer)).hold(self._stream)
            for (array, _, _, nbytes, pitch), tensor in zip(self._sources, tensors, strict=True):
                if nbytes:
                    out = backend.adopt(tensor.data_ptr(), count * nbytes, tensors, writable=True)
                    rows = Rows(count, nbytes, numbers, start, 1, order.samples)
                    arrived = gather_unchecked(array, rows, pitch, out, self._stream, _WARPS)
            return Fetch(tensors, consumer, arrived, errors_before)

    def seems_sound(self, fetch: Fetch, *, wait: bool) -> bool:
        """False if some call has raised an error since it began, which may have been its own."""
        if wait:
            self._confirm(fetch.arrived)
        return fetch.errors_before == self._runtime.record.times_taken

    def hand_over(self, fetch: Fetch) -> tuple[Any, ...]:
        tensors, consumer = tuple(fetch.tensors), self._device._stream(None)
        fetch.arrived.hold(consumer)
        if consumer != fetch.consumer:
            for tensor in tensors:
                tensor.record_stream(torch.cuda.current_stream(self._home))
        # Whatever reuses their memory now comes after the gather.
        fetch.tensors.clear()
        self._last_handed = fetch.arrived
        return tensors

    def confirm(self) -> None:
        """Wait for the batches that were handed over, and raise any error that they met."""
        if self._last_handed is not None:
            self._confirm(self._last_handed)

    def _confirm(self, arrived: Event) -> None:
        self._runtime.refuse_if_forked()
        self._runtime.wait([arrived])
        self._runtime.wait_and_raise_errors()

    def _numbers(self, epoch: int, first: int) -> tuple[Buffer, int]:
        """A part of the order that has the batch at `first`, and where in the part it is."""
        if self._known is None or self._known[0] != epoch or first not in self._known[1]:
            order = self._order
            size = max(_SAMPLES_AT_ONCE // order.batch_size, 1) * order.batch_size
            which = range(first, min(first + size, order.share))
            numbers = order.part(self._device, epoch, self._rank, which, self._stream)
            self._known = epoch, which, numbers
        _, which, numbers = self._known
        return numbers, first - which.start
