"""Proves from a launch's shape that threads access disjoint bytes, so that sites need no check.

One proof covers all accesses to an allocation, or all accesses to shared memory between two
barriers. It computes each thread's addresses, and fails if any of them is unknown.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from warpstore.backends.protocol import Dim3, Launch
from warpstore.checker.analysis.formulas import Formula, Formulas, Grid, Ints, Unknown
from warpstore.checker.analysis.plan import DisjointSites, Plan
from warpstore.checker.analysis.program import EVERY_PHASE, Program
from warpstore.checker.analysis.provenance import ANYWHERE, SHARED, Root
from warpstore.checker.analysis.sites import Shape
from warpstore.checker.analysis.threads import Threads, ranks_of

_MAX_OFFSET = 1 << 48  # so that no sum of offsets overflows
_MAX_CACHED = 256
_MAX_SHAPES = 4  # each keeps a value for every thread and register
_MAX_CELLS = 1 << 22


class _Footprint(NamedTuple):
    """The bytes that one site accesses in one block."""

    threads: Ints
    starts: Ints
    nbytes: int
    writes: bool


class _Extent(NamedTuple):
    """The range of bytes that an allocation's sites may access, relative to a pointer argument."""

    allocation: int
    pointer: tuple[int, int]
    start: int
    end: int

    def overlaps(self, launch: Launch, addresses: range) -> bool:
        position, at = self.pointer
        base = int.from_bytes(launch.parameters[position][at : at + 8], "little")
        return base + self.start < addresses.stop and addresses.start < base + self.end


class Proofs:
    """The disjointness proofs of one plan, cached by launch shape and by the arguments used."""

    def __init__(self, plan: Plan, pointers: Mapping[Root, int], granularity: int) -> None:
        """Start from a `plan` that checks every site that can conflict in some launch."""
        self._plan, self._pointers = plan, pointers
        self._allocations = {each: self._sites_in(each) for each in plan.reached if each >= 0}
        self._new_block = partial(_Block, plan.program, granularity)
        self._block = lru_cache(_MAX_SHAPES)(self._new_block)
        self._shared: dict[tuple[Dim3, int], DisjointSites] = {}
        self._launches: dict[object, tuple[DisjointSites, list[_Extent]]] = {}
        # The parameters that any proof has read: their positions, offsets and sizes.
        self._parameters_read: dict[tuple[int, int, int], None] = {}

    def disjoint_sites(self, launch: Launch, addresses: Sequence[range]) -> DisjointSites:
        """Return the (site, target) pairs that are proven disjoint in this launch.

        `addresses` holds each allocation's range. Two may be adjacent views of one array, so a
        known access that runs from one into the other cancels the proofs of both.
        """
        if (known := self._launches.get(self._key(launch))) is None:
            if len(self._launches) >= _MAX_CACHED:
                self._launches.clear()
                self._shared.clear()
            known = self._prove(launch)
            self._launches[self._key(launch)] = known
        found, extents = known
        overlapping = {
            each
            for extent in extents
            for other in self._allocations
            if other != extent.allocation and extent.overlaps(launch, addresses[other])
            for each in (extent.allocation, other)
        }
        return (
            frozenset(each for each in found if each[1] not in overlapping)
            if overlapping
            else found
        )

    def _prove(self, launch: Launch) -> tuple[DisjointSites, list[_Extent]]:
        """Return the proven pairs, and the extents to test against other allocations.

        An early-exit site stays checked, since its check is what detects a skipped barrier.
        """

        def read(position: int, offset: int, nbytes: int) -> bytes:
            self._parameters_read[position, offset, nbytes] = None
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
            and number not in self._plan.program.early_exit_sites
        )
        may_overlap = in_allocations and len(self._allocations) > 1
        return found, self._extents(launch.block, formulas, grid) if may_overlap else []

    def _key(self, launch: Launch) -> object:
        arguments = [
            launch.parameters[index][at : at + n] for index, at, n in self._parameters_read
        ]
        return launch.grid, launch.block, launch.shared, *arguments

    def _sites_in(self, target: int) -> list[int]:
        return [number for number, targets in self._plan.targets.items() if target in targets]

    def _in_shared(self, block: "_Block", dynamic_bytes: int) -> DisjointSites:
        if SHARED not in self._plan.reached:
            return frozenset()
        phases, sites = self._plan.program.phases, self._sites_in(SHARED)
        proven = {number for number in sites if phases[number] != EVERY_PHASE}
        for group in self._plan.program.phase_groups:
            together = [number for number in sites if phases[number] & group]
            wanted = not self._plan.checked.keys().isdisjoint(together)
            if wanted and not _holds(partial(block.is_disjoint_in_shared, together, dynamic_bytes)):
                proven.difference_update(together)
        return frozenset((number, SHARED) for number in proven)

    def _in_allocations(self, block: "_Block", formulas: Formulas, blocks: Dim3) -> DisjointSites:
        if self._sites_in(ANYWHERE):
            return frozenset()
        return frozenset(
            (number, allocation)
            for allocation, numbers in self._allocations.items()
            if not self._may_read_stale(numbers)
            if _holds(partial(block.is_disjoint_in_grid, numbers, formulas, blocks))
            for number in numbers
        )

    def _may_read_stale(self, numbers: Sequence[int]) -> bool:
        """Return whether a thread can reach an `ld.global.nc` among the sites after a write."""
        program = self._plan.program
        reads = program.nodes_of(each for each in numbers if program.sites[each].noncoherent)
        writes = program.nodes_of(each for each in numbers if program.sites[each].writes)
        return bool(reads) and not reads.isdisjoint(program.flow.after(writes))

    def _extents(self, shape: Dim3, formulas: Formulas, grid: Grid) -> list[_Extent]:
        """Return the extents of the known addresses.

        The last blocks are evaluated separately, since a guard such as `i < n` takes effect there.
        """
        block = self._block(shape)
        last = [self._new_block(shape, grid.last_along(axis)) for axis in range(3)]
        bounds: dict[tuple[int, tuple[int, int]], list[int]] = defaultdict(list)
        for allocation, numbers in self._allocations.items():
            for number in numbers:
                with suppress(Unknown):
                    address = block.address(number, formulas)
                    if isinstance(address.base, tuple):
                        axis = int(np.argmax([abs(each) for each in address.strides]))
                        x, y, z = (n - (each == axis) for each, n in enumerate(grid.blocks))
                        final = last[axis].address(number, last[axis].formulas)
                        bounds[allocation, address.base] += [
                            *block.bounds(number, address, (x, y, z)),
                            *last[axis].bounds(number, final, grid.blocks),
                        ]
        return [_Extent(*key, min(each), max(each)) for key, each in bounds.items() if each]


def _holds(proof: Callable[[], bool]) -> bool:
    try:
        return proof()
    except Unknown:
        return False


class _Block(Threads):
    def __init__(
        self, program: Program, granularity: int, shape: Dim3, grid: Grid | None = None
    ) -> None:
        self._program, self._granularity = program, granularity
        super().__init__(program, shape, grid)

    def is_disjoint_in_shared(self, sites: Sequence[int], dynamic_bytes: int) -> bool:
        """Return whether the sites are disjoint. One that overruns its variable fails the proof."""
        variables = self._program.shared_variables
        sizes = {each.name: each.nbytes for each in variables if each.linkage != "extern"}
        if len(dynamic := [each.name for each in variables if each.name not in sizes]) == 1:
            sizes[dynamic[0]] = dynamic_bytes
        footprints: dict[Root | None, list[_Footprint]] = {}
        for number, address in self._addresses(sites, self.formulas).items():
            footprint, size = self._footprint(number, address), sizes.get(str(address.base), 0)
            if ((footprint.starts < 0) | (footprint.starts > size - footprint.nbytes)).any():
                return False
            footprints.setdefault(address.base, []).append(footprint)
        return all(_threads_are_disjoint(each) for each in footprints.values())

    def is_disjoint_in_grid(self, sites: Sequence[int], formulas: Formulas, blocks: Dim3) -> bool:
        addresses = self._addresses(sites, formulas)
        (base, strides), *others = {(each.base, each.strides) for each in addresses.values()}
        if others or not isinstance(base, tuple):
            return False
        footprints = [self._footprint(number, address) for number, address in addresses.items()]
        steps = sorted((abs(each), n) for each, n in zip(strides, blocks, strict=True) if n > 1)
        return _threads_are_disjoint(footprints) and _blocks_are_disjoint(footprints, steps)

    def address(self, number: int, formulas: Formulas) -> Formula:
        if (site := self._program.sites[number]).shape is not Shape.FIXED:
            raise Unknown
        return formulas.address(self._program.nodes[number], site.address)

    def bounds(self, number: int, address: Formula, blocks: Dim3) -> list[int]:
        """Return the start and end of what a site accesses over `blocks`, or [] if nothing."""
        footprint = self._footprint(number, address)
        if not len(footprint.starts) or not all(blocks):
            return []
        spreads = [each * (n - 1) for each, n in zip(address.strides, blocks, strict=True)]
        return [
            int(footprint.starts.min()) + sum(each for each in spreads if each < 0),
            int(footprint.starts.max())
            + sum(each for each in spreads if each > 0)
            + footprint.nbytes,
        ]

    def _addresses(self, sites: Iterable[int], formulas: Formulas) -> dict[int, Formula]:
        return {number: self.address(number, formulas) for number in sites}

    def _footprint(self, number: int, address: Formula) -> _Footprint:
        site, node = self._program.sites[number], self._program.nodes[number]
        threads = ranks_of(self.running(node))
        starts = address.offsets[threads]
        # With a coarser granularity, accesses to neighbouring bytes must be reported.
        if (
            site.nbytes < self._granularity
            or site.is_async  # which can race within one thread
            or ((starts < -_MAX_OFFSET) | (starts > _MAX_OFFSET)).any()
        ):
            raise Unknown
        return _Footprint(threads, starts, site.nbytes, site.writes)


def _threads_are_disjoint(footprints: Sequence[_Footprint]) -> bool:
    """Return whether each written byte is accessed by only one thread."""
    unit = math.gcd(
        *(math.gcd(each.nbytes, int(np.gcd.reduce(each.starts))) for each in footprints)
    )
    if sum(len(each.starts) * each.nbytes for each in footprints) > _MAX_CELLS * unit:
        return False
    parts = [
        (each.starts // unit + part, each.threads, np.full(len(each.starts), each.writes))
        for each in footprints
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


def _blocks_are_disjoint(
    footprints: Sequence[_Footprint], steps: Sequence[tuple[int, int]]
) -> bool:
    """Return whether the blocks' footprints tile without overlap.

    `steps` holds a stride and a block count for each axis, smallest stride first.
    """
    starts = np.concatenate([each.starts for each in footprints])
    widths = np.concatenate([np.full(len(each.starts), each.nbytes) for each in footprints])
    starts -= starts.min(initial=_MAX_OFFSET)
    for stride, count in steps:
        period = stride * count
        if not 0 < period <= _MAX_OFFSET or (starts % period + widths > stride).any():
            return False
        starts -= starts % period
        widths[:] = period
    return True
