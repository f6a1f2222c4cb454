"""Long work in stages, and how it reports on them."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
Progress = Callable[[str, int, int], None]  # the stage, how much of it is done, and its total

_MAX_THREADS = 16


def quiet(stage: str, done: int, total: int) -> None:
    pass


def threads() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_THREADS)


def on_threads(task: Callable[[int], T], count: int, stage: str, progress: Progress) -> list[T]:
    """The results of `task(0)` up to `task(count - 1)`, or the error of the first that fails."""
    progress(stage, 0, count)
    results = []
    pool = ThreadPoolExecutor(threads())
    try:
        for result in pool.map(task, range(count)):
            results.append(result)
            progress(stage, len(results), count)
    finally:
        pool.shutdown(cancel_futures=True)
    return results
