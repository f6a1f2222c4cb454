"""A device's I/O service: its request channels, and the thread pool that serves them."""

import ctypes
import functools
import os
import struct
import threading
import time
import weakref
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from warpstore.backends.protocol import Poller
from warpstore.errors import KernelError
from warpstore.io import futex, gc_pause, jobs, sigbus
from warpstore.io.job_queue import JobQueue, queue_depth_for
from warpstore.runtime.memory import as_numpy
from warpstore.runtime.runtime import Runtime
from warpstore.service import backoff, dispatch, layout, threads
from warpstore.service.layout import Geometry

_CHANNEL_STATE_BYTES = 32  # ws::detail::ChannelState
_DRAIN_SECONDS = 2.0
# For this long after a wake-up, the monitor polls at its fastest and a launch need not wake it.
_AWAKE_SECONDS = 500e-6
_POOL_THREADS = 128  # in total, where io_uring is forbidden
_MOST_POOL_THREADS_PER_QUEUE = 32
_POLL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


class Service:
    """Serves the page faults and write-backs of all a device's caches. Any thread may call it.

    Its threads run while it has users. The lock guards the users, threads and job queues, and
    neither a launch nor a wait for the threads' I/O takes it. With no threads, the CPU device's
    scheduler polls the service during a kernel.
    """

    def __init__(self, runtime: Runtime, geometry: Geometry, *, threaded: bool) -> None:
        self._runtime = runtime
        self._geometry = geometry
        # With no threads, kernels poll the service, so none may run during a call.
        self._lock = threading.RLock() if threaded else runtime.backend.lock
        self._threaded = threaded
        self._poll = 0 if threaded else dispatch.poll()
        self._users = weakref.WeakSet[object]()
        self._running = False
        self._awake_until = 0.0
        self._threads: list[threading.Thread] = []
        self._queues: list[JobQueue] = []
        self._drives: set[int] = set()  # that the queues serve
        self._process = os.getpid()
        self._offsets, nbytes = geometry.regions()
        self._host = runtime.side_queue.allocate_host(nbytes)
        # Freeing pinned memory waits for every kernel, and a thread may outlive Python's exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._host))
        self._words = as_numpy(self._host, np.uint32)
        self._header = as_numpy(self._host, np.int64)
        # One extra state holds the recent latency of requests.
        state_bytes = (geometry.channels + 1) * _CHANNEL_STATE_BYTES
        self._states = runtime.side_queue.allocate(state_bytes, zeroed=True)
        runtime.side_queue.wait()
        header = {word: self._address(word) for word in self._offsets} | {
            layout.ABORT: runtime.errors.abort_address,
            layout.CHANNELS: geometry.channels,
            layout.CHANNELS_PER_THREAD: geometry.channels_per_thread,
            layout.STAGING_BYTES: geometry.staging_bytes,
            layout.STAGING_STRIDE: geometry.staging_stride,
        }
        for word, value in header.items():
            self._header[word // 8] = value
        self._records(layout.QUEUES, jobs.QUEUE_BYTES, geometry.threads)[:, jobs.THREAD // 8] = (
            range(geometry.threads)
        )
        wait_groups = self._records(layout.WAIT_GROUPS, jobs.WAIT_GROUP_BYTES, geometry.channels)
        mailboxes = (
            self._address(layout.MAILBOXES) + np.arange(len(wait_groups)) * layout.MAILBOX_BYTES
        )
        wait_groups[:, jobs.STATUSES // 8] = mailboxes + layout.STATUSES

    def describe(self) -> bytes:
        """Return a ws::detail::Service."""
        geometry = self._geometry
        return struct.pack(
            "<7Q4I",
            self._states.address,
            self._states.address + geometry.channels * _CHANNEL_STATE_BYTES,
            *map(self._address, (layout.DOORBELLS, layout.MAILBOXES, layout.THREADS)),
            self._address(layout.STAGING),
            int(backoff.HOST_TIMEOUT_SECONDS * 1e9),
            geometry.channels,
            geometry.channels_per_thread,
            geometry.staging_bytes,
            geometry.staging_stride,
        )

    @property
    def zero_copy_flag(self) -> int:
        """The address of the word that kernels set when they read pinned pages."""
        return self._host.address + layout.ZERO_COPY_READ

    def add_user(self, user: object) -> None:
        """Register a user, and start the threads if it is the first."""
        with self._lock:
            self._users.add(user)
            try:
                if self._threaded and not self._running:
                    # An interrupted start or stop may have left threads on the channels.
                    if not self._stop():
                        raise KernelError("a service thread is stuck in the system; try again")
                    self._start()
            except BaseException:
                self.remove_user(user)
                raise

    def remove_user(self, user: object) -> None:
        """Unregister a user, and stop the threads if it was the last."""
        with self._lock:
            self._users.discard(user)
            if not self._users:
                self._stop()

    def open_queues(self, drives: set[int]) -> None:
        """Give each thread a job queue, for uncached files on these drives.

        Without one, a thread makes its reads one at a time. Only a user may call this.
        """
        self._abandon_inherited_queues()
        if len(self._queues) == (count := self._geometry.threads) and drives <= self._drives:
            return
        with self._lock:
            for words in self._records(layout.QUEUES, jobs.QUEUE_BYTES, count)[len(self._queues) :]:
                self._queues.append(
                    JobQueue(words, min(_POOL_THREADS // count, _MOST_POOL_THREADS_PER_QUEUE))
                )
            self._drives |= drives
            share = sum(map(queue_depth_for, self._drives)) // count
            for queue in self._queues:
                queue.limit(share)

    def begin_launch(self, *, expects_requests: bool = True) -> Sequence[Poller]:
        """Wake the monitor thread, or with no threads, return what the scheduler must poll."""
        if not self._threaded:
            sigbus.install()
            self._abandon_inherited_queues()
            return [Poller(self._poll, self._host.address)]
        if expects_requests and (now := time.monotonic()) > self._awake_until:
            sigbus.install()
            self._abandon_inherited_queues()
            self._wake_monitor()
            self._awake_until = now + _AWAKE_SECONDS
        return ()

    def drain(
        self, volumes: Collection[int] | None = None, seconds: float = _DRAIN_SECONDS
    ) -> bool:
        """Wait for the requests so far on these volumes, or on any, such as abandoned ones.

        Return False if one is stuck in the system. Its file must then stay open.
        """
        if not self._threaded:
            with self._lock:
                self._abandon_inherited_queues()
                _POLL(self._poll)(self._host.address)
        served = self._per_channel(layout.SERVED)
        doorbells = self._per_channel(layout.DOORBELLS).copy()

        def is_pending() -> NDArray[np.bool_]:
            # By sequence number: a request can be posted before the last is counted as served.
            return (served - doorbells).view(np.int32) < 0

        unanswered = is_pending()
        if volumes is not None and unanswered.any():
            mailboxes = self._records(layout.MAILBOXES, layout.MAILBOX_BYTES, len(served))
            named = mailboxes[:, 1 : 2 * layout.MOST_EXTENTS : 2] >> 32 & 0xFFFF
            asked = np.arange(layout.MOST_EXTENTS) < doorbells[:, None] % 64
            unanswered &= (np.isin(named, list(volumes)) & asked).any(axis=1)
        deadline = time.monotonic() + seconds
        while (unanswered & is_pending()).any():
            if time.monotonic() > deadline:
                return False
            time.sleep(1e-4)
        return True

    def last_request_time(self) -> float:
        """Return when a kernel last asked for anything or read pinned pages, by time.monotonic."""
        if self._words[layout.ZERO_COPY_READ // 4]:
            return time.monotonic()
        records = self._records(layout.THREADS, layout.THREAD_BYTES, self._geometry.threads)
        seconds, nanoseconds = records[:, layout.LAST_REQUEST // 8 :].T[:2]
        zero_copy = self._header[layout.LAST_ZERO_COPY // 8] / 1e9
        return float((seconds + nanoseconds / 1e9).max(initial=zero_copy))

    def recover(self) -> None:
        """Free the channels of a kernel that stopped at an arbitrary instruction."""
        self.drain()
        states = np.zeros((self._geometry.channels, _CHANNEL_STATE_BYTES // 4), np.uint32)
        states[:, 1] = self._per_channel(layout.DOORBELLS)
        states[:, 2] = states[:, 1] != self._per_channel(layout.SERVED)
        self._runtime.side_queue.copy_in(self._states.address, states)

    def _address(self, region: int) -> int:
        return self._host.address + self._offsets[region]

    def _records(self, region: int, record_bytes: int, count: int) -> NDArray[np.int64]:
        words = self._header[self._offsets[region] // 8 :][: count * record_bytes // 8]
        return words.reshape(count, -1)

    def _abandon_inherited_queues(self) -> None:
        """In a forked child, drop the parent's job queues."""
        if self._process != os.getpid():
            with self._lock:
                while self._queues and self._process != os.getpid():
                    self._queues.pop().abandon()
                self._process = os.getpid()  # last, since other threads read it with no lock

    def _per_channel(self, region: int) -> np.ndarray[tuple[int], np.dtype[np.uint32]]:
        return self._words[self._offsets[region] // 4 :][: self._geometry.channels]

    def _wake_monitor(self) -> None:
        backoff.wake(self._host.address + layout.LAUNCHES)

    def _start(self) -> None:
        address = self._host.address
        loops = [functools.partial(threads.work, address, n) for n in range(self._geometry.threads)]
        loops.append(functools.partial(threads.monitor, address))
        # While stopped, each loop returns at once. This compiles it before a kernel waits for it.
        self._header[layout.STOPPING // 8] = 1
        for loop in loops:
            loop(np.zeros(2, np.int64))
        self._header[layout.STOPPING // 8] = 0
        for loop in loops:
            # A daemon, or Python would wait for it before running the hook that stops it.
            thread = threading.Thread(
                target=loop, args=(np.zeros(2, np.int64),), name="warpstore", daemon=True
            )
            self._threads.append(thread)
            with gc_pause.paused():
                thread.start()
        self._running = True

    def _stop(self) -> bool:
        """Join the threads and close the queues. Return False if a thread is stuck."""
        self._running = False
        self._header[layout.STOPPING // 8] = 1
        deadline = time.monotonic() + _DRAIN_SECONDS
        while any(thread.is_alive() for thread in self._threads):
            if time.monotonic() > deadline:
                # Stuck in the system. New users get another service, and this one is leaked.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
                if _services.get(self._runtime) is self:
                    del _services[self._runtime]
                return False
            self._wake_monitor()
            for index in range(self._geometry.threads):
                parked = self._offsets[layout.THREADS] + index * layout.THREAD_BYTES + layout.PARKED
                self._words[parked // 4] = 0
                futex.wake(self._host.address + parked)
            time.sleep(1e-4)
        self._threads.clear()
        self._drives.clear()
        self._abandon_inherited_queues()
        while self._queues:
            self._queues.pop().close()
        return True


_services: dict[Runtime, Service] = {}


def service_for(runtime: Runtime) -> Service:
    """Return a device's service, which the first call creates."""
    if not (service := _services.get(runtime)):
        is_polled = runtime.backend.is_emulated
        geometry = Geometry.for_cpu() if is_polled else Geometry.for_gpu()
        with runtime.backend.lock:
            if not (service := _services.get(runtime)):
                service = _services[runtime] = Service(runtime, geometry, threaded=not is_polled)
    return service
