"""Moves a kernel's shuffles, votes and matches into functions of their own, for a GPU.

A hook can leave a warp diverged where the kernel alone never is, and ptxas gets that case wrong in
two ways. Its code for a diverged warp uses predicate P6 as scratch, even while that holds a bit
which the kernel has tested. And it drops the wait for a mask that came from `activemask`. In a
function of its own, an instruction has no live predicate and a mask of unknown origin.
"""

from collections.abc import Iterator
from dataclasses import replace

from warpstore.checker.analysis.normalization import rewritten
from warpstore.checker.instrument.snippets import render_operand, statements
from warpstore.ptx import tree
from warpstore.ptx.parser import parse

_OPCODES = {"shfl", "vote", "match", "redux"}
_PREFIX = "__collective_"
_SINK: tree.Operand = tree.Name("_")


def with_outlined_collectives(module: tree.Module) -> tree.Module:
    functions: dict[str, tree.Function] = {}

    def outline(statement: tree.Statement) -> list[tree.Statement]:
        if not isinstance(statement, tree.Instruction) or statement.opcode not in _OPCODES:
            return [statement]
        name = _PREFIX + statement.mnemonic.replace(".", "_")
        if name not in functions:
            functions[name] = _function(name, statement)
        return statements(_call(name, statement))

    items = [
        replace(each, body=rewritten(each.body, outline))
        if isinstance(each, tree.Function) and each.body
        else each
        for each in module.items
    ]
    start = next(i for i, each in enumerate(items) if not isinstance(each, tree.Directive))
    return tree.Module((*items[:start], *functions.values(), *items[start:]))


def _input_types(instruction: tree.Instruction) -> Iterator[str]:
    is_wide = "b64" in instruction.modifiers
    yield "pred" if instruction.opcode == "vote" else "b64" if is_wide else "b32"
    yield from ["b32"] * (len(instruction.operands) - 2)


def _gives_predicate(instruction: tree.Instruction) -> bool:
    return instruction.opcode == "vote" and "ballot" not in instruction.modifiers


def _function(name: str, instruction: tree.Instruction) -> tree.Function:
    """Return a function whose result has the instruction's word, and above it its predicate."""
    kinds = list(_input_types(instruction))
    inputs = [f"%in{index}" for index in range(len(kinds))]
    parameters = [
        f".reg .{kind.replace('pred', 'b32')} {each}"
        for kind, each in zip(kinds, inputs, strict=True)
    ]
    test = ""
    if kinds[0] == "pred":
        test, inputs[0] = "setp.ne.u32 %vote, %in0, 0;", "%vote"
    has_pair = instruction.opcode == "shfl" or instruction.mnemonic.startswith("match.all")
    result = "%flag" if _gives_predicate(instruction) else "%word|%flag" if has_pair else "%word"
    text = f""".version 9.0
        .func (.reg .b64 %both) {name}({", ".join(parameters)}) {{
            .reg .b32 %word, %high; .reg .pred %vote, %flag;
            mov.b32 %word, 0; mov.pred %flag, 0; {test}
            {instruction.mnemonic} {result}, {", ".join(inputs)};
            selp.b32 %high, 1, 0, %flag; mov.b64 %both, {{%word, %high}}; ret;
        }}"""
    return parse(text).definitions[name]


def _call(name: str, instruction: tree.Instruction) -> str:
    result, *operands = instruction.operands
    word, flag = (result.first, result.second) if isinstance(result, tree.Pair) else (result, _SINK)
    word, flag = (_SINK, word) if _gives_predicate(instruction) else (word, flag)
    text = ".reg .b64 %ws_both; .reg .b32 %ws_low, %ws_high;"
    for index, (kind, operand) in enumerate(zip(_input_types(instruction), operands, strict=True)):
        text += f".reg .{kind.replace('pred', 'b32')} %ws_in{index};"
        if isinstance(operand, tree.Name) and kind == "pred":
            values = "0, 1" if operand.negated else "1, 0"
            text += f"selp.b32 %ws_in{index}, {values}, {operand.name};"
        else:
            text += f"mov.{kind.replace('pred', 'b32')} %ws_in{index}, {render_operand(operand)};"
    inputs = ", ".join(f"%ws_in{index}" for index in range(len(operands)))
    text += f"call (%ws_both), {name}, ({inputs}); mov.b64 {{%ws_low, %ws_high}}, %ws_both;"
    if word != _SINK:
        text += f"mov.b32 {render_operand(word)}, %ws_low;"
    if flag != _SINK:
        text += f"setp.ne.u32 {render_operand(flag)}, %ws_high, 0;"
    if guard := instruction.guard:
        skipping = render_operand(replace(guard, negated=not guard.negated))
        text = f"@{skipping} bra $ws_skip; {text} $ws_skip:"
    return f"{{ {text} }}"
