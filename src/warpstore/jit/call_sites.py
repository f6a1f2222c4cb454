"""Calls from Numba's code into the C++ headers.

Each call site gets a C++ function of its own, on a line of its own, since PTX names an
inlined function's caller by position alone. Operands are passed by address; inlining undoes that.
"""

import hashlib
import inspect
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.cudadecl import registry as typing_registry
from numba.cuda.cudaimpl import registry as lowering_registry
from numba.cuda.extending import models, register_model
from numba.cuda.lowering import BaseLower
from numba.cuda.typing import signature
from numba.cuda.typing.templates import AbstractTemplate, AttributeTemplate, bound_function

from warpstore.jit.elements import Dtype, cpp_type, numba_type, typing_error

BOOL, WORD, SIZE = np.dtype(np.bool_), np.dtype(np.uint32), np.dtype(np.uint64)
ADDRESS = ir.IntType(8).as_pointer()


class Shim(NamedTuple):
    """A generated C++ function. As one of Numba's link files, it propagates to all callers."""

    line: str


class Value(NamedTuple):
    type: Any
    ir: Any


class CallSite:
    """Builds one line of C++. Methods that take values return expressions for that line."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder
        self._operands: list[Any] = []
        self._results: dict[str, Value] = {}
        self._conditions: list[str] = []

    def fields(self, value: Value) -> Any:
        return cgutils.create_struct_proxy(value.type)(self.context, self.builder, value=value.ir)

    def make(self, kind: Any, **fields: Any) -> Any:
        made = cgutils.create_struct_proxy(kind)(self.context, self.builder)
        for name, value in fields.items():
            setattr(made, name, value)
        return made._getvalue()  # noqa: SLF001

    def address(self, pointer: Any, cpp: str = "void") -> str:
        self._operands.append(self.builder.bitcast(pointer, ADDRESS))
        return f"static_cast<{cpp}*>(p{len(self._operands) - 1})"

    def view(self, container: Value) -> str:
        return f"(*{self.address(self.fields(container).view, container.type.cpp)})"

    def alloca(self, nbytes: int) -> Any:
        """Allocate zeroed memory in the calling function's stack frame."""
        words = ir.ArrayType(ir.IntType(64), -(-nbytes // 8))
        memory = cgutils.alloca_once_value(self.builder, words(None))
        memory.align = 16
        return self.builder.bitcast(memory, ADDRESS)

    def put(self, value: Value, dtype: Dtype, memory: Any, offset: int = 0) -> None:
        kind = numba_type(dtype)
        if value.type != kind and value.type in (types.float16, types.bfloat16):
            # Numba lacks some casts from these, and float32 holds both exactly.
            wide = self.context.cast(self.builder, value.ir, value.type, types.float32)
            value = Value(types.float32, wide)
        converted = self.context.cast(self.builder, value.ir, value.type, kind)
        self.context.pack_value(self.builder, kind, converted, self._typed(kind, memory, offset))

    def get(self, dtype: Dtype, memory: Any, offset: int = 0) -> Any:
        kind = numba_type(dtype)
        return self.context.unpack_value(self.builder, kind, self._typed(kind, memory, offset))

    def value(self, value: Value, dtype: Dtype) -> str:
        self.put(value, dtype, memory := self.alloca(dtype.itemsize))
        return f"*{self.address(memory, cpp_type(dtype))}"

    def integer(self, value: Value) -> str:
        signed = types.unliteral(value.type).signed
        return self.value(value, np.dtype(np.int64 if signed else np.uint64))

    def elements(self, array: Value, cpp: str) -> tuple[str, Value]:
        """Return the address of an array's elements, and their count."""
        fields = self.context.make_array(array.type)(self.context, self.builder, array.ir)
        return self.address(fields.data, cpp), Value(types.intp, fields.nitems)

    def result(self, dtype: Dtype) -> str:
        """Declare a variable that starts as zero, and whose value `run` returns."""
        memory = self.alloca(dtype.itemsize)
        expression = f"*{self.address(memory, cpp_type(dtype))}"
        self._results[expression] = Value(dtype, memory)
        return expression

    def require(self, condition: str) -> None:
        """Skip the statements of `run`, and leave its results zero, unless `condition` holds."""
        self._conditions.append(condition)

    def run(self, statements: str) -> Any:
        """Emit the call. Return None, the one result, or a tuple of them in declaration order."""
        if self._conditions:
            statements = f"if (!({' && '.join(self._conditions)})) return; {statements}"
        module = self.builder.module
        place = f"{self.builder.function.name} {len(module.globals)} {statements}"
        name = "__ws_call_" + hashlib.sha256(place.encode()).hexdigest()[:24]
        parameters = ", ".join(f"void* p{n}" for n in range(len(self._operands)))
        line = f'extern "C" __device__ void {name}({parameters}) {{ {statements}; }}'
        self.context.active_code_library.add_linking_file(Shim(line))
        shape = ir.FunctionType(ir.VoidType(), [ADDRESS] * len(self._operands))
        self.builder.call(ir.Function(module, shape, name), self._operands)
        results = [self.get(*each) for each in self._results.values()]
        if len(results) < 2:
            return results[0] if results else self.context.get_dummy_value()
        return self.tuple([numba_type(dtype) for dtype, _ in self._results.values()], results)

    def fail(self, kind: type[Exception], reason: str) -> None:
        function, place = self.context.fndesc, _location()
        function.call_conv.return_user_exc(self.builder, kind, (reason,), place, function.qualname)

    def line(self) -> str:
        """Return the file and line of the user's call."""
        place = _location()
        return f"{place.filename}:{place.line}"

    def tuple(self, kinds: list[Any], members: list[Any]) -> Any:
        return self.context.make_tuple(self.builder, types.BaseTuple.from_types(kinds), members)

    def _typed(self, kind: Any, memory: Any, offset: int) -> Any:
        place = self.builder.gep(memory, [ir.IntType(64)(offset)], inbounds=True)
        return self.builder.bitcast(place, self.context.get_data_type(kind).as_pointer())


def _location() -> Any:
    """Return the source location being lowered. Numba does not pass it, so search the stack."""
    frames = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next(each.loc for each in frames if isinstance(each, BaseLower))


# Takes a call's argument types. Returns its result type, and a function that emits its code.
Operation = Callable[..., tuple[Any, Callable[..., Any]]]


def model(owner: type, more: Callable[[Any], list[tuple[str, Any]]] = lambda kind: []) -> None:
    """Register a type's data model: a pointer to its container's view, and `more` fields."""

    class Model(models.StructModel):  # type: ignore[misc]
        def __init__(self, manager: Any, kind: Any) -> None:
            super().__init__(manager, kind, [("view", types.voidptr), *more(kind)])

    register_model(owner)(Model)


def method(owner: type, name: str) -> Callable[[Operation], Operation]:
    """Register an operation as a method of a Numba type."""

    def register(operation: Operation) -> Operation:
        key = f"warpstore.{owner.__name__}.{name}"

        def resolve(template: Any, receiver: Any, given: Any, keywords: Any) -> Any:
            if keywords:
                raise typing_error(f"the arguments of {name} are positional")
            return signature(_result_type(operation, name, receiver, *given), *given)

        members = {"key": owner, f"resolve_{name}": bound_function(key)(resolve)}
        typing_registry.register_attr(type(key, (AttributeTemplate,), members))
        _lower(key, owner, operation)
        return operation

    return register


def builtin(owner: type, function: Any) -> Callable[[Operation], Operation]:
    """Register `len`, or an operator whose first operand is the container."""

    def register(operation: Operation) -> Operation:
        def generic(template: Any, given: Any, keywords: Any) -> Any:
            if not given or not isinstance(given[0], owner):
                return None
            return signature(_result_type(operation, function.__name__, *given), *given)

        members = {"key": function, "generic": generic}
        typing_registry.register_global(function)(type("Builtin", (AbstractTemplate,), members))
        _lower(function, owner, operation)
        return operation

    return register


def attribute(owner: type, name: str) -> Callable[[Operation], Operation]:
    """Register an operation as an attribute of a Numba type."""

    def register(operation: Operation) -> Operation:
        members = {"key": owner, f"resolve_{name}": lambda template, kind: operation(kind)[0]}
        typing_registry.register_attr(type(name, (AttributeTemplate,), members))
        lowering_registry.lower_getattr(owner, name)(
            lambda context, builder, kind, value: operation(kind)[1](
                CallSite(context, builder), Value(kind, value)
            )
        )
        return operation

    return register


def _result_type(operation: Operation, name: str, *given: Any) -> Any:
    try:
        inspect.signature(operation).bind(*given)
    except TypeError as error:
        raise typing_error(f"{name}: {error}") from None
    return operation(*given)[0]


def _lower(key: Any, owner: type, operation: Operation) -> None:
    def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
        _, emit = operation(*call.args)
        return emit(CallSite(context, builder), *map(Value, call.args, values))

    lowering_registry.lower(key, owner, types.VarArg(types.Any))(lower)
