"""A stable radix sort on the device. The kernels are in radix_sort.cu."""

import numpy as np

from warpstore.primitives.scan import scan_rows
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.queue import BLOCK_THREADS, Queue

_DIGIT_BITS, _DIGITS = 8, 256
_TILE = 12 * BLOCK_THREADS
_MOST_COMPARING_THREADS = 1 << 18


def sort(queue: Queue, keys: Buffer, payloads: Buffer, count: int) -> tuple[Buffer, Buffer]:
    """Sort the first `count` uint64 keys with their uint32 payloads, and return both.

    It may overwrite or return the Buffers that it is given. Keys that are in order take one pass,
    and a digit in which all keys agree takes none.
    """
    if count < 2:
        return keys, payloads
    found, threads = queue.zeros(2, np.uint64), min(count, _MOST_COMPARING_THREADS)
    queue.run("primitives/radix_sort.compare_neighbours", threads, keys, count, found)
    differing, is_unsorted = queue.read(found).tolist()
    if not is_unsorted:
        return keys, payloads
    tiles = -(-count // _TILE)
    threads, rows = tiles * BLOCK_THREADS, queue.empty(_DIGITS * (tiles + 1), np.uint32)
    source, target = (
        (keys, payloads),
        (queue.empty(count, np.uint64), queue.empty(count, np.uint32)),
    )
    while differing:
        shift = (differing & -differing).bit_length() - 1
        differing &= -1 << (shift + _DIGIT_BITS)
        queue.run("primitives/radix_sort.count_digits", threads, source[0], count, shift, rows)
        scan_rows(queue, rows, tiles, _DIGITS)
        queue.run(
            "primitives/radix_sort.scatter_by_digit", threads, *source, count, shift, rows, *target
        )
        source, target = target, source
    return source
