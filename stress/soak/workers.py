"""The worker threads, each with its own stream, and the jobs that they run."""

import contextlib
import itertools
import queue
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import warpstore as ws
from stress.soak import (
    arrays,
    checks,
    graphs,
    lists,
    logs,
    python_kernels,
    shared_containers,
    stores,
)
from stress.soak.context import JobContext
from warpstore.bench.peers import import_torch

Job = Callable[[JobContext], None]

JOBS: list[Job] = [
    arrays.in_a_private_cache,
    arrays.in_the_shared_cache,
    checks.check_launches,
    graphs.run_algorithms,
    lists.in_a_private_list,
    lists.in_the_shared_list,
    logs.append_and_reopen,
    python_kernels.scan_the_shared_table,
    shared_containers.read_and_add,
    stores.in_a_private_store,
    stores.in_the_shared_store,
]


class WorkerPool:
    def __init__(self, device: ws.Device, size: int, workers: int, seed: int, folder: Path) -> None:
        self._device, self._size, self._seed, self._folder = device, size, seed, folder
        self._streams = [_new_stream(device) for _ in range(workers)]
        self._numbers = itertools.count()
        self.done = Counter[str]()
        self.failed = False

    def run(self, seconds: float, first: Iterable[Job] = JOBS) -> None:
        """Run the `first` jobs, and then random ones until the time is up. Leave nothing open."""
        waiting = queue.SimpleQueue[Job]()
        for job in first:
            waiting.put(job)
        deadline, counters = time.monotonic() + seconds, [Counter[str]() for _ in self._streams]

        def work(worker: int, shared: shared_containers.Shared) -> None:
            with self._streams[worker]():
                while not self.failed:
                    number = next(self._numbers)
                    random = np.random.default_rng([self._seed, number])
                    try:
                        job = waiting.get_nowait()
                    except queue.Empty:
                        if time.monotonic() >= deadline:
                            return
                        job = JOBS[random.integers(len(JOBS))]
                    with self._reporting(f"job {number}"), self._new_folder() as own:
                        done = counters[worker]
                        job(JobContext(self._device, self._size, worker, random, own, shared, done))
                        done["jobs"] += 1

        with (
            self._reporting("the shared containers"),
            self._new_folder() as folder,
            shared_containers.opened(self._device, self._size, len(counters), folder) as shared,
        ):
            threads = [
                threading.Thread(target=work, args=(worker, shared), daemon=True)
                for worker in range(len(counters))
            ]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        self.done += sum(counters, Counter[str]())

    @contextlib.contextmanager
    def _new_folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            yield Path(folder)

    @contextlib.contextmanager
    def _reporting(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.failed = True
            print(f"FAILED: {what}\n{traceback.format_exc()}", file=sys.stderr, flush=True)


def _new_stream(device: ws.Device) -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """Return a context that selects a new PyTorch stream, which every warpstore call follows."""
    if device.name == "cpu":
        return contextlib.nullcontext
    torch = import_torch()
    stream = torch.cuda.Stream(device.name)
    return lambda: torch.cuda.stream(stream)
