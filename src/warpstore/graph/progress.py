"""Progress reporting, and a parallel loop that reports its progress."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from warpstore.limits import usable_cores

Progress = Callable[[str, int, int], None]  # the stage, how much of it is done, and its total

_MAX_THREADS = 16


def quiet(stage: str, done: int, total: int) -> None:
    pass


def threads() -> int:
    return min(usable_cores(), _MAX_THREADS)


def parallel_for(task: Callable[[int], None], count: int, stage: str, progress: Progress) -> None:
    """Run `task(0)` to `task(count - 1)` on a thread pool. Raise the first failing task's error."""
    progress(stage, 0, count)
    pool = ThreadPoolExecutor(threads())
    try:
        for done, _ in enumerate(pool.map(task, range(count)), 1):
            progress(stage, done, count)
    finally:
        pool.shutdown(cancel_futures=True)
