"""The service's host memory. The device side, with the protocol, is include/warpstore/channel.cuh.

One allocation starts with a header, whose address is all that the native loops are given.
"""

from dataclasses import dataclass

from warpstore.io.file_table import MAX_IO_THREADS
from warpstore.io.jobs import QUEUE_BYTES, WAIT_GROUP_BYTES
from warpstore.limits import usable_cores

# Byte offsets of the header's int64 words. The first nine are addresses.
ABORT = 0  # the device's abort flag
DOORBELLS = 8  # a u32 for each channel
SERVED = 16  # a u32 for each channel: the last doorbell that was answered
MAILBOXES = 24
THREADS = 32
STAGING = 40
TAKEN = 48  # a u32 for each channel: the last doorbell that was seen
WAIT_GROUPS = 56  # one for each channel
QUEUES = 64  # one for each thread
CHANNELS = 72
CHANNELS_PER_THREAD = 80  # at most 64
STAGING_BYTES = 88  # of each of a channel's two areas
STAGING_STRIDE = 96
STOPPING = 104
LAUNCHES = 128  # a u32: the futex that the monitor thread sleeps on
ZERO_COPY_READ = 192  # a u32 that kernels set when they read pinned pages
LAST_ZERO_COPY = 256  # when the monitor thread last cleared that, in nanoseconds

# ws::detail::Mailbox and ws::detail::Extent.
MOST_EXTENTS = 32
EXTENT_BYTES = 16
STATUSES = 512
COMPLETION = 640
MAILBOX_BYTES = 768
STAGING_UNIT = 16
READ, WRITE, SYNC, ADVISE = range(4)  # ws::detail::Request

# A thread's words. The first is ws::detail::Pulse.
HEARTBEAT = 0
LAST_REQUEST = 16  # a struct timespec: when it last took a request
PARKED = 64  # a u32
WAITING = 72  # a mask of its channels whose jobs are under way
THREAD_BYTES = 128

ABORTED = -1  # a status, beside those of io/statuses.py

_PAGE = 4096
_DOORBELLS_PER_LINE = 16


@dataclass(frozen=True)
class Geometry:
    threads: int
    channels_per_thread: int
    staging_bytes: int

    @classmethod
    def for_gpu(cls) -> "Geometry":
        # One core is left to Python and one to the driver.
        threads = min(max(usable_cores() - 2, 1), MAX_IO_THREADS)
        return cls(threads, 4 * _DOORBELLS_PER_LINE, 32 * 1024)

    @classmethod
    def for_cpu(cls) -> "Geometry":
        return cls(1, _DOORBELLS_PER_LINE, 32 * 1024)

    @property
    def channels(self) -> int:
        return self.threads * self.channels_per_thread

    @property
    def staging_stride(self) -> int:
        """Bytes between channels' areas. A power of two would crowd a few cache sets."""
        return 2 * self.staging_bytes + _PAGE

    def regions(self) -> tuple[dict[int, int], int]:
        """Return the offset of each region, by its word in the header, and the total size."""
        sizes = {
            DOORBELLS: 4 * self.channels,
            SERVED: 4 * self.channels,
            TAKEN: 4 * self.channels,
            WAIT_GROUPS: WAIT_GROUP_BYTES * self.channels,
            QUEUES: QUEUE_BYTES * self.threads,
            THREADS: THREAD_BYTES * self.threads,
            MAILBOXES: MAILBOX_BYTES * self.channels,
            STAGING: self.staging_stride * self.channels,
        }
        offsets, end = {}, _PAGE
        for word, size in sizes.items():
            offsets[word] = end
            end += -(-size // _PAGE) * _PAGE
        return offsets, end
