"""Rewrites a module to use variables that are allocated outside it.

Their addresses come from a table that is filled after loading, so the PTX is the same in every run.
"""

import hashlib
from collections.abc import Collection, Set
from dataclasses import replace

from warpstore.ptx import symbols, tree
from warpstore.ptx.tokens import malformed

TABLE = "__ws_variable_addresses"
_TARGET, _MATCHES = tree.Name("%__ws_callee"), tree.Name("%__ws_is_callee")


def function_token(name: str) -> int:
    """Return a stand-in for a function's address that is valid in every loaded copy."""
    # The lowest bit must be clear: C++ uses it to mark a pointer to a virtual member.
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "little") << 4


def relocate(
    module: tree.Module, variables: Collection[str], functions: Collection[str]
) -> tuple[tree.Module, list[str]]:
    """Return the rewritten module, and the variables whose addresses go into `TABLE`, in order.

    Pointers to `functions` become tokens. If any of `variables` is in constant memory, all the
    constants move to global memory.
    """
    rewriter = _Rewriter(module, variables, functions)
    items: list[tree.Item] = []
    for item in module.items:
        if isinstance(item, tree.Function):
            item = symbols.rewrite_body(item, rewriter.rewrite)
        elif isinstance(item, tree.Variable) and item.name in variables:
            item = tree.Variable("global", "b8", item.name)  # debug data may still name it
        elif isinstance(item, tree.Variable) and item.space == "const" and rewriter.moves_constants:
            item = replace(item, space="global")
        items.append(item)
    added: list[tree.Item] = [replace(each, body=None) for each in rewriter.targets]
    if rewriter.slots:
        shape = (len(rewriter.slots),)
        added.append(tree.Variable("const", "u64", TABLE, shape=shape, linkage="visible"))
    declarations = (isinstance(each, tree.Variable | tree.Function) for each in items)
    first = next((index for index, found in enumerate(declarations) if found), len(items))
    return tree.Module((*items[:first], *added, *items[first:])), list(rewriter.slots)


class _Rewriter:
    def __init__(
        self, module: tree.Module, variables: Collection[str], functions: Collection[str]
    ) -> None:
        self._variables, self._functions = set(variables), set(functions)
        declared = {each.name: each for each in module.items if isinstance(each, tree.Function)}
        self._direct = declared.keys()
        declared.update(module.definitions)
        self.targets = [declared[name] for name in sorted(functions) if name in declared]
        self.slots: dict[str, int] = {}
        self.moves_constants = any(
            isinstance(each, tree.Variable) and each.space == "const" and each.name in variables
            for each in module.items
        )

    def rewrite(self, statement: tree.Statement, shadowed: Set[str]) -> tree.Statement:
        if not isinstance(statement, tree.Instruction):
            return statement
        if self.moves_constants and "const" in statement.modifiers:
            statement = _in_global_memory(statement)
        if callee := symbols.callee(statement):
            is_direct = callee.name in self._direct and callee.name not in shadowed
            return statement if is_direct or not self.targets else self._call(statement, callee)
        named = {name for name in tree.names(statement.operands) if name not in shadowed}
        if named & self._functions:
            operands = (
                tree.Integer(function_token(each.name))
                if isinstance(each, tree.Name) and each.name in named & self._functions
                else each
                for each in statement.operands
            )
            return replace(statement, operands=tuple(operands))
        moved = named & self._variables
        return self._through_table(statement, moved) if moved else statement

    def _through_table(self, instruction: tree.Instruction, moved: Set[str]) -> tree.Scope:
        if instruction.opcode in ("mov", "cvta") and instruction.modifiers[-1].endswith("32"):
            raise malformed(instruction.line, "the address of a variable needs 64 bits")
        before: list[tree.Statement] = []

        def load(name: tree.Name) -> tree.Name:
            if name.name not in moved:
                return name
            register = tree.Name(f"%__ws_variable{len(before)}_")
            slot = tree.Address(TABLE, 8 * self.slots.setdefault(name.name, len(self.slots)))
            before.append(tree.Variable("reg", "b64", register.name))
            before.append(tree.Instruction("ld", ("const", "u64"), (register, slot)))
            if name.offset:
                operands = (register, register, tree.Integer(name.offset))
                before.append(tree.Instruction("add", ("s64",), operands))
            return register

        operands = symbols.map_operands(instruction.operands, load)
        return tree.Scope((*before, replace(instruction, operands=operands)))

    def _call(self, call: tree.Instruction, pointer: tree.Name) -> tree.Scope:
        """Rewrite an indirect call to first map its token to the address in this loaded copy."""
        statements: list[tree.Statement] = [
            tree.Variable("reg", "b64", _TARGET.name),
            tree.Variable("reg", "pred", _MATCHES.name),
            tree.Instruction("mov", ("u64",), (_TARGET, pointer)),
        ]
        for target in self.targets:
            token = tree.Integer(function_token(target.name))
            statements += [
                tree.Instruction("setp", ("eq", "u64"), (_MATCHES, pointer, token)),
                tree.Instruction("mov", ("u64",), (_TARGET, tree.Name(target.name)), _MATCHES),
            ]
        operands = tuple(_TARGET if each is pointer else each for each in call.operands)
        return tree.Scope((*statements, replace(call, operands=operands)))


def _in_global_memory(instruction: tree.Instruction) -> tree.Instruction:
    if instruction.opcode == "isspacep":
        return instruction
    if instruction.opcode == "prefetch":  # a tensor map in global memory has a generic address
        return replace(instruction, modifiers=("tensormap",))
    modifiers = tuple("global" if each == "const" else each for each in instruction.modifiers)
    return replace(instruction, modifiers=modifiers)
