"""Raw memory and C calls for Numba functions. Addresses and values are all int64.

Every load acquires and every store releases. That is free on x86, and it keeps a poll from being
hoisted out of its loop.
"""

import platform
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import binding, ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_Emit = Callable[[Any, list[Any]], Any]

binding.initialize_native_asmparser()  # for _crc32c, which cached code may bring in too


def _define(emit: _Emit) -> Callable[..., int]:
    """Define an intrinsic of int64s, whose LLVM IR `emit` writes."""

    def typer(context: Any, *arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            result = emit(builder, cgutils.unpack_tuple(builder, values[0]))
            return _I64(0) if result is None else result

        return types.int64(types.StarArgTuple.from_types([types.int64] * len(arguments))), generate

    return cast(Callable[..., int], intrinsic(typer))


def _loader(word: Any) -> Callable[[int], int]:
    def emit(builder: Any, values: list[Any]) -> Any:
        pointer = builder.inttoptr(values[0], word.as_pointer())
        return builder.zext(builder.load_atomic(pointer, "acquire", word.width // 8), _I64)

    return _define(emit)


def _storer(word: Any) -> Callable[[int, int], int]:
    def emit(builder: Any, values: list[Any]) -> None:
        pointer = builder.inttoptr(values[0], word.as_pointer())
        builder.store_atomic(builder.trunc(values[1], word), pointer, "release", word.width // 8)

    return _define(emit)


def _declare(builder: Any, name: str, result: Any, parameters: list[Any]) -> Any:
    kind = ir.FunctionType(result, parameters)
    return cgutils.get_or_insert_function(builder.module, kind, name)


def _emit_copy(builder: Any, values: list[Any]) -> None:
    target, source = (builder.inttoptr(value, _I8.as_pointer()) for value in values[:2])
    cgutils.raw_memcpy(builder, target, source, values[2], 1)


def _prefetcher(*, level: int, writes: bool = False) -> Callable[[int], int]:
    def emit(builder: Any, values: list[Any]) -> None:
        pointer = builder.inttoptr(values[0], _I8.as_pointer())
        function = _declare(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer.type, *[_I32] * 3])
        # 1: data cache.
        builder.call(function, [pointer, _I32(int(writes)), _I32(4 - level), _I32(1)])

    return _define(emit)


def _emit_call(builder: Any, values: list[Any]) -> Any:
    kind = ir.FunctionType(_I64, [_I64] * (len(values) - 1))
    return builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])


def _emit_exchange(builder: Any, values: list[Any]) -> Any:
    pointer = builder.inttoptr(values[0], _I64.as_pointer())
    return builder.atomic_rmw("xchg", pointer, values[1], "seq_cst")


def libc(name: str) -> Callable[..., int]:
    """Declare a C function of integers and pointers. Only the low 32 bits of an `int` are valid."""
    return _define(
        lambda builder, values: builder.call(
            _declare(builder, name, _I64, [_I64] * len(values)), values
        )
    )


def symbol(name: str) -> Callable[[int], int]:
    """Return an intrinsic that adds an offset to a symbol from `llvmlite.binding.add_symbol`.

    Unlike a constant address, it stays valid in cached code.
    """

    def emit(builder: Any, values: list[Any]) -> Any:
        # Declared as a function, so that it may be at any distance from the code.
        address = builder.ptrtoint(_declare(builder, name, _I64, []), _I64)
        return builder.add(address, values[0])

    return _define(emit)


def record_at(dtype: np.dtype[Any]) -> Callable[[int], Any]:
    """Return an intrinsic that views an address as a struct, whose fields are not atomic."""
    kind = from_dtype(dtype)

    def typer(context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(kind))

        return kind(types.int64), generate

    return cast(Callable[[int], Any], intrinsic(typer))


def _crc32c(**instructions: str) -> Callable[[int, int], int]:
    """Define a CRC step in assembly: LLVM rejects its intrinsic unless the target enables it."""
    kind = ir.FunctionType(_I64, [_I64, _I64])
    return _define(
        lambda builder, values: builder.asm(
            kind, instructions[platform.machine()], "=r,0,r", values, False
        )
    )


def _emit_touch(builder: Any, values: list[Any]) -> None:
    builder.fence("acquire")
    builder.load_atomic(builder.inttoptr(values[0], _I8.as_pointer()), "acquire", 1)


load8, load32, load64 = _loader(_I8), _loader(_I32), _loader(_I64)
store32, store64 = _storer(_I32), _storer(_I64)
exchange64: Callable[[int, int], int] = _define(_emit_exchange)
copy: Callable[[int, int, int], int] = _define(_emit_copy)
prefetch, prefetch_to_read = _prefetcher(level=2), _prefetcher(level=1)
prefetch_to_write = _prefetcher(level=1, writes=True)
crc32c_step = _crc32c(x86_64="crc32q $2, $0", aarch64="crc32cx ${0:w}, ${1:w}, $2")  # 8 more bytes
crc32c_byte = _crc32c(x86_64="crc32b ${2:b}, $0", aarch64="crc32cb ${0:w}, ${1:w}, ${2:w}")
# Returns the address of so many words, which last until the calling function returns.
stack_words: Callable[[int], int] = _define(
    lambda builder, values: builder.ptrtoint(builder.alloca(_I64, values[0]), _I64)
)
call: Callable[..., int] = _define(_emit_call)
widen = cast(Callable[[Any], int], np.int64)  # converts a narrower or unsigned field of a record
# Reads a byte, ordered after every earlier load, including non-atomic ones.
touch: Callable[[int], int] = _define(_emit_touch)
