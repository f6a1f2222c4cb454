"""A part's parameters, and the measurement of each step's time and memory."""

import threading
import time
from pathlib import Path
from typing import NamedTuple

import warpstore as ws
from stress import memory
from warpstore.bench.suite import Workload

_SAMPLING_SECONDS = 0.005


class Plan(NamedTuple):
    device: ws.Device
    usual: Workload
    times: int  # the multiple of the usual size
    folder: Path  # shared by a part's two sizes


class Row(NamedTuple):
    name: str
    work: str
    need: float  # the amount of work, in any unit
    seconds: float
    host_bytes: int  # the process's peak
    added_host_bytes: int  # that peak, less what it held as the step began
    gpu_bytes: int | None  # the peak of warpstore's pool


class Step:
    """Accumulates over its `with` blocks. Prepare and verify between them."""

    def __init__(self, device: ws.Device, name: str, work: str, need: float) -> None:
        self._device, self._title = device, (name, work, need)
        self._pool = memory.GpuPool.of(device)
        self._seconds = 0.0
        self._host_before = self._host_peak = self._gpu_peak = 0

    def __enter__(self) -> None:
        if not self._host_before:
            memory.release_garbage(self._device)
            self._host_before = self._host_peak = memory.anonymous_bytes()
        self._device.synchronize()
        if self._pool:
            self._pool.reset_peak()
            self._gpu_peak = max(self._gpu_peak, self._pool.used_bytes())
        self._ended = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self._sampler.start()
        self._start = time.perf_counter()

    def __exit__(self, kind: object, exception: object, traceback: object) -> None:
        if exception is None:
            self._device.synchronize()
        self._seconds += time.perf_counter() - self._start
        self._ended.set()
        self._sampler.join()
        if self._pool and exception is None:
            self._gpu_peak = max(self._gpu_peak, self._pool.peak_bytes())

    def row(self) -> Row:
        added, gpu = self._host_peak - self._host_before, self._gpu_peak if self._pool else None
        return Row(*self._title, self._seconds, self._host_peak, added, gpu)

    def _sample(self) -> None:
        """Sample the peak of anonymous memory. Linux's own peak includes mapped file pages."""
        has_ended = False
        while not has_ended:
            has_ended = self._ended.wait(_SAMPLING_SECONDS)
            self._host_peak = max(self._host_peak, memory.anonymous_bytes())
