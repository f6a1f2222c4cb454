"""A kernel's instrumented variants, cached by pointer aliasing and by disjointness proofs.

Threads may launch one kernel at once. Each kernel's cache has its own lock, so that compiling a
variant delays only the launches of that kernel.
"""

from __future__ import annotations

import bisect
import math
import operator
import threading
import weakref
from collections.abc import Iterator
from functools import cached_property, partial

from warpstore.backends.cpu import tensor_map
from warpstore.backends.protocol import Dim3, Function, Launch
from warpstore.checker.analysis.disjointness import Proofs
from warpstore.checker.analysis.plan import DisjointSites, Plan
from warpstore.checker.analysis.program import Program
from warpstore.checker.analysis.provenance import Root
from warpstore.checker.analysis.sites import Role
from warpstore.checker.instrument.kernel import instrument
from warpstore.checker.layout import Feature
from warpstore.checker.memory.plan import GuardPlan
from warpstore.checker.memory.regions import address_in
from warpstore.checker.memory.rewriter import GuardRewriter
from warpstore.checker.settings import Settings
from warpstore.runtime.loaded_kernel import LoadedKernel
from warpstore.runtime.observer import Request, Span

# Few enough registers that the largest block fits, and that many blocks are resident.
_REGISTERS = 64
_MOST_REGISTERS, _REGISTER_FILE = 255, 65536
# With more sites than this, inlining the fast-path checks would take too long to compile.
MAX_INLINED, MAX_INLINED_ON_CPU = 400, 24
# Of fewer blocks, too many start before one has ended to repay a second copy of the code.
MIN_SYMMETRIC = 256
_MATRIX_OPCODES = {"mma", "wmma", "wgmma", "tcgen05", "setmaxnreg"}


class Variant:
    """A plan, and the kernels that have been instrumented by it."""

    def __init__(self, plan: Plan, lock: threading.RLock) -> None:
        self.plan, self._lock = plan, lock
        self._functions: dict[tuple[Feature, int, bool, GuardPlan | None], Function] = {}

    def function(self, request: Request, features: Feature, guards: GuardPlan | None) -> Function:
        """Return the instrumented kernel for this launch's block size, compiling it if need be."""
        registers = self._registers(request)
        with self._lock:
            symmetric = math.prod(request.launch.grid) >= MIN_SYMMETRIC and self.plan.is_symmetric
            if (key := (features, registers, symmetric, guards)) not in self._functions:
                self._functions[key] = self._compile(request.kernel, *key)
            return self._functions[key]

    @cached_property
    def gaps(self) -> list[str]:
        program, gaps = self.plan.program, dict[str, str]()
        for number in program.sites_with(Role.UNMODELLED):
            instruction = program.sites[number].instruction
            name = ".".join((instruction.opcode, *instruction.modifiers[:2]))
            frame = program.origins.user_frame(program.nodes[number])
            gaps.setdefault(name, f"{name} is not modelled ({frame.file}:{frame.line})")
        return list(gaps.values())

    def _registers(self, request: Request) -> int:
        """Return a thread's limit, which does not make the kernel spill its own registers."""
        threads = -(-math.prod(request.launch.block) // 128) * 128
        most = min(_REGISTER_FILE // threads // 8 * 8, _MOST_REGISTERS)
        if self._multiplies_matrices:
            return most
        own = 0 if request.launch.cooperative else request.kernel.function.registers
        return min(max(_REGISTERS, -(-own // 32) * 32), most)

    def _compile(
        self,
        kernel: LoadedKernel,
        features: Feature,
        registers: int,
        symmetric: bool,
        guards: GuardPlan | None,
    ) -> Function:
        on_cpu = kernel.runtime.backend.name == "cpu"
        max_inlined = MAX_INLINED_ON_CPU if on_cpu else MAX_INLINED
        rewriter = GuardRewriter(guards, on_cpu) if guards else None
        options = features, registers, max_inlined, rewriter, symmetric
        module = instrument(self.plan, *options, for_gpu=not on_cpu)
        return kernel.variant(rewriter.finish(module) if rewriter else module)

    @cached_property
    def _multiplies_matrices(self) -> bool:
        return any(each.opcode in _MATRIX_OPCODES for each in self.plan.program.flow.code)


class _AliasClass:
    """The variants for one assignment of pointers to allocations."""

    def __init__(
        self,
        program: Program,
        allocations: dict[Root, int],
        settings: Settings,
        has_peers: bool,
        lock: threading.RLock,
    ) -> None:
        self._lock = lock
        self._plan = partial(
            Plan, program, allocations, settings.granularity, settings.locks, has_peers
        )
        unproven = self._plan()
        self._proofs = Proofs(unproven, allocations, settings.granularity)
        self._variants: dict[DisjointSites, Variant] = {frozenset(): Variant(unproven, lock)}

    def variant(self, launch: Launch, addresses: list[range]) -> Variant:
        if (disjoint := self._proofs.disjoint_sites(launch, addresses)) not in self._variants:
            self._variants[disjoint] = Variant(self._plan(disjoint), self._lock)
        return self._variants[disjoint]


class _KernelCache:
    """One kernel's analysis and variants."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._program: Program | None = None
        self._classes: dict[object, _AliasClass] = {}

    def variant(self, request: Request, settings: Settings) -> tuple[Variant, list[range]]:
        with self._lock:
            if self._program is None:
                self._program = Program(request.kernel.compiled, request.private_shared)
            allocations, addresses = _number_allocations(request, self._program)
            has_peers = math.prod(cluster_of(request.launch, self._program)) > 1
            key = (*allocations.items(), settings.granularity, settings.locks, has_peers)
            if key not in self._classes:
                self._classes[key] = _AliasClass(
                    self._program, allocations, settings, has_peers, self._lock
                )
            return self._classes[key].variant(request.launch, addresses), addresses


_caches = weakref.WeakKeyDictionary[LoadedKernel, _KernelCache]()


def spans_of(request: Request) -> list[Span]:
    """Return the memory that a launch can reach, by address: its arguments and its variables."""
    spans = [*request.spans, *request.kernel.variables.spans.values()]
    return sorted(spans, key=operator.attrgetter("address", "nbytes", "name"))


def cluster_of(launch: Launch, program: Program) -> Dim3:
    return launch.cluster or program.declared_cluster


def variant_for(request: Request, settings: Settings) -> tuple[Variant, list[range]]:
    """Return a launch's variant, and the addresses of the allocations that its plan numbers."""
    cache = _caches.get(request.kernel) or _caches.setdefault(request.kernel, _KernelCache())
    return cache.variant(request, settings)


def _number_allocations(request: Request, program: Program) -> tuple[dict[Root, int], list[range]]:
    """Return the number of the allocation that each pointer is in, and those allocations."""
    spans = [*request.spans, *request.kernel.variables.spans.values()]
    if program.provenance.tensor_maps:
        spans += _mapped_tensors(request, program)
    starts, ends = _allocations(sorted(spans))
    numbers: dict[int, int] = {}
    allocations: dict[Root, int] = {}
    for root in program.provenance.roots:
        address = _address(request, root)
        if (index := bisect.bisect(starts, address) - 1) >= 0 and address <= ends[index]:
            allocations[root] = numbers.setdefault(index, len(numbers))
    return allocations, [range(starts[index], ends[index]) for index in numbers]


def _mapped_tensors(request: Request, program: Program) -> Iterator[Span]:
    """Yield the tensors of the maps in a launch's parameters, which need not be arguments."""
    for position, offset in set(program.provenance.tensor_maps.values()):
        addresses = tensor_map.extent(request.launch.parameters[position][offset:])
        if not any(0 <= addresses.start - each.address < each.nbytes for each in request.spans):
            yield Span(addresses.start, len(addresses), "")


def _allocations(spans: list[Span]) -> tuple[list[int], list[int]]:
    """Merge overlapping spans, and return their starts and their ends."""
    starts: list[int] = []
    ends: list[int] = []
    for address, nbytes, _ in spans:
        if ends and address < ends[-1]:
            ends[-1] = max(ends[-1], address + nbytes)
        elif nbytes:
            starts.append(address)
            ends.append(address + nbytes)
    return starts, ends


def _address(request: Request, root: Root) -> int:
    if isinstance(root, str):
        span = request.kernel.variables.spans.get(root)
        return span.address if span else 0
    return address_in(request.launch, root)
