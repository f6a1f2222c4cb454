"""A ring buffer of messages from kernels to one consumer, and the thread that runs it."""

import itertools
import struct
import threading
import time
import weakref
from collections.abc import Sequence

import numpy as np

from warpstore.backends.protocol import Backend, Poller
from warpstore.errors import KernelError
from warpstore.io import gc_pause
from warpstore.runtime.memory import as_numpy
from warpstore.runtime.queue import Queue
from warpstore.service import backoff, pinned, ring_consumer

_COUNTERS_BYTES = 256  # ws::detail::RingBuffer::Counters, which start with the next ticket
_generations = itertools.count(1)


def needs_thread(backend: Backend) -> bool:
    return not backend.is_emulated


class RingBuffer:
    """The host's owner of a ws::detail::RingBuffer. Every method needs its owner's lock.

    Once every message has been answered, Python may use the consumer's context. The consumer must
    guard its own call for ring_consumer.IDLE against that.
    """

    def __init__(self, queue: Queue, consumer: int, context: int, owner: object) -> None:
        """`consumer` is a C function (see ring_consumer.py). `owner` keeps its context alive."""
        self._queue, self._owner = queue, owner
        self._consumer = consumer, context
        self.has_thread = needs_thread(queue.runtime.backend)
        self._poll = 0 if self.has_thread else ring_consumer.poll()
        self._thread: threading.Thread | None = None
        self._host = pinned.take(queue, ring_consumer.RING_BYTES)
        self._words = as_numpy(self._host, np.int64)
        self._counters = queue.allocate(_COUNTERS_BYTES)
        self.reset()

    @property
    def answered(self) -> int:
        """The number of slots consumed since the last reset."""
        return int(self._words[ring_consumer.DONE // 8])

    @property
    def batches(self) -> int:
        """The number of batches consumed since the last reset."""
        return int(self._words.view(np.uint32)[ring_consumer.HEARTBEAT // 4]) // 2

    def describe(self) -> bytes:
        """Return a ws::detail::RingBuffer."""
        places = (
            self._host.address + each
            for each in (ring_consumer.UNITS, ring_consumer.STAMPS, ring_consumer.DONE)
        )
        timeout_ns = int(backoff.HOST_TIMEOUT_SECONDS * 1e9)
        return struct.pack("<5Q", self._counters.address, *places, timeout_ns)

    def begin_launch(self) -> Sequence[Poller]:
        """Start or wake the thread, or with no thread, return what the scheduler must poll."""
        if not self.has_thread:
            return [Poller(self._poll, self._host.address)]
        if not (
            self._words[ring_consumer.GENERATION // 8] and self._thread and self._thread.is_alive()
        ):
            self._start()
        backoff.wake(self._host.address + ring_consumer.LAUNCHES)
        return []

    def has_unanswered(self) -> bool:
        """Return whether any message is unanswered. With no kernel running, it was abandoned."""
        return self._tickets() != self.answered

    def reset(self) -> None:
        """Stop the thread, and drop unanswered messages. No kernel may be running."""
        self.stop()
        self._words[: ring_consumer.UNITS // 8] = 0
        self._words[ring_consumer.CONSUMER_STATE // 8 :][:2] = self._consumer
        self._queue.clear(self._counters.address, _COUNTERS_BYTES)
        self._tickets()  # which waits for the clearing

    def stop(self) -> None:
        """Stop the thread and wait for it. If this raises, the consumer may still be running."""
        self._words[ring_consumer.GENERATION // 8] = 0
        backoff.wake(self._host.address + ring_consumer.LAUNCHES)
        deadline = time.monotonic() + backoff.HOST_TIMEOUT_SECONDS
        # Not join(): after Ctrl-C in it, Python 3.11 takes a running thread for one that has ended.
        while self._thread and self._thread.is_alive():
            if time.monotonic() > deadline:
                raise KernelError("a commit that a kernel gave up on is still stuck in the system")
            time.sleep(1e-4)

    def close(self, *, is_captured: bool) -> None:
        """After `stop`, return the pinned memory to its pool: now, or when no graph holds it."""
        if is_captured:
            weakref.finalize(self, pinned.release, self._queue, self._host).atexit = False
        else:
            pinned.release(self._queue, self._host)

    def _tickets(self) -> int:
        count = np.empty(1, np.int64)
        self._queue.copy_out(count, self._counters.address)
        return int(count[0])

    def _start(self) -> None:
        """Start a thread with a new generation. One left by an interrupted start then exits."""
        self.stop()
        arguments = self._host.address, next(_generations), np.zeros(2, np.int64)
        self._serve(*arguments)  # returns at once, but compiles it before a kernel waits for it
        self._words[ring_consumer.GENERATION // 8] = arguments[1]
        # A daemon, or Python would wait for it before running the hook that stops it.
        self._thread = threading.Thread(
            target=self._serve, args=arguments, name="warpstore", daemon=True
        )
        with gc_pause.paused():
            self._thread.start()

    def _serve(self, address: int, generation: int, time: backoff.Timespec) -> None:
        """Run the consumer's loop. It is a method so that the thread keeps the owner alive."""
        ring_consumer.serve(address, generation, time)
