"""The accesses that guards can cover, and the memory that each is meant to stay in."""

import re
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import NamedTuple

from warpstore.checker.analysis.dataflow import Dataflow
from warpstore.checker.analysis.program import Program
from warpstore.checker.analysis.provenance import PRIVATE, SHARED, Root
from warpstore.checker.analysis.sites import Role, Shape, Site, callee_of
from warpstore.ptx import tree

BY_ROWS = ("ldmatrix", "stmatrix")  # each lane names a row, and the warp accesses them together

_OPCODES = {"ld", "ldu", "st", "atom", "red", *BY_ROWS}
_SPACES = {"global", "shared", "local", "param"}
_NEVER_WRITES = re.compile(r"ld|prefetch|.*\.prefetch|wmma\.load|tex|tld4|suld|fence|\w+policy")
_RESERVED, _RESERVED_BYTES = "%reserved_smem_offset", 1024
_MOST_POINTERS = 64  # each takes room among the kernel's parameters


class Access(NamedTuple):
    """A site, and its targets. A generic access can have some of both kinds."""

    node: int
    site: Site
    address: tree.Address
    roots: tuple[Root, ...]  # the arguments and global variables that its pointer derives from
    is_anywhere: bool  # it may be in global memory, by a pointer of unknown origin
    variables: tuple[str, ...]  # the shared variables that it may be in

    @property
    def is_through_map(self) -> bool:
        """Whether it is the global side of a tensor copy, whose root is a tensor map."""
        return self.site.shape is Shape.BOX and self.site.space == "global"


class Accesses:
    """The launch-independent part of the analysis."""

    def __init__(self, program: Program) -> None:
        self.program = program
        # The size of each shared variable, or None for one that is dynamic.
        self.sizes: dict[str, int | None] = {
            each.name: None if each.linkage == "extern" else each.nbytes
            for each in program.shared_variables
        }
        self.names = {name for each in program.flow.code for name in tree.names(each.operands)}
        self.sizes |= {n: _RESERVED_BYTES for n in sorted(self.names) if n.startswith(_RESERVED)}
        self.dataflow = Dataflow(program.flow, self.sizes)

    @cached_property
    def reaches_hidden_memory(self) -> bool:
        """Whether a pointer may lead to the kernel's parameters or to a grid barrier's word."""
        code = self.program.flow.code
        return any(name.startswith("%envreg") for name in self.names) or any(
            each.opcode == "cvta" and each.modifiers[0].startswith("param") for each in code
        )

    @cached_property
    def has_only_direct_calls(self) -> bool:
        """Whether functions can be given more parameters, which their guards need."""
        items, code = self.program.module.items, self.program.flow.code
        declared = {each.name for each in items if isinstance(each, tree.Function)}
        has_alias = any(isinstance(each, tree.Directive) and each.name == "alias" for each in items)
        return not has_alias and all(callee_of(e) in declared for e in code if e.opcode == "call")

    @cached_property
    def dominates(self) -> Callable[[int, int], bool]:
        return self.program.flow.dominance()

    @cached_property
    def loads(self) -> set[tuple[object, str | None, int]]:
        """The place in the source, the base and the offset of every load."""
        return {
            (site.instruction.location, site.address.base, site.address.offset)
            for site in self.program.sites.values()
            if site.instruction.opcode == "ld" and site.address
        }

    @cached_property
    def unseen_writes(self) -> tuple[bool, set[str]]:
        """Whether writes that get no guard may reach global memory, and which shared variables."""
        program, in_global, in_shared = self.program, False, set[str]()
        plain = program.nodes_of(number for number, site in program.sites.items() if is_plain(site))
        for node, each in enumerate(program.flow.code):
            if each.opcode == "mapa" or "shared::cluster" in each.modifiers:
                in_shared.update(self.sizes)
            target = next((o for o in each.operands if isinstance(o, tree.Address)), None)
            if node in plain or not target or _NEVER_WRITES.match(each.mnemonic):
                continue
            stated = (modifier.partition("::")[0] for modifier in each.modifiers)
            space = next((name for name in stated if name in _SPACES), "generic")
            on_mbarrier = each.mnemonic.startswith(("mbarrier", "cp.async.mbarrier"))
            in_global |= space in ("global", "generic") and not on_mbarrier
            if space in ("shared", "generic"):
                in_shared.update(self.dataflow.variables(node, target.base or "") or self.sizes)
        return in_global, in_shared

    def is_predicate(self, node: int, operand: tree.Operand) -> bool:
        name = operand.name if isinstance(operand, tree.Name) else ""
        writers = self.dataflow.writers.get(self.dataflow.register(node, name), ())
        code = [self.program.flow.code[each] for each in writers]
        return any(each.opcode in ("setp", "testp") or "pred" in each.modifiers for each in code)

    def resolve(self, pointers: Collection[Root]) -> list[Access]:
        """Return the accesses, given which roots are pointers to known memory."""
        return list(self._resolve(list(pointers)))

    def _resolve(self, pointers: list[Root]) -> Iterator[Access]:
        program = self.program
        solved = program.provenance.solve({root: n for n, root in enumerate(pointers)})
        for number, site in program.sites.items():
            if not (_can_be_guarded(site) and site.address):
                continue
            node, base = program.nodes[number], site.address.base or ""
            targets = solved.targets(node, site)
            in_global = frozenset() if site.instruction.opcode in BY_ROWS else targets - {SHARED}
            # A generic pointer to constant memory looks like one to global memory.
            value = solved.values.get(self.dataflow.register(node, base), ())
            is_mixed = PRIVATE in value and site.shape is not Shape.BOX
            roots = tuple(
                pointers[each] for each in sorted(in_global) if 0 <= each < _MOST_POINTERS
            )
            # Only the entry has the pointers' bounds.
            in_entry = program.flow.owners[node].kind == "entry"
            if is_mixed or len(roots) < len(in_global) or not in_entry:
                roots = ()
            variables = self._variables(node, base) if SHARED in targets else ()
            yield Access(node, site, site.address, roots, bool(in_global and not roots), variables)

    def _variables(self, node: int, base: str) -> tuple[str, ...]:
        if known := self.dataflow.variables(node, base):
            return tuple(sorted(known))
        return tuple(self.sizes) if self.knows_every_variable else ()

    @cached_property
    def knows_every_variable(self) -> bool:
        """False if one is declared in an inner scope, where other code cannot name it."""
        spaces = self.program.provenance.spaces
        return all(name in self.sizes for name in self.names if spaces.get(name) == "shared")


def _can_be_guarded(site: Site) -> bool:
    instruction = site.instruction
    is_im2col = site.space == "global" and any("im2col" in each for each in instruction.modifiers)
    return site.role is Role.ACCESS and instruction.opcode != "tensormap" and not is_im2col


def is_plain(site: Site) -> bool:
    """Return whether a site accesses a few bytes at its address, so that shadows can follow it."""
    opcode, modifiers = site.instruction.opcode, site.instruction.modifiers
    is_copy = opcode == "cp" and modifiers[1] in ("ca", "cg")
    is_simple = opcode in _OPCODES and not {"async", "bulk"} & set(modifiers)
    return site.role is Role.ACCESS and (is_copy or is_simple)
