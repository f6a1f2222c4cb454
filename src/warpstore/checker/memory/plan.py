"""Decides which guards a launch needs, and caches that by what the decision depended on."""

import functools
import threading
from collections.abc import Collection, Mapping, Sequence

from warpstore.backends.cpu import tensor_map
from warpstore.backends.protocol import Dim3, Function, Launch
from warpstore.checker.analysis.formulas import Grid
from warpstore.checker.analysis.provenance import Root
from warpstore.checker.analysis.sites import Role
from warpstore.checker.memory import layout, regions
from warpstore.checker.memory.accesses import Access, Accesses, is_plain
from warpstore.checker.memory.coverage import Coverage
from warpstore.checker.memory.extents import Block, Extents, global_extents, stays_in_variable
from warpstore.checker.memory.layout import Event
from warpstore.checker.memory.uses import Uses
from warpstore.checker.suppressions import Suppression
from warpstore.runtime.observer import Span

_MAX_CACHED = 256


class GuardPlan:
    """The guards of one variant of a kernel. Each access has only the targets that concern it.

    Attributes:
        bounded: The accesses whose addresses are checked.
        reads: The reads and atomics that look at a shadow.
        marks: The writes that update a shadow.
        trusted: The nodes whose accesses to global memory are made even if they are out of bounds.
        pointers: The roots whose bounds are in the kernel's last parameter, in order.
        shadowed: For each shared variable with a shadow, that shadow's offset.
        functions: The kernels that have only these guards, by their limit on registers.
    """

    def __init__(
        self,
        accesses: Accesses,
        bounded: Sequence[Access],
        reads: Sequence[Access],
        marks: Sequence[Access],
        trusted: frozenset[int],
    ) -> None:
        self.trusted = trusted
        self.accesses, self.bounded, self.reads, self.marks = accesses, bounded, reads, marks
        every = [*bounded, *reads, *marks]
        self.pointers = list(dict.fromkeys(root for each in every for root in each.roots))
        self.looks_up = any(each.is_anywhere for each in bounded)
        self.uses = Uses(accesses, [each for each in reads if not each.site.writes])
        self.nodes = sorted({each.node for each in every} | self.uses.sinks.keys())
        self._first_slots = {node: index * len(Event) for index, node in enumerate(self.nodes)}
        self.slots = len(self.nodes) * len(Event)
        self.shadowed: dict[str, int] = {}
        self._static_shadow, sizes = 0, accesses.sizes
        names = {name for each in reads for name in each.variables}
        for name in sorted(names, key=lambda name: (sizes[name] is None, name)):
            self.shadowed[name] = self._static_shadow
            self._static_shadow += layout.shadow_bytes(sizes[name] or 0)
        self._shadows_dynamic = any(sizes[name] is None for name in names)
        self.functions: dict[int | None, Function] = {}
        self.lock = threading.Lock()

    def slot(self, node: int, event: Event) -> int:
        return self._first_slots[node] + event

    def shared_shadow_bytes(self, dynamic_bytes: int) -> int:
        return self._static_shadow + layout.shadow_bytes(dynamic_bytes) * self._shadows_dynamic


class Planner:
    """Plans a kernel's guards, given which of its roots are pointers. The caller holds a lock."""

    def __init__(self, accesses: Accesses, pointers: Collection[Root], is_closed: bool) -> None:
        """With `is_closed`, all valid memory is known, so any pointer can be checked."""
        self._accesses, self._program = accesses, accesses.program
        self._pointers = {root: number for number, root in enumerate(pointers)}
        self._all = accesses.resolve(pointers)
        self._is_closed = is_closed and not accesses.reaches_hidden_memory
        self._in_global = [each for each in self._all if each.roots and not each.is_through_map]
        self._maps = {
            root
            for each in self._all
            for root in each.roots
            if each.is_through_map and isinstance(root, tuple)
        }
        self._writes = [each for each in self._all if each.site.writes and is_plain(each.site)]
        # Whether it may write global memory and not mark the shadow.
        self.writes_unseen = accesses.unseen_writes[0] or any(e.is_anywhere for e in self._writes)
        # Whether every access has known bounds.
        self.sees_all = len(self._all) == len(self._program.sites_with(Role.ACCESS)) and all(
            each.roots or (each.variables and not each.is_anywhere) for each in self._all
        )
        self._in_shared = functools.lru_cache(_MAX_CACHED)(self._prove_in_shared)
        self._trusted = functools.lru_cache(_MAX_CACHED)(self._find_trusted)
        self._plan = functools.cache(self._new_plan)
        self._extents: dict[object, Extents | None] = {}
        # The parameters that any proof has read: their positions, offsets and sizes.
        self._parameters_read: dict[tuple[int, int, int], None] = {}

    def plan(
        self,
        launch: Launch,
        bounds: Mapping[Root, Span],
        shadowed: frozenset[Root],
        suppress: tuple[Suppression, ...],
    ) -> GuardPlan | None:
        """Return a launch's plan, or None if it needs no guard. `shadowed` roots have a shadow."""
        inside, written = self._in_shared(launch.block, launch.shared)
        in_bounds, maps_fit = self._stays_in_bounds(launch, bounds), self._maps_fit(launch, bounds)
        return self._plan(in_bounds, maps_fit, inside, written, shadowed, self._trusted(suppress))

    def _find_trusted(self, suppress: tuple[Suppression, ...]) -> frozenset[int]:
        """Return the nodes whose overruns are suppressed, and so may be what the program means."""
        frames = self._program.origins.frames
        return frozenset(
            access.node
            for each in suppress
            for access in self._all
            if each.covers("out-of-bounds", [(e.file, e.line) for e in frames(access.node)])
        )

    def _new_plan(
        self,
        in_bounds: bool,
        maps_fit: bool,
        inside: frozenset[int],
        written: frozenset[int],
        shadowed: frozenset[Root],
        trusted: frozenset[int],
    ) -> GuardPlan | None:
        bounded = [
            each._replace(
                roots=() if (maps_fit if each.is_through_map else in_bounds) else each.roots,
                is_anywhere=each.is_anywhere and self._is_closed,
                variables=() if each.node in inside else each.variables,
            )
            for each in self._all
            if self._in_entry(each) or self._accesses.has_only_direct_calls
        ]
        reads = _with_targets(
            [
                _within(each, shadowed, () if each.node in written else self._suspects(each))
                for each in self._all
                if self._is_judged(each)
            ]
        )
        uses = Uses(self._accesses, [each for each in reads if not each.site.writes])
        reads = [each for each in reads if each.site.writes or uses.needs(each)]
        variables = {name for each in reads for name in each.variables}
        marks = _with_targets([_within(each, shadowed, variables) for each in self._writes])
        plan = GuardPlan(self._accesses, _with_targets(bounded), reads, marks, trusted)
        return plan if plan.nodes else None

    def _in_entry(self, access: Access) -> bool:
        return self._program.flow.owners[access.node].kind == "entry"

    def _is_judged(self, access: Access) -> bool:
        """Return whether this is a read that can be reported for finding memory uninitialised."""
        instruction = access.site.instruction
        is_read = instruction.opcode in ("ld", "ldu", "atom", "red") and is_plain(access.site)
        return is_read and "exch" not in instruction.modifiers and self._in_entry(access)

    def _suspects(self, read: Access) -> Collection[str]:
        """Return the shared variables in which a read is judged.

        Libraries such as CUB compute with what their partial tiles happen to hold.
        """
        is_library = not read.site.writes and self._program.origins.in_toolkit(read.node)
        return () if is_library else self._watched.intersection(read.variables)

    @functools.cached_property
    def _watched(self) -> set[str]:
        """The shared variables whose writes can all be seen."""
        accesses = self._accesses
        names = {each.name for each in self._program.shared_variables} - accesses.unseen_writes[1]
        if len(dynamic := {name for name, n in accesses.sizes.items() if n is None}) > 1:
            names -= dynamic  # they are one memory under several names
        outside = (each for each in self._writes if not self._in_entry(each))
        names -= {name for each in outside for name in each.variables}
        return names if accesses.knows_every_variable else set()

    def _prove_in_shared(self, shape: Dim3, dynamic: int) -> tuple[frozenset[int], frozenset[int]]:
        """Return the nodes that stay in their variable, and those that read written bytes."""
        block, inside, written = Block(self._program, shape), set[int](), set[int]()
        for name, size in self._accesses.sizes.items():
            nbytes = dynamic if size is None else size
            own = [each for each in self._all if each.variables == (name,)]
            inside.update(each.node for each in own if stays_in_variable(block, each, nbytes))
            stores = [e for e in self._writes if e.variables == (name,) and not e.site.reads]
            coverage = Coverage(self._accesses, block, stores, nbytes)
            reads = (each for each in own if self._is_judged(each) and self._suspects(each))
            written.update(each.node for each in reads if coverage.covers(each))
        return frozenset(inside), frozenset(written)

    def _stays_in_bounds(self, launch: Launch, bounds: Mapping[Root, Span]) -> bool:
        """Return whether all global accesses are proven to be in bounds.

        Proving only some would save little, and each set of them would be another variant.
        """

        def read(position: int, offset: int, nbytes: int) -> bytes:
            self._parameters_read[position, offset, nbytes] = None
            return launch.parameters[position][offset : offset + nbytes]

        if (key := self._key(launch)) not in self._extents:
            if len(self._extents) >= _MAX_CACHED:
                self._extents.clear()
            grid = Grid(launch.grid, self._pointers, read)
            found = global_extents(self._program, self._in_global, launch.block, grid)
            self._extents[key := self._key(launch)] = found
        if (extents := self._extents[key]) is None:
            return False
        for root, (first, end) in extents.items():
            start = regions.address_in(launch, root) - bounds[root].address
            if start + first < 0 or start + end > bounds[root].nbytes:
                return False
        return True

    def _maps_fit(self, launch: Launch, bounds: Mapping[Root, Span]) -> bool:
        """Return whether each tensor map among the parameters describes only valid memory."""
        for position, offset in self._maps:
            span = bounds[position, offset]
            end = tensor_map.extent(launch.parameters[position][offset:]).stop
            if end > span.address + span.nbytes:
                return False
        return True

    def _key(self, launch: Launch) -> object:
        read = [launch.parameters[index][at : at + n] for index, at, n in self._parameters_read]
        return launch.grid, launch.block, *read


def _within(access: Access, roots: Collection[Root], variables: Collection[str]) -> Access:
    return access._replace(
        roots=tuple(each for each in access.roots if each in roots),
        is_anywhere=False,
        variables=tuple(each for each in access.variables if each in variables),
    )


def _with_targets(accesses: Sequence[Access]) -> list[Access]:
    return [each for each in accesses if each.roots or each.is_anywhere or each.variables]
