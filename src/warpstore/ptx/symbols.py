"""Finding and rewriting the uses of a module's variables and functions."""

from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import replace

from warpstore.ptx import initializers, tree

# Takes a statement and the names that local declarations shadow there, and returns its replacement.
Rewrite = Callable[[tree.Statement, Set[str]], tree.Statement]


def rewrite_body(function: tree.Function, rewrite: Rewrite) -> tree.Function:
    """Return the function with `rewrite` applied to each statement, in nested scopes too."""

    def visit(scope: tree.Scope, outer: Set[str]) -> tree.Scope:
        own = {each.name for each in scope.statements if isinstance(each, _DECLARATIONS)}
        shadowed = outer | own if own else outer
        return tree.Scope(
            tuple(
                visit(each, shadowed) if isinstance(each, tree.Scope) else rewrite(each, shadowed)
                for each in scope.statements
            )
        )

    if function.body is None:
        return function
    parameters = {each.name for each in (*function.results, *function.parameters)}
    return replace(function, body=visit(function.body, parameters))


_DECLARATIONS = (tree.Variable, tree.Label, tree.Targets, tree.Prototype)


def map_operands(
    operands: Iterable[tree.Operand], change: Callable[[tree.Name], tree.Name]
) -> tuple[tree.Operand, ...]:
    """Apply `change` to every name. The base of an address is passed as a name with no offset."""

    def one(operand: tree.Operand) -> tree.Operand:
        match operand:
            case tree.Name():
                return change(operand)
            case tree.Address(str(base), offset, coordinates):
                changed = change(tree.Name(base)).name
                return tree.Address(changed, offset, map_operands(coordinates, change))
            case tree.Vector(items) | tree.Arguments(items):
                return type(operand)(map_operands(items, change))
        return operand

    return tuple(map(one, operands))


def callee(instruction: tree.Instruction) -> tree.Name | None:
    """Return a call's target, a function or a register. Return None for any other instruction."""
    if instruction.opcode != "call":
        return None
    return next((each for each in instruction.operands if isinstance(each, tree.Name)), None)


def mentioned(item: tree.Variable | tree.Function, *, calls: bool = True) -> Iterator[str]:
    """Yield the names that an item uses, including its own registers and labels."""
    if isinstance(item, tree.Variable):
        yield from initializers.references(item.initializer)
    elif item.body:
        for each in tree.walk(item.body):
            if isinstance(each, tree.Instruction) and (calls or each.opcode != "call"):
                yield from tree.names(each.operands)
            elif isinstance(each, tree.Targets):
                yield from each.targets
            elif isinstance(each, tree.Variable):
                yield from mentioned(each)


def address_taken(module: tree.Module) -> list[str]:
    """Return the functions whose address is taken, which an indirect call can reach."""
    items = [each for each in module.items if isinstance(each, tree.Variable | tree.Function)]
    named = {name for item in items for name in mentioned(item, calls=False)}
    functions = [each for each in items if isinstance(each, tree.Function) and each.kind == "func"]
    return sorted({each.name for each in functions} & named)
