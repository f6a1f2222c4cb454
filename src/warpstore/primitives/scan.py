"""Exclusive prefix sums on the device, and rank queries on a bitmap. The kernels are in scan.cu."""

import struct

import numpy as np

from warpstore.runtime.buffer import Buffer, address
from warpstore.runtime.queue import BLOCK_THREADS, Queue, blocks_for

_SHORT_ROW = 32


def scan_rows(queue: Queue, rows: Buffer, length: int, count: int) -> None:
    """Replace `count` rows of `length` uint32 with their exclusive prefix sums, in place.

    Each row is followed by one more element, which gets its total.
    """
    if length <= _SHORT_ROW:
        queue.run("primitives/scan.scan_short_rows", count, rows, length, count)
    else:
        queue.run("primitives/scan.scan_rows", count * BLOCK_THREADS, rows, length)


class Ranks:
    """The number of set bits before each position from `first` to `last` in a bitmap of uint32.

    Kernels take its `view` as a Ranks of scan.cuh. Making one waits for its `total`.
    """

    def __init__(self, queue: Queue, bits: Buffer, first: int, last: int) -> None:
        words = last // 32 - first // 32 + 1
        blocks = blocks_for(words)
        in_block, before_block = queue.empty(words, np.uint32), queue.empty(blocks + 1, np.uint32)
        self._buffers = bits, in_block, before_block
        self.view = struct.pack("<3Q2I", *map(address, self._buffers), first, last)
        queue.run("primitives/scan.count_bits", words, self.view, holding=self)
        scan_rows(queue, before_block, blocks, 1)
        self.total = int(queue.read(before_block, blocks)[0])
