"""Numba's type and operations for an Array in a Python kernel."""

import functools
import operator
from typing import Any

from numba.cuda import cgutils, types

from warpstore.jit import casts, elements
from warpstore.jit.call_sites import SIZE, WORD, CallSite, Value, attribute, builtin, method, model
from warpstore.jit.elements import Dtype, check_integer, cpp_type, scalar_type, typing_error

_CURSOR_BYTES = 128  # as in python.cuh
_ATOMICS = {"add": 1, "min": 1, "max": 1, "exchange": 1, "cas": 2}  # each one's number of operands


class ArrayType(types.Type):  # type: ignore[misc]
    def __init__(
        self, element: Dtype, ndim: int, writable: bool, flat: bool = False, cursor: bool = False
    ) -> None:
        self.element, self.ndim, self.writable = element, ndim, writable
        self.flat, self.cursor = flat, cursor
        self.cpp = f"ws::Array<{'' if writable else 'const '}{cpp_type(element)}>"
        self.lengths = types.UniTuple(types.intp, ndim) if ndim else types.Tuple(())
        name = f"Array({element}, {ndim}d{', flat' * flat}{', read-only' * (not writable)})"
        super().__init__(name + ".cursor()" * cursor)


model(ArrayType, lambda kind: [("lengths", kind.lengths), ("cursor", types.voidptr)])


@attribute(ArrayType, "shape")
def _shape(kind: ArrayType) -> Any:
    return kind.lengths, lambda site, array: site.fields(array).lengths


@attribute(ArrayType, "ndim")
def _ndim(kind: ArrayType) -> Any:
    return types.intp, lambda site, array: cgutils.intp_t(kind.ndim)


@attribute(ArrayType, "size")
def _size(kind: ArrayType) -> Any:
    return types.intp, _count


@attribute(ArrayType, "dtype")
def _dtype(kind: ArrayType) -> Any:
    dtype = types.DType(elements.numba_type(kind.element))
    return dtype, lambda site, array: site.context.get_dummy_value()


@attribute(ArrayType, "flat")
def _flat(kind: ArrayType) -> Any:
    flat = ArrayType(kind.element, 1, kind.writable, True, kind.cursor)

    def emit(site: CallSite, array: Value) -> Any:
        fields, lengths = site.fields(array), site.tuple([types.intp], [_count(site, array)])
        return site.make(flat, view=fields.view, lengths=lengths, cursor=fields.cursor)

    return flat, emit


@builtin(ArrayType, len)
def _len(kind: ArrayType) -> Any:
    if not kind.ndim:
        raise typing_error("an Array with no axes has no length")
    return types.intp, lambda site, array: _lengths(site, array)[0]


@method(ArrayType, "cursor")
def _cursor(kind: ArrayType) -> Any:
    cursor = ArrayType(kind.element, kind.ndim, kind.writable, kind.flat, True)

    def emit(site: CallSite, array: Value) -> Any:
        fields, memory = site.fields(array), site.alloca(_CURSOR_BYTES)
        site.run(f"start_cursor({site.view(array)}, {site.address(memory)})")
        return site.make(cursor, view=fields.view, lengths=fields.lengths, cursor=memory)

    return cursor, emit


@builtin(ArrayType, operator.getitem)
def _get(kind: ArrayType, index: Any) -> Any:
    _check_index(kind, index)

    def emit(site: CallSite, array: Value, index: Value) -> Any:
        action = f"{site.result(kind.element)} = {_accessor(site, array)}[at]"
        return _at(site, array, index, action)

    return scalar_type(kind.element), emit


@builtin(ArrayType, operator.setitem)
def _set(kind: ArrayType, index: Any, value: Any) -> Any:
    _check_change(kind, index, value)

    def emit(site: CallSite, array: Value, index: Value, value: Value) -> Any:
        element = casts.checked(site, array, value, kind.element)
        return _at(site, array, index, f"{_accessor(site, array)}.store(at, {element})")

    return types.none, emit


def _atomic(name: str, kind: ArrayType, index: Any, *operands: Any) -> Any:
    if len(operands) != (count := _ATOMICS[name]):
        raise typing_error(f"atomic_{name} takes {count + 1} arguments, not {len(operands) + 1}")
    _check_change(kind, index, *operands)
    needs_no_arithmetic = name in ("exchange", "cas") and kind.element.itemsize <= 8
    if not (needs_no_arithmetic or elements.has_arithmetic(kind.element)):
        raise typing_error(f"there is no atomic_{name} for {kind.element}")

    def emit(site: CallSite, array: Value, index: Value, *operands: Value) -> Any:
        cast = casts.checked_either_sign if name == "add" else casts.checked
        values = ", ".join(cast(site, array, each, kind.element, "value") for each in operands)
        call = f"{_accessor(site, array)}.atomic_{name}(at, {values})"
        return _at(site, array, index, f"{site.result(kind.element)} = {call}")

    return scalar_type(kind.element), emit


def _copy(name: str, kind: ArrayType, start: Any, other: Any, mask: Any = types.uint32) -> Any:
    if name == "write":
        _check_writable(kind)
    check_integer(start, f"the start of a {name}")
    check_integer(mask, "a mask")
    elements.check_memory(other, kind.element, f"the array of a {name}", written=name == "read")

    def emit(site: CallSite, array: Value, start: Value, other: Value, *mask: Value) -> Any:
        data, count = site.elements(other, cpp_type(kind.element))
        operands = [site.value(start, SIZE), site.value(count, SIZE), data]
        operands += [casts.checked_either_sign(site, array, each, WORD, "mask") for each in mask]
        return site.run(f"{site.view(array)}.{name}({', '.join(operands)})")

    return types.none, emit


def _on_range(name: str, kind: ArrayType, *given: Any) -> Any:
    for each in given:
        check_integer(each, f"an argument of {name}")

    def emit(site: CallSite, array: Value, *values: Value) -> Any:
        operands = ", ".join(site.value(each, SIZE) for each in values)
        return site.run(f"{site.view(array)}.{name}({operands})")

    return types.none, emit


for _name in _ATOMICS:
    method(ArrayType, f"atomic_{_name}")(functools.partial(_atomic, _name))
for _name in ("read", "write"):
    method(ArrayType, _name)(functools.partial(_copy, _name))
method(ArrayType, "prefetch")(lambda kind, start: _on_range("prefetch", kind, start))
method(ArrayType, "flush")(lambda kind, start, count: _on_range("flush", kind, start, count))


def _check_index(kind: ArrayType, index: Any) -> None:
    parts = list(index) if isinstance(index, types.BaseTuple) else [index]
    for each in parts:
        check_integer(each, "an index of an Array")
    if len(parts) != kind.ndim:
        raise typing_error(
            f"an Array takes one index an axis, here {kind.ndim} and not {len(parts)}; "
            "x.flat[i] takes one for all"
        )


def _check_writable(kind: ArrayType) -> None:
    if not kind.writable:
        raise typing_error("the Array is read-only; open it with mode='r+'")


def _check_change(kind: ArrayType, index: Any, *values: Any) -> None:
    _check_writable(kind)
    _check_index(kind, index)
    for each in values:
        elements.check_fits(each, kind.element, "an element of this Array")


def _lengths(site: CallSite, array: Value) -> list[Any]:
    return list(cgutils.unpack_tuple(site.builder, site.fields(array).lengths, array.type.ndim))


def _count(site: CallSite, array: Value) -> Any:
    return functools.reduce(site.builder.mul, _lengths(site, array), cgutils.intp_t(1))


def _accessor(site: CallSite, array: Value) -> str:
    if array.type.cursor:
        return f"cursor({site.view(array)}, {site.address(site.fields(array).cursor)})"
    return site.view(array)


def _at(site: CallSite, array: Value, index: Value, action: str) -> Any:
    """Emit `action` with `at` as the flat index, guarded by a bounds check on each axis."""
    parts = [index]
    if isinstance(index.type, types.BaseTuple):
        members = cgutils.unpack_tuple(site.builder, index.ir, len(index.type))
        parts = list(map(Value, index.type, members))
    view, steps = site.view(array), []
    for axis, (part, length) in enumerate(zip(parts, _lengths(site, array), strict=True)):
        bound = site.value(Value(types.intp, length), SIZE)
        which = "kFlat" if array.type.flat else axis
        steps.append(f"index_axis({view}, at, {site.integer(part)}, {bound}, {which})")
    steps.append(f"assume_in_bounds({view}, at)")
    return site.run(f"u64 at = 0; if ({' && '.join(steps)}) {action}")
