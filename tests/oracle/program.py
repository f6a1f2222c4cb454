"""The lines of a random program. Each is run by a fixed set of threads."""

from dataclasses import dataclass, field

from oracle.events import Thread

SCENARIO_BYTES = 4096  # of global memory for a scenario, and of shared memory for a block


@dataclass(frozen=True)
class Word:
    space: str
    address: int
    size: int


@dataclass(eq=False)
class Memory:
    threads: frozenset[Thread]
    opcode: str  # "ld", "st", "exch", "add", "cas" or "red"
    word: Word
    order: str = "weak"
    scope: str | None = None
    value: int = 0  # stored or added
    expected: int = 0  # by a compare-and-swap
    stride: int = 0  # times the thread's index is added to the address
    generic: bool = False
    vector: bool = False
    until: str | int | None = None  # spins until it reads "nonzero" or a number, or has "locked"
    only_if: "tuple[Memory, int] | None" = None  # that the thread read this value there

    @property
    def is_recorded(self):
        return self.scope is not None and self.opcode not in ("st", "red")


@dataclass(eq=False)
class MemoryFence:
    threads: frozenset[Thread]
    order: str
    scope: str


@dataclass(eq=False)
class Barrier:
    threads: frozenset[Thread]
    statement: str
    name: object  # the same for all the lines that meet there
    waits: bool = True


@dataclass(eq=False)
class Exit:
    threads: frozenset[Thread]


@dataclass
class Scenario:
    """Has blocks and memory of its own, so that no other scenario orders its threads."""

    blocks: range
    steps: list = field(default_factory=list)
    features: set = field(default_factory=set)

    @property
    def recorded(self):
        return [step for step in self.steps if isinstance(step, Memory) and step.is_recorded]


@dataclass
class Program:
    seed: int
    block_size: int
    scenarios: list[Scenario]

    @property
    def grid_size(self):
        return self.scenarios[-1].blocks.stop

    @property
    def slots(self):
        """How many values a thread may record."""
        return max(1, *(len(scenario.recorded) for scenario in self.scenarios))
