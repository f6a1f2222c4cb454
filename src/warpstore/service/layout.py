"""The service's host memory. The device side, with the protocol, is include/warpstore/channel.cuh.

One allocation starts with a header, whose address is all that the native loops are given.
"""

import os
from dataclasses import dataclass

# Byte offsets of the header's int64 words. The first six are addresses.
ABORT = 0  # the error record's flag
DOORBELLS = 8  # a u32 for each channel
SERVED = 16  # a u32 for each channel: the last doorbell that was answered
MAILBOXES = 24
THREADS = 32
STAGING = 40
CHANNELS = 48
CHANNELS_PER_THREAD = 56
STAGING_BYTES = 64
STAGING_STRIDE = 72
STOPPING = 80
LAUNCHES = 128  # a u32 that the sentinel sleeps on

# ws::detail::Mailbox and ws::detail::Extent.
MOST_EXTENTS = 32
EXTENT_BYTES = 16
STATUSES = 512
COMPLETION = 640
MAILBOX_BYTES = 768
STAGING_UNIT = 16

# A thread's u32 words. The first is ws::detail::Pulse.
PULSE = 0
PARKED = 64
THREAD_BYTES = 128

ABORTED = -1  # a status, beside those of files/reading.py

_PAGE = 4096
_DOORBELLS_PER_LINE = 16
_MOST_THREADS = 14  # enough to fill PCIe 5


@dataclass(frozen=True)
class Geometry:
    threads: int
    channels_per_thread: int
    staging_bytes: int

    @classmethod
    def for_gpu(cls) -> "Geometry":
        # One core is left to Python and one to the driver.
        threads = min(max(len(os.sched_getaffinity(0)) - 2, 1), _MOST_THREADS)
        return cls(threads, 4 * _DOORBELLS_PER_LINE, 32 * 1024)

    @classmethod
    def for_cpu(cls) -> "Geometry":
        return cls(1, _DOORBELLS_PER_LINE, 32 * 1024)

    @property
    def channels(self) -> int:
        return self.threads * self.channels_per_thread

    @property
    def staging_stride(self) -> int:
        """Not a power of two, or the areas' busy first pages would share a few cache sets."""
        return self.staging_bytes + _PAGE

    def regions(self) -> tuple[dict[int, int], int]:
        """The offset of each region, by its word in the header, and the size of the whole."""
        sizes = {
            DOORBELLS: 4 * self.channels,
            SERVED: 4 * self.channels,
            THREADS: THREAD_BYTES * self.threads,
            MAILBOXES: MAILBOX_BYTES * self.channels,
            STAGING: self.staging_stride * self.channels,
        }
        offsets, end = {}, _PAGE
        for word, size in sizes.items():
            offsets[word] = end
            end += -(-size // _PAGE) * _PAGE
        return offsets, end
