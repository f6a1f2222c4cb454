"""The baselines: the usual ways to get rows of a file onto a device, and the bus's bandwidth."""

import functools
import mmap
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from warpstore import extras
from warpstore.bench.rows import WORD, Indices, Prepare
from warpstore.bench.timing import median_seconds, require, timed
from warpstore.errors import DeviceError
from warpstore.runtime.buffer import Buffer, address, memory_of
from warpstore.runtime.device import Device
from warpstore.runtime.memory import as_numpy
from warpstore.runtime.queue import queue_for

_OVERLAPPED_PARTS = 16

Table = np.ndarray[Any, Any]


class PinnedCopy:
    """A copy from pinned memory. It is timed with each figure, since a shared bus varies."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self._device = device
        self._source = queue_for(device).allocate_host(nbytes)
        self._words = as_numpy(self._source, WORD)
        self._words[:] = np.arange(len(self._words), dtype=WORD)

    def rate(self) -> float:
        """Return the bandwidth in GB/s."""
        device, source = self._device, self._source
        target = device.zeros(len(self._words), WORD)
        copy = functools.partial(queue_for(device).copy_in, address(target), self._words)
        seconds = median_seconds(lambda: timed(copy, device.synchronize))
        require(np.array_equal(target.numpy(), self._words), "the pinned copy")
        return source.nbytes / seconds / 1e9


def mapping(path: Path, row_bytes: int) -> Table:
    return in_rows(np.asarray(np.load(path, mmap_mode="r")), row_bytes)


def in_rows(table: Table, row_bytes: int) -> Table:
    """View a table as rows of `row_bytes`, without any partial last row."""
    count, words = table.nbytes // row_bytes, row_bytes // WORD.itemsize
    return table.reshape(-1)[: count * words].reshape(count, words)


def fault_in(table: Table) -> None:
    table.reshape(-1)[:: mmap.PAGESIZE // WORD.itemsize].sum()


def import_torch() -> Any:
    torch = extras.require("torch", "bench", "a benchmark's peer on a GPU")
    if not torch.cuda.is_available():
        raise DeviceError("on a GPU the peer is PyTorch, and this build of it cannot use CUDA")
    return torch


def host_gathers(device: Device, table: Callable[[], Table], count: int) -> dict[str, Prepare]:
    """Return the ways to gather `count` rows of a mapped table, by name, the usual one first."""
    if device.name == "cpu":
        return {"np.take": functools.partial(_take, table)}
    torch = import_torch()
    pinned = torch.empty((count, table().shape[1]), dtype=torch.int32, pin_memory=True)

    def prepare(parts: int, rows: Indices, _: Buffer, out: Buffer) -> Callable[[], None]:
        with warnings.catch_warnings(action="ignore"):  # about a read-only mapping
            source = torch.from_numpy(table().view(np.int32))
        whole = torch.from_numpy(rows), pinned, torch.from_dlpack(out).view(torch.int32)

        def run() -> None:
            for some, staged, target in zip(*(each.chunk(parts) for each in whole), strict=True):
                torch.index_select(source, 0, some, out=staged)
                target.copy_(staged, non_blocking=True)

        return run

    return {
        "torch.index_select, then copy": functools.partial(prepare, 1),
        "torch.index_select, overlapped": functools.partial(prepare, _OVERLAPPED_PARTS),
    }


def _take(
    table: Callable[[], Table], rows: Indices, _: Buffer, out: Buffer
) -> Callable[[], object]:
    target = as_numpy(memory_of(out), WORD).reshape(out.shape)
    return functools.partial(np.take, table(), rows, axis=0, out=target, mode="clip")
