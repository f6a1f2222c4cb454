"""The exit hook: it stops a runtime's kernels, and then flushes and releases what they leased."""

import contextlib
import sys
import time
from collections.abc import Callable

from warpstore.devices.lessors import Lessor
from warpstore.devices.runtime import Runtime
from warpstore.errors import DeviceError

_PATIENCE_SECONDS = 5.0
_GRACE_SECONDS = 20.0  # for kernels that may be writing to files


def shut_down(runtime: Runtime) -> None:
    if not runtime.has_record or runtime.is_forked:
        return
    lessors = runtime.lessors
    writes = any(each.writes for each in list(lessors.live))
    with contextlib.ExitStack() as stack:
        try:
            _stop_kernels(runtime, stack, _GRACE_SECONDS if writes else 0)
        except Exception as error:
            # Leaking beats unmapping what a kernel still reads.
            if writes:
                _warn(f"at exit, writes since the last flush are lost: {error}")
            return
        stack.callback(runtime.record.abort)
        runtime.forget_errors()
        # Not through the finalizers, which do nothing once weakref's own exit hook has run.
        lessors.due.extend(list(lessors.live))
        while lessors.due:
            try:
                lessors.release_due()
            except Exception as error:
                _warn(f"at exit, writes since the last flush may be lost: {error}")


def _stop_kernels(runtime: Runtime, stack: contextlib.ExitStack, grace: float) -> None:
    """Take the lock, which a daemon thread may have, and wait until no kernel has a lease."""

    def wait(wanted: Callable[[Lessor], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        if not runtime.lock.acquire(timeout=seconds):
            return False
        stack.callback(runtime.lock.release)
        return runtime.end_leases(wanted, deadline)

    record, finished = runtime.record, False
    with contextlib.suppress(KeyboardInterrupt):  # which ends the wait, and not the flush
        finished = wait(lambda lessor: lessor.writes, grace)
    if grace and not finished:
        _warn("a kernel was still running at exit, so its writes may be incomplete")
    unreported = record.is_set()
    record.abort()
    if not wait(lambda lessor: True, _PATIENCE_SECONDS):
        raise DeviceError("a kernel would not stop")
    if (error := record.take()) and unreported:
        _warn(f"no call saw this error: {error}")


def _warn(message: str) -> None:
    print(f"warpstore: {message}", file=sys.stderr)
