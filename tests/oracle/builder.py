"""Appends steps to a scenario, and hands out its threads, words and values."""

from itertools import count

from oracle.events import Thread
from oracle.program import SCENARIO_BYTES, Barrier, Exit, Memory, MemoryFence, Scenario, Word

SYNC_WORDS_START = 3072


def blocks_of(threads):
    return sorted({thread.block for thread in threads})


def warp_of(thread):
    return thread.block, thread.index // 32


class Builder:
    def __init__(self, rng, blocks, block_size, base, vocabulary):
        self.rng = rng
        self.scenario = Scenario(blocks)
        self.block_size = block_size
        self.bases = {"global": base, "shared": 0}
        self.vocabulary = vocabulary  # "barriers", "relaxed" (atomics too) or "everything"
        self.alive = {Thread(block, index) for block in blocks for index in range(block_size)}
        self.spoken_for = set()  # threads that have steps to come, and may not exit
        # A scenario with fence.sc has no other acquire or release. Those would force an order
        # on the fences that the reference follows only through barriers.
        self.sequential = rng.random() < 0.35
        self.tags = count(1)
        self.sync_addresses = iter(range(SYNC_WORDS_START, SCENARIO_BYTES, 4))
        self.barrier_numbers = list(range(15, 0, -1))

    def note(self, feature):
        self.scenario.features.add(feature)

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, threads):
        return self.rng.choice(sorted(threads))

    def in_block(self, block):
        return {thread for thread in self.alive if thread.block == block}

    def in_warps(self, warps):
        return {thread for thread in self.alive if warp_of(thread) in warps}

    def fresh_value(self, size):
        return int.from_bytes(bytes([next(self.tags)]) * size)

    def sync_word(self, threads):
        space = "shared" if len(blocks_of(threads)) == 1 and self.chance(0.5) else "global"
        return Word(space, self.bases[space] + next(self.sync_addresses), 4)

    def scope_for(self, threads):
        if len(blocks_of(threads)) == 1 and self.chance(0.6):
            return "gpu" if self.sequential and len(self.scenario.blocks) > 1 else "cta"
        return self.rng.choice(["gpu", "gpu", "sys"])

    def add(self, step):
        assert step.threads <= self.alive
        self.scenario.steps.append(step)
        return step

    def memory(self, threads, opcode, word, order="weak", scope=None, **details):
        if opcode != "ld" and "value" not in details:
            details["value"] = self.fresh_value(word.size)
        scope = "sys" if order == "volatile" else scope
        generic = self.chance(0.3)
        vector = order == "weak" and word.size > 1 and (word.size == 16 or self.chance(0.3))
        for feature in (opcode, order, f"{word.size} bytes", word.space + " generic" * generic):
            self.note(feature)
        step = Memory(frozenset(threads), opcode, word, order, scope, **details)
        step.generic, step.vector = generic, vector
        return self.add(step)

    def fence(self, threads, scope, order=None):
        order = order or ("sc" if self.sequential else "acq_rel")
        self.note(f"fence.{order}")
        self.note(f"fence at {scope}")
        self.add(MemoryFence(frozenset(threads), order, scope))

    def barrier(self, threads, statement, name=None, waits=True):
        self.add(Barrier(frozenset(threads), statement, name or object(), waits))

    def syncthreads(self, block):
        self.note("__syncthreads")
        self.barrier(self.in_block(block), "__syncthreads();")

    def exit(self, threads):
        self.note("exit")
        self.add(Exit(frozenset(threads)))
        self.alive -= threads

    def finish(self):
        """Shared memory starts with any value, so words that strong reads see are zeroed first."""
        words = {
            (block, step.word): None
            for step in self.scenario.recorded
            for block in blocks_of(step.threads)
            if step.word.space == "shared"
        }
        zeroing = [
            Memory(frozenset({Thread(block, 0)}), "st", word, vector=word.size == 16)
            for block, word in words
        ]
        for block in sorted({block for block, _ in words}):
            everyone = frozenset(Thread(block, index) for index in range(self.block_size))
            zeroing.append(Barrier(everyone, "__syncthreads();", object()))
        self.scenario.steps[:0] = zeroing
        return self.scenario
