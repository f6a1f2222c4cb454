"""Rebuilds the trace of a run from the values that its strong reads recorded.

Every write to a word has a value of its own, so a value names the write that it came from.
Failed spins leave no record, and the generator sees to it that they cannot change the verdict.
"""

from collections import Counter, defaultdict, deque

from oracle.cuda_source import as_recorded
from oracle.events import Access, Arrive, Depart, Fence
from oracle.program import Barrier, Exit, Memory, MemoryFence

KINDS = {"ld": "load", "st": "store", "red": "reduction", "exch": "rmw", "add": "rmw", "cas": "rmw"}


def word_of(step, thread):
    block = thread.block if step.word.space == "shared" else None
    return block, step.word.address + step.stride * thread.index, step.word.size


class Replay:
    def __init__(self, scenario, line_of, seen):
        self.line_of = line_of
        self.saw = {
            (step, thread): int(seen[thread.block, thread.index, slot])
            for slot, step in enumerate(scenario.recorded)
            for thread in step.threads
        }
        self.remaining = defaultdict(deque)
        self.absent = Counter()  # by barrier
        self.produced = set()  # words and values
        for step in scenario.steps:
            for thread in sorted(step.threads):
                self.plan(step, thread)
        self.trace = []
        self.positions = {}  # by word and value
        self.reductions = Counter()  # by word

    def plan(self, step, thread):
        match step:
            case Barrier():
                self.absent[step.name] += 1
                self.remaining[thread].append(Arrive(thread, step.name))
                if step.waits:
                    self.remaining[thread].append(Depart(thread, step.name))
            case MemoryFence():
                self.remaining[thread].append(Fence(thread, step.order, step.scope))
            case Memory() if (
                not step.only_if or self.saw[step.only_if[0], thread] == step.only_if[1]
            ):
                self.remaining[thread].append(step)
                self.produced.add((word_of(step, thread), self.written(step, thread)))
            case Exit():
                pass  # no later step names the thread

    def written(self, step, thread):
        if step.opcode in ("ld", "red") or self.fails(step, thread):
            return None
        if step.opcode == "add":
            return (self.saw[step, thread] + step.value) % 256**step.word.size
        return as_recorded(step.value)

    def fails(self, step, thread):
        may_fail = step.opcode == "cas" and step.until != "locked"
        return may_fail and self.saw[step, thread] != step.expected

    def run(self):
        while any(self.remaining.values()):
            length = len(self.trace)
            for thread, steps in self.remaining.items():
                while steps and self.is_ready(steps[0], thread):
                    self.take(steps.popleft(), thread)
            assert len(self.trace) > length, "no order of events explains the recorded values"
        return self.trace

    def is_ready(self, step, thread):
        if isinstance(step, Depart):
            return self.absent[step.barrier] == 0
        if not isinstance(step, Memory) or not step.is_recorded:
            return True
        saw = self.saw[step, thread]
        source = word_of(step, thread), saw
        # Any other value is the first one, or a mixture that a narrower plain write left.
        has_source = saw != 0 and (step.until is not None or source in self.produced)
        return not has_source or source in self.positions

    def take(self, step, thread):
        if isinstance(step, Arrive):
            self.absent[step.barrier] -= 1
        self.trace.append(self.access(step, thread) if isinstance(step, Memory) else step)

    def access(self, step, thread):
        word = _, address, size = word_of(step, thread)
        saw, written = self.saw.get((step, thread)), self.written(step, thread)
        if step.opcode == "red":
            # They record nothing, so they are used only where any order gives the same verdict.
            saw, written = self.reductions[word], self.reductions[word] + 1
            self.reductions[word] = written
        source = self.positions.get((word, saw))
        if written is not None:
            self.positions[word, written] = len(self.trace)
        kind = "failed-cas" if self.fails(step, thread) else KINDS[step.opcode]
        line, space = self.line_of[step], step.word.space
        return Access(thread, line, kind, space, address, size, step.order, step.scope, source)


def rebuild_trace(scenario, line_of, seen):
    return Replay(scenario, line_of, seen).run()
