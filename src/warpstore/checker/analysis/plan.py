"""The instrumentation plan: which sites need which checks, given how the arguments alias."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

from warpstore.checker import layout
from warpstore.checker.analysis.classifier import sites_of
from warpstore.checker.analysis.coarse import CoarseSites, coarse_sites
from warpstore.checker.analysis.dependence import are_blocks_symmetric
from warpstore.checker.analysis.program import EVERY_PHASE, Program
from warpstore.checker.analysis.provenance import ANYWHERE, SHARED, Root, Value
from warpstore.checker.analysis.sites import Role, Site
from warpstore.checker.layout import Feature, Queue, Space, Strength
from warpstore.ptx import tree

ARRAYS = -10  # a target for all arrays, in addition to those of provenance.py

_LARGEST_GRANULE = 128
_SYNCHRONIZING = (Role.NAMED_SYNC, Role.NAMED_ARRIVE, Role.ARRIVE, Role.HEAP)
_PHASED = (Role.NAMED_SYNC, Role.NAMED_ARRIVE, Role.ARRIVE, Role.DEPART, Role.MBARRIER, Role.SIGNAL)
_BLOCK_LEVEL = (*_PHASED, Role.BARRIER, Role.WARP_SYNC, Role.GROUP, Role.PROXY_FENCE)
_STRAIGHT_LINE = 64

Class = tuple[bool, Strength]  # an access class: whether it writes, and its strength
Region = tuple[int, str]  # a target, and in shared memory a variable
# The (site, target) pairs for which threads are proven to access disjoint bytes.
DisjointSites = frozenset[tuple[int, int]]


def _space(target: int) -> Space:
    return {SHARED: Space.SHARED, ARRAYS: Space.ARRAY}.get(target, Space.GLOBAL)


class Plan:
    """The checks for one kernel, under one aliasing of its arguments.

    Attributes:
        checked: The sites that are checked against shadow memory.
        tracked: The atomic and volatile sites that may communicate, and so are logged.
        observing: The atomic and volatile sites whose read can see a write.
        observable: The tracked writes that can order later accesses.
        releases: Whether the kernel has a tracked write, and a release or an acquire.
        exchanges: The tracked sites that can take a lock.
        keeps_sites: Whether a cell must keep accesses of other sites, which may hold other locks.
        queues: The queues of the asynchronous accesses that are checked.
        features: What the hooks must support, wherever their state lies.
        windows: The allocations whose shadow memory is direct-mapped.
        tags: For each site, the constant that its hooks receive. See device/state.cuh.
        coarse: The shared-memory sites that can use coarse cells, if a block has room for those.
        judges_barriers: Whether barriers get hooks for their own sake, and not only for accesses.
    """

    def __init__(
        self,
        program: Program,
        allocations: Mapping[Root, int],
        granularity: int,
        locks: bool,
        has_peers: bool,
        disjoint: DisjointSites = frozenset(),
    ) -> None:
        """`has_peers` says that the launch's clusters have more than one block."""
        self.program, self.has_peers = program, has_peers
        sites, pointers = program.sites, program.provenance.solve(allocations)
        self.targets: dict[int, Value] = {
            number: frozenset([ARRAYS])
            if sites[number].space == "array"
            else pointers.targets(program.nodes[number], sites[number])
            for number in program.sites_with(Role.ACCESS)
        }
        # For each site that is checked, the targets in which it can conflict with some site.
        self.checked = self._sharing(self.targets, self.targets, self._conflict)
        for number, target in disjoint:
            self.checked[number] -= {target}
        self.checked = {
            number: targets
            for number, targets in self.checked.items()
            if targets and not self._is_overwritten(number, on_its_line=True)
        }
        self.granule_shifts = [self._granule(each, granularity).bit_length() - 1 for each in Space]
        self.reached = set[int]().union(*self.checked.values())
        self.windows = sorted(each for each in self.reached if each >= 0)[: layout.WINDOWS]

        strong = [s for s in self.targets if sites[s].strength and not sites[s].is_async]
        strong *= bool(self.checked or program.sites_with(Role.MBARRIER))
        self.observing = {number for number in strong if self._observes(number)}
        signals = [number for number in strong if sites[number].writes]
        senders = self._sharing(signals, self.observing, lambda a, b, target: True, phased=False)
        receivers = self._sharing(self.observing, signals, lambda a, b, target: True, phased=False)
        self.releases = bool(senders) and any(
            sites[each].acquires or sites[each].releases
            for each in program.sites_with(Role.ACCESS, Role.FENCE)
        )
        # Even with no release, a write happens before the plain accesses of a thread that read it.
        observed = self._sharing(senders, self.targets, lambda a, b, target: not b[1])
        self.observable = list(senders if self.releases else observed)
        # Otherwise the log only explains races, by a signal that was meant to release an access.
        signalling = program.nodes_of(senders)
        explains = self.observable or signalling & program.flow.after(
            program.nodes_of(self.checked)
        )
        explains = explains or signalling & program.nodes_of(self.checked)
        self.tracked = senders.keys() | receivers.keys() if explains else set()
        self.queues = {sites[number].queue for number in self.checked} - {Queue.NONE}
        self.features = self._features()
        others = program.sites_with(Role.WARP_SYNC, Role.HEAP)
        self.only_barriers = not (self.tracked or Feature.PHASES in self.features or others)
        self.exchanges = {
            number for number in self.tracked & self.observing if locks and sites[number].exchanges
        }
        self.keeps_sites = bool(self.exchanges) and self.releases
        self.tags = self._make_tags()
        self.coarse, self.judges_barriers = CoarseSites(), True
        if Feature.PHASES not in self.features and not self.keeps_sites:
            tags = {s: self.tags[s] for s in self.checked_in(Space.SHARED)}
            self.coarse = coarse_sites(program, tags, granularity, self._is_overwritten)

    @property
    def is_empty(self) -> bool:
        """Whether no check is needed: nothing can race, and barriers cannot diverge."""
        return not self.checked and not self.program.may_diverge and not self.features

    @cached_property
    def is_distributed(self) -> bool:
        """Whether a block can access the shared memory of another."""
        return self.has_peers and any(map(self.program.may_be_remote, self.program.sites.values()))

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether one block's verdict on shared memory holds for all. See device/symmetry.cuh."""
        program = self.program
        accesses = {number: program.sites[number] for number in self.targets}
        in_shared = [number for number, site in accesses.items() if site.space == "shared"]
        # A second copy of the entry's code would have its own copy of a variable that it declares.
        declared = tree.walk(program.flow.functions[0].body or tree.Scope(()))
        return (
            bool(self.checked_in(Space.SHARED))
            and not (self.has_peers or program.sites_with(Role.UNMODELLED, Role.HEAP))
            and all(each.space in ("shared", "global") for each in accesses.values())
            and program.are_in_entry(in_shared + program.sites_with(*_BLOCK_LEVEL))
            and not any(isinstance(e, tree.Variable) and e.space == "shared" for e in declared)
            and are_blocks_symmetric(program)
        )

    def without_shared(self) -> "Plan":
        """Return the plan for a block that shares this plan's launch, and checks global memory."""
        plan, in_shared = copy.copy(self), self.checked_in(Space.SHARED)
        plan.checked = {s: each for s, each in self.checked.items() if s not in in_shared}
        plan.queues = {self.program.sites[number].queue for number in plan.checked} - {Queue.NONE}
        plan.tags = self.tags | {s: self.tags[s] & ~layout.CHECKED_IN_SHARED for s in in_shared}
        plan.coarse, plan.judges_barriers = CoarseSites(), False
        return plan

    def checked_in(self, space: Space) -> set[int]:
        return {s for s, targets in self.checked.items() if space in map(_space, targets)}

    def sites_in(self, space: Space) -> list[Site]:
        return [self.program.sites[number] for number in self.checked_in(space)]

    def _conflict(self, a: Class, b: Class, target: int) -> bool:
        is_private = target == SHARED and not self.is_distributed
        enough = Strength.BLOCK_ATOMIC if is_private else Strength.WIDE_ATOMIC
        return (a[0] or b[0]) and min(a[1], b[1]) < enough

    def _features(self) -> Feature:
        program = self.program
        # An mbarrier can be misused even if it guards nothing.
        has_mbarriers = bool(program.sites_with(Role.MBARRIER)) and not program.private_shared
        if not (self.checked or program.may_diverge or has_mbarriers):
            return Feature(0)
        if program.sites_with(*_PHASED) or self.queues - {Queue.COPIES} or self.has_peers:
            features = Feature.ASYNC | Feature.PHASES | Feature.CELLS_IN_ARENA
            return features | Feature.CLUSTERS if self.has_peers else features
        return Feature.ASYNC if self.queues else Feature(0)

    def _class(self, number: int) -> Class:
        return self.program.sites[number].writes, self.program.sites[number].strength

    def _regions(self, number: int, target: int) -> list[Region]:
        names = self.program.variables_of(number) if target == SHARED else [""]
        return [(target, name) for name in names]

    def _sharing(
        self,
        these: Iterable[int],
        those: Iterable[int],
        related: Callable[[Class, Class, int], bool],
        *,
        phased: bool = True,
    ) -> dict[int, Value]:
        """Return, for each of `these`, the targets that it shares with a related one of `those`."""
        phases = self.program.phases
        present: dict[Region, dict[Class, int]] = defaultdict(lambda: defaultdict(int))
        for number in those:
            for target in self.targets[number]:
                when = phases[number] if phased and target == SHARED else EVERY_PHASE
                for region in self._regions(number, target):
                    present[region][self._class(number)] |= when

        def shares(number: int, target: int) -> bool:
            overlapping = self._regions(number, target)
            if _space(target) is Space.GLOBAL:
                everything = [each for each in present if _space(each[0]) is Space.GLOBAL]
                overlapping = everything if target == ANYWHERE else [*overlapping, (ANYWHERE, "")]
            return any(
                when & phases[number] and related(self._class(number), other, target)
                for each in overlapping
                for other, when in present.get(each, {}).items()
            )

        found = {s: frozenset(t for t in self.targets[s] if shares(s, t)) for s in these}
        return {number: targets for number, targets in found.items() if targets}

    def _is_overwritten(self, number: int, *, on_its_line: bool = False) -> bool:
        """Return whether this is the read of `x += 1`, which the check of its write covers."""
        site, flow, node = self.program.sites[number], self.program.flow, self.program.nodes[number]
        read = site.instruction
        is_plain = read.opcode == "ld" and not site.strength and not site.noncoherent
        if not is_plain or not site.address or not read.location:
            return False
        for later in range(node, node + _STRAIGHT_LINE):
            instruction = flow.code[later]
            for other in sites_of(instruction):
                if other.role is not Role.ACCESS or other.strength:
                    return False
                same = (other.address, other.nbytes) == (site.address, site.nbytes)
                if same and other.space == site.space and instruction.opcode == "st":
                    lines = [self.program.origins.lines(each) for each in (node, later)]
                    return not instruction.guard and (lines[0] == lines[1] or not on_its_line)
            results = [] if instruction.opcode == "st" else tree.names(instruction.operands[:1])
            if flow.successors[later] != [later + 1] or site.address.base in list(results):
                return False
        return False

    def _granule(self, space: Space, granularity: int) -> int:
        """Return the bytes that one shadow cell covers: the smallest write, within limits.

        A read of part of a granule races with exactly what a read of all of it does.
        """
        sizes = [site.nbytes for site in self.sites_in(space) if site.writes or site.is_proxied]
        if space is Space.GLOBAL:
            # In its cache slot, an array's atomic writes only its element, whatever word it
            # operates on.
            sizes += [self.program.sites[number].nbytes for number in self.program.array_atomics]
        return min(max(min(sizes, default=_LARGEST_GRANULE), granularity), _LARGEST_GRANULE)

    def _observes(self, number: int) -> bool:
        """Return whether the site reads. The assembler makes an unused atomic a reduction."""
        site = self.program.sites[number]
        used = self.program.provenance.is_read(self.program.nodes[number])
        used |= number in self.program.array_atomics  # a marker does not show if it is used
        return site.reads and (not site.writes or used or site.acquires)

    def _commutes(self, number: int) -> bool:
        """Return whether it is an atomic update that covers all threads, and none observes."""
        site = self.program.sites[number]
        covers = site.wide or site.cluster or not self.has_peers
        is_update = site.writes and site.strength >= Strength.BLOCK_ATOMIC
        return is_update and covers and number not in self.tracked

    def _make_tags(self) -> dict[int, int]:
        program, flow = self.program, self.program.flow
        signals, seen = self.observable * self.releases, program.nodes_of(self.observable)
        warps = program.sites_with(Role.WARP_SYNC)
        partial_warps = [number for number in warps if not program.sites[number].total]
        local = program.sites_with(*_SYNCHRONIZING) + partial_warps
        outward = program.nodes_of(signals + program.sites_with(Role.HEAP))
        fences = program.sites_with(Role.FENCE) if signals else []
        # Except at an aligned barrier, the thread that it synchronises with may be in any other
        # code.
        propagating = local + fences + (warps if outward or local else [])
        near = flow.before(outward | program.nodes_of(propagating), program.cuts) | seen
        unaligned = [s for s in program.sites_with(Role.BARRIER) if not program.sites[s].total]
        relays = program.nodes_of(local + warps + unaligned) if outward else set()
        far = flow.before(outward | relays) | seen
        tags = {}
        for number, site in program.sites.items():
            spaces = {_space(target) for target in self.checked.get(number, ())}
            exits_early, node = number in program.early_exit_sites, program.nodes[number]
            tags[number] = (
                number << layout.SITE_SHIFT
                | layout.class_of(site.writes, site.strength) << layout.CLASS_SHIFT
                | min(site.queue, Queue.SIGNALLED) * site.is_async << layout.QUEUE_SHIFT
                | layout.CLUSTER_SCOPE * (site.cluster and site.role is Role.ACCESS)
                | layout.NONCOHERENT * site.noncoherent
                | layout.SYNC_IN_BLOCK * (exits_early or node in near or site.is_async)
                | layout.SYNC_ACROSS_BLOCKS * (node in far)
                | layout.MAY_EXIT_EARLY * exits_early
                | layout.CHECKED_IN_GLOBAL * (Space.GLOBAL in spaces)
                | layout.CHECKED_IN_SHARED * (Space.SHARED in spaces)
                | layout.CHECKED_IN_ARRAY * (Space.ARRAY in spaces)
                | layout.UNTRACKED_ATOMIC * (Space.SHARED in spaces and self._commutes(number))
                | layout.MAY_BE_ON_ELEMENT * bool(program.array_atomics)
            )
        return tags
