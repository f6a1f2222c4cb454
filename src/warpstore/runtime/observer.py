"""The one place where a tool sees every operation on a device, and can replace a launch."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple

from warpstore.backends.protocol import Event, Launch, Memory, Stream
from warpstore.runtime import doorbell

if TYPE_CHECKING:
    from warpstore.runtime.loaded_kernel import LoadedKernel


class Span(NamedTuple):
    """Memory, under the name by which its user knows it. A container's span has no bytes."""

    address: int
    nbytes: int
    name: str


class Action(enum.Enum):
    ALLOCATE = enum.auto()
    COPY = enum.auto()
    CLEAR = enum.auto()
    LAUNCH = enum.auto()
    RECORD = enum.auto()
    STREAM_WAIT = enum.auto()  # later work on the stream waits for the event
    HOST_WAIT = enum.auto()  # the calling thread has waited for the event


class Operation(NamedTuple):
    """One step of a queue. Of a launch, it has what the kernel's signature allows it to do."""

    action: Action
    device: str
    stream: Stream
    reads: Sequence[Span] = ()
    writes: Sequence[Span] = ()
    event: Event | None = None
    is_internal: bool = False  # a launch of the package's own, which is not intercepted


class Reach(NamedTuple):
    """What is known of the memory that a launch may access, besides its spans."""

    # By a parameter's position, the bytes of the array that it points into.
    views: Mapping[int, Span] = {}
    others: Sequence[Span] = ()  # valid memory that no argument leads to
    is_complete: bool = False  # no further memory is valid


class Request(NamedTuple):
    """A launch that is about to start."""

    kernel: LoadedKernel
    launch: Launch
    spans: Sequence[Span]
    # For another library's kernel: the call with which that library would have launched it.
    natively: Callable[[], None] | None = None
    # Only the kernel's compiler addresses its shared memory, so no user's race can lie there.
    private_shared: bool = False
    is_captured: bool = False  # into a CUDA graph, so it does not run now
    reach: Reach = Reach()

    def start_unchanged(self, launch: Launch) -> None:
        if self.natively:
            self.natively()
        else:
            self.kernel.function.launch(launch)


# Gives the call that starts a kernel. It is entered with the locks of the launch's containers
# held, and left once they are free, so it may wait for the kernel.
Replacement = AbstractContextManager[Callable[[], None]]


class Observer:
    def observe(self, operation: Operation) -> None:
        """Take note of an operation, in the thread that queues it."""

    def note_undefined(self, device: str, memory: Memory, nbytes: int) -> None:
        """Take note that the user has allocated memory whose contents are undefined."""

    def intercept(self, request: Request) -> Replacement | None:
        """Replace a launch, or return None to let it run. The package's own kernels skip this."""
        return None


# The last one gets the operations of every thread.
installed: list[Observer] = []


def observe(operation: Operation) -> None:
    for each in installed[-1:]:
        each.observe(operation)


def note_undefined(device: str, memory: Memory, nbytes: int) -> None:
    for each in installed[-1:]:
        each.note_undefined(device, memory, nbytes)


def intercept(request: Request) -> Replacement | None:
    doorbell.answer()
    return last[0].intercept(request) if (last := installed[-1:]) else None


# Each is called with a device's name, a kernel's error, and whether a call raises it.
error_observers: list[Callable[[str, Exception, bool], None]] = []


def announce_error(device: str, error: Exception, *, raised: bool) -> None:
    """Announce a kernel's error: a call is raising it, or no call ever will."""
    for each in error_observers:
        each(device, error, raised)
