"""Removes the loads that Triton makes in threads which never use the value.

If a tensor has fewer elements than its block has threads, several threads hold each element. All of
them load it and only the first stores it, so `tl.store(p, tl.load(p) + 1)` has dead reads that race
with the write. Those reads are predicated off. A read whose value can have any effect stays, since
that race is real.

This is a backward liveness analysis over threads. The threads that need a value are represented by
its idle bits: the bits of `%tid.x` that are 0 in all of them.
"""

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from warpstore.checker.analysis.classifier import sites_of
from warpstore.checker.analysis.flow import instructions
from warpstore.checker.analysis.normalization import rewritten
from warpstore.checker.instrument.snippets import render_operand, statements
from warpstore.ptx import tree

_THREADS = np.arange(1024)
_ALL_BITS, _LANE_BITS = 1023, 31
_MAX_GUARD_DEPTH = 32
# Each gives its first operand a value that depends only on the others, in the same thread.
_ARITHMETIC = frozenset(
    """abs add and bfe bfi brev clz copysign cos cvt cvta div ex2 fma lg2 lop3 mad max min mov mul
    neg not or popc prmt rcp rem rsqrt selp setp shf shl shr sin sqrt sub tanh xor""".split()  # noqa: SIM905
)
# The operations that Triton applies to a thread id. Values stay below 2**31, so have no sign.
_THREAD_ID_OPS: dict[str, Callable[..., Any]] = {
    "mov": lambda value: value,
    "and": operator.and_,
    "or": operator.or_,
    "shr": operator.rshift,
    "bfe": lambda value, start, length: value >> start & (1 << length) - 1,
    "setp.eq": operator.eq,
    "setp.lt": operator.lt,
}


def without_idle_loads(function: tree.Function) -> tree.Function:
    body = rewritten(function.body or tree.Scope(()), _Liveness(function).predicate_load)
    return replace(function, body=body)


class _Liveness:
    def __init__(self, function: tree.Function) -> None:
        code = list(instructions(function))
        counts = Counter(name for each in code for name in tree.names(each.operands[:1]))
        self._definitions = {
            each.operands[0].name: each
            for each in code
            if each.operands and isinstance(each.operands[0], tree.Name) and not each.guard
            if counts[each.operands[0].name] == 1
        }
        self._guarded_out = functools.cache(self._find_guarded_out)
        self._by_thread = functools.cache(self._find_by_thread)
        self._idle: dict[str, int] = defaultdict(lambda: _ALL_BITS)
        while sum(map(self._propagate, reversed(code))):
            pass

    def predicate_load(self, statement: tree.Statement) -> list[tree.Statement]:
        if not isinstance(statement, tree.Instruction) or not _is_plain_load(statement):
            return [statement]
        if not (idle := self._idle_in_results(statement)):
            return [statement]
        also, guard = (
            (".and", f", {render_operand(statement.guard)}") if statement.guard else ("", "")
        )
        test = statements(f"""
            .reg .b32 %__ws_replica; .reg .pred %__ws_needed;
            mov.u32 %__ws_replica, %tid.x; and.b32 %__ws_replica, %__ws_replica, {idle};
            setp.eq{also}.u32 %__ws_needed, %__ws_replica, 0{guard};
        """)
        return [tree.Scope((*test, replace(statement, guard=tree.Name("%__ws_needed"))))]

    def _idle_in_results(self, instruction: tree.Instruction) -> int:
        results = (self._idle[name] for name in tree.names(instruction.operands[:1]))
        return functools.reduce(operator.and_, results, _ALL_BITS)

    def _propagate(self, instruction: tree.Instruction) -> bool:
        """Mark an instruction's sources as live where it is. Return whether anything changed."""
        opcode, modifiers, operands = (
            instruction.opcode,
            instruction.modifiers,
            instruction.operands,
        )
        idle, sources = 0, operands
        if _is_plain_load(instruction) or (opcode in _ARITHMETIC and "cc" not in modifiers):
            idle, sources = self._idle_in_results(instruction), operands[1:]
        elif opcode == "shfl" and not instruction.guard:
            partner = operands[2] if "bfly" in modifiers else None
            crossed = partner.value if isinstance(partner, tree.Integer) else _LANE_BITS
            idle, sources = self._idle_in_results(instruction) & ~crossed, operands[1:]
        names = list(tree.names(sources))
        if guard := instruction.guard:
            names.append(guard.name)
            idle |= 0 if guard.negated else self._guarded_out(guard.name)
        changed = [name for name in names if self._idle[name] & ~idle]
        for name in changed:
            self._idle[name] &= idle
        return bool(changed)

    def _find_guarded_out(self, predicate: str, depth: int = 0) -> int:
        """Return the idle bits of the threads in which a predicate can be true, for any data."""
        definition = self._definitions.get(predicate)
        if definition and definition.mnemonic == "and.pred" and depth < _MAX_GUARD_DEPTH:
            parts = [e for e in definition.operands[1:] if isinstance(e, tree.Name)]
            bits = (self._guarded_out(each.name, depth + 1) for each in parts if not each.negated)
            return functools.reduce(operator.or_, bits, 0)
        holds = self._by_thread(tree.Name(predicate), _MAX_GUARD_DEPTH)
        if holds is None:
            return 0
        return _ALL_BITS & ~int(np.bitwise_or.reduce(_THREADS * (holds != 0)))

    def _find_by_thread(self, operand: tree.Operand, depth: int) -> Any:
        """Return an operand's value in each thread, or None unless it depends on `%tid.x` alone."""
        if isinstance(operand, tree.Integer):
            return operand.value if 0 <= operand.value < 2**31 else None
        if not isinstance(operand, tree.Name) or operand.negated or not depth:
            return None
        if operand.name == "%tid.x":
            return _THREADS
        if not (definition := self._definitions.get(operand.name)):
            return None
        operation, _, kind = definition.mnemonic.rpartition(".")
        if operation not in _THREAD_ID_OPS or kind not in ("b32", "u32", "pred"):
            return None
        values = [self._by_thread(each, depth - 1) for each in definition.operands[1:]]
        return None if any(each is None for each in values) else _THREAD_ID_OPS[operation](*values)


def _is_plain_load(instruction: tree.Instruction) -> bool:
    loads = instruction.opcode == "ld" and "global" in instruction.modifiers
    return loads and not any(each.strength for each in sites_of(instruction))
