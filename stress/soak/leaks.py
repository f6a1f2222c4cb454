"""Leak detection: measures what the process holds while nothing is open, and whether it grows."""

import contextlib
import gc
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import warpstore as ws
from stress import memory
from warpstore.backends.protocol import Memory
from warpstore.checker import workspace
from warpstore.runtime.kernel import LaunchCache
from warpstore.runtime.queue import Queue
from warpstore.service import pinned

_MIB = 1 << 20
_PROCESS = Path("/proc/self")


class Gauge(NamedTuple):
    name: str
    read: Callable[[], int]
    # Allocators and pools stay at their high-water mark, so a gauge with slack leaks only if it
    # grows by more than that in each phase. One with none must not grow at all.
    slack: int = 0

    def leaks(self, readings: list[int]) -> bool:
        if not self.slack:
            return readings[-1] > readings[0]
        return all(b - a > self.slack for a, b in itertools.pairwise(readings))


class LeakDetector:
    """Create it before the device is used, so that it sees all pinned memory."""

    def __init__(self, device: ws.Device, *, shared_gpu: bool) -> None:
        self._device = device
        memory.keep_heaps_small()
        self._gauges = [
            Gauge("host memory, anonymous bytes", memory.anonymous_bytes, 16 * _MIB),
            Gauge("host memory, bytes from malloc", memory.malloc_bytes, 4 * _MIB),
            Gauge("Python objects", lambda: len(gc.get_objects()), 500),
            Gauge("mappings", lambda: (_PROCESS / "maps").read_text().count("\n"), 64),
            *_device_gauges(device, shared_gpu),
            *_pinned_gauges(device),
            Gauge("Python threads", threading.active_count),
            Gauge("all threads", lambda: len(list((_PROCESS / "task").iterdir())), 2),
            Gauge(
                "descriptors of files and rings", lambda: sum(map(_is_file_or_ring, _descriptors()))
            ),
            Gauge("all descriptors", lambda: len(_descriptors()), 4),
        ]
        self._readings: dict[Gauge, list[int]] = {gauge: [] for gauge in self._gauges}
        self._types: list[Counter[str]] = []

    def read(self) -> None:
        _forget_prepared_launches()
        memory.release_garbage(self._device)
        self._types.append(Counter(type(each).__qualname__ for each in gc.get_objects()))
        for gauge, readings in self._readings.items():
            readings.append(gauge.read())

    def report(self) -> bool:
        """Print the readings, and return whether anything leaks."""
        print(f"\n{'with all closed':34}{'before':>16}{'half way':>16}{'after':>16}{'slack':>13}")
        for gauge, readings in self._readings.items():
            figures = "".join(f"{each:16,}" for each in readings)
            print(f"{gauge.name:34}{figures}{gauge.slack:13,}{'  LEAK' * gauge.leaks(readings)}")
        if leaks := any(gauge.leaks(readings) for gauge, readings in self._readings.items()):
            grown = (self._types[-1] - self._types[0]).most_common(8)
            print("\nmore objects of:", ", ".join(f"{name} {count:,}" for name, count in grown))
        return leaks


def _forget_prepared_launches() -> None:
    """Empty their caches, which are bounded, but take longer than a run to fill on many streams."""
    for each in gc.get_objects():
        if type(each) in (Queue, LaunchCache):
            each._prepared.clear()


def _device_gauges(device: ws.Device, shared_gpu: bool) -> list[Gauge]:
    if pool := memory.GpuPool.of(device):
        own = Gauge("device memory, bytes in use", pool.used_bytes)
        whole = Gauge("GPU memory, bytes not free", pool.unavailable_bytes, 8 * _MIB)
        return [own] if shared_gpu else [own, whole]
    return [Gauge("device memory, bytes in use", _tracking(device, "allocate"))]


def _pinned_gauges(device: ws.Device) -> list[Gauge]:
    every = _tracking(device, "allocate_host", "pin")

    def in_use() -> int:
        backend = device._runtime.backend
        spares = [each for (owner, _), each in pinned._spare.items() if owner is device._runtime]
        spares.append([memory for memory, _ in workspace._spare_mirrors.get(backend, [])])
        return every() - sum(each.nbytes for kept in spares for each in kept)

    return [
        Gauge("pinned memory, bytes in use", in_use),
        Gauge("pinned memory, with spares", every, 16 * _MIB),
    ]


def _tracking(device: ws.Device, *calls: str) -> Callable[[], int]:
    """Wrap these backend calls. Return a function that sums their allocations still alive."""
    backend, alive = device._runtime.backend, weakref.WeakSet[Memory]()

    def tracked(call: Callable[..., Memory]) -> Callable[..., Memory]:
        def track(*arguments: Any, **options: Any) -> Memory:
            alive.add(given := call(*arguments, **options))
            return given

        return track

    for name in calls:
        setattr(backend, name, tracked(getattr(backend, name)))
    return lambda: sum(each.nbytes for each in alive)


def _descriptors() -> list[str]:
    targets = []
    for entry in list((_PROCESS / "fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            targets.append(str(entry.readlink()))
    return targets


def _is_file_or_ring(target: str) -> bool:
    """Return whether a descriptor is a file or an io_uring, and so is not the GPU driver's."""
    return "io_uring" in target or (target.startswith("/") and not target.startswith("/dev/"))
