"""The exit hook: it stops a runtime's kernels, and then flushes and releases what they leased.

The exit status is not 0 if it loses a write, or finds a kernel's error that no call has raised.
"""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from warpstore.errors import DeviceError, KernelError
from warpstore.runtime import exit_status, observer
from warpstore.runtime.container import Lease
from warpstore.runtime.resource_table import ResourceTable, acquired, warn
from warpstore.runtime.runtime import Runtime

_PATIENCE_SECONDS = 5.0
_GRACE_SECONDS = 20.0  # for kernels that may be writing to files
_LOSS = "at exit, writes since the last flush may be lost"


class ExitHook:
    """Shuts a runtime down when Python exits, or when a multiprocessing worker ends."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._has_given_up = False
        atexit.register(self._run, _AfterAllHooks(self._run))
        # A forked multiprocessing worker skips atexit: it joins its threads and calls os._exit.
        leave = os._exit

        def run_and_leave(status: int) -> NoReturn:
            try:
                if not threading.main_thread().is_alive():
                    self._run()
            finally:
                leave(status or exit_status.has_failed)

        os._exit = run_and_leave

    def _run(self, *unused: object) -> None:
        runtime = self._runtime
        is_idle = runtime.backend.is_emulated and not runtime.errors.has_records
        if is_idle or runtime.is_forked or self._has_given_up:
            return
        writes = any(each.writes for each in list(runtime.resources.live))
        was_dead = runtime.has_raised_fatal_error
        with contextlib.ExitStack() as stack:
            errors: list[Exception] = []
            try:
                if not _stop_kernels(runtime, stack, errors, writes=writes):
                    _fail(_LOSS, KernelError("a kernel was still running at exit"))
            except Exception as error:
                self._has_given_up = True  # leaking beats unmapping what a kernel still reads
                errors = runtime.errors.unseen
                if writes:
                    _fail(_LOSS, error)
                elif isinstance(error, KernelError) and not was_dead:
                    errors.append(error)
            _report(runtime, errors)
            if not self._has_given_up:
                runtime.errors.discard_all()
                _release_all(runtime.resources)


class _AfterAllHooks:
    """Calls `run` when atexit drops it, for the containers that later exit hooks have opened."""

    def __init__(self, run: Callable[[], None]) -> None:
        self._run = run

    def __del__(self) -> None:
        if sys._getframe().f_back is None:  # else a new worker is clearing its hooks
            self._run()


def _report(runtime: Runtime, errors: Sequence[Exception]) -> None:
    if runtime.errors.flush_failures:  # they were printed when they happened
        exit_status.fail()
    for error in errors:
        observer.announce_error(runtime.backend.name, error, raised=False)
        _fail("no call saw this error", error)


def _release_all(resources: ResourceTable) -> None:
    # Not through the finalizers, which do nothing once weakref's own exit hook has run.
    for resource in list(resources.live):
        try:
            resources.release(resource)
        except Exception as error:
            _fail(_LOSS, error)


def _fail(occasion: str, error: Exception) -> None:
    exit_status.fail()
    warn(occasion, error)


def _stop_kernels(
    runtime: Runtime, stack: contextlib.ExitStack, errors: list[Exception], *, writes: bool
) -> bool:
    """Take every lock, which daemon threads may have, and wait until no kernel has a lease.

    Kernels first get time to finish. Their errors are added to `errors`, apart from those that
    stopping them causes. Return False if one that may write had to be stopped.
    """

    def wait(wanted: Callable[[Sequence[Lease]], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        locks = [*runtime.resources.all_locks(), runtime.backend.lock]
        if not stack.enter_context(acquired(locks, deadline)):
            return False
        for view in runtime.in_flight.open_views():
            view.close()
        events = runtime.in_flight.events(lambda work: wanted(work.leases))
        if runtime.captures.using(lambda lease: wanted([lease])):
            events += filter(None, [runtime.side_queue.record_all_streams()])
        return runtime.wait(events, deadline)

    def may_write(leases: Sequence[Lease]) -> bool:
        return any(each.writes for lease in leases for each in lease.resources)

    is_whole, has_ended = not writes, False
    with contextlib.suppress(KeyboardInterrupt):  # which ends the wait, and not the flush
        is_whole = is_whole or wait(may_write, _GRACE_SECONDS)
        has_ended = is_whole and wait(lambda leases: True, _PATIENCE_SECONDS)
    runtime.reap()
    errors += runtime.errors.unseen
    if not has_ended and runtime.errors.has_records:
        runtime.errors.abort()
        if not wait(bool, _PATIENCE_SECONDS):
            raise DeviceError("a kernel would not stop")
        runtime.errors.poll()
    runtime.errors.end_abort()
    stack.callback(runtime.errors.abort)  # for whatever a daemon thread launches next
    return is_whole
