"""Routes each launch to the open checks that select it, and reports its outcome to them."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from warpstore.checker import failures, proven_launches, repeats
from warpstore.checker.findings import Finding
from warpstore.checker.memory import shadows
from warpstore.checker.settings import Settings
from warpstore.errors import KernelError, UnsupportedInstructionError
from warpstore.runtime import observer

if TYPE_CHECKING:
    from warpstore.backends.protocol import Memory
    from warpstore.checker.session import Check
    from warpstore.runtime.runtime import Runtime

_Check = TypeVar("_Check", bound="Check")

# The checks of this process, from the oldest.
local: list[Check] = []
# Each returns the open checks of this process's ancestors, from the outermost.
inherited: list[Callable[[], list[Check]]] = []

_launch_numbers = itertools.count()


def of_thread(checks: Sequence[_Check], thread: int | None) -> list[_Check]:
    """Drop other threads' checks if this thread has its own. A supervisor covers every thread."""
    if any(each.thread == thread and not each.supervises for each in checks):
        return [each for each in checks if each.thread == thread or each.supervises]
    return list(checks)


def recipients(kernel: str | None = None) -> list[Check]:
    """Return the innermost check that selects a kernel, and then the supervisor if that does."""
    return _selecting(_open_checks(), kernel)


class Router(observer.Observer):
    """Sends each launch to the checks that select it."""

    def observe(self, operation: observer.Operation) -> None:
        if operation.action is observer.Action.ALLOCATE:
            repeats.allocations.add(*operation.writes)
        if not (operation.writes or operation.is_internal) or not shadows.is_watching():
            return
        if operation.is_internal:
            shadows.forget()
        elif operation.action in (observer.Action.COPY, observer.Action.CLEAR):
            for span in operation.writes:
                shadows.note_copy(operation.device, span)

    def note_undefined(self, device: str, memory: Memory, nbytes: int) -> None:
        shadows.watch(device, memory, nbytes)

    def intercept(self, request: observer.Request) -> observer.Replacement | None:
        checks = _open_checks()
        if request.is_captured:
            report_unchecked(
                request.kernel.name, ValueError("it is being captured into a CUDA graph")
            )
        elif chosen := _selecting(checks, request.kernel.name):
            owner, supervisor = chosen[0], _supervisor_among(checks)
            # Only a plain check of this process needs no word of how a proven launch ends.
            if (
                supervisor
                or owner not in local
                or not proven_launches.includes(request, owner.options.settings)
            ):
                return _launch(request, chosen, supervisor)
            owner.note_caller(request.kernel.runtime.errors.local.caller)
            owner.record((), ())
            return None
        shadows.forget()
        return None


def report_unchecked(kernel: str, reason: Exception) -> None:
    """Add a gap for a launch that runs without the checker."""
    for check in recipients(kernel):
        check.add_gap(_unchecked(kernel, reason))


def _unchecked(kernel: str, error: Exception) -> str:
    return f"a launch of {kernel} could not be checked: {failures.first_line(error)}"


def _inherited_checks() -> list[Check]:
    return [check for source in inherited for check in source()]


def _open_checks() -> list[Check]:
    own = local.copy()
    if len(own) > 1:
        own = of_thread(own, threading.get_native_id())
    return _inherited_checks() + own if inherited else own


def _supervisor_among(checks: Sequence[Check]) -> Check | None:
    for each in reversed(checks):
        if each.supervises:
            return each
    return None


def _selecting(checks: list[Check], kernel: str | None) -> list[Check]:
    if supervisor := _supervisor_among(checks):  # its options override those of outer checks
        checks = checks[checks.index(supervisor) :]
    chosen = [each for each in checks if kernel is None or each.options.selects(kernel)]
    return [chosen[-1], chosen[0]] if chosen[1:] and chosen[0] is supervisor else chosen[-1:]


@contextlib.contextmanager
def _launch(
    request: observer.Request, checks: list[Check], supervisor: Check | None
) -> Iterator[Callable[[], None]]:
    """Run a launch with the first check's settings. The others get what it does not suppress."""
    # The engine is slow to import, and most programs never check.
    from warpstore.checker import engine

    owner, name, number = checks[0], request.kernel.name, next(_launch_numbers)
    settings, runtime = owner.options.settings, request.kernel.runtime
    recorded: dict[Check, Sequence[Finding]] = {}
    if supervisor:
        request, settings = _as_supervised(request, settings, supervisor)

    def on_result(findings: Sequence[Finding], gaps: Sequence[str]) -> None:
        for check in checks:
            recorded[check] = [f for f in findings if check is owner or not owner.suppresses(f)]
            check.record(recorded[check], gaps)

    deadline = math.inf
    try:
        for check in checks:
            check.note_caller(runtime.errors.local.caller)
            check.send_event("began", number, name)
        suppress = tuple(each for check in checks for each in check.options.suppress)
        with engine.checked_launch(request, settings, on_result, owner.repeats, suppress) as start:
            deadline = time.monotonic() + (settings.timeout or math.inf)
            yield start
        _forward_unraised_errors(runtime, checks)
    except BaseException as error:
        if isinstance(error, Exception) and not recorded:  # the caller may carry on
            for check in checks:
                check.add_gap(_unchecked(name, error))
        if supervisor:
            _notify_supervisor(supervisor, request, error, is_late=time.monotonic() >= deadline)
        raise
    finally:
        for check in checks:
            check.send_event("ended", number)
    for check in reversed(checks):
        check.stop_if_asked(recorded.get(check, ()))


def _as_supervised(
    request: observer.Request, settings: Settings, supervisor: Check
) -> tuple[observer.Request, Settings]:
    if supervisor.seed is not None:
        launch = request.launch._replace(seed=supervisor.seed)
        request = request._replace(launch=launch)
    timeout = settings.timeout or supervisor.options.settings.timeout
    return request, settings._replace(timeout=timeout)


def _forward_unraised_errors(runtime: Runtime, checks: list[Check]) -> None:
    """Report them after each launch, since this process may end without running an exit hook."""
    if remote := [each for each in checks if each not in local]:
        for fatal in failures.poll(runtime):
            for check in remote:
                check.send_event("error lost", failures.first_line(fatal))
        if runtime.errors.unseen:
            _send_unraised_errors(runtime, remote)


def _send_unraised_errors(runtime: Runtime, checks: list[Check]) -> None:
    """Send all of a device's unraised errors. The list replaces the one sent before."""
    with runtime.errors.lock:  # or an older list could overtake another thread's newer one
        messages = [failures.first_line(each) for each in runtime.errors.unseen]
        for check in checks:
            check.send_event("errors unraised", runtime.backend.name, messages)


def _notify_supervisor(
    supervisor: Check, request: observer.Request, error: BaseException, *, is_late: bool
) -> None:
    name, on_gpu = request.kernel.name, request.kernel.runtime.backend.name != "cpu"
    if isinstance(error, KeyboardInterrupt) and on_gpu:
        supervisor.send_event("stuck")
    elif isinstance(error, UnsupportedInstructionError):
        supervisor.send_event("unsupported")
    elif isinstance(error, KernelError) and is_late and "timed out" in str(error):
        supervisor.send_event("say", str(error))
        reason = "the program was stopped when a launch passed the timeout"
        raise supervisor.stop_program(reason, stuck=on_gpu) from error
    elif isinstance(error, KernelError):  # the program may well ignore it, and exit with 0
        supervisor.send_event("trapped", name)
    elif isinstance(error, ValueError):  # a rejected launch, which the program may expect
        supervisor.add_gap(_unchecked(name, error))
    elif isinstance(error, Exception):
        supervisor.send_event("cut", _unchecked(name, error))


def _on_kernel_error(device: str, error: Exception, raised: bool) -> None:
    if not (local or inherited):
        return
    if raised:
        failures.mark(error)
        for runtime in failures.open_runtimes():
            if runtime.backend.name == device:
                _send_unraised_errors(runtime, _inherited_checks())
    else:
        for check in recipients():
            check.send_event("error lost", failures.first_line(error))


def _after_fork() -> None:
    """Drop the child's copies of its parent's checks, whose reports nobody would read."""
    observer.installed[:] = [each for each in observer.installed if each not in local]
    local.clear()
    shadows.forget()


observer.error_observers.append(_on_kernel_error)
os.register_at_fork(after_in_child=_after_fork)
