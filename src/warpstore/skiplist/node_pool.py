"""The nodes that kernels link. The device side is include/warpstore/skiplist/node_pool.cuh."""

import struct
from typing import NamedTuple

import numpy as np

from warpstore.runtime.buffer import Buffer, address
from warpstore.runtime.queue import Queue

NODE = np.dtype([("key", "u8"), ("value", "u8"), ("links", "u4", 4)])
MARK = 1
_NODES_PER_TOWER, _LINKS_PER_TOWER = 256, 12
_OVERDRAFT = 1024
_LINE_WORDS = 16
_TICKETS, _LINKED, _MARKED, _TOMBSTONES, _TOP, _HEAD, _STACKS = range(
    0, 7 * _LINE_WORDS, _LINE_WORDS
)
# Enough that a crowd's spares come back side by side, and few enough to look through.
_NODES_PER_STACK, _MOST_STACKS = 64, 1024


class Counts(NamedTuple):
    taken: int = 0
    linked: int = 0
    marked: int = 0
    tombstones: int = 0  # in the run


class NodePool:
    """No kernel may be using the list during any call but `view`."""

    def __init__(self, queue: Queue, size: int, nodes_of: "NodePool | None" = None) -> None:
        """It is empty. It changes nothing in `nodes_of` until a kernel uses it."""
        self.size: int = nodes_of.size if nodes_of else size
        self.nodes: Buffer = (
            nodes_of.nodes if nodes_of else queue.empty(1 + size + _OVERDRAFT, NODE)
        )
        links = (len(self.nodes) // _NODES_PER_TOWER + 1) * _LINKS_PER_TOWER
        self.towers: Buffer = nodes_of.towers if nodes_of else queue.empty(links, np.uint32)
        self._stacks = min(1 << (size // _NODES_PER_STACK).bit_length(), _MOST_STACKS)
        self.control = queue.zeros(_STACKS + self._stacks, np.uint64)
        self.limit = 0

    @property
    def nbytes(self) -> int:
        return self.nodes.nbytes + self.towers.nbytes + self.control.nbytes

    def view(self, limit: int | None = None) -> bytes:
        """Return a ws::detail::NodePool, with the present limit unless another is given."""
        addresses = address(self.control), address(self.nodes), address(self.towers)
        return struct.pack(
            "<3Q2I", *addresses, self.limit if limit is None else limit, self._stacks
        )

    def count(self, queue: Queue) -> Counts:
        queue.copy_out(words := np.empty(_TOP, np.uint64), address(self.control))
        tickets, overdrawn = words[:2].tolist()
        if tickets > self.limit:  # those beyond it got no node, and the limit may rise
            queue.write(self.control, np.array([self.limit], np.uint64))
        taken = min(tickets, self.limit) + min(overdrawn, _OVERDRAFT)
        return Counts(taken, *words[_LINKED::_LINE_WORDS].tolist())

    def free_nodes(self, counts: Counts) -> int:
        """After an overdraft there are none, since its nodes lie just past the limit."""
        return 0 if counts.taken > self.limit else self.size - counts.linked

    def set_room(self, counts: Counts, room: int) -> None:
        if counts.taken <= self.limit:
            self.limit = min(max(counts.taken, counts.linked + room), self.size)

    def repair(self, queue: Queue, tombstones: int) -> None:
        """After threads were stopped anywhere: the links are sound, and the rest follows them."""
        taken = self.count(queue).taken
        control, nodes = queue.read(self.control), queue.read(self.nodes, 0, taken + 1)
        links, present = nodes["links"][:, 0].tolist(), np.zeros(taken + 1, bool)
        node = int(control[_HEAD:].view(np.uint32)[0]) >> 1
        while node:
            present[node] = not links[node] & MARK
            node = links[node] >> 1
        nodes["links"][~present, 0] |= MARK
        control[[_LINKED, _MARKED, _TOMBSTONES]] = taken, taken - present.sum(), tombstones
        control[_STACKS:] = 0
        queue.write(self.nodes, nodes)
        queue.write(self.control, control)
