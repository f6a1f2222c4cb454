"""Running native calls side by side, with their results in order."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def overlapped(jobs: Iterable[Callable[[], T]], depth: int) -> Generator[T, None, None]:
    """Job n + depth is not even asked for until the caller is done with the result of job n.

    So they can share `depth` buffers. Close it to wait for those that are under way.
    """
    if depth == 1:
        yield from (job() for job in jobs)
        return
    running: deque[Future[T]] = deque()
    threads = ThreadPoolExecutor(depth, "warpstore")
    try:
        for job in jobs:
            running.append(threads.submit(job))
            if len(running) == depth:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        _join(threads)


def _join(threads: ThreadPoolExecutor) -> None:
    """A second Ctrl-C cannot end it, since a write left behind could land on a newer one."""
    while True:
        with contextlib.suppress(KeyboardInterrupt):
            return threads.shutdown()


def possible_depth(wanted: int) -> int:
    """No thread can start while Python exits."""
    if wanted > 1:
        try:
            with ThreadPoolExecutor(1) as threads:
                threads.submit(int)
        except RuntimeError:
            return 1
    return max(wanted, 1)
