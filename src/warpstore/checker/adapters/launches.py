"""Runs another library's launch exactly once: checked, or else as that library would run it."""

import contextlib
import functools
import time
from collections.abc import Callable

from warpstore.checker import routing
from warpstore.errors import KernelError, RaceError
from warpstore.runtime import doorbell, observer
from warpstore.runtime.device import default_name


def is_emulating() -> bool:
    """Say whether other libraries' kernels go to the CPU device: it is the default device."""
    return default_name().strip().lower() == "cpu"


def divert(
    name: str, describe: Callable[[], observer.Request], natively: Callable[[], None]
) -> None:
    """Check a launch if an open check selects it, and otherwise call `natively`.

    Any exception from `describe` becomes a gap, since it reads the library's private state.
    """
    doorbell.answer()
    if routing.recipients(name):
        try:
            request = describe()
        except Exception as error:
            routing.report_unchecked(name, error)
        else:
            if _run(request, natively):
                return
    natively()


def emulate(request: observer.Request) -> None:
    """Run a launch on the CPU device, and check it if an open check selects it."""
    doorbell.answer()
    if not (routing.recipients(request.kernel.name) and _started(request)):
        _emulate_unchanged(request)


def emulate_as_gap(request: observer.Request, reason: str) -> None:
    """Run a launch that cannot be checked on the CPU device, and tell the checks that select it."""
    doorbell.answer()
    if routing.recipients(request.kernel.name):
        routing.report_unchecked(request.kernel.name, ValueError(reason))
    _emulate_unchanged(request)


def _emulate_unchanged(request: observer.Request) -> None:
    """Run a launch unchecked, but with the open checks' seed and timeout."""
    checks, launch = routing.recipients(request.kernel.name), request.launch
    if timeout := next(filter(None, (each.options.settings.timeout for each in checks)), None):
        launch = launch._replace(deadline=time.monotonic() + timeout)
    seeds = (each.seed for each in routing.recipients() if each.seed is not None)
    request.kernel.function.launch(launch._replace(seed=next(seeds, launch.seed)))


def _run(request: observer.Request, natively: Callable[[], None]) -> bool:
    """Run the launch. Return False if the checker failed, and left a gap, before it started."""
    native_errors: list[Exception] = []

    def unchanged() -> None:
        try:
            natively()
        except Exception as error:
            native_errors.append(error)  # the program's own error, and not the checker's

    began = _started(request._replace(natively=unchanged))
    if native_errors:
        raise native_errors[0]
    return began


def _started(request: observer.Request) -> bool:
    """Give the launch to the open checks, and return whether it started."""
    began = False
    # Not through a queue, which would raise an error that is meant for the next warpstore call.
    try:
        unchanged = functools.partial(request.start_unchanged, request.launch)
        with observer.intercept(request) or contextlib.nullcontext(unchanged) as start:
            start()
            began = True
    except Exception as error:
        if isinstance(error, KernelError | RaceError):
            raise
    return began
