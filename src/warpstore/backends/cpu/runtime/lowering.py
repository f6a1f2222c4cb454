"""Compiles the runtime's subset of Python to LLVM IR.

Every value is a 64-bit word: an integer, a truth value, or a pointer to a `Record` or an `Array`.
Arithmetic wraps, comparisons are signed, and `>>`, `//` and `%` are unsigned. `and` and `or` give
0 or 1. A `for` goes over `range(n)` or `bits(mask)`. A global must be an integer or a function.

The exception is `Lanes`, a vector of 32-bit integers. An operator applies to each lane, with a word
cut to 32 bits and repeated. A comparison gives -1 or 0, and `a if lanes else b` picks by lane.
"""

import ast
import builtins
import inspect
import typing
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from llvmlite import ir

from warpstore.backends.cpu.runtime import primitives
from warpstore.backends.cpu.runtime.records import WORD, Array, field, plain

I32, I64 = ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(I32, primitives.LANES)

_ARITHMETIC = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "udiv", ast.Mod: "urem"},
    **{ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor"},
    **{ast.LShift: "shl", ast.RShift: "lshr"},
}
_COMPARISONS = {
    **{ast.Eq: "==", ast.NotEq: "!=", ast.Is: "==", ast.IsNot: "!="},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="},
}


class _Typed(NamedTuple):
    value: ir.Value
    type: Any = int


def symbol(function: Callable[..., Any]) -> str:
    return f"warpstore_{function.__name__}"


def lower(exports: Iterable[Callable[..., Any]]) -> tuple[str, str]:
    """Compile the functions and their callees. Return their IR, and the IR of their primitives."""
    unit = _Unit()
    for function in exports:
        unit.function(function).linkage = ""
    used = (each.definition(declared.name) for each, declared in unit.primitives.items())
    return str(unit.module), primitives.DECLARATIONS + "".join(used)


class _Unit:
    def __init__(self) -> None:
        self.module = ir.Module()
        self.functions: dict[Callable[..., Any], ir.Function] = {}
        self.primitives: dict[primitives.Primitive, ir.Function] = {}

    def function(self, source: Callable[..., Any]) -> ir.Function:
        if isinstance(source, primitives.Primitive):
            if source not in self.primitives:
                name = f"warpstore_primitive{len(self.primitives)}"
                self.primitives[source] = self._declare(name, source.vectors)
            return self.primitives[source]
        if source not in self.functions:
            hints = typing.get_type_hints(source, include_extras=True)
            names = "return", *inspect.signature(source).parameters
            vectors = [hints[each] == primitives.Lanes for each in names]
            self.functions[source] = self._declare(symbol(source), vectors)
            self.functions[source].linkage = "internal"
            # Each frame of a suspended thread costs cache misses on resume.
            inlining = "noinline" if source in primitives.OUTLINED else "alwaysinline"
            self.functions[source].attributes.add(inlining)
            _Body(self, source, self.functions[source])
        return self.functions[source]

    def _declare(self, name: str, vectors: Iterable[bool]) -> ir.Function:
        """`vectors` says which of the result and the parameters are `Lanes`."""
        result, *parameters = (_VECTOR if each else I64 for each in vectors)
        function = ir.Function(self.module, ir.FunctionType(result, parameters), name)
        function.attributes.add("nounwind")
        return function


class _Body:
    def __init__(self, unit: _Unit, source: Callable[..., Any], function: ir.Function) -> None:
        self.unit, self.function = unit, function
        self.globals = vars(builtins) | source.__globals__
        self.slots = ir.IRBuilder(function.append_basic_block())
        start = function.append_basic_block()
        self.builder = ir.IRBuilder(start)
        self.locals: dict[str, _Typed] = {}
        hints = typing.get_type_hints(source)
        for name, argument in zip(inspect.signature(source).parameters, function.args, strict=True):
            self.assign(ast.Name(name), _Typed(argument, plain(hints[name])))
        self.statements(
            typing.cast(ast.FunctionDef, ast.parse(inspect.getsource(source)).body[0]).body
        )
        self.builder.ret(function.ftype.return_type(None))
        self.slots.branch(start)

    def statements(self, nodes: list[ast.stmt]) -> None:
        for node in nodes:
            self.statement(node)

    def statement(self, node: ast.stmt) -> None:
        builder = self.builder
        match node:
            case ast.Expr(ast.Constant(str())):
                pass
            case ast.Expr(value):
                self.expression(value)
            case ast.Assign(targets, value):
                result = self.expression(value)
                for target in targets:
                    self.assign(target, result)
            case ast.AugAssign(target, operator, value):
                self.assign(target, self.expression(ast.BinOp(target, operator, value)))
            case ast.Return(value):
                builder.ret(self.expression(value).value if value else I64(0))
                builder.position_at_end(self.function.append_basic_block())
            case ast.If(test, body, orelse):
                with builder.if_else(self.truth(test)) as (then, otherwise):
                    with then:
                        self.statements(body)
                    with otherwise:
                        self.statements(orelse)
            case ast.While(test, body, []):
                self.loop(lambda: self.truth(test), lambda: self.statements(body))
            case ast.For(
                target, ast.Call(ast.Name("range" | "bits" as kind), [argument]), body, []
            ):
                self.iterate(target, kind, self.expression(argument).value, body)
            case _:
                raise SyntaxError(f"not in the runtime's subset: {ast.unparse(node)}")

    def loop(self, test: Callable[[], ir.Value], body: Callable[[], None]) -> None:
        head, inside, after = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        self.builder.cbranch(test(), inside, after)
        self.builder.position_at_end(inside)
        body()
        self.builder.branch(head)
        self.builder.position_at_end(after)

    def iterate(
        self, target: ast.expr, kind: str, argument: ir.Value, body: list[ast.stmt]
    ) -> None:
        builder = self.builder
        # The remaining count, or the remaining bits.
        remaining = self.slots.alloca(I64)
        builder.store(argument, remaining)

        def step() -> None:
            left = builder.load(remaining)
            fewer = builder.sub(left, I64(1))
            if kind == "range":
                index = builder.sub(argument, left)
            else:
                index, fewer = builder.cttz(left, ir.IntType(1)(0)), builder.and_(left, fewer)
            builder.store(fewer, remaining)
            self.assign(target, _Typed(index))
            self.statements(body)

        self.loop(lambda: builder.icmp_signed(">", builder.load(remaining), I64(0)), step)

    def assign(self, target: ast.expr, value: _Typed) -> None:
        if isinstance(target, ast.Name) and target.id not in self.locals:
            self.locals[target.id] = _Typed(self.slots.alloca(value.value.type), value.type)
        self.builder.store(value.value, self.lvalue(target).value)

    def lvalue(self, node: ast.expr) -> _Typed:
        """Return a pointer to a variable, a field or an element, with the pointee's type."""
        match node:
            case ast.Name(name):
                return self.locals[name]
            case ast.Attribute(owner, name):
                record = self.expression(owner)
                offset, kind = field(record.type, name)
                address = self.builder.add(record.value, I64(offset))
            case ast.Subscript(owner, index):
                array = self.expression(owner)
                assert typing.get_origin(array.type) is Array
                (kind,) = typing.get_args(array.type)
                stride = I64(WORD if kind is int else kind.nbytes())
                distance = self.builder.mul(self.expression(index).value, stride)
                address = self.builder.add(array.value, distance)
            case _:
                raise SyntaxError(f"not in the runtime's subset: {ast.unparse(node)}")
        return _Typed(self.builder.inttoptr(address, I64.as_pointer()), kind)

    def truth(self, node: ast.expr) -> ir.Value:
        value = self.expression(node).value
        return self.builder.icmp_signed("!=", value, value.type(None))

    def splat(self, value: ir.Value) -> ir.Value:
        if value.type == _VECTOR:
            return value
        first = self.builder.insert_element(_VECTOR(None), self.builder.trunc(value, I32), I32(0))
        return self.builder.shuffle_vector(first, first, _VECTOR([0] * primitives.LANES))

    def alike(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        """Return the values, all as vectors if one of them is."""
        values = list(values)
        return [*map(self.splat, values)] if _VECTOR in (e.type for e in values) else values

    def expression(self, node: ast.expr) -> _Typed:
        builder = self.builder
        match node:
            case ast.Constant(int() | None as value):
                return _Typed(I64(int(value or 0)))
            case ast.Name(name) if name not in self.locals:
                known = self.globals[name]
                if callable(known):
                    return _Typed(builder.ptrtoint(self.unit.function(known), I64))
                return _Typed(I64(int(known)))
            case ast.Attribute(ast.Name(name), member) if name not in self.locals:
                return _Typed(I64(int(getattr(self.globals[name], member))))
            case ast.Subscript(owner, ast.Slice(ast.expr() as first, None, None)):
                element = self.lvalue(ast.Subscript(owner, first))
                return _Typed(builder.ptrtoint(element.value, I64))
            case ast.BinOp(left, operator, right):
                apply = getattr(builder, _ARITHMETIC[type(operator)])
                return _Typed(apply(*self.alike(self.expression(e).value for e in (left, right))))
            case ast.UnaryOp(ast.Invert(), operand):
                return self.expression(ast.BinOp(ast.Constant(-1), ast.BitXor(), operand))
            case ast.UnaryOp(ast.USub(), operand):
                return self.expression(ast.BinOp(ast.Constant(0), ast.Sub(), operand))
            case ast.UnaryOp(ast.Not(), operand):
                return _Typed(builder.zext(builder.not_(self.truth(operand)), I64))
            case ast.Compare(left, [comparison], [right]):
                sides = self.alike(self.expression(each).value for each in (left, right))
                holds = builder.icmp_signed(_COMPARISONS[type(comparison)], *sides)
                extend = builder.sext if sides[0].type == _VECTOR else builder.zext
                return _Typed(extend(holds, sides[0].type))
            case ast.BoolOp(connective, [first, *others]):
                rest = ast.BoolOp(connective, others) if others else None
                if isinstance(connective, ast.And):
                    return self.choose(first, rest or ast.Constant(1), ast.Constant(0))
                return self.choose(first, ast.Constant(1), rest or ast.Constant(0))
            case ast.IfExp(test, body, orelse):
                return self.choose(test, body, orelse)
            case ast.Call(ast.Name("Array"), [address, ast.Name(element)], []):
                array: Any = Array
                return _Typed(self.expression(address).value, array[self.globals[element]])
            case ast.Call(ast.Name(name), arguments, []):
                return self.call(self.globals[name], [self.expression(a).value for a in arguments])
        pointer, kind = self.lvalue(node)
        if isinstance(node, ast.Subscript) and kind is not int:
            return _Typed(builder.ptrtoint(pointer, I64), kind)
        return _Typed(builder.load(pointer), kind)

    def choose(self, test: ast.expr, body: ast.expr, orelse: ast.expr) -> _Typed:
        if isinstance((condition := self.truth(test)).type, ir.VectorType):
            choices = (self.splat(self.expression(each).value) for each in (body, orelse))
            return _Typed(self.builder.select(condition, *choices))
        slot = self.slots.alloca(I64)
        with self.builder.if_else(condition) as (then, otherwise):
            with then:
                value, kind = self.expression(body)
                self.builder.store(value, slot)
            with otherwise:
                self.builder.store(self.expression(orelse).value, slot)
        return _Typed(self.builder.load(slot), kind)

    def call(self, callee: Any, arguments: list[ir.Value]) -> _Typed:
        if isinstance(callee, type):  # a view of a record at an address
            return _Typed(arguments[0], callee)
        if callee in (min, max):
            arguments = self.alike(arguments)
            first_wins = self.builder.icmp_signed("<" if callee is min else ">", *arguments)
            return _Typed(self.builder.select(first_wins, *arguments))
        is_primitive = isinstance(callee, primitives.Primitive)
        kind = int if is_primitive else plain(typing.get_type_hints(callee)["return"])
        function = self.unit.function(callee)
        pairs = zip(arguments, function.args, strict=True)
        arguments = [self.splat(a) if formal.type == _VECTOR else a for a, formal in pairs]
        return _Typed(self.builder.call(function, arguments), kind)
