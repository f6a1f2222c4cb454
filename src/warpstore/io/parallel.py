"""Running native calls in parallel, with their results in order."""

import concurrent.futures
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Generic, TypeVar

from warpstore.io import gc_pause

T = TypeVar("T")


class _Job(Generic[T]):
    """A call that runs once, on whichever thread claims it first."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._calls, self._lock = [call], threading.Lock()
        self._results: list[T] = []
        self._failure: Exception | None = None

    def run(self) -> None:
        with self._lock:
            if self._calls:
                try:
                    self._results.append(self._calls[0]())
                except Exception as error:
                    self._failure = error
                self._calls.clear()

    def finish(self) -> T:
        """Run the call or wait for it, then return its result or raise its error."""
        self.run()
        if self._failure is not None:
            raise self._failure
        return self._results[0]

    def cancel(self) -> None:
        """Cancel the call, or wait for it if it is running.

        The wait ignores Ctrl-C, since an abandoned write could land on top of a newer one.
        """
        while self._calls:
            with contextlib.suppress(KeyboardInterrupt), self._lock:
                self._calls.clear()


@contextlib.contextmanager
def thread_pool(size: int) -> Iterator[Callable[[Callable[[], object]], None]]:
    """Yield a function that submits a call to a thread pool, and join the pool on exit.

    No thread can start while Python is exiting, so a submitted call may never run. The caller must
    be able to run each one itself.
    """

    def submit(call: Callable[[], object]) -> None:
        if pool:
            with contextlib.suppress(RuntimeError):
                pool.submit(call)

    pool = None
    with contextlib.suppress(RuntimeError):  # at exit, even the import raises it
        pool = concurrent.futures.ThreadPoolExecutor(size, "warpstore")
    with gc_pause.paused(), pool or contextlib.nullcontext():
        yield submit


def overlapped(calls: Iterable[Callable[[], T]], depth: int) -> Generator[T, None, None]:
    """Run up to `depth` calls at a time, and yield their results in order.

    Call n + depth is not taken from `calls` until the caller has finished with result n, so the
    calls can share `depth` buffers. Once the generator is closed, no call is running or will run.
    """
    jobs: deque[_Job[T]] = deque()

    def finish_oldest() -> T:
        result = jobs[0].finish()
        jobs.popleft()
        return result

    with thread_pool(depth) as submit:
        try:
            for call in calls:
                jobs.append(_Job(call))
                if depth > 1:
                    submit(jobs[-1].run)
                if len(jobs) == depth:
                    yield finish_oldest()
            while jobs:
                yield finish_oldest()
        finally:
            for job in jobs:
                job.cancel()


@contextlib.contextmanager
def in_background(call: Callable[[], object], *, use_thread: bool) -> Iterator[None]:
    """Run `call` in the background during the block, or else at its end. It never outlives it."""
    job = _Job(call)
    with thread_pool(1) as submit:
        try:
            if use_thread:
                submit(job.run)
            yield
            job.finish()
        finally:
            job.cancel()
