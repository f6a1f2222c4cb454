"""Numba's type and operations for a SkipList in a Python kernel."""

import operator
from typing import Any

from numba.cuda import cgutils, types
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.cudaimpl import registry as lowering_registry

from warpstore.jit import casts
from warpstore.jit.call_sites import BOOL, CallSite, Value, builtin, method, model
from warpstore.jit.elements import (
    Dtype,
    check_fits,
    check_integer,
    cpp_type,
    scalar_type,
    typing_error,
)


class SkipListType(types.Type):  # type: ignore[misc]
    def __init__(self, keys: Dtype, values: Dtype | None) -> None:
        self.keys, self.values = keys, [] if values is None else [values]
        self.cpp = f"ws::SkipList<{', '.join(map(cpp_type, [keys, *self.values]))}>"
        super().__init__(f"SkipList({keys}, {values})")


model(SkipListType)


@method(SkipListType, "insert")
def _insert(kind: SkipListType, key: Any, value: Any = None) -> Any:
    if (value is None) == bool(kind.values):
        raise typing_error(
            "insert takes a key and a value" if kind.values else "a set takes no values"
        )
    return _call("insert", kind, key, *[value] * len(kind.values))


@method(SkipListType, "assign")
def _assign(kind: SkipListType, key: Any, value: Any) -> Any:
    if not kind.values:
        raise typing_error("a set takes no values")
    return _call("assign", kind, key, value)


@method(SkipListType, "find")
def _find(kind: SkipListType, key: Any) -> Any:
    if not kind.values:
        raise typing_error("a set has no values to find; use contains")
    return _call("find", kind, key, returns=kind.values)


@method(SkipListType, "lower_bound")
def _lower_bound(kind: SkipListType, key: Any) -> Any:
    return _call("lower_bound", kind, key, returns=[kind.keys, *kind.values])


@method(SkipListType, "erase")
def _erase(kind: SkipListType, key: Any) -> Any:
    return _call("erase", kind, key)


@builtin(SkipListType, operator.contains)
@method(SkipListType, "contains")
def _contains(kind: SkipListType, key: Any) -> Any:
    return _call("contains", kind, key)


class _WalkIteratorType(types.SimpleIteratorType):  # type: ignore[misc]
    def __init__(self, index: SkipListType) -> None:
        self.columns, self.cpp = [index.keys, *index.values], index.cpp
        kinds = list(map(scalar_type, self.columns))
        entry = types.BaseTuple.from_types(kinds) if index.values else kinds[0]
        super().__init__(f"iter({index}.walk())", entry)


model(_WalkIteratorType, lambda kind: [("state", types.voidptr)])


class _WalkType(types.SimpleIterableType):  # type: ignore[misc]
    """An immutable iterable, like a range. Each loop has its iterator in its own stack frame."""

    def __init__(self, index: SkipListType) -> None:
        self.keys = index.keys
        super().__init__(f"{index}.walk()", _WalkIteratorType(index))


model(_WalkType, lambda kind: [("lowest", scalar_type(kind.keys))])


@method(SkipListType, "walk")
def _walk(kind: SkipListType, lowest: Any) -> Any:
    _check_key(kind, lowest)

    def emit(site: CallSite, index: Value, lowest: Value) -> Any:
        # If it does not fit, an error is reported, and the list then reads as empty.
        fitted = casts.checked_key(site, index, lowest, kind.keys)
        key = site.run(f"{site.result(kind.keys)} = {fitted}")
        return site.make(_WalkType(kind), view=site.fields(index).view, lowest=key)

    return _WalkType(kind), emit


def _begin(context: Any, builder: Any, call: Any, values: Any) -> Any:
    site, kind = CallSite(context, builder), call.args[0]
    walk, state = site.fields(Value(kind, values[0])), site.alloca(2 * kind.keys.itemsize)
    site.put(Value(scalar_type(kind.keys), walk.lowest), kind.keys, state)
    return site.make(kind.iterator_type, view=walk.view, state=state)


def _next(context: Any, builder: Any, call: Any, values: Any, outcome: Any) -> None:
    site, walk = CallSite(context, builder), Value(call.args[0], values[0])
    columns = walk.type.columns
    state = site.address(site.fields(walk).state, f"Walk<{cpp_type(columns[0])}>")
    more, operands = site.result(BOOL), ", ".join([site.view(walk), *map(site.result, columns)])
    more, *entry = cgutils.unpack_tuple(builder, site.run(f"{more} = {state}->next({operands})"))
    outcome.set_valid(more)
    outcome.yield_(site.tuple(list(walk.type.yield_type), entry) if entry[1:] else entry[0])


lowering_registry.lower("getiter", _WalkType)(_begin)
lowering_registry.lower("iternext", _WalkIteratorType)(iternext_impl(RefType.BORROWED)(_next))


def _check_key(kind: SkipListType, key: Any) -> None:
    if kind.keys.kind != "f":
        check_integer(key, "a key of this list")
    check_fits(key, kind.keys, "a key of this list")


def _call(name: str, kind: SkipListType, key: Any, *values: Any, returns: Any = ()) -> Any:
    _check_key(kind, key)
    for value, dtype in zip(values, kind.values, strict=False):
        check_fits(value, dtype, "a value of this list")

    def emit(site: CallSite, index: Value, key: Value, *values: Value) -> Any:
        outcome = "" if name == "assign" else f"{site.result(BOOL)} = "
        operands = [casts.checked_key(site, index, key, kind.keys)]
        operands += (casts.checked(site, index, each, kind.values[0]) for each in values)
        operands += map(site.result, returns)
        return site.run(f"{outcome}{site.view(index)}.{name}({', '.join(operands)})")

    if returns:
        return types.BaseTuple.from_types([types.boolean, *map(scalar_type, returns)]), emit
    return types.none if name == "assign" else types.boolean, emit
