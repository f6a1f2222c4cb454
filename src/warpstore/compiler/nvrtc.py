"""Bindings to NVRTC, which compiles CUDA C++."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence

from warpstore.compiler import toolkit
from warpstore.errors import CompileError


def to_ptx(
    text: bytes, file_name: str, names: Sequence[str], flags: Sequence[str]
) -> tuple[str, list[str]]:
    """Compile to PTX, and return it with the mangled form of each name."""
    with _compiled(text, file_name, names, flags) as program:
        ptx = toolkit.read_text(_library(), "nvrtcGetPTX", program)
        return ptx, [_mangled(program, name) for name in names]


def to_lto_ir(text: bytes, file_name: str, flags: Sequence[str]) -> bytes:
    with _compiled(text, file_name, [], [*flags, "-dlto"]) as program:
        return toolkit.read_output(_library(), "nvrtcGetLTOIR", program)


def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


@functools.cache
def architectures() -> list[int]:
    count = ctypes.c_int()
    _call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
    found = (ctypes.c_int * count.value)()
    _call("nvrtcGetSupportedArchs", found)
    return sorted(found)


@contextlib.contextmanager
def _compiled(
    text: bytes, file_name: str, names: Sequence[str], flags: Sequence[str]
) -> Iterator[ctypes.c_void_p]:
    library, program = _library(), ctypes.c_void_p()
    _call("nvrtcCreateProgram", ctypes.byref(program), text, file_name.encode(), 0, None, None)
    try:
        for name in names:
            _call("nvrtcAddNameExpression", program, name.encode())
        if library.nvrtcCompileProgram(program, len(flags), toolkit.string_array(flags)):
            raise CompileError(toolkit.read_text(library, "nvrtcGetProgramLog", program).strip())
        yield program
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def _mangled(program: ctypes.c_void_p, name: str) -> str:
    mangled = ctypes.c_char_p()
    _call("nvrtcGetLoweredName", program, name.encode(), ctypes.byref(mangled))
    return (mangled.value or b"").decode()


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        describe = _library().nvrtcGetErrorString
        describe.restype = ctypes.c_char_p
        raise CompileError(f"{function} failed: {describe(status).decode()}")


def _library() -> ctypes.CDLL:
    return toolkit.load(toolkit.NVRTC)
