"""A file of known words, and timed, checked reads of random rows from it."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from warpstore.arrays.formats import npy
from warpstore.bench.timing import median_seconds, require, timed
from warpstore.runtime.buffer import Buffer
from warpstore.runtime.device import Device
from warpstore.runtime.kernel import Kernel, own_kernel

WORD = np.dtype(np.uint32)
BLOCK_THREADS = 256

_SOURCE = Path(__file__).with_suffix(".cu")
_WRITE_WORDS = 1 << 22

Indices = NDArray[np.int64]
# Takes the row indices on the host and on the device, and the output. Returns the work to time.
Prepare = Callable[[Indices, Buffer, Buffer], Callable[[], object]]


def words_from(start: int, count: int) -> NDArray[np.uint32]:
    words = np.arange(start, start + count, dtype=WORD)
    words *= 2654435761
    words += 1
    return words


def write_file(path: Path, nbytes: int, row_bytes: int, *, aligned: bool = False) -> None:
    """Write the file with np.save's header, or if `aligned` with that of Cache.create."""
    shape = (nbytes // row_bytes, row_bytes // WORD.itemsize)
    words = nbytes // WORD.itemsize
    with path.open("wb") as file:
        header = {"descr": WORD.str, "fortran_order": False, "shape": shape}
        if aligned:
            file.write(npy.header(shape, WORD))
        else:
            np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, words, _WRITE_WORDS):
            file.write(words_from(start, min(_WRITE_WORDS, words - start)).data)
        file.flush()
        os.fsync(file.fileno())  # or writing it back would disturb the first timings


def kernel(device: Device, name: str) -> Kernel:
    return own_kernel(device, _SOURCE, name)


def blocks_for(threads: int) -> int:
    return -(-threads // BLOCK_THREADS)


def check(out: Buffer, rows: Buffer) -> None:
    """Verify that `out` holds these rows of the file, and then zero it."""
    wrong, words, row_words = (
        out.device.zeros(1, np.uint64),
        out.nbytes // WORD.itemsize,
        out.shape[1],
    )
    launch = kernel(out.device, "check_rows").launch
    launch(blocks_for(words), BLOCK_THREADS, out, rows, words, row_words, wrong)
    require(wrong.numpy()[0] == 0, f"{wrong.numpy()[0]} words of {4 * row_words} B rows")


def rate(
    device: Device, prepare: Prepare, among: int, count: int, row_bytes: int, repeats: int = 1
) -> float:
    """Return the GB/s of reading `count` of the first `among` rows, redrawn for each trial."""
    random = np.random.default_rng(0)
    row_words = row_bytes // WORD.itemsize
    out = device.zeros((count, row_words), WORD)

    def trial() -> float:
        rows = random.choice(among, count, replace=False)
        on_device = device.asarray(rows)
        seconds = timed(prepare(rows, on_device, out), device.synchronize, repeats)
        check(out, on_device)
        return seconds

    return count * row_bytes / median_seconds(trial) / 1e9
