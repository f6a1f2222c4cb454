"""Errors of kernels that have finished, which no call has raised yet."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import TYPE_CHECKING

from warpstore.errors import KernelError, UnsupportedInstructionError

if TYPE_CHECKING:
    from warpstore.runtime.caller import Caller, Failure
    from warpstore.runtime.runtime import Runtime

_MARK = "_came_from_kernel"


def open_runtimes() -> list[Runtime]:
    registry = sys.modules.get("warpstore.runtime.registry")  # importing it would load NumPy
    return [each for each in getattr(registry, "runtimes", ()) if not each.is_forked]


def poll(runtime: Runtime) -> list[Exception]:
    """Queue the errors of finished launches. Return the GPU's fatal error, if it is new."""
    was_raised = runtime.has_raised_fatal_error
    try:
        runtime.reap()
    except KernelError as fatal:
        runtime.errors.poll()
        return [] if was_raised else [fatal]
    return []


def unraised() -> list[Exception]:
    """Return the unraised errors of all threads on all devices, and leave them for later calls."""
    return [error for each in open_runtimes() for error in (*poll(each), *each.errors.unseen)]


def unraised_by(callers: Collection[Caller], *, consume: bool) -> list[Exception]:
    """Return the unraised errors that are owed to this thread or to one of `callers`.

    With `consume` they count as raised by this thread. Other threads' errors are left alone.
    """
    errors: list[Exception] = []
    for runtime in open_runtimes():
        errors += poll(runtime)
        failures = _pending(runtime, callers)
        errors += (each.error for each in failures)
        if failures and consume:
            try:
                runtime.errors.raise_errors([each.record for each in failures])
            except Exception as error:
                errors.insert(0, error)  # a copy of the first, with the others as notes
    return errors


def mark(error: Exception) -> None:
    """Mark an error as a kernel's, which a type such as CapacityError does not show."""
    vars(error)[_MARK] = True


def came_from_kernel(error: BaseException) -> bool:
    """Return whether a kernel failed. One that the device cannot run has not."""
    if isinstance(error, UnsupportedInstructionError):
        return False
    return isinstance(error, KernelError) or _MARK in vars(error)


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def _pending(runtime: Runtime, callers: Collection[Caller]) -> list[Failure]:
    state = runtime.errors
    with state.lock:
        owed = {each.error: each for c in (state.local.caller, *callers) for each in c.pending}
        return [owed[error] for error in state.unseen if error in owed]
