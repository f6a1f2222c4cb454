"""Numba's type and operations for a Log in a Python kernel."""

import functools
from typing import Any

import numpy as np
from numba.cuda import cgutils, types

from warpstore.jit import casts, elements
from warpstore.jit.call_sites import BOOL, SIZE, CallSite, Value, attribute, method, model
from warpstore.jit.elements import Dtype, check_integer, cpp_type, dtype_of, typing_error

_INTP = np.dtype(np.int64)
_RECORD = "a number, a tuple of numbers, a record or a contiguous array"


class LogType(types.Type):  # type: ignore[misc]
    cpp = "ws::Log"

    def __init__(self, is_partition: bool = False) -> None:
        self.is_partition = is_partition
        super().__init__("Log.partition()" if is_partition else "Log")


model(LogType, lambda kind: [("partition", types.uint64)])


@attribute(LogType, "partitions")
def _partitions(kind: LogType) -> Any:
    return _plain("partitions", _INTP, kind)


@method(LogType, "partition")
def _partition(kind: LogType, index: Any) -> Any:
    check_integer(index, "a partition")

    def emit(site: CallSite, log: Value, index: Value) -> Any:
        number = site.context.cast(site.builder, index.ir, index.type, types.uint64)
        return site.make(LogType(True), view=site.fields(log).view, partition=number)

    return LogType(True), emit


@method(LogType, "append")
def _append(kind: LogType, record: Any) -> Any:
    if isinstance(record, types.Array | types.Record):
        return _in_place("append", record)
    members = list(record) if isinstance(record, types.BaseTuple) else [record]
    layout = _layout([dtype_of(each) for each in members], f"a log takes {_RECORD}, not {record}")

    def emit(site: CallSite, log: Value, record: Value) -> Any:
        values, memory = [record.ir], site.alloca(layout.itemsize)
        if isinstance(record.type, types.BaseTuple):
            values = cgutils.unpack_tuple(site.builder, record.ir, len(members))
        for value, (dtype, offset) in zip(
            map(Value, members, values), _fields(layout), strict=True
        ):
            site.put(value, dtype, memory, offset)
        call = f"{_log(site, log)}.append(*{site.address(memory, cpp_type(layout))})"
        return site.run(f"{site.result(BOOL)} = {call}")

    return types.boolean, emit


def _pop_or_peek(name: str, kind: LogType, wanted: Any) -> Any:
    """Type `pop` or `peek`, which fills an array or a record, or returns values of given types."""
    if isinstance(wanted, types.Array | types.Record):
        return _in_place(name, wanted)
    several = isinstance(wanted, types.BaseTuple)
    specs = list(wanted) if several else [wanted]
    members = [each.dtype if isinstance(each, types.DTypeSpec) else None for each in specs]
    why = f"{name} takes a type such as np.int32, a tuple of types, or an array, not {wanted}"
    layout = _layout([dtype_of(each) for each in members], why)
    taken = types.BaseTuple.from_types(members) if several else members[0]

    def emit(site: CallSite, log: Value, wanted: Value) -> Any:
        memory = site.alloca(layout.itemsize)
        call = f"{_log(site, log)}.{name}(*{site.address(memory, cpp_type(layout))})"
        enough = site.run(f"{site.result(BOOL)} = {call}")
        values = [site.get(dtype, memory, offset) for dtype, offset in _fields(layout)]
        value = site.tuple(members, values) if several else values[0]
        return site.tuple([types.boolean, taken], [enough, value])

    return types.BaseTuple.from_types([types.boolean, taken]), emit


def _plain(name: str, result: Dtype, kind: LogType, *counts: Any) -> Any:
    for each in counts:
        check_integer(each, f"the argument of {name}")

    def emit(site: CallSite, log: Value, *counts: Value) -> Any:
        operands = ", ".join(casts.checked(site, log, each, SIZE, "count") for each in counts)
        return site.run(f"{site.result(result)} = {_log(site, log)}.{name}({operands})")

    return elements.numba_type(result), emit


for _name in ("peek", "pop"):
    method(LogType, _name)(functools.partial(_pop_or_peek, _name))
method(LogType, "drop")(lambda kind, nbytes: _plain("drop", BOOL, kind, nbytes))
method(LogType, "clear")(lambda kind: _plain("clear", BOOL, kind))
method(LogType, "commit")(lambda kind: _plain("commit", BOOL, kind))
method(LogType, "empty")(lambda kind: _plain("empty", BOOL, kind))
method(LogType, "size")(lambda kind: _plain("size", _INTP, kind))


def _in_place(name: str, other: Any) -> Any:
    if isinstance(other, types.Array):
        elements.check_memory(other, None, f"the array of {name}", written=name != "append")

    def emit(site: CallSite, log: Value, other: Value) -> Any:
        if isinstance(other.type, types.Record):
            data, nbytes = site.address(other.ir), str(other.type.size)
        else:
            data, count = site.elements(other, "void")
            itemsize = site.context.get_abi_sizeof(site.context.get_data_type(other.type.dtype))
            nbytes = f"{site.value(count, SIZE)} * {itemsize}"
        return site.run(f"{site.result(BOOL)} = {_log(site, log)}.{name}({data}, {nbytes})")

    return types.boolean, emit


def _log(site: CallSite, log: Value) -> str:
    if not log.type.is_partition:
        return site.view(log)
    index = Value(types.uint64, site.fields(log).partition)
    return f"{site.view(log)}.partition({site.value(index, SIZE)})"


def _layout(dtypes: list[Dtype | None], message: str) -> Dtype:
    """Return the dtype of a C struct with these members."""
    if not dtypes or any(each is None or each.fields is not None for each in dtypes):
        raise typing_error(message)
    return np.dtype([("", each) for each in dtypes], align=True)


def _fields(layout: Dtype) -> list[tuple[Dtype, int]]:
    return [each[:2] for each in (layout.fields or {}).values()]
