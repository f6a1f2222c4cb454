"""Gathers a loader's batches ahead of their use, on a separate stream.

A batch is allocated on the consumer's stream, like any tensor that the consumer makes. Its gather
waits for what that stream has queued, which may be the memory's last use. So however far Python
runs ahead of the GPU, each gather overlaps the step before its own, and reuses the same few blocks.

It takes no lock. A launch locks its own array, and a field that two loops share is replaced whole.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from warpstore.arrays.array import Array, handle_of
from warpstore.arrays.gather_plan import scan
from warpstore.arrays.rows import Rows
from warpstore.backends.protocol import Event, Stream
from warpstore.extras import require
from warpstore.interop.sampler import Order
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.queue import Queue, queue_for, runtime_of
from warpstore.runtime.tracing import compilable
from warpstore.runtime.views import device_of

torch = require("torch", "torch", "Loader")

_SAMPLES_AT_ONCE = 1 << 16  # whose indices one launch computes


class Fetch(NamedTuple):
    """A batch whose gathers have been launched."""

    tensors: list[Any]  # the launches hold this list, which keeps the tensors alive until delivery
    consumer: Stream  # on which the tensors were allocated
    done: Event
    sequence: int
    failures_before: int


class _Source(NamedTuple):
    array: Array
    shape: tuple[int, ...]  # of a sample
    dtype: Any
    nbytes: int  # of a sample
    pitch: int  # the bytes from one sample's start to the next one's

    @classmethod
    def of(cls, array: Array, order: Order) -> "_Source":
        row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
        shape = array.shape[1:] if order.window is None else (order.window, *array.shape[1:])
        pitch = min(order.stride, len(array)) * row_bytes
        return cls(
            array, shape, getattr(torch, array.dtype.name), (order.window or 1) * row_bytes, pitch
        )


class _OrderChunk(NamedTuple):
    epoch: int
    positions: range
    indices: Buffer


@compilable
class Prefetcher:
    """Launches the gathers of one rank's batches, and delivers them to the current stream."""

    def __init__(self, arrays: Sequence[Array], order: Order, rank: int) -> None:
        self._sources = [_Source.of(array, order) for array in arrays]
        self._order, self._rank = order, rank
        self._device = device_of(arrays[0])
        self._runtime = runtime_of(self._device)
        self._records = [handle_of(each).paged.record for each in arrays]
        self._torch_device = torch.device(self._device.name)
        self._stream = None
        if self._torch_device.type == "cuda":
            self._stream = torch.cuda.Stream(self._torch_device, priority=-1)
        self._queue = queue_for(self._device, self._stream)
        self._chunk: _OrderChunk | None = None
        self._sequence = itertools.count()
        self._latest_delivered: Fetch | None = None

    def start(self, epoch: int, batch: int) -> Fetch:
        """Allocate a batch, and launch its gathers."""
        order, queue, consumer = self._order, self._queue, self._consumer()
        first = batch * order.batch_size
        count = min(order.batch_size, order.samples_per_rank - first)
        failures_before = self._failures()  # first, so that none falls between this and the check
        self._runtime.raise_errors(self._records)
        chunk = self._chunk_at(epoch, first)
        start = first - chunk.positions.start
        tensors = [
            torch.empty((count, *each.shape), dtype=each.dtype, device=self._torch_device)
            for each in self._sources
        ]
        queue.wait_for(done := consumer.record())
        for (array, _, _, nbytes, pitch), tensor in zip(self._sources, tensors, strict=True):
            if nbytes:
                memory = queue.adopt(tensor.data_ptr(), count * nbytes, tensors, writable=True)
                out = Buffer(self._device, memory, (count * nbytes,), np.dtype(np.uint8))
                rows = Rows(count, nbytes, chunk.indices, start, 1, order.samples, pitch=pitch)
                done = scan(array, handle_of(array), queue, rows, out)
        return Fetch(tensors, consumer.stream, done, next(self._sequence), failures_before)

    def deliver(self, fetch: Fetch, *, wait: bool) -> tuple[Any, ...] | None:
        """Make the current stream wait for a batch, and return its tensors.

        Return None if one of the arrays has failed since the fetch began. Another call may have
        raised that error, so the batch must be fetched again. With `wait`, the host waits too.
        """
        consumer = self._consumer()
        if wait:
            self._wait_and_raise_errors(fetch)
        if fetch.failures_before != self._failures():
            return None
        tensors = tuple(fetch.tensors)
        consumer.wait_for(fetch.done)
        if consumer.stream != fetch.consumer:
            for tensor in tensors:
                tensor.record_stream(torch.cuda.current_stream(self._torch_device))
        # Whatever reuses their memory now comes after the gather.
        fetch.tensors.clear()
        # A loop that was left early may deliver an older fetch.
        if (latest := self._latest_delivered) is None or latest.sequence < fetch.sequence:
            self._latest_delivered = fetch
        return tensors

    def wait_for_delivered(self) -> None:
        """Wait for the batches delivered so far, and raise their errors."""
        if (latest := self._latest_delivered) is not None:
            queue_for(self._device).refuse_capture("a Loader's state_dict()")
            self._wait_and_raise_errors(latest)

    def _consumer(self) -> Queue:
        (queue := queue_for(self._device)).refuse_capture("a Loader's next batch")
        return queue

    def _wait_and_raise_errors(self, fetch: Fetch) -> None:
        self._runtime.wait([fetch.done])
        self._runtime.raise_errors(self._records)

    def _failures(self) -> int:
        return sum(each.failures for each in self._records)

    def _chunk_at(self, epoch: int, first: int) -> _OrderChunk:
        """Return a part of the epoch's order that has the batch at position `first`."""
        chunk, order = self._chunk, self._order
        if chunk is None or chunk.epoch != epoch or first not in chunk.positions:
            size = max(_SAMPLES_AT_ONCE // order.batch_size, 1) * order.batch_size
            positions = range(first, min(first + size, order.samples_per_rank))
            indices = order.part(self._queue, epoch, self._rank, positions)
            self._chunk = chunk = _OrderChunk(epoch, positions, indices)
        return chunk
