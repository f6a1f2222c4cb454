"""Rewrites a kernel to read its parameters from a block of global memory.

A CUDA graph freezes the parameters of a captured launch. A rewritten kernel has only the address
of the block frozen, so the host can change its arguments between replays.

Within the entry, every address in the parameter space becomes an address in the block. That needs
no data-flow analysis: only a kernel parameter's address may be taken there, so an `ld.param`
through a register always reads a kernel parameter.
"""

import re
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import replace

from warpstore.errors import CompileError
from warpstore.ptx import linking, symbols, tree

BLOCK_ALIGNMENT = 256

_WIDEST_LOAD = 16
_PARAMETER = tree.Variable("param", "u64", "__ws_parameter_block")
_BASE = tree.Name("%__ws_parameter_base")
_PARAM_SPACES = {"param", "param::entry", "param::func"}
_VECTORS = {"v2": 2, "v4": 4, "v8": 8}
_OPAQUE_TYPES = {"texref", "samplerref", "surfref"}
_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d{0,9})")
_SYMBOL = re.compile(r"[\w$%]+")

# The variables in scope. A family of registers such as `%r<8>` is under the key `%r<>`.
_Visible = ChainMap[str, tree.Variable]


def with_indirect_parameters(module: tree.Module, entry: str) -> tuple[tree.Module, list[int]]:
    """Replace the parameters of a kernel with the address of a block that holds them.

    The block must be aligned to `BLOCK_ALIGNMENT`, and must not change during a launch.

    Args:
        module: The module that defines the kernel. Its other functions stay as they are.
        entry: The kernel's symbol.

    Returns:
        The new module, and the byte offset in the block of each original parameter. The offsets
        ascend, and may leave more padding than the driver's own layout does.

    Raises:
        CompileError: There is no such kernel, or it uses a parameter in a way that has no
            equivalent in global memory.
    """
    kernel = module.definitions.get(entry)
    if kernel is None or kernel.kind != "entry":
        raise CompileError(f"the PTX has no kernel named {entry!r}")
    if tree.Directive("address_size", ("64",)) not in module.items:
        raise _unsupported(kernel, kernel.line, "the PTX lacks .address_size 64")
    rewriter = _Rewriter(kernel)
    body = rewriter.body()
    for item in linking.Slicer(module).slice(entry).items:
        if isinstance(item, tree.Function | tree.Variable):
            _check_reachable(kernel, item, takes_addresses=rewriter.takes_addresses)

    def rename(symbol: re.Match[str]) -> str:
        return _PARAMETER.name if symbol[0] in rewriter.offsets else symbol[0]

    items: list[tree.Item] = []
    for item in module.items:
        if isinstance(item, tree.Function) and item.name == entry:
            item = replace(item, parameters=(_PARAMETER,), body=item.body and body)
        elif isinstance(item, tree.Section) and item.name == ".debug_info":
            item = replace(item, text=_SYMBOL.sub(rename, item.text))  # it must name what exists
        items.append(item)
    return tree.Module(tuple(items)), list(rewriter.offsets.values())


class _Rewriter:
    def __init__(self, kernel: tree.Function) -> None:
        self._kernel = kernel
        self.offsets = dict(_layout(kernel))
        self.takes_addresses = False

    def body(self) -> tree.Scope:
        assert self._kernel.body
        parameters = ChainMap({each.name: each for each in self._kernel.parameters})
        return tree.Scope(
            (
                tree.Variable("reg", "b64", _BASE.name),
                tree.Instruction("ld", ("param", "u64"), (_BASE, tree.Address(_PARAMETER.name))),
                tree.Instruction("cvta", ("to", "global", "u64"), (_BASE, _BASE)),
                *self._statements(self._kernel.body, parameters),
            )
        )

    def _statements(self, scope: tree.Scope, outer: _Visible) -> Iterator[tree.Statement]:
        visible = outer.new_child()
        for statement in scope.statements:
            if isinstance(statement, tree.Instruction):
                yield from self._instruction(statement, visible)
            elif isinstance(statement, tree.Scope):
                yield tree.Scope(tuple(self._statements(statement, visible)))
            else:
                if isinstance(statement, tree.Variable):
                    visible[statement.name + "<>" * (statement.count is not None)] = statement
                yield statement

    def _instruction(
        self, instruction: tree.Instruction, visible: _Visible
    ) -> list[tree.Instruction]:
        opcode, operands = instruction.opcode, instruction.operands
        named = (_find(visible, name) for name in tree.names(operands))
        variables = [each for each in named if each and each.space == "param"]
        parameter = next(filter(self._is_kernel_parameter, variables), None)
        in_param_space = not _PARAM_SPACES.isdisjoint(instruction.modifiers)
        if not parameter and (opcode in ("ld", "st", "call") if variables else not in_param_space):
            return [instruction]  # it uses only the `.param` variables of a call, or none

        if "param::func" not in instruction.modifiers and (parameter or not variables):
            match opcode, operands:
                case "ld", (_, tree.Address(str(base), offset, ())) if in_param_space:
                    if parameter:
                        return [self._load_by_name(instruction, parameter, offset)]
                    if _is_wide_register(_find(visible, base)):
                        return [_global_load(instruction, tree.Address(base, offset))]
                case "mov" | "cvta", (tree.Name(), source) if _is_64_bit(instruction):
                    if not parameter:
                        return [_global_conversion(instruction)]
                    converts = in_param_space and "to" not in instruction.modifiers
                    if isinstance(source, tree.Name) and (opcode == "mov" or converts):
                        return self._take_address(instruction, parameter, source.offset)
        raise _no_equivalent(self._kernel, instruction)

    def _is_kernel_parameter(self, variable: tree.Variable) -> bool:
        return any(variable is each for each in self._kernel.parameters)

    def _load_by_name(
        self, load: tree.Instruction, parameter: tree.Variable, offset: int
    ) -> tree.Instruction:
        size = max(tree.TYPE_BITS.get(each, 8) for each in load.modifiers) // 8
        size *= max(_VECTORS.get(each, 1) for each in load.modifiers)
        position = self.offsets[parameter.name] + offset
        if not 0 <= offset <= parameter.nbytes - size:
            raise _unsupported(self._kernel, load.line, f"a load lies outside {parameter.name}")
        if position % max(size, 1):
            raise _unsupported(self._kernel, load.line, f"a load of {parameter.name} is misaligned")
        return _global_load(load, tree.Address(_BASE.name, position))

    def _take_address(
        self, instruction: tree.Instruction, parameter: tree.Variable, offset: int
    ) -> list[tree.Instruction]:
        self.takes_addresses = True
        target = instruction.operands[0]
        operands = (target, _BASE, tree.Integer(self.offsets[parameter.name] + offset))
        add = replace(instruction, opcode="add", modifiers=("s64",), operands=operands)
        if instruction.opcode == "mov":
            return [add]
        return [add, _global_conversion(replace(instruction, operands=(target, target)))]


def _layout(kernel: tree.Function) -> Iterator[tuple[str, int]]:
    """Yield each parameter's name and offset.

    A global load faults if it is misaligned, so a parameter is aligned for the widest vector load
    that fits in it, whatever it declares.
    """
    end = 0
    for parameter in kernel.parameters:
        if parameter.type in _OPAQUE_TYPES:
            raise _unsupported(kernel, parameter.line, f"{parameter.name} is a .{parameter.type}")
        if parameter.alignment > BLOCK_ALIGNMENT:
            problem = f"{parameter.name} is aligned to more than {BLOCK_ALIGNMENT} bytes"
            raise _unsupported(kernel, parameter.line, problem)
        widest_load = min(1 << parameter.nbytes.bit_length() >> 1, _WIDEST_LOAD)
        offset = end + -end % max(parameter.alignment, widest_load)
        yield parameter.name, offset
        end = offset + parameter.nbytes


def _check_reachable(
    kernel: tree.Function, item: tree.Function | tree.Variable, *, takes_addresses: bool
) -> None:
    """Raise if something that the kernel reaches depends on where its parameters are."""
    if kernel.name in symbols.mentioned(item):
        raise _unsupported(kernel, item.line, f"{item.name} takes the address of the kernel")
    if not (takes_addresses and isinstance(item, tree.Function) and item.body):
        return
    statements = list(tree.walk(item.body))
    declared = [*item.results, *item.parameters, *statements]
    own = {e.name for e in declared if isinstance(e, tree.Variable) and e.space == "param"}
    for each in statements:
        if not isinstance(each, tree.Instruction):
            continue
        # A tensor map in global memory needs a proxy fence that one in a parameter does not.
        if "tensor" in each.modifiers:
            raise _no_equivalent(kernel, each)
        # Other kernels may call the function too, so it cannot be rewritten.
        may_be_kernels = item.kind == "func" and {"param", "param::entry"} & {*each.modifiers}
        if may_be_kernels and own.isdisjoint(tree.names(each.operands)):
            problem = f"{each.mnemonic} in the function {item.name} may refer to one of them"
            raise _unsupported(kernel, each.line, problem)


def _find(visible: _Visible, name: str) -> tree.Variable | None:
    numbered = _NUMBERED.fullmatch(name)
    for scope in visible.maps:
        if name in scope:
            return scope[name]
        family = scope.get(f"{numbered[1]}<>") if numbered else None
        if numbered and family and int(numbered[2]) < (family.count or 0):
            return family
    return None


def _is_wide_register(variable: tree.Variable | None) -> bool:
    return variable is not None and variable.space == "reg" and variable.element_bytes == 8


def _is_64_bit(instruction: tree.Instruction) -> bool:
    return not {"u64", "s64", "b64"}.isdisjoint(instruction.modifiers)


def _global_load(load: tree.Instruction, address: tree.Address) -> tree.Instruction:
    shape = (each for each in load.modifiers if each in _VECTORS or each in tree.TYPE_BITS)
    return replace(load, modifiers=("global", "nc", *shape), operands=(load.operands[0], address))


def _global_conversion(cvta: tree.Instruction) -> tree.Instruction:
    modifiers = tuple("global" if each in _PARAM_SPACES else each for each in cvta.modifiers)
    return replace(cvta, modifiers=modifiers)


def _no_equivalent(kernel: tree.Function, instruction: tree.Instruction) -> CompileError:
    problem = f"this {instruction.mnemonic} has no equivalent there"
    return _unsupported(kernel, instruction.line, problem)


def _unsupported(kernel: tree.Function, line: int, problem: str) -> CompileError:
    return CompileError(
        f"PTX line {line}: cannot move the parameters of {kernel.name} to global memory: {problem}"
    )
