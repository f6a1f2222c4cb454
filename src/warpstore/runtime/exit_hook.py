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
from warpstore.runtime.finalizers import warn
from warpstore.runtime.resource import Resource, Resources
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
        is_idle = runtime.backend.is_emulated and not runtime.has_record
        if is_idle or runtime.is_forked or self._has_given_up:
            return
        writes = any(each.writes for each in list(runtime.resources.live))
        was_dead = runtime.has_raised_fatal_error
        with contextlib.ExitStack() as stack:
            try:
                if not _stop_kernels(runtime, stack, writes=writes):
                    _fail(_LOSS, KernelError("a kernel was still running at exit"))
            except Exception as error:
                self._has_given_up = True  # leaking beats unmapping what a kernel still reads
                if writes:
                    _fail(_LOSS, error)
                elif isinstance(error, KernelError) and not was_dead:
                    runtime.errors.add(error, ())
            _report_pending_errors(runtime)
            if not self._has_given_up:
                _release_all(runtime.resources)


class _AfterAllHooks:
    """Calls `run` when atexit drops it, for the containers that later exit hooks have opened."""

    def __init__(self, run: Callable[[], None]) -> None:
        self._run = run

    def __del__(self) -> None:
        if sys._getframe().f_back is None:  # else a new worker is clearing its hooks
            self._run()


def _report_pending_errors(runtime: Runtime) -> None:
    if runtime.errors.flush_failures:  # they were printed when they happened
        exit_status.fail()
    for error in runtime.errors.unseen:
        observer.tell_error(runtime.backend.name, error, raised=False)
        _fail("no call saw this error", error)
    runtime.errors.clear()


def _release_all(resources: Resources) -> None:
    # Not through the finalizers, which do nothing once weakref's own exit hook has run.
    resources.due.extend(list(resources.live))
    while resources.due:
        try:
            resources.release_due()
        except Exception as error:
            _fail(_LOSS, error)


def _fail(occasion: str, error: Exception) -> None:
    exit_status.fail()
    warn(occasion, error)


def _stop_kernels(runtime: Runtime, stack: contextlib.ExitStack, *, writes: bool) -> bool:
    """Take the lock, which a daemon thread may have, and wait until no kernel has a lease.

    Kernels first get time to finish. Return False if one that may write had to be stopped.
    """

    def wait(wanted: Callable[[Sequence[Resource]], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        if not runtime.lock.acquire(timeout=seconds):
            return False
        stack.callback(runtime.lock.release)
        return runtime.end_launches(wanted, deadline)

    is_whole, has_ended = not writes, False
    with contextlib.suppress(KeyboardInterrupt):  # which ends the wait, and not the flush
        is_whole = is_whole or wait(lambda leased: any(e.writes for e in leased), _GRACE_SECONDS)
        has_ended = is_whole and wait(lambda leased: True, _PATIENCE_SECONDS)
    if has_ended:
        runtime.collect_errors()
    elif runtime.has_record:
        had_failed = runtime.record.has_cause()
        runtime.record.abort()
        if not wait(bool, _PATIENCE_SECONDS):
            raise DeviceError("a kernel would not stop")
        if (error := runtime.record.take()) and had_failed:
            runtime.errors.add(error, ())
    if runtime.has_record:
        stack.callback(runtime.record.abort)  # for whatever a daemon thread launches next
    return is_whole
