"""Which checks hear of a launch, and the launch that they share."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, TypeVar

from warpstore.checker import failures
from warpstore.checker.findings import Finding
from warpstore.checker.settings import Settings
from warpstore.errors import KernelError
from warpstore.runtime import observer

if TYPE_CHECKING:
    from warpstore.checker.session import Check

_Check = TypeVar("_Check", bound="Check")

# The checks of this process, from the oldest.
local: list[Check] = []
# Each gives the open checks of this process's ancestors, from the outermost.
inherited: list[Callable[[], list[Check]]] = []

_launch_numbers = itertools.count()


def of_thread(checks: Sequence[_Check], thread: int | None) -> list[_Check]:
    """Leave out other threads' checks, if this thread has one. A supervisor is every thread's."""
    if any(each.thread == thread and not each.supervises for each in checks):
        return [each for each in checks if each.thread == thread or each.supervises]
    return list(checks)


def listeners(kernel: str | None = None) -> list[Check]:
    """Return the innermost check that selects a kernel, and then the supervisor if that does."""
    return _selecting(_open_checks(), kernel)


class Router(observer.Observer):
    """Sends each launch to the checks that select it."""

    def intercept(self, request: observer.Request) -> AbstractContextManager[Callable[[], None]]:
        checks = _open_checks()
        if request.is_captured:
            miss(request.kernel.name, ValueError("it is being captured into a CUDA graph"))
        elif chosen := _selecting(checks, request.kernel.name):
            return _launch(request, chosen, _supervisor_among(checks))
        return observer.unchanged(request)


def miss(kernel: str, reason: Exception) -> None:
    """Leave a gap for a launch that goes past the hook."""
    for check in listeners(kernel):
        check.add_gap(_unchecked(kernel, reason))


def _unchecked(kernel: str, error: Exception) -> str:
    return f"a launch of {kernel} could not be checked: {failures.first_line(error)}"


def _open_checks() -> list[Check]:
    outer = [check for offered in inherited for check in offered()]
    return outer + of_thread(local.copy(), threading.get_native_id())


def _supervisor_among(checks: Sequence[Check]) -> Check | None:
    return next((each for each in reversed(checks) if each.supervises), None)


def _selecting(checks: list[Check], kernel: str | None) -> list[Check]:
    if supervisor := _supervisor_among(checks):  # a command's options are the last word
        checks = checks[checks.index(supervisor) :]
    chosen = [each for each in checks if kernel is None or each.options.selects(kernel)]
    return chosen[-1:] + [each for each in chosen[:-1] if each is supervisor]


@contextlib.contextmanager
def _launch(
    request: observer.Request, checks: list[Check], supervisor: Check | None
) -> Iterator[Callable[[], None]]:
    """Run a launch with the first check's settings. The others hear what it does not suppress."""
    # The engine is slow to import, and most programs never check.
    from warpstore.checker import engine

    owner, name, number = checks[0], request.kernel.name, next(_launch_numbers)
    settings = owner.options.settings
    heard: dict[Check, Sequence[Finding]] = {}
    if supervisor:
        request, settings = _as_supervised(request, settings, supervisor)

    def tell(findings: Sequence[Finding], gaps: Sequence[str]) -> None:
        for check in checks:
            heard[check] = [f for f in findings if check is owner or not owner.suppresses(f)]
            check.record(heard[check], gaps)

    deadline = math.inf
    try:
        for check in checks:
            check.tell("began", number, name)
        with engine.checked_launch(request, settings, tell) as start:
            deadline = time.monotonic() + (settings.timeout or math.inf)
            yield start
        _tell_waiting_error(request, checks)
    except BaseException as error:
        if isinstance(error, Exception) and not heard:  # the caller may carry on
            for check in checks:
                check.add_gap(_unchecked(name, error))
        if supervisor:
            _tell_supervisor(supervisor, request, error, is_late=time.monotonic() >= deadline)
        raise
    finally:
        for check in checks:
            check.tell("ended", number)
    for check in reversed(checks):
        check.stop_if_asked(heard.get(check, ()))


def _as_supervised(
    request: observer.Request, settings: Settings, supervisor: Check
) -> tuple[observer.Request, Settings]:
    if supervisor.seed is not None:
        launch = dataclasses.replace(request.launch, seed=supervisor.seed)
        request = request._replace(launch=launch)
    timeout = settings.timeout or supervisor.options.settings.timeout
    return request, settings._replace(timeout=timeout)


def _tell_waiting_error(request: observer.Request, checks: list[Check]) -> None:
    """At once, since this process may end with no other call and no exit hook."""
    runtime = request.kernel.runtime
    if error := failures.waiting_in(runtime):
        for check in checks:
            check.tell("error waiting", runtime.backend.name, failures.first_line(error))


def _tell_supervisor(
    supervisor: Check, request: observer.Request, error: BaseException, *, is_late: bool
) -> None:
    name, on_gpu = request.kernel.name, request.kernel.runtime.backend.name != "cpu"
    if isinstance(error, KeyboardInterrupt) and on_gpu:
        supervisor.tell("stuck")
    elif isinstance(error, KernelError) and is_late and "timed out" in str(error):
        supervisor.tell("say", str(error))
        reason = "the program was stopped when a launch passed the timeout"
        raise supervisor.stop_program(reason, stuck=on_gpu) from error
    elif isinstance(error, KernelError):  # the program may well ignore it, and exit with 0
        supervisor.tell("trapped", name)
    elif isinstance(error, ValueError):  # a refusal, which the program may expect
        supervisor.add_gap(_unchecked(name, error))
    elif isinstance(error, Exception):
        supervisor.tell("cut", _unchecked(name, error))


def _tell_error(device: str, error: Exception, raised: bool) -> None:
    if not (local or inherited):
        return
    if raised:
        failures.mark(error)
        for check in (*_open_checks(), *local.copy()):
            check.tell("error raised", device)
    else:
        for check in listeners():
            check.tell("error lost", device, failures.first_line(error))


def _after_fork() -> None:
    """A child's copies of its parent's checks would report to nobody."""
    observer.installed[:] = [each for each in observer.installed if each not in local]
    local.clear()


observer.error_observers.append(_tell_error)
os.register_at_fork(after_in_child=_after_fork)
