"""Proofs, from the shape of a launch, that no two of its threads can meet at some sites.

One is for all the accesses to an allocation, or all those to shared memory between two barriers.
It works out each thread's addresses, and fails if any of them is not known.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from warpstore.backends.protocol import Dim3, Launch
from warpstore.checker.analysis.formulas import Formula, Formulas, Grid, Ints, Unknown
from warpstore.checker.analysis.plan import Apart, Plan
from warpstore.checker.analysis.program import EVERY_PHASE, Program
from warpstore.checker.analysis.provenance import ANYWHERE, SHARED, Root

_FARTHEST = 1 << 48  # so that no sum of offsets overflows
_MOST_REMEMBERED = 256
_MOST_SHAPES = 4  # each keeps a value for every thread and register
_MOST_CELLS = 1 << 22


class _Touch(NamedTuple):
    """What one site touches in one block."""

    threads: Ints
    starts: Ints
    nbytes: int
    writes: bool


class _Reach(NamedTuple):
    """The bytes that sites of one allocation may touch, counted from a pointer argument."""

    allocation: int
    pointer: tuple[int, int]
    start: int
    end: int

    def meets(self, launch: Launch, addresses: range) -> bool:
        position, at = self.pointer
        base = int.from_bytes(launch.parameters[position][at : at + 8], "little")
        return base + self.start < addresses.stop and addresses.start < base + self.end


class Proofs:
    def __init__(self, plan: Plan, pointers: Mapping[Root, int], granularity: int) -> None:
        """`plan` checks every site that can meet another, whatever the launch."""
        self._plan, self._pointers = plan, pointers
        self._allocations = {each: self._sites_in(each) for each in plan.reached if each >= 0}
        self._new_block = partial(_Block, plan.program, granularity)
        self._block = lru_cache(_MOST_SHAPES)(self._new_block)
        self._shared: dict[tuple[Dim3, int], Apart] = {}
        self._launches: dict[object, tuple[Apart, list[_Reach]]] = {}
        # The parameters that any proof has read: their positions, offsets and sizes.
        self._consulted: dict[tuple[int, int, int], None] = {}

    def apart(self, launch: Launch, addresses: Sequence[range]) -> Apart:
        """`addresses` are those of each allocation. Two may be views, side by side in one array."""
        if (known := self._launches.get(self._key(launch))) is None:
            if len(self._launches) >= _MOST_REMEMBERED:
                self._launches.clear()
                self._shared.clear()
            known = self._prove(launch)
            self._launches[self._key(launch)] = known
        found, reaches = known
        mingled = {
            each
            for reach in reaches
            for other in self._allocations
            if other != reach.allocation and reach.meets(launch, addresses[other])
            for each in (reach.allocation, other)
        }
        return frozenset(each for each in found if each[1] not in mingled) if mingled else found

    def _prove(self, launch: Launch) -> tuple[Apart, list[_Reach]]:
        """A site after which a thread may exit stays checked, which tells of a barrier missed."""

        def read(position: int, offset: int, nbytes: int) -> bytes:
            self._consulted[position, offset, nbytes] = None
            return launch.parameters[position][offset : offset + nbytes]

        block, grid = self._block(launch.block), Grid(launch.grid, self._pointers, read)
        formulas = Formulas(self._plan.program, launch.block, grid)
        if (shape := (launch.block, launch.shared)) not in self._shared:
            self._shared[shape] = self._in_shared(block, launch.shared)
        in_allocations = self._in_allocations(block, formulas, launch.grid)
        found = frozenset(
            (number, target)
            for number, target in self._shared[shape] | in_allocations
            if target in self._plan.checked.get(number, ())
            and number not in self._plan.program.straggling
        )
        may_mingle = in_allocations and len(self._allocations) > 1
        return found, self._reaches(launch.block, formulas, grid) if may_mingle else []

    def _key(self, launch: Launch) -> object:
        given = [launch.parameters[index][at : at + n] for index, at, n in self._consulted]
        return launch.grid, launch.block, launch.shared, *given

    def _sites_in(self, target: int) -> list[int]:
        return [number for number, targets in self._plan.targets.items() if target in targets]

    def _in_shared(self, block: "_Block", dynamic_bytes: int) -> Apart:
        if SHARED not in self._plan.reached:
            return frozenset()
        phases, sites = self._plan.program.phases, self._sites_in(SHARED)
        proven = {number for number in sites if phases[number] != EVERY_PHASE}
        for company in self._plan.program.companies:
            together = [number for number in sites if phases[number] & company]
            wanted = not self._plan.checked.keys().isdisjoint(together)
            if wanted and not _holds(partial(block.is_apart_in_shared, together, dynamic_bytes)):
                proven.difference_update(together)
        return frozenset((number, SHARED) for number in proven)

    def _in_allocations(self, block: "_Block", formulas: Formulas, blocks: Dim3) -> Apart:
        if self._sites_in(ANYWHERE):
            return frozenset()
        return frozenset(
            (number, allocation)
            for allocation, numbers in self._allocations.items()
            if _holds(partial(block.is_apart_in_grid, numbers, formulas, blocks))
            for number in numbers
        )

    def _reaches(self, shape: Dim3, formulas: Formulas, grid: Grid) -> list[_Reach]:
        """Of the known addresses. The last blocks are taken alone, since `i < n` tells in them."""
        block = self._block(shape)
        last = [self._new_block(shape, grid._replace(last_along=axis)) for axis in range(3)]
        edges: dict[tuple[int, tuple[int, int]], list[int]] = defaultdict(list)
        for allocation, numbers in self._allocations.items():
            for number in numbers:
                with suppress(Unknown):
                    address = block.address(number, formulas)
                    if isinstance(address.base, tuple):
                        axis = int(np.argmax([abs(each) for each in address.strides]))
                        x, y, z = (n - (each == axis) for each, n in enumerate(grid.blocks))
                        final = last[axis].address(number, last[axis].formulas)
                        edges[allocation, address.base] += [
                            *block.edges(number, address, (x, y, z)),
                            *last[axis].edges(number, final, grid.blocks),
                        ]
        return [_Reach(*key, min(each), max(each)) for key, each in edges.items() if each]


def _holds(proof: Callable[[], bool]) -> bool:
    try:
        return proof()
    except Unknown:
        return False


class _Block:
    def __init__(
        self, program: Program, granularity: int, shape: Dim3, grid: Grid | None = None
    ) -> None:
        self._program, self._granularity = program, granularity
        self._threads = math.prod(shape)
        self.formulas = Formulas(program, shape, grid)

    def is_apart_in_shared(self, sites: Sequence[int], dynamic_bytes: int) -> bool:
        """An access that leaves its variable might meet any other."""
        variables = self._program.shared_variables
        sizes = {each.name: each.nbytes for each in variables if each.linkage != "extern"}
        if len(dynamic := [each.name for each in variables if each.name not in sizes]) == 1:
            sizes[dynamic[0]] = dynamic_bytes
        touches: dict[Root | None, list[_Touch]] = {}
        for number, address in self._addresses(sites, self.formulas).items():
            touch, size = self._touch(number, address), sizes.get(str(address.base), 0)
            if ((touch.starts < 0) | (touch.starts > size - touch.nbytes)).any():
                return False
            touches.setdefault(address.base, []).append(touch)
        return all(_threads_are_apart(each) for each in touches.values())

    def is_apart_in_grid(self, sites: Sequence[int], formulas: Formulas, blocks: Dim3) -> bool:
        addresses = self._addresses(sites, formulas)
        (base, strides), *others = {(each.base, each.strides) for each in addresses.values()}
        if others or not isinstance(base, tuple):
            return False
        touches = [self._touch(number, address) for number, address in addresses.items()]
        steps = sorted((abs(each), n) for each, n in zip(strides, blocks, strict=True) if n > 1)
        return _threads_are_apart(touches) and _blocks_are_apart(touches, steps)

    def address(self, number: int, formulas: Formulas) -> Formula:
        return formulas.address(self._program.nodes[number], self._program.sites[number].address)

    def edges(self, number: int, address: Formula, blocks: Dim3) -> list[int]:
        """The start and the end of what a site touches in so many blocks, if anything."""
        touch = self._touch(number, address)
        if not len(touch.starts) or not all(blocks):
            return []
        spreads = [each * (n - 1) for each, n in zip(address.strides, blocks, strict=True)]
        return [
            int(touch.starts.min()) + sum(each for each in spreads if each < 0),
            int(touch.starts.max()) + sum(each for each in spreads if each > 0) + touch.nbytes,
        ]

    def _addresses(self, sites: Iterable[int], formulas: Formulas) -> dict[int, Formula]:
        return {number: self.address(number, formulas) for number in sites}

    def _touch(self, number: int, address: Formula) -> _Touch:
        site, node = self._program.sites[number], self._program.nodes[number]
        bits = (self._arrivals[node] & self._outcomes(node)[1]).to_bytes(128, "little")
        threads = np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little"))
        starts = address.offsets[threads]
        # A coarser granularity asks for neighbours to be reported.
        if site.nbytes < self._granularity or ((starts < -_FARTHEST) | (starts > _FARTHEST)).any():
            raise Unknown
        return _Touch(threads, starts, site.nbytes, site.writes)

    def _outcomes(self, node: int) -> tuple[int, int]:
        """The threads that may skip an instruction, and those that may run it."""
        flow = self._program.flow
        if not (guard := flow.code[node].guard):
            return 0, -1
        return self.formulas.outcomes(guard) if flow.owners[node].kind == "entry" else (-1, -1)

    @cached_property
    def _arrivals(self) -> list[int]:
        """The threads that may come to each instruction, as bits."""
        flow = self._program.flow
        branches = {
            node: self._outcomes(node)
            for node, each in enumerate(flow.code)
            if each.guard and each.opcode in ("bra", "ret", "exit")
        }

        def passing(node: int, way: int) -> int:
            """A guarded instruction's first way is past it."""
            return branches[node][way > 0] if node in branches else -1

        return flow.carry((1 << self._threads) - 1, passing)


def _threads_are_apart(touches: Sequence[_Touch]) -> bool:
    """Whether each byte that is written is touched by one thread."""
    unit = math.gcd(*(math.gcd(each.nbytes, int(np.gcd.reduce(each.starts))) for each in touches))
    if sum(len(each.starts) * each.nbytes for each in touches) > _MOST_CELLS * unit:
        return False
    parts = [
        (each.starts // unit + part, each.threads, np.full(len(each.starts), each.writes))
        for each in touches
        for part in range(each.nbytes // unit)
    ]
    cells, threads, writes = map(np.concatenate, zip(*parts, strict=True))
    written, writers = np.unique(cells[writes], return_index=True)
    if not len(written):
        return True
    nearest = np.minimum(np.searchsorted(written, cells), len(written) - 1)
    return bool(
        ((written[nearest] != cells) | (threads[writes][writers][nearest] == threads)).all()
    )


def _blocks_are_apart(touches: Sequence[_Touch], steps: Sequence[tuple[int, int]]) -> bool:
    """Whether copies of one block's bytes tile, along each axis in turn: a stride and a count."""
    starts = np.concatenate([each.starts for each in touches])
    widths = np.concatenate([np.full(len(each.starts), each.nbytes) for each in touches])
    starts -= starts.min(initial=_FARTHEST)
    for stride, count in steps:
        period = stride * count
        if not 0 < period <= _FARTHEST or (starts % period + widths > stride).any():
            return False
        starts -= starts % period
        widths[:] = period
    return True
