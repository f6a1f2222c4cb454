"""Another library's launch runs exactly once: checked, or else as that library would run it."""

import contextlib
from collections.abc import Callable

from warpstore.checker import routing
from warpstore.errors import KernelError, RaceError
from warpstore.runtime import doorbell, observer


def divert(
    name: str, describe: Callable[[], observer.Request], natively: Callable[[], None]
) -> None:
    """Whatever `describe` raises is a gap, since it reads what its library keeps private."""
    doorbell.answer()
    if routing.listeners(name):
        try:
            request = describe()
        except Exception as error:
            routing.miss(name, error)
        else:
            if _run(request, natively):
                return
    natively()


def _run(request: observer.Request, natively: Callable[[], None]) -> bool:
    """False if the checker failed before the kernel began. Its failures are gaps already."""
    began = False
    refusals: list[Exception] = []

    def unchanged() -> None:
        try:
            natively()
        except Exception as refusal:
            refusals.append(refusal)  # it is for the program, and no failure of the check

    # Not by a queue, which would take an error that is waiting for a warpstore call.
    try:
        with contextlib.ExitStack() as afterwards:
            afterwards.enter_context(observer.intercept(request._replace(natively=unchanged)))()
            began = True
    except Exception as error:
        if isinstance(error, KernelError | RaceError):
            raise
    if refusals:
        raise refusals[0]
    return began
