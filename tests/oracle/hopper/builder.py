"""Appends steps to an sm_90a scenario, and hands out its threads, mbarriers and flags."""

from contextlib import contextmanager
from itertools import count

from oracle.events import Thread
from oracle.hopper.program import SCENARIO_BYTES, Loop, Scenario, Span, Step

FLAGS_START = 7680


class Builder:
    def __init__(self, rng, dialect, blocks, base, weakness):
        self.rng, self.dialect, self.base = rng, dialect, base
        self.scenario = Scenario(blocks, [Loop(1)])
        self.weakness = weakness  # None once it has been applied
        self.rounds = None
        self.mbarriers = []  # spans and counts, to initialise before the first step
        self.shared_flags = []  # to zero before the first step
        self.endings = []  # functions that add the waits without which a block may not exit
        self.mbarrier_addresses = count(0, 8)
        self.flag_addresses = iter(range(FLAGS_START, SCENARIO_BYTES, 8))
        self.barrier_numbers = count(1)

    def note(self, feature):
        self.scenario.features.add(feature)

    def chance(self, probability):
        return self.rng.random() < probability

    def choose(self, *choices):
        return self.rng.choice(choices)

    def weakens(self, weakness):
        """Whether this is the place for the scenario's one weakness."""
        if weakness != self.weakness or self.chance(0.3):
            return False
        self.note(f"weakened: {weakness}")
        self.weakness = None
        return True

    def pick(self, threads):
        return self.rng.choice(sorted(threads))

    def in_block(self, block):
        return {Thread(block, index) for index in range(self.dialect.block_size)}

    def in_blocks(self, blocks):
        return set().union(*map(self.in_block, blocks))

    def warps_of(self, threads):
        warps = {(thread.block, thread.index // 32) for thread in threads}
        return {Thread(block, 32 * warp + lane) for block, warp in warps for lane in range(32)}

    def warpgroup(self, block):
        return {Thread(block, index) for index in range(128)}

    def cluster_of(self, block):
        first = block - block % self.dialect.cluster_size
        return range(first, first + self.dialect.cluster_size)

    def peer_of(self, block):
        return block ^ 1

    def mbarrier(self, block, arrivals, *, stages=1):
        """Return the first of a row of new mbarriers."""
        spans = [Span("mbarrier", next(self.mbarrier_addresses), 8, block) for _ in range(stages)]
        self.mbarriers += [(span, arrivals) for span in spans]
        return spans[0]

    def flag(self, block=None):
        """Return a new word in the shared memory of `block`, or else in global memory."""
        if block is None:
            return Span("global", self.base + next(self.flag_addresses), 4)
        self.shared_flags.append(Span("shared", next(self.flag_addresses), 4, block))
        return self.shared_flags[-1]

    def add(self, threads, statement, *events, elected=False):
        if elected:
            self.note("elect.sync")
        if threads:
            step = Step(frozenset(threads), statement, events, self.rounds, elected)
            self.scenario.loops[-1].steps.append(step)

    @contextmanager
    def loop(self, rounds):
        self.scenario.loops.append(Loop(rounds))
        yield
        self.scenario.loops.append(Loop(1))

    @contextmanager
    def only_in(self, rounds):
        self.rounds = rounds
        yield
        self.rounds = None

    @contextmanager
    def prologue(self):
        later, self.scenario.loops = self.scenario.loops, [Loop(1)]
        yield
        self.scenario.loops += later
