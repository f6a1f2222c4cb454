"""Bindings to nvJitLink, which assembles PTX and links LTO-IR. It needs no GPU and no driver."""

import contextlib
import ctypes
import functools
from collections.abc import Iterable, Iterator, Sequence

from warpstore.compiler import toolkit
from warpstore.errors import CompileError

_PTX, _LTO_IR = 2, 3  # values of nvJitLinkInputType


def assemble(ptx: str, options: Sequence[str]) -> bytes:
    inputs = [(_PTX, ptx.encode() + b"\0", "kernel.ptx")]
    return _link(inputs, options, "nvJitLinkGetLinkedCubin", "the PTX did not assemble")


def link_to_ptx(units: Iterable[bytes], target: int) -> str:
    """Link LTO-IR units into one PTX module, inlining the calls between them."""
    inputs = [(_LTO_IR, unit, f"unit{n}") for n, unit in enumerate(units)]
    options = [f"-arch=sm_{target}", "-lto", "-ptx", "-lineinfo"]
    linked = _link(inputs, options, "nvJitLinkGetLinkedPtx", "the kernel did not link")
    return linked.rstrip(b"\0").decode(errors="replace")


def version() -> tuple[int, int]:
    major, minor = ctypes.c_uint(), ctypes.c_uint()
    _library().nvJitLinkVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


@functools.cache
def supports(architecture: int) -> bool:
    with _linker([f"-arch=sm_{architecture}"]) as (_, status):
        return not status


def _link(
    inputs: Iterable[tuple[int, bytes, str]], options: Sequence[str], getter: str, failure: str
) -> bytes:
    library = _library()
    with _linker(options) as (handle, status):
        for kind, data, name in inputs:
            size = ctypes.c_size_t(len(data))
            status = status or library.nvJitLinkAddData(handle, kind, data, size, name.encode())
        if status := status or library.nvJitLinkComplete(handle):
            log = handle and toolkit.read_text(library, "nvJitLinkGetErrorLog", handle).strip()
            raise CompileError(f"{failure}:\n{log or f'nvJitLink gave status {status}'}")
        return toolkit.read_output(library, getter, handle)


@contextlib.contextmanager
def _linker(options: Sequence[str]) -> Iterator[tuple[ctypes.c_void_p, int]]:
    """Yield a linker handle and its creation status. A failed handle still holds the error log."""
    library, handle = _library(), ctypes.c_void_p()
    try:
        given = toolkit.string_array(options)
        yield handle, library.nvJitLinkCreate(ctypes.byref(handle), len(options), given)
    finally:
        if handle:
            library.nvJitLinkDestroy(ctypes.byref(handle))


def _library() -> ctypes.CDLL:
    return toolkit.load(toolkit.NVJITLINK)
