"""Tells if a wait at an mbarrier is a plain spin, which a thread leaves only when it succeeds."""

import operator
from collections.abc import Mapping

from warpstore.checker.analysis.classifier import sites_of
from warpstore.checker.analysis.dataflow import results
from warpstore.checker.analysis.flow import Flow
from warpstore.ptx import tree

_MAX_STEPS = 256
_LEAVING = ("ret", "exit", "trap", "call", "brx")
_BINARY = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}

# Registers that are known to be zero or one, once the wait has failed.
_Known = Mapping[str, int]


def is_plain_spin(flow: Flow, node: int) -> bool:
    """Return whether every path from a failed wait repeats it before anything else happens."""
    wait = flow.code[node]
    operands = set(tree.names(wait.operands[1:]))
    start = node + 1, frozenset((name, 0) for name in results(wait))
    seen, worklist = {start}, [start]
    while worklist:
        at, facts = worklist.pop()
        instruction, known = flow.code[at], dict(facts)
        runs = _value(instruction.guard, known) if instruction.guard else 1
        following = [(at + 1, facts)] * (runs != 1)
        if runs != 0 and not _is_retry(instruction, wait):
            written = results(instruction)
            if (
                instruction.opcode in _LEAVING
                or any(sites_of(instruction))
                or operands & {*written}
            ):
                return False
            after = {(name, value) for name, value in facts if name not in written}
            if len(written) == 1 and (value := _result(instruction, known)) is not None:
                after.add((written[0], value))
            following.append((flow.successors[at][-1], frozenset(after)))
        worklist += (each for each in following if each not in seen)
        seen.update(following)
        if len(seen) > _MAX_STEPS:
            return False
    return True


def _is_retry(instruction: tree.Instruction, wait: tree.Instruction) -> bool:
    return instruction.mnemonic == wait.mnemonic and instruction.operands[1:] == wait.operands[1:]


def _value(operand: tree.Operand, known: _Known) -> int | None:
    if isinstance(operand, tree.Integer):
        return operand.value if operand.value in (0, 1) else None
    if not isinstance(operand, tree.Name) or operand.name not in known:
        return None
    return known[operand.name] ^ operand.negated


def _result(instruction: tree.Instruction, known: _Known) -> int | None:
    """Evaluate the few instructions by which compilers turn a predicate into a branch."""
    values = [_value(each, known) for each in instruction.operands[1:]]
    is_integer = not any(each.startswith(("f", "bf")) for each in instruction.modifiers)
    match instruction.opcode, instruction.modifiers, values:
        case "selp", _, [first, second, int(choice)]:
            return first if choice else second
        case "mov" | "cvt", _, [value] if is_integer:
            return value
        case "not", ("pred",), [int(value)]:
            return 1 - value
        case "setp", ("eq" | "ne" as test, _), [int(a), int(b)] if is_integer:
            return int((a == b) == (test == "eq"))
        case opcode, _, [int(a), int(b)] if opcode in _BINARY:
            return int(_BINARY[opcode](a, b))
    return None
