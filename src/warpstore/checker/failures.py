"""Kernels that ran to their end and left an error in the device's record, for a call to raise."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import TYPE_CHECKING

from warpstore.errors import KernelError

if TYPE_CHECKING:
    from warpstore.runtime.runtime import Runtime

_MARK = "_came_from_kernel"


def waiting_in(runtime: Runtime) -> Exception | None:
    """Return a device's kernel error that no call has raised, and leave it for the next call."""
    if runtime.is_forked:
        return None
    if unseen := runtime.errors.unseen:
        return unseen[0]
    return runtime.record.peek() if runtime.has_record and runtime.record.has_cause() else None


def collect(*, take: bool) -> list[Exception]:
    """Return every device's such errors. They are left for later calls, unless `take`."""
    opening = sys.modules.get("warpstore.runtime.registry")  # it would bring in NumPy
    errors: list[Exception] = []
    for runtime in filter(waiting_in, list(getattr(opening, "runtimes", ()))):
        with runtime.lock:
            try:
                runtime.collect_errors()
            except KernelError as fatal:
                errors.append(fatal)
            errors += runtime.errors.unseen
            if take:
                _take(runtime)
    return errors


def _take(runtime: Runtime) -> None:
    """Count the errors as raised, also those for a thread that may never call again."""
    if not (unseen := runtime.errors.unseen):
        return
    flush_failures = runtime.errors.flush_failures.copy()
    runtime.errors.disown()
    runtime.errors.add(unseen[0], [threading.current_thread()])
    with contextlib.suppress(Exception):
        runtime.errors.raise_next()
    runtime.errors.flush_failures += flush_failures


def mark(error: Exception) -> None:
    """Note that this is a kernel's, which an error such as CapacityError does not show."""
    vars(error)[_MARK] = True


def came_from_kernel(error: BaseException) -> bool:
    return isinstance(error, KernelError) or _MARK in vars(error)


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
