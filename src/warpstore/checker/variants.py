"""A kernel's checked forms, by how its arguments share allocations and what a launch proves."""

import bisect
import math
import weakref
from functools import cached_property, partial
from typing import NamedTuple

from warpstore.backends.protocol import Function, Launch
from warpstore.checker.analysis.disjointness import Proofs
from warpstore.checker.analysis.plan import Apart, Plan
from warpstore.checker.analysis.program import Program
from warpstore.checker.analysis.provenance import Root
from warpstore.checker.analysis.sites import Role
from warpstore.checker.instrument.kernel import rewrite
from warpstore.checker.settings import Settings
from warpstore.runtime.loaded_kernel import LoadedKernel
from warpstore.runtime.observer import Request, Span

# So few that the largest block fits, and that many blocks are resident.
_REGISTERS = 64
# Past these, copies of the quick checks would take too long to compile.
MOST_QUICK, MOST_QUICK_ON_CPU = 400, 24
_MATRIX_OPCODES = {"mma", "wmma", "wgmma", "tcgen05", "setmaxnreg"}


class Variant:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._functions: dict[int, Function] = {}

    def function(self, request: Request) -> Function:
        registers = _REGISTERS
        if self._multiplies_matrices:
            registers = min(
                65536 // (-(-math.prod(request.launch.block) // 128) * 128) // 8 * 8, 255
            )
        if registers not in self._functions:
            on_cpu = request.kernel.runtime.backend.name == "cpu"
            most_quick = MOST_QUICK_ON_CPU if on_cpu else MOST_QUICK
            # On an H100, lanes that meet by such a mask between tracked atomics can hang.
            lone_lanes = bool(self.plan.tracked) and not on_cpu
            module = rewrite(self.plan, registers, most_quick, lone_lanes=lone_lanes)
            self._functions[registers] = request.kernel.variant(module)
        return self._functions[registers]

    @cached_property
    def gaps(self) -> list[str]:
        program, gaps = self.plan.program, dict[str, str]()
        for number in program.having(Role.UNMODELLED):
            instruction = program.sites[number].instruction
            name = ".".join((instruction.opcode, *instruction.modifiers[:2]))
            frame = program.origins.users_frame(program.nodes[number])
            gaps.setdefault(name, f"{name} is not modelled ({frame.file}:{frame.line})")
        if any("cluster" in each.name for each in program.flow.functions[0].directives):
            gaps["clusters"] = "clusters are not modelled"
        return list(gaps.values())

    @cached_property
    def _multiplies_matrices(self) -> bool:
        return any(each.opcode in _MATRIX_OPCODES for each in self.plan.program.flow.code)


class _Family:
    """The variants for one way of sharing allocations."""

    def __init__(self, program: Program, allocations: dict[Root, int], settings: Settings) -> None:
        self._plan = partial(Plan, program, allocations, settings.granularity, settings.locks)
        unproven = self._plan()
        self._proofs = Proofs(unproven, allocations, settings.granularity)
        self._variants: dict[Apart, Variant] = {frozenset(): Variant(unproven)}

    def variant(self, launch: Launch, addresses: list[range]) -> Variant:
        if (apart := self._proofs.apart(launch, addresses)) not in self._variants:
            self._variants[apart] = Variant(self._plan(apart))
        return self._variants[apart]


class _Forms(NamedTuple):
    program: Program
    families: dict[object, _Family]


_forms = weakref.WeakKeyDictionary[LoadedKernel, _Forms]()


def spans_of(request: Request) -> list[Span]:
    return sorted([*request.spans, *request.kernel.variables.spans.values()])


def variant_for(request: Request, settings: Settings) -> tuple[Variant, list[range]]:
    """With the addresses of the allocations that its plan has numbered."""
    kernel = request.kernel
    if kernel not in _forms:
        _forms[kernel] = _Forms(Program(kernel.compiled, request.private_shared), {})
    program, families = _forms[kernel]
    starts, ends = _allocations(spans_of(request))
    numbers: dict[int, int] = {}
    allocations: dict[Root, int] = {}
    for root in program.provenance.roots:
        address = _address(request, root)
        if (index := bisect.bisect(starts, address) - 1) >= 0 and address <= ends[index]:
            allocations[root] = numbers.setdefault(index, len(numbers))
    key = (*allocations.items(), settings.granularity, settings.locks)
    if key not in families:
        families[key] = _Family(program, allocations, settings)
    addresses = [range(starts[index], ends[index]) for index in numbers]
    return families[key].variant(request.launch, addresses), addresses


def _allocations(spans: list[Span]) -> tuple[list[int], list[int]]:
    """Spans that overlap are one."""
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
    position, offset = root
    return int.from_bytes(request.launch.parameters[position][offset : offset + 8], "little")
