"""The C++ kernel around a Python function, and the trampoline in LLVM IR that joins the two."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.np.arrayobj import populate_array

from warpstore.compiler.parameters import ParamKind
from warpstore.jit.arrays import ArrayType
from warpstore.jit.call_sites import ADDRESS, CallSite, Shim
from warpstore.jit.elements import cpp_type, numba_type
from warpstore.jit.logs import LogType
from warpstore.jit.signature import Argument
from warpstore.jit.skiplists import SkipListType
from warpstore.jit.stores import StoreType

_BODY = "__ws_body"
# Each is included only if the source names its type.
_HEADERS = {"__half": "cuda_fp16.h", "__nv_bfloat16": "cuda_bf16.h"}


def type_of(argument: Argument) -> Any:
    dtype, writable = argument.dtype, argument.writable
    match argument.shape:
        case ParamKind.POINTER:
            return types.Array(numba_type(dtype), argument.ndim, "C", readonly=not writable)
        case ParamKind.ARRAY:
            return ArrayType(dtype, argument.ndim, writable)
        case ParamKind.LOG:
            return LogType()
        case ParamKind.SKIP_LIST:
            return SkipListType(dtype, argument.value)
        case ParamKind.STORE:
            return StoreType(dtype, argument.row, writable)
    return numba_type(dtype)


def source(name: str, arguments: Sequence[Argument], shims: Iterable[Shim]) -> str:
    """Return the C++ source of the kernel and its shims."""
    declared = [f"{_declared(each)} a{n}" for n, each in enumerate(arguments)]
    passed = [f"{'&' * (e.shape is not ParamKind.POINTER)}a{n}" for n, e in enumerate(arguments)]
    declared.append(f"Tail<{sum(each.ndim for each in arguments)}> tail")
    passed.append("tail.lengths")
    code = "\n".join(
        [
            "using namespace ws::detail;",
            "using namespace ws::detail::python;",
            *sorted(each.line for each in shims),
            f'extern "C" __device__ int {_BODY}({", ".join(["void*"] * len(passed))});',
            f'extern "C" __global__ void {name}({", ".join(declared)}) {{',
            f"  int code = {_BODY}({', '.join(passed)});",
            "  if (code) Faults(tail.faults).report(Cause::kRaised, code);",
            "}",
        ]
    )
    headers = [header for word, header in _HEADERS.items() if word in code]
    return "".join(f"#include <{each}>\n" for each in (*headers, "warpstore/python.cuh")) + code


def trampoline(result: Any, arguments: Sequence[Argument]) -> str:
    """Return IR that calls the function with the kernel's parameters, and returns its status."""
    context, description = result.target_context, result.fndesc
    module = context.create_module("trampoline")
    shape = ir.FunctionType(ir.IntType(32), [ADDRESS] * (len(arguments) + 1))
    body = ir.Function(module, shape, _BODY)
    builder = ir.IRBuilder(body.append_basic_block())
    site, all_lengths = (
        CallSite(context, builder),
        builder.bitcast(body.args[-1], cgutils.intp_t.as_pointer()),
    )
    lengths = (builder.load(cgutils.gep(builder, all_lengths, n)) for n in itertools.count())
    values = [
        _value(site, each, address, list(itertools.islice(lengths, each.ndim)))
        for each, address in zip(arguments, body.args, strict=False)
    ]
    callee = description.declare_function(module)
    status, _ = description.call_conv.call_function(
        builder, callee, description.restype, description.argtypes, values
    )
    builder.ret(builder.select(status.is_error, status.code, status.code.type(0)))
    return str(module)


def _declared(argument: Argument) -> str:
    if argument.shape is ParamKind.VALUE:
        return cpp_type(argument.dtype)
    return "void*" if argument.shape is ParamKind.POINTER else str(type_of(argument).cpp)


def _value(site: CallSite, argument: Argument, address: Any, lengths: list[Any]) -> Any:
    context, builder, kind = site.context, site.builder, type_of(argument)
    if argument.shape is ParamKind.VALUE:
        return site.get(argument.dtype, address)
    if argument.shape is ParamKind.ARRAY:
        return site.make(
            kind, view=address, lengths=site.tuple([types.intp] * len(lengths), lengths)
        )
    if argument.shape is not ParamKind.POINTER:
        return site.make(kind, view=address)
    itemsize = cgutils.intp_t(argument.dtype.itemsize)
    strides = list(itertools.accumulate(lengths[:0:-1], builder.mul, initial=itemsize))[::-1]
    array = context.make_array(kind)(context, builder)
    data = builder.bitcast(address, array.data.type)
    strides = strides[: len(lengths)]
    populate_array(array, data, lengths, strides, itemsize, meminfo=None)
    return array._getvalue()  # noqa: SLF001
