"""The one place where a tool can run something else in place of a launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

from warpstore.backends.protocol import Launch
from warpstore.runtime import doorbell

if TYPE_CHECKING:
    from warpstore.runtime.kernel import Kernel


class Span(NamedTuple):
    """Memory that a kernel may be given, under the name by which its user knows it."""

    address: int
    nbytes: int
    name: str


class Request(NamedTuple):
    kernel: Kernel
    launch: Launch
    spans: Sequence[Span]
    # For another library's kernel: the call with which that library would have launched it.
    natively: Callable[[], None] | None = None
    # Only the kernel's compiler addresses its shared memory, so no user's race can lie there.
    private_shared: bool = False

    def start_unchanged(self, launch: Launch) -> None:
        if self.natively:
            self.natively()
        else:
            self.kernel._function.launch(launch)


# It is entered under the runtime's lock and gives the call that starts the kernel. It is left once
# the lock is free, so it may wait for the kernel.
Hook = Callable[[Request], AbstractContextManager[Callable[[], None]]]

# The last one gets the launches of every thread.
installed: list[Hook] = []


def unhooked(request: Request) -> AbstractContextManager[Callable[[], None]]:
    return nullcontext(functools.partial(request.start_unchanged, request.launch))


def intercept(request: Request) -> AbstractContextManager[Callable[[], None]]:
    doorbell.answer()
    return (installed[-1:] or [unhooked])[0](request)


# Each is called with a device's name, a kernel's error, and whether a call raises it.
error_observers: list[Callable[[str, Exception, bool], None]] = []


def tell_error(device: str, error: Exception, *, raised: bool) -> None:
    """Announce an error from the error record: a call is raising it, or no call ever will."""
    for observer in error_observers:
        observer(device, error, raised)
