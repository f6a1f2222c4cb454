"""The casting rule of runtime/casting.py, for the numbers that a kernel passes to a container.

A cast that the types make safe costs nothing. Any other gets a check, which skips the call and
reports an error if the number does not fit. The checks are in python.cuh.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import types

from warpstore.jit.call_sites import CallSite, Value
from warpstore.jit.elements import Dtype, dtype_of, numba_type
from warpstore.runtime import cast_checks
from warpstore.runtime.number_types import NumberType, number_type


def checked(
    site: CallSite, container: Value, value: Value, dtype: Dtype, noun: str = "value"
) -> str:
    """Return the C++ expression for `value` as `dtype`. The call runs only if the value fits."""
    check(site, container, value, dtype, noun)
    return site.value(value, dtype)


def checked_key(site: CallSite, container: Value, key: Value, dtype: Dtype) -> str:
    """Return the C++ expression for a key. An integer fits a float key only if it is exact."""
    check(site, container, key, dtype, "key", exact_integers=True)
    return site.value(key, dtype)


def checked_either_sign(
    site: CallSite, container: Value, value: Value, dtype: Dtype, noun: str
) -> str:
    """Return the C++ expression for a value that may be negative, and wrap, in an unsigned type.

    That is how an addend subtracts, and how -1 or `~bits` is a mask.
    """
    if dtype.kind != "u":
        return checked(site, container, value, dtype, noun)
    target = _describe(dtype)
    check(site, container, value, dtype, noun, target._replace(least=-target.greatest - 1))
    if not _describe(dtype_of(value.type)).is_integer:  # a negative float has no unsigned form
        return f"wrap_whole({site.value(value, np.dtype(np.float64))})"
    return site.value(value, dtype)


def check(
    site: CallSite,
    container: Value,
    value: Value,
    dtype: Dtype,
    noun: str,
    target: NumberType | None = None,
    *,
    exact_integers: bool = False,
) -> None:
    """Make the site's call depend on `value` fitting `dtype`, or the range of `target`."""
    if types.unliteral(value.type) == numba_type(dtype):
        return
    if dtype.kind == "i" and value.type == types.uint64 and _is_difference(value.ir, {}):
        value = Value(types.int64, value.ir)
    source, target = _describe(dtype_of(value.type)), target or _describe(dtype)
    if target.holds(source, exact_integers=exact_integers):
        return
    kind = {"b": "u", "c": "f"}.get(source.kind, source.kind)
    code = cast_checks.register(cast_checks.CastCheck(noun, kind, str(dtype), site.line()))
    narrow = np.finfo(dtype).dtype if target.kind == "c" else dtype
    for part in _parts(site, value):
        wide = site.value(part, np.dtype(f"{kind}8"))
        if target.is_integer:
            fits = _in_range(wide, source, target)
        else:
            test = "is_exact" if exact_integers and source.is_integer else "stays_finite"
            fits = f"{test}({wide}, {site.value(part, narrow)})"
        site.require(f"({fits} || report_lossy_cast({site.view(container)}, {wide}, {code}ull))")


def _in_range(number: str, source: NumberType, target: NumberType) -> str:
    if not source.is_integer:  # both ends are powers of two, which a double holds exactly
        return f"is_whole_between({number}, {target.least}.0, {target.greatest + 1}.0)"
    tests = [f"{number} >= {target.least}"] * (source.least < target.least)
    tests += [f"{number} <= {target.greatest}"] * (source.greatest > target.greatest)
    return " && ".join(tests)


def _is_difference(value: Any, known: dict[int, bool]) -> bool:
    """Return whether an LLVM value comes from a negation or a subtraction in this function.

    With unsigned operands Numba gives a uint64, in which a negative result has wrapped.
    """
    if not isinstance(value, ir.Instruction) or id(value) in known:
        return known.get(id(value), False)
    known[id(value)] = value.opname == "sub"
    if value.opname in ("add", "mul"):
        known[id(value)] = any(_is_difference(each, known) for each in value.operands)
    elif value.opname == "load" and isinstance(variable := value.operands[0], ir.AllocaInstr):
        stored = [
            each.operands[0]
            for block in value.function.blocks
            for each in block.instructions
            if each.opname == "store" and each.operands[1] is variable
        ]
        computed = [each for each in stored if not isinstance(each, ir.Constant)]
        known[id(value)] = bool(computed) and all(_is_difference(each, known) for each in computed)
    return known[id(value)]


def _parts(site: CallSite, value: Value) -> list[Value]:
    if not isinstance(value.type, types.Complex):
        return [value]
    number = site.context.make_complex(site.builder, value.type, value.ir)
    return [Value(value.type.underlying_float, each) for each in (number.real, number.imag)]


def _describe(dtype: Dtype | None) -> NumberType:
    number = None if dtype is None else number_type(dtype)
    assert number  # else check_fits has rejected it
    return number
