"""The lines of a random sm_90a program, and its trace.

A step waits only for steps above it, or for earlier rounds of its loop, and no verdict depends on
the schedule. So the steps in their order are a trace of every run.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from oracle.events import Access, Thread

SCENARIO_BYTES = 8192  # of global memory for a scenario, and of shared memory for a block
ROW_BYTES = 256  # of global memory as a tensor
BOXES = [(128, 8), (64, 4)]  # the bytes and rows of each tensor map


class Moment(NamedTuple):
    """One thread's run of one step."""

    thread: Thread
    round: int
    line: int


@dataclass(frozen=True)
class Number:
    """An expression of the thread's index and the loop's round."""

    text: str
    at: Callable[[Moment], int]

    def __str__(self):
        return self.text

    def combine(self, symbol, function, other):
        return Number(
            f"({self} {symbol} {other})", lambda now: function(self.at(now), value(other, now))
        )

    def __add__(self, other):
        return self.combine("+", operator.add, other)

    def __sub__(self, other):
        return self.combine("-", operator.sub, other)

    def __mul__(self, other):
        return self.combine("*", operator.mul, other)

    def __floordiv__(self, other):
        return self.combine("/", operator.floordiv, other)

    def __mod__(self, other):
        return self.combine("%", operator.mod, other)

    __radd__ = __add__


INDEX = Number("t", lambda now: now.thread.index)
ROUND = Number("i", lambda now: now.round)


def value(number, now):
    return number.at(now) if isinstance(number, Number) else number


@dataclass(frozen=True)
class Span:
    space: str  # "global", "shared", "mbarrier", or "given", which nothing writes
    address: Number | int
    size: int
    owner: int | None = None  # the block, if it is in shared memory

    def access(self, now, kind, **details):
        address = value(self.address, now)
        return Access(
            now.thread, now.line, kind, self.space, address, self.size, owner=self.owner, **details
        )

    def rows(self, count, size, pitch):
        return [replace(self, address=self.address + n * pitch, size=size) for n in range(count)]


@dataclass(eq=False)
class Step:
    threads: frozenset[Thread]
    statement: str
    # Each gives one event of a thread. All threads have the first before any has the second.
    events: tuple[Callable[[Moment], object], ...]
    rounds: range | None = None  # if not all of its loop's
    elected: bool = False  # one lane of each warp runs it, and no verdict depends on which

    @property
    def running(self):
        return sorted(each for each in self.threads if not self.elected or each.index % 32 == 0)


@dataclass
class Loop:
    count: int
    steps: list[Step] = field(default_factory=list)


@dataclass
class Scenario:
    """Has blocks and memory of its own, so that no other scenario orders its threads."""

    blocks: range
    loops: list[Loop] = field(default_factory=list)
    features: set = field(default_factory=set)

    @property
    def steps(self):
        return [step for loop in self.loops for step in loop.steps]

    def trace(self, line_of):
        events = [
            event(Moment(thread, number, line_of[step]))
            for loop in self.loops
            for number in range(loop.count)
            for step in loop.steps
            if step.rounds is None or number in step.rounds
            for event in step.events
            for thread in step.running
        ]
        latest = {}  # the strong write to each flag
        for at, event in enumerate(events):
            if isinstance(event, Access) and event.scope and not event.engine:
                events[at] = replace(event, source=latest.get((event.memory, event.address)))
                if event.kind != "load":
                    latest[event.memory, event.address] = at
        return events


@dataclass(frozen=True)
class Dialect:
    """What all scenarios of a program may use. The checker has a path for each such kernel."""

    block_size: int
    cluster_size: int
    has_phases: bool  # named barriers, bulk copies and wgmma
    has_mbarriers: bool
    has_flags: bool
    copy_sizes: tuple[int, ...]  # of cp.async
    filling: str  # of a pipeline's stages within one block: "bulk", "cp.async" or "stores"


@dataclass
class Program:
    dialect: Dialect
    scenarios: list[Scenario]

    @property
    def grid_size(self):
        return self.scenarios[-1].blocks.stop
