"""Kernels that ran to their end and left an error in the device's record, for a call to raise."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from warpstore.errors import KernelError

if TYPE_CHECKING:
    from warpstore.runtime.runtime import Runtime

_MARK = "_came_from_kernel"


def waiting_in(runtime: Runtime) -> Exception | None:
    """Return a device's kernel error that no call has raised, and leave it for the next call."""
    if runtime.is_forked:
        return None
    runtime.errors.poll()
    return next(iter(runtime.errors.unseen), None)


def collect(*, take: bool) -> list[Exception]:
    """Return every device's such errors. They are left for later calls, unless `take`."""
    opening = sys.modules.get("warpstore.runtime.registry")  # it would bring in NumPy
    errors: list[Exception] = []
    for runtime in filter(waiting_in, list(getattr(opening, "runtimes", ()))):
        errors += runtime.errors.unseen
        if take:
            runtime.errors.take_unseen()
    return errors


def mark(error: Exception) -> None:
    """Note that this is a kernel's, which an error such as CapacityError does not show."""
    vars(error)[_MARK] = True


def came_from_kernel(error: BaseException) -> bool:
    return isinstance(error, KernelError) or _MARK in vars(error)


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
