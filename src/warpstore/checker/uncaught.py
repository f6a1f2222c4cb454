"""Observes warpstore errors that end a thread or a process, whose exit status may be ignored."""

import atexit
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from warpstore.checker import failures
from warpstore.errors import CompileError, Error, RaceError, UnsupportedInstructionError


def observe(callback: Callable[[str, str], None]) -> None:
    """From now on, call `callback` with the kind and the message of each such error."""

    def notify(error: BaseException | None) -> None:
        if error is not None and (kind := _kind_of(error)):
            callback(kind, failures.first_line(error))

    def chained(hook: Callable[[Any], object]) -> Callable[[Any], None]:
        def on_error(arguments: Any) -> None:
            notify(arguments.exc_value)
            hook(arguments)

        return on_error

    print_exc = traceback.print_exc

    def print_and_notify(*arguments: Any, **options: Any) -> None:
        # A multiprocessing worker has no exception hook, but prints its error with this call.
        caller = sys._getframe(1)  # noqa: SLF001
        if caller.f_globals.get("__name__") == "multiprocessing.process":
            notify(sys.exception())
        print_exc(*arguments, **options)

    traceback.print_exc = print_and_notify
    threading.excepthook = chained(threading.excepthook)
    sys.unraisablehook = chained(sys.unraisablehook)  # exit hooks and finalizers
    # Not sys.excepthook, which many libraries replace.
    atexit.register(lambda: notify(getattr(sys, "last_value", None)))


def _kind_of(error: BaseException) -> str | None:
    if failures.came_from_kernel(error):
        return "kernel"
    if isinstance(error, RaceError):
        return "race"
    if isinstance(error, UnsupportedInstructionError):
        return "unsupported"
    if isinstance(error, CompileError):
        return "compile"
    return "other" if isinstance(error, Error) else None
