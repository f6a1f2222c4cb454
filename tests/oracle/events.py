"""The events of a trace.

In a trace each thread's events are in program order, a read comes after the write that it saw, and
all that a barrier or a phase waits for comes before its departures.
"""

from dataclasses import dataclass
from typing import NamedTuple


class Thread(NamedTuple):
    block: int
    index: int


@dataclass(frozen=True)
class Access:
    """An access, or the issue of an asynchronous one.

    The space "mbarrier" holds an initialisation as a store, and any other use as a load.
    """

    thread: Thread
    line: int
    kind: str  # "load", "store", "rmw", "reduction" or "failed-cas"
    space: str
    address: int
    size: int
    order: str = "weak"  # or "nc", "volatile", "relaxed", "acquire", "release", "acq_rel"
    scope: str | None = None  # None if weak or nc; "sys" if volatile
    source: int | None = None  # the position of the write that it read
    owner: int | None = None  # of the shared memory, if that may be another block
    engine: str | None = None  # "cp.async", "st.async", "bulk" or "wgmma"
    signals: "Phase | None" = None  # as it completes, in place of joining a group
    collective: object = None  # names an instruction whose threads divide its bytes in any way

    @property
    def memory(self):
        if self.space == "global":
            return self.space, None
        return self.space, self.thread.block if self.owner is None else self.owner

    @property
    def word(self):
        return self.memory, self.address, self.size

    @property
    def uses_async_proxy(self):
        return self.engine in ("bulk", "wgmma")


@dataclass(frozen=True)
class Fence:
    thread: Thread
    order: str  # "acquire", "release", "acq_rel" or "sc"
    scope: str
    only: str | None = None  # the one space that it orders


@dataclass(frozen=True)
class ProxyFence:
    thread: Thread
    only: str | None = None


@dataclass(frozen=True)
class Arrive:
    """Half of a barrier or __syncwarp. `bar.arrive` has no other half."""

    thread: Thread
    barrier: object  # names one use of a barrier


@dataclass(frozen=True)
class Depart:
    thread: Thread
    barrier: object


class Phase(NamedTuple):
    """One phase of an mbarrier or of a cluster's barrier."""

    barrier: object
    number: int


@dataclass(frozen=True)
class PhaseArrive:
    thread: Thread
    phase: Phase
    order: str = "release"  # or "relaxed"
    scope: str = "cta"


@dataclass(frozen=True)
class PhaseWait:
    """A wait that saw the phase complete."""

    thread: Thread
    phase: Phase
    order: str = "acquire"  # or "relaxed"
    scope: str = "cta"


@dataclass(frozen=True)
class CopiesArrive:
    """`cp.async.mbarrier.arrive`."""

    thread: Thread
    phase: Phase
    noinc: bool


@dataclass(frozen=True)
class Commit:
    thread: Thread
    engine: str


@dataclass(frozen=True)
class GroupWait:
    thread: Thread
    engine: str
    newest: int = 0  # groups that may still be pending
    only_reads: bool = False
