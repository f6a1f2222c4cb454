"""Gathering a loader's batches on a stream of their own.

A batch is allocated on the consumer's stream, like any tensor that the consumer makes. Its gather
waits for what that stream has queued, which may be the memory's last use. So however far Python
runs ahead of the GPU, each gather runs beside the step before its own, in the same few blocks.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from warpstore.arrays.array import Array, handle_of
from warpstore.arrays.gather import gather_windows
from warpstore.arrays.rows import Rows
from warpstore.backends.protocol import Event, Stream
from warpstore.extras import require
from warpstore.interop.sampler import Order
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.queue import queue_for, runtime_of
from warpstore.runtime.views import device_of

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
        self._device = device_of(arrays[0])
        self._runtime = runtime_of(self._device)
        self._records = [handle_of(each).paged.record for each in arrays]
        self._home = torch.device(self._device.name)
        self._own_stream = None
        if self._home.type == "cuda":
            self._own_stream = torch.cuda.Stream(self._home, priority=-1)
        self._queue = queue_for(self._device, self._own_stream)
        self._known: tuple[int, range, Buffer] | None = None  # an epoch, and a part of its order
        self._last_handed: Event | None = None

    def start(self, epoch: int, batch: int) -> Fetch:
        order, queue, consumer = self._order, self._queue, queue_for(self._device)
        consumer.refuse_capture("a Loader's next batch")
        first = batch * order.batch_size
        count = min(order.batch_size, order.share - first)
        self._runtime.raise_errors(self._records)
        errors_before = self._failures()
        numbers, start = self._numbers(epoch, first)
        tensors = [
            torch.empty((count, *each.shape), dtype=each.dtype, device=self._home)
            for each in self._sources
        ]
        queue.wait_for(arrived := consumer.record())
        for (array, _, _, nbytes, pitch), tensor in zip(self._sources, tensors, strict=True):
            if nbytes:
                memory = queue.adopt(tensor.data_ptr(), count * nbytes, tensors, writable=True)
                out = Buffer(self._device, memory, (count * nbytes,), np.dtype(np.uint8))
                rows = Rows(count, nbytes, numbers, start, 1, order.samples)
                arrived = gather_windows(array, handle_of(array), rows, pitch, out, queue, _WARPS)
        return Fetch(tensors, consumer.stream, arrived, errors_before)

    def seems_sound(self, fetch: Fetch, *, wait: bool) -> bool:
        """False if some call has raised an error since it began, which may have been its own."""
        if wait:
            self._confirm(fetch.arrived)
        return fetch.errors_before == self._failures()

    def hand_over(self, fetch: Fetch) -> tuple[Any, ...]:
        tensors, consumer = tuple(fetch.tensors), queue_for(self._device)
        consumer.wait_for(fetch.arrived)
        if consumer.stream != fetch.consumer:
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
        self._runtime.raise_errors(self._records)

    def _failures(self) -> int:
        return sum(each.failures for each in self._records)

    def _numbers(self, epoch: int, first: int) -> tuple[Buffer, int]:
        """A part of the order that has the batch at `first`, and where in the part it is."""
        if self._known is None or self._known[0] != epoch or first not in self._known[1]:
            order = self._order
            size = max(_SAMPLES_AT_ONCE // order.batch_size, 1) * order.batch_size
            which = range(first, min(first + size, order.share))
            numbers = order.part(self._queue, epoch, self._rank, which)
            self._known = epoch, which, numbers
        _, which, numbers = self._known
        return numbers, first - which.start
