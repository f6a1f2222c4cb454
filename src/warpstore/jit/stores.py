"""Numba's type and operations for a Store in a Python kernel."""

import math
from typing import Any

from numba.cuda import cgutils, types

from warpstore.jit import casts, elements
from warpstore.jit.call_sites import BOOL, SIZE, CallSite, Value, attribute, method, model
from warpstore.jit.elements import Dtype, check_integer, cpp_type, typing_error


class StoreType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Dtype, row: tuple[int, ...], writable: bool) -> None:
        self.element, self.row, self.writable = element, row, writable
        self.cpp = f"ws::Store<{'' if writable else 'const '}{cpp_type(element)}>"
        super().__init__(f"Store({element}, {row}{', read-only' * (not writable)})")


model(StoreType)


@attribute(StoreType, "shape")
def _shape(kind: StoreType) -> Any:
    kinds, lengths = [types.intp] * len(kind.row), list(map(cgutils.intp_t, kind.row))
    return types.BaseTuple.from_types(kinds), lambda site, store: site.tuple(kinds, lengths)


@method(StoreType, "get")
def _get(kind: StoreType, key: Any, row: Any = None) -> Any:
    if row is not None:
        return _with_row("get", kind, key, row)
    check_integer(key, "a key")
    if kind.row:
        raise typing_error(f"get needs an array to put a row of the shape {kind.row} in")

    def emit(site: CallSite, store: Value, key: Value) -> Any:
        found, value = site.result(BOOL), site.result(kind.element)
        return site.run(f"{found} = {site.view(store)}.get({_key(site, store, key)}, &{value})")

    return types.BaseTuple.from_types([types.boolean, elements.scalar_type(kind.element)]), emit


@method(StoreType, "put")
def _put(kind: StoreType, key: Any, row: Any) -> Any:
    _check_change(kind, key)
    if kind.row or isinstance(row, types.Array):
        return _with_row("put", kind, key, row)
    elements.check_fits(row, kind.element, "a row of this store")

    def emit(site: CallSite, store: Value, key: Value, row: Value) -> Any:
        operands = f"{_key(site, store, key)}, &{casts.checked(site, store, row, kind.element)}"
        return site.run(f"{site.result(BOOL)} = {site.view(store)}.put({operands})")

    return types.boolean, emit


@method(StoreType, "erase")
def _erase(kind: StoreType, key: Any) -> Any:
    _check_change(kind, key)

    def emit(site: CallSite, store: Value, key: Value) -> Any:
        call = f"{site.view(store)}.erase({_key(site, store, key)})"
        return site.run(f"{site.result(BOOL)} = {call}")

    return types.boolean, emit


def _key(site: CallSite, store: Value, key: Value) -> str:
    return casts.checked_key(site, store, key, SIZE)


def _check_change(kind: StoreType, key: Any) -> None:
    if not kind.writable:
        raise typing_error("the Store is read-only; open it with mode='r+'")
    check_integer(key, "a key")


def _with_row(name: str, kind: StoreType, key: Any, row: Any) -> Any:
    check_integer(key, "a key")
    elements.check_memory(row, kind.element, "a row of this store", written=name == "get")

    def emit(site: CallSite, store: Value, key: Value, row: Value) -> Any:
        data, count = site.elements(row, cpp_type(kind.element))
        wanted = math.prod(kind.row)
        is_wrong_size = site.builder.icmp_signed("!=", count.ir, cgutils.intp_t(wanted))
        with cgutils.if_unlikely(site.builder, is_wrong_size):
            why = f"{name} takes an array of {wanted} elements, which is a row of this store"
            site.fail(ValueError, why)
        call = f"{site.view(store)}.{name}({_key(site, store, key)}, {data})"
        return site.run(f"{site.result(BOOL)} = {call}")

    return types.boolean, emit
