"""The threads, each on a stream of its own, and the jobs that they take in turn."""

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
from stress.soak import arrays, checks, graphs, lists, logs, python_kernels, sharing, stores
from stress.soak.turn import Turn
from warpstore.bench.peers import import_torch

Job = Callable[[Turn], None]

JOBS: list[Job] = [
    arrays.in_a_private_cache,
    arrays.in_the_shared_cache,
    checks.check_launches,
    graphs.run_algorithms,
    lists.in_a_private_list,
    lists.in_the_shared_list,
    logs.append_and_reopen,
    python_kernels.scan_the_shared_table,
    sharing.read_and_add,
    stores.in_a_private_store,
    stores.in_the_shared_store,
]


class Crew:
    def __init__(self, device: ws.Device, size: int, workers: int, seed: int, folder: Path) -> None:
        self._device, self._size, self._seed, self._folder = device, size, seed, folder
        self._streams = [_new_stream(device) for _ in range(workers)]
        self._numbers = itertools.count()
        self.done = Counter[str]()
        self.failed = False

    def run(self, seconds: float, first: Iterable[Job] = JOBS) -> None:
        """The `first` jobs, and then any until the time is up. It leaves nothing open."""
        waiting = queue.SimpleQueue[Job]()
        for job in first:
            waiting.put(job)
        deadline, tallies = time.monotonic() + seconds, [Counter[str]() for _ in self._streams]

        def work(worker: int, shared: sharing.Shared) -> None:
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
                    with self._reporting(f"turn {number}"), self._new_folder() as own:
                        done = tallies[worker]
                        job(Turn(self._device, self._size, worker, random, own, shared, done))
                        done["turns"] += 1

        with (
            self._reporting("what the workers share"),
            self._new_folder() as folder,
            sharing.opened(self._device, self._size, len(tallies), folder) as shared,
        ):
            threads = [
                threading.Thread(target=work, args=(worker, shared), daemon=True)
                for worker in range(len(tallies))
            ]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        self.done += sum(tallies, Counter[str]())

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
    """PyTorch's current stream is the only one that every call follows."""
    if device.name == "cpu":
        return contextlib.nullcontext
    torch = import_torch()
    stream = torch.cuda.Stream(device.name)
    return lambda: torch.cuda.stream(stream)
