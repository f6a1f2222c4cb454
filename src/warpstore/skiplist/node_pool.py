"""The nodes that kernels link. The device side is include/warpstore/skiplist/node_pool.cuh."""

import struct
from typing import NamedTuple

import numpy as np

from warpstore.runtime.buffer import Buffer, address
from warpstore.runtime.queue import Queue

NODE = np.dtype([("key", "u8"), ("value", "u8"), ("links", "u4", 4)])
MARK = 1
_NODES_PER_TOWER, _LINKS_PER_TOWER = 256, 12
_RESERVE = 1024
_LINE_WORDS = 16
_TICKETS, _LINKED, _MARKED, _TOMBSTONES, _TOP, _HEAD, _FREE_LISTS = range(
    0, 7 * _LINE_WORDS, _LINE_WORDS
)
# Enough free lists that many threads can return nodes at once, and few enough to search.
_NODES_PER_FREE_LIST, _MOST_FREE_LISTS = 64, 1024


class Counts(NamedTuple):
    """What has happened since the last compaction."""

    taken: int = 0  # nodes, with those that are on a free list again
    linked: int = 0
    marked: int = 0  # linked, and then erased
    tombstones: int = 0  # in the run


class NodePool:
    """Kernels may take `limit` of its `size` nodes. None may run during `count` or `repair`."""

    def __init__(self, queue: Queue, size: int, nodes_of: "NodePool | None" = None) -> None:
        """Make an empty pool. It may reuse `nodes_of`, which is intact until a key is added."""
        self.size: int = nodes_of.size if nodes_of else size
        self.nodes: Buffer = nodes_of.nodes if nodes_of else queue.empty(1 + size + _RESERVE, NODE)
        links = (len(self.nodes) // _NODES_PER_TOWER + 1) * _LINKS_PER_TOWER
        self.towers: Buffer = nodes_of.towers if nodes_of else queue.empty(links, np.uint32)
        self._free_lists = min(1 << (size // _NODES_PER_FREE_LIST).bit_length(), _MOST_FREE_LISTS)
        self.control = queue.zeros(_FREE_LISTS + self._free_lists, np.uint64)
        self.limit = 0

    @property
    def nbytes(self) -> int:
        return self.nodes.nbytes + self.towers.nbytes + self.control.nbytes

    def view(self, limit: int | None = None) -> bytes:
        """Return a ws::detail::NodePool, with the present limit unless another is given."""
        addresses = address(self.control), address(self.nodes), address(self.towers)
        return struct.pack(
            "<3Q2I", *addresses, self.limit if limit is None else limit, self._free_lists
        )

    def count(self, queue: Queue) -> Counts:
        """Read the counts from the device."""
        queue.copy_out(words := np.empty(_TOP, np.uint64), address(self.control))
        tickets, from_reserve = words[:2].tolist()
        if tickets > self.limit:  # those beyond it got no node, and the limit may rise
            queue.write(self.control, np.array([self.limit], np.uint64))
        taken = min(tickets, self.limit) + min(from_reserve, _RESERVE)
        return Counts(taken, *words[_LINKED::_LINE_WORDS].tolist())

    def free_nodes(self, counts: Counts) -> int:
        """Return how many are not linked, or none once the reserve past the limit is in use."""
        return 0 if counts.taken > self.limit else self.size - counts.linked

    def set_room(self, counts: Counts, room: int) -> None:
        """Set the limit so that kernels can link `room` more nodes, as far as there are any."""
        if counts.taken <= self.limit:
            self.limit = min(max(counts.taken, counts.linked + room), self.size)

    def repair(self, queue: Queue, tombstones: int) -> None:
        """Rebuild the counts and marks from the links, which stay valid wherever threads stop."""
        taken = self.count(queue).taken
        control, nodes = queue.read(self.control), queue.read(self.nodes, 0, taken + 1)
        links, present = nodes["links"][:, 0].tolist(), np.zeros(taken + 1, bool)
        node = int(control[_HEAD:].view(np.uint32)[0]) >> 1
        while node:
            present[node] = not links[node] & MARK
            node = links[node] >> 1
        nodes["links"][~present, 0] |= MARK
        control[[_LINKED, _MARKED, _TOMBSTONES]] = taken, taken - present.sum(), tombstones
        control[_FREE_LISTS:] = 0
        queue.write(self.nodes, nodes)
        queue.write(self.control, control)
