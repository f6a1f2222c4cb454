"""Printing of a syntax tree as PTX text, which parses back to an equal tree."""

from collections.abc import Iterable, Iterator
from typing import assert_never

from warpstore.ptx import tree


def render(module: tree.Module) -> str:
    return "".join(f"{line}\n" for item in module.items for line in _item(item))


def render_instruction(instruction: tree.Instruction) -> str:
    guard = f"@{_value(instruction.guard)} " if instruction.guard else ""
    return f"{guard}{instruction.mnemonic} {_values(instruction.operands)}".rstrip() + ";"


def _item(item: tree.Item) -> Iterator[str]:
    match item:
        case tree.File(index, path, details):
            yield ", ".join([f'.file {index} "{path}"', *map(str, details)])
        case tree.Section(name, text):
            yield from (f".section {name}", "{", text, "}")
        case tree.Function():
            linkage = f".{item.linkage} " if item.linkage else ""
            yield f"{linkage}.{item.kind} {_signature(item, item.name)}"
            yield from _statement(item.body) if item.body else [";"]
        case _:
            yield from _statement(item)


def _statement(statement: tree.Statement) -> Iterator[str]:
    match statement:
        case tree.Instruction():
            yield render_instruction(statement)
        case tree.Label(name):
            yield f"{name}:"
        case tree.Variable():
            yield f"{_variable(statement)};"
        case tree.Location():
            yield _location(statement)
        case tree.Directive():
            yield _directive(statement)
        case tree.Targets(name, kind, targets):
            yield f"{name}: .{kind} {', '.join(targets)};"
        case tree.Prototype(name):
            yield f"{name}: .callprototype {_signature(statement, '_')};"
        case tree.Scope(statements):
            yield "{"
            for inner in statements:
                indent = "" if isinstance(inner, tree.Label) else "\t"
                yield from (indent + line for line in _statement(inner))
            yield "}"
        case _:
            assert_never(statement)


def _signature(function: tree.Function | tree.Prototype, name: str) -> str:
    results = f"({', '.join(map(_variable, function.results))}) " if function.results else ""
    heading = f"{results}{name} ({', '.join(map(_variable, function.parameters))})"
    return " ".join([heading, *map(_directive, function.directives)])


def _directive(directive: tree.Directive) -> str:
    ending = ";" if directive.name in ("pragma", "alias") else ""
    return f".{directive.name} {', '.join(directive.arguments)}".rstrip() + ending


def _location(location: tree.Location) -> str:
    text = f".loc {location.file} {location.line} {location.column}"
    if (caller := location.inlined_at) and location.function_name:
        text += f", function_name {_value(location.function_name)}"
        text += f", inlined_at {caller.file} {caller.line} {caller.column}"
    return text


def _variable(variable: tree.Variable) -> str:
    is_pointer = variable.attributes.startswith(".ptr")
    count = "" if variable.count is None else f"<{variable.count}>"
    shape = "".join("[]" if extent is None else f"[{extent}]" for extent in variable.shape)
    parts = [
        variable.linkage and f".{variable.linkage}",
        f".{variable.space}",
        None if is_pointer else variable.attributes,
        f".align {variable.align}" if variable.align else None,
        f".v{variable.vector}" if variable.vector > 1 else None,
        f".{variable.type}",
        variable.attributes if is_pointer else None,
        f"{variable.name}{count}{shape}",
        None if variable.initializer is None else f"= {_value(variable.initializer)}",
    ]
    return " ".join(filter(None, parts))


def _values(values: Iterable[tree.Operand | tree.Initializer]) -> str:
    return ", ".join(map(_value, values))


def _with_offset(base: str, offset: int) -> str:
    return f"{base}+{offset}" if offset else base


def _value(value: tree.Operand | tree.Initializer) -> str:
    match value:
        case tree.Name(name, offset, negated):
            return "!" * negated + _with_offset(name, offset)
        case tree.Integer(number):
            return str(number)
        case tree.Float(bits, width):
            return f"0f{bits:08X}" if width == 32 else f"0d{bits:016X}"
        case tree.Address(base, offset, coordinates):
            start = _with_offset(base, offset) if base else str(offset)
            return f"[{', '.join([start, *map(_value, coordinates)])}]"
        case tree.Vector(items):
            return f"{{{_values(items)}}}"
        case tree.Arguments(items):
            return f"({_values(items)})"
        case tree.Pair(first, second):
            return f"{_value(first)}|{_value(second)}"
        case tree.Reference(name, offset, generic, mask):
            address = _with_offset(f"generic({name})" if generic else name, offset)
            return address if mask is None else f"0x{mask:X}({address})"
        case tuple():
            return f"{{{_values(value)}}}"
        case _:
            assert_never(value)
