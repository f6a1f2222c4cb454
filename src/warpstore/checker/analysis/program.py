"""The launch-independent analysis of a kernel: its sites, and its phases between barriers."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property

from warpstore.backends.protocol import Dim3
from warpstore.checker.analysis.classifier import sites_of
from warpstore.checker.analysis.dataflow import Dataflow
from warpstore.checker.analysis.flow import Flow, reachable
from warpstore.checker.analysis.normalization import prepare
from warpstore.checker.analysis.origins import Origins
from warpstore.checker.analysis.provenance import Provenance
from warpstore.checker.analysis.sites import Role, Shape, Site
from warpstore.compiler.cuda_cpp import Compiled
from warpstore.ptx import tree
from warpstore.ptx.parser import parse

EVERY_PHASE = -1


class Program:
    """An analysed kernel. Sites are numbered from 1, so that no shadow entry is zero."""

    def __init__(self, compiled: Compiled, private_shared: bool = False) -> None:
        self.entry = compiled.entry
        self.module = prepare(parse(compiled.ptx), compiled.entry)
        self.flow = Flow(self.module, compiled.entry)
        self.origins = Origins(self.module, self.flow, compiled.source)
        self.provenance = Provenance(self.module, self.flow)
        self.private_shared = private_shared
        found = [(n, site) for n, each in enumerate(self.flow.code) for site in sites_of(each)]
        if private_shared:
            found = [(node, site) for node, site in found if not site.only_touches_shared]
        self.sites: dict[int, Site] = dict(enumerate((site for _, site in found), 1))
        self.nodes: dict[int, int] = dict(enumerate((node for node, _ in found), 1))
        self.sites_at: dict[int, list[int]] = defaultdict(list)
        for number, node in self.nodes.items():
            self.sites_at[node].append(number)
        self.maps_addresses = any(each.opcode == "mapa" for each in self.flow.code)
        used = reachable(self.module, [each.name for each in self.flow.functions])
        self.shared_variables = [
            each
            for each in self.module.items
            if isinstance(each, tree.Variable) and each.space == "shared" and each.name in used
        ]
        self.array_atomics = {
            number for number, site in self.sites.items() if site.space == "array" and site.strength
        }
        barriers = self.sites_with(Role.BARRIER)
        # The nodes that end a phase. A predicated barrier may be skipped, so it ends none.
        self.cuts = self.nodes_of(s for s in barriers if not self.sites[s].instruction.guard)
        self._following = {
            each: self.flow.after([self.nodes[each]], self.cuts)
            for each in barriers
            if self.sites[each].total
        }
        self.phases, self.early_exit_sites = self._find_phases()

    @cached_property
    def definitions(self) -> dict[str, tree.Instruction]:
        return self.provenance.definitions()

    @cached_property
    def phase_groups(self) -> list[int]:
        """The sets of phases, as bit masks, that a block can be in at once if barriers diverge."""
        others = self.sites_with(Role.NAMED_SYNC, Role.NAMED_ARRIVE)
        if others or not len(self.sites_with(Role.BARRIER)) == len(self._following) == len(
            self.cuts
        ):
            return [EVERY_PHASE]
        # A barrier is in the phases that it ends, and begins the phase with its own bit.
        ends = {1 << bit: self.phases[each] for bit, each in enumerate(self._following, 1)}
        phase_groups, worklist = {1, *ends}, [1, *ends]
        while worklist:
            group = worklist.pop()
            following = sum(begun for begun, ended in ends.items() if ended & group)
            if len(overlapping := {each for each in phase_groups if each & following}) > 1:
                phase_groups = phase_groups - overlapping | {sum(overlapping)}
                worklist.append(sum(overlapping))
        return sorted(phase_groups)

    @cached_property
    def may_diverge(self) -> bool:
        """Whether a block could wait at two aligned barriers together."""
        in_lockstep = len(self.phase_groups) == 1 + len(self._following)
        return len(self._following) > 1 and not in_lockstep

    @cached_property
    def may_trap(self) -> bool:
        """Whether it can fail by other means than a bad address."""
        return any(each.opcode in ("trap", "brkpt", "call") for each in self.flow.code)

    @cached_property
    def narrow_parameters(self) -> set[int]:
        """The positions of the parameters from which less than a pointer is loaded."""
        loads = (e for e in self.flow.code if e.mnemonic.startswith("ld.param"))
        names = {n for e in loads if "64" not in e.modifiers[-1] for n in tree.names(e.operands)}
        return {at for at, e in enumerate(self.flow.functions[0].parameters) if e.name in names}

    @cached_property
    def declared_cluster(self) -> Dim3:
        """The shape of the clusters that the kernel requires, or one block."""
        directives = self.flow.functions[0].directives
        sizes = next((e.arguments for e in directives if e.name == "reqnctapercluster"), ())
        x, y, z, *_ = (*(int(each, 0) for each in sizes), 1, 1, 1)
        return x, y, z

    @cached_property
    def has_fenced_barriers(self) -> bool:
        """Whether a fence may make an arrival or a wait order more than it does by itself."""
        for role, side in ((Role.ARRIVE, self.flow.after), (Role.DEPART, self.flow.before)):
            fences = [
                number
                for number in self.sites_with(Role.FENCE)
                if (self.sites[number].releases, self.sites[number].acquires)[role is Role.DEPART]
            ]
            wide = [s for s in fences if self.sites[s].wide or self.sites[s].cluster]
            fenced, widened = side(self.nodes_of(fences)), side(self.nodes_of(wide))
            for number in self.sites_with(role):
                site, node = self.sites[number], self.nodes[number]
                if (node in fenced and not (site.acquires or site.releases)) or (
                    node in widened and self.maps_addresses and not site.cluster
                ):
                    return True
        return False

    def may_be_remote(self, site: Site) -> bool:
        """Return whether a site's address can be in the shared memory of another block."""
        return site.remote or (self.maps_addresses and site.space == "generic")

    def variables_of(self, number: int) -> Collection[str]:
        """Return the shared variables that a site may access. The dynamic ones are all ""."""
        names = {
            each.name: each.name * (each.linkage != "extern") for each in self.shared_variables
        }
        everything, address = {*names.values(), ""}, self.sites[number].address
        if (
            len(set(names.values())) < 2
            or not address
            or self.sites[number].shape is not Shape.FIXED
        ):
            return everything
        known = self._dataflow.variables(self.nodes[number], address.base or "")
        return {names[each] for each in known} or everything

    @cached_property
    def _dataflow(self) -> Dataflow:
        return Dataflow(self.flow, {each.name for each in self.shared_variables})

    def are_in_entry(self, sites: Iterable[int]) -> bool:
        return all(self.flow.owners[node].kind == "entry" for node in self.nodes_of(sites))

    def sites_with(self, *roles: Role) -> list[int]:
        return [number for number, site in self.sites.items() if site.role in roles]

    def nodes_of(self, sites: Iterable[int]) -> set[int]:
        return {self.nodes[number] for number in sites}

    def refills(self, write: int, read: int) -> bool:
        """Return whether one site can follow the other, and precedes it only across a barrier."""
        barriers = self.nodes_of(self.sites_with(Role.BARRIER, Role.NAMED_SYNC, Role.DEPART))
        first, second = self.nodes[write], self.nodes[read]
        return first in self.flow.after([second]) and second not in self.flow.after(
            [first], barriers
        )

    def barriers_before(self, number: int) -> list[int]:
        """Return the aligned barriers that begin a site's phases.

        The list is empty for code that the compiler merged from several lines.
        """
        node = self.nodes[number]
        merged = (location := self.flow.code[node].location) and not location.line
        return (
            [] if merged else [each for each, region in self._following.items() if node in region]
        )

    def _find_phases(self) -> tuple[dict[int, int], set[int]]:
        """Return each site's phases as a bit mask, and the early-exit sites.

        A phase is the code from one barrier to the next, and a block is in one at a time. After an
        early-exit site a thread may exit while others go on to a barrier. No barrier then orders
        that access, so it is in every phase.
        """
        whole, counted = self.sites_with(Role.BARRIER), self.sites_with(Role.NAMED_SYNC)
        barriers = self.nodes_of(whole + counted)
        start = {0} | (set() if 0 in self.cuts else self.flow.after([0], self.cuts))
        # Unaligned barriers can match each other, so they all begin the same phase.
        unaligned = self.nodes_of(each for each in whole if each not in self._following)
        regions = [start, *self._following.values(), self.flow.after(unaligned, self.cuts)]
        before_exit = self.flow.before(self.flow.exits, self.cuts)
        diverging = set[int]().union(*(each for each in regions if each & barriers))
        diverging &= before_exit
        early_exit_sites = {s for s in self.sites_with(Role.ACCESS) if self.nodes[s] in diverging}
        phases = dict.fromkeys(self.sites, 0)
        for bit, region in enumerate(regions):
            for number, node in self.nodes.items():
                phases[number] |= (node in region) << bit
        # A barrier with a thread count may or may not cover the whole block.
        outlasting = [
            s for s, site in self.sites.items() if site.is_async or self.may_be_remote(site)
        ]
        unbounded = phases if counted else [*early_exit_sites, *outlasting]
        return phases | dict.fromkeys(unbounded, EVERY_PHASE), early_exit_sites
