"""Faults that are injected on purpose, to show that the soak test detects each kind."""

import mmap
import os
import threading

import numpy as np

from stress.soak import shared_containers
from stress.soak.context import JobContext
from stress.soak.workers import Job

_BYTES = 64 << 20
_leaked: list[object] = []


def _leak_everything(context: JobContext) -> None:
    _leaked.append(np.ones(2 * _BYTES, np.uint8))
    _leaked.append([[] for _ in range(500_000)])  # more than Numba may free meanwhile
    _leaked.append([mmap.mmap(-1, mmap.PAGESIZE) for _ in range(500)])
    _leaked.append(context.device.empty(_BYTES, np.uint8))
    _leaked.append(context.device._runtime.backend.allocate_host(_BYTES))
    for _ in range(16):
        os.open(context.shared.table_path, os.O_RDONLY)
        threading.Thread(target=threading.Event().wait, daemon=True).start()


def _corrupt_the_shared_table(context: JobContext) -> None:
    table = np.load(context.shared.table_path, mmap_mode="r+")
    table[:, -1] ^= 1
    shared_containers.read_and_add(context)


def _hang(context: JobContext) -> None:
    threading.Event().wait()


FAULTS: dict[str, Job] = {
    "leaks": _leak_everything,
    "wrong": _corrupt_the_shared_table,
    "hang": _hang,
}
