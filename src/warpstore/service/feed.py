"""A feed: messages from kernels to one consumer, and the thread that runs it."""

import ctypes
import struct
import threading
from collections.abc import Sequence

import numpy as np

from warpstore.devices.backend import Backend, Poller
from warpstore.devices.memory import as_numpy
from warpstore.errors import KernelError
from warpstore.service import feeding, idling, pinned


def needs_thread(backend: Backend) -> bool:
    return not backend.steps_pollers


class Feed:
    """Every method is called with the runtime's lock held.

    Once every message has been answered, the consumer is at rest and Python may use its context.
    """

    def __init__(self, backend: Backend, consumer: int, context: int, owner: object) -> None:
        """`owner` keeps the context alive."""
        self._backend, self._owner = backend, owner
        self._consumer = consumer, context
        self._threaded = needs_thread(backend)
        self._thread: threading.Thread | None = None
        self._host = pinned.take(backend, feeding.FEED_BYTES)
        self._words = as_numpy(self._host, np.int64)
        self._stream = backend.side_stream()
        self._tickets = backend.allocate(8, self._stream, zeroed=False)
        self.reset()

    @property
    def answered(self) -> int:
        """Slots, since the last reset."""
        return int(self._words[feeding.DONE // 8])

    @property
    def batches(self) -> int:
        return int(self._words.view(np.uint32)[feeding.PULSE // 4]) // 2

    def describe(self) -> bytes:
        """A ws::detail::Feed."""
        places = (
            self._host.address + each for each in (feeding.UNITS, feeding.STAMPS, feeding.DONE)
        )
        patience_ns = int(idling.HOST_PATIENCE_SECONDS * 1e9)
        return struct.pack("<5Q", self._tickets.address, *places, patience_ns)

    def begin_launch(self) -> Sequence[Poller]:
        if not self._threaded:
            return [Poller(feeding.poll.address, self._host.address)]
        if self._thread is None or not self._thread.is_alive():
            self._start()
        idling.ring(self._host.address + feeding.LAUNCHES)
        return []

    def has_unanswered(self) -> bool:
        """No kernel may be running."""
        tickets = np.empty(1, np.int64)
        self._backend.download(tickets.ctypes.data, self._tickets.address, 8, self._stream)
        return int(tickets[0]) != self.answered

    def reset(self) -> None:
        """Drop whatever is unanswered. No kernel may be running."""
        self._stop()
        self._words[: feeding.UNITS // 8] = 0
        self._words[feeding.OWN // 8 :][:2] = self._consumer
        self._backend.clear(self._tickets.address, 8, self._stream)
        self.has_unanswered()  # which waits for the clearing

    def close(self) -> None:
        """If this raises, the consumer is still at work, and its owner is leaked."""
        try:
            self._stop()
        except KernelError:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            raise
        pinned.give_back(self._backend, self._host)

    def _start(self) -> None:
        arguments = self._host.address, np.zeros(2, np.int64)
        # Stopped, the loop returns at once. That compiles it here, before a kernel waits for it.
        self._words[feeding.STOPPING // 8] = 1
        feeding.serve(*arguments)
        self._words[feeding.STOPPING // 8] = 0
        # A daemon, or Python would wait for it before running the hook that stops it.
        self._thread = threading.Thread(
            target=feeding.serve, args=arguments, name="warpstore", daemon=True
        )
        self._thread.start()

    def _stop(self) -> None:
        if self._thread is None or not self._thread.is_alive():
            return
        self._words[feeding.STOPPING // 8] = 1
        idling.ring(self._host.address + feeding.LAUNCHES)
        self._thread.join(idling.HOST_PATIENCE_SECONDS)
        if self._thread.is_alive():
            raise KernelError("a commit that a kernel gave up on is still stuck in the system")
