"""Launching radix_sort.cu."""

import struct

import numpy as np

from warpstore.runtime.buffer import Buffer, address
from warpstore.runtime.queue import BLOCK_THREADS, Queue, blocks_for

_DIGIT_BITS, _DIGITS = 8, 256
_TILE = 12 * BLOCK_THREADS
_MOST_SURVEY_THREADS = 1 << 18
_SHORT_ROW = 32


def sort(queue: Queue, keys: Buffer, origins: Buffer, count: int) -> tuple[Buffer, Buffer]:
    """Stable. Keys in order take one pass, and a digit in which all keys agree takes none."""
    if count < 2:
        return keys, origins
    found = queue.zeros(2, np.uint64)
    queue.run("primitives/radix_sort.survey", min(count, _MOST_SURVEY_THREADS), keys, count, found)
    differing, falls = queue.read(found).tolist()
    if not falls:
        return keys, origins
    tiles = -(-count // _TILE)
    threads, rows = tiles * BLOCK_THREADS, queue.empty(_DIGITS * (tiles + 1), np.uint32)
    source, target = (keys, origins), (queue.empty(count, np.uint64), queue.empty(count, np.uint32))
    while differing:
        shift = (differing & -differing).bit_length() - 1
        differing &= -1 << (shift + _DIGIT_BITS)
        queue.run("primitives/radix_sort.count_digits", threads, source[0], count, shift, rows)
        _sum_rows(queue, rows, tiles, _DIGITS)
        queue.run(
            "primitives/radix_sort.move_by_digit", threads, *source, count, shift, rows, *target
        )
        source, target = target, source
    return source


class Ranks:
    """How many bits are set below each place from `first` to `last` in a bitmap."""

    def __init__(self, queue: Queue, bits: Buffer, first: int, last: int) -> None:
        words = last // 32 - first // 32 + 1
        blocks = blocks_for(words)
        self._parts = bits, queue.empty(words, np.uint32), queue.empty(blocks + 1, np.uint32)
        self.view = struct.pack("<3Q2I", *map(address, self._parts), first, last)
        queue.run("primitives/radix_sort.count_bits", words, self.view, holding=self)
        _sum_rows(queue, self._parts[2], blocks, 1)
        self.total = int(queue.read(self._parts[2], blocks)[0])


def _sum_rows(queue: Queue, rows: Buffer, length: int, count: int) -> None:
    if length <= _SHORT_ROW:
        queue.run("primitives/radix_sort.sum_short_rows", count, rows, length, count)
    else:
        queue.run("primitives/radix_sort.sum_rows", count * BLOCK_THREADS, rows, length)
