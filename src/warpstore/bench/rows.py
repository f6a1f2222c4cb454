"""A file of known words, and timed, checked reads of random rows from it."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from warpstore.bench.measuring import median_seconds, require, timed
from warpstore.devices.buffer import Buffer
from warpstore.devices.device import Device
from warpstore.devices.kernel import Kernel

WORD = np.dtype(np.uint32)
BLOCK_THREADS = 256

_SOURCE = Path(__file__).with_suffix(".cu")
_WRITE_WORDS = 1 << 22

Indices = NDArray[np.int64]
# Given the rows on the host and on the device, and the output: the work to time.
Prepare = Callable[[Indices, Buffer, Buffer], Callable[[], object]]


def write_file(path: Path, nbytes: int, row_bytes: int) -> None:
    shape = (nbytes // row_bytes, row_bytes // WORD.itemsize)
    words = nbytes // WORD.itemsize
    with path.open("wb") as file:
        header = {"descr": WORD.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, words, _WRITE_WORDS):
            part = np.arange(start, min(start + _WRITE_WORDS, words), dtype=WORD)
            part *= 2654435761
            part += 1
            file.write(part.data)
        file.flush()
        os.fsync(file.fileno())  # or writing it back would disturb the first timings


def kernel(device: Device, name: str) -> Kernel:
    return device._own_kernel(_SOURCE, name)


def blocks_for(threads: int) -> int:
    return -(-threads // BLOCK_THREADS)


def rate(
    device: Device, prepare: Prepare, among: int, count: int, row_bytes: int, repeats: int = 1
) -> float:
    """GB/s of reading `count` distinct rows of the first `among`, drawn anew for each trial."""
    random = np.random.default_rng(0)
    row_words = row_bytes // WORD.itemsize
    out = device.zeros((count, row_words), WORD)

    def trial() -> float:
        rows = random.choice(among, count, replace=False)
        on_device = device.asarray(rows)
        seconds = timed(prepare(rows, on_device, out), device.synchronize, repeats)
        wrong, words = device.zeros(1, np.uint64), count * row_words
        check = kernel(device, "check_rows")
        check.launch(blocks_for(words), BLOCK_THREADS, out, on_device, words, row_words, wrong)
        require(wrong.numpy()[0] == 0, f"{wrong.numpy()[0]} words of {row_bytes} B rows")
        return seconds

    return count * row_bytes / median_seconds(trial) / 1e9
