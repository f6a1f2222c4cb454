"""Runs another library's launch exactly once: checked, or else as that library would run it."""

from collections.abc import Callable

from warpstore.checker import routing
from warpstore.errors import KernelError, RaceError
from warpstore.runtime import doorbell, observer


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


def _run(request: observer.Request, natively: Callable[[], None]) -> bool:
    """Run the launch. Return False if the checker failed, and left a gap, before it started."""
    began = False
    native_errors: list[Exception] = []

    def unchanged() -> None:
        try:
            natively()
        except Exception as error:
            native_errors.append(error)  # the program's own error, and not the checker's

    # Not through a queue, which would raise an error that is meant for the next warpstore call.
    try:
        with observer.intercept(request._replace(natively=unchanged)) as start:
            start()
            began = True
    except Exception as error:
        if isinstance(error, KernelError | RaceError):
            raise
    if native_errors:
        raise native_errors[0]
    return began
