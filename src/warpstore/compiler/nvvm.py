"""Bindings to NVVM, which compiles the LLVM IR of Python kernels."""

import ctypes
import functools
import re
from collections.abc import Sequence

from warpstore.compiler import toolkit

_EMPTY = """
target triple = "nvptx64-nvidia-cuda"
target datalayout = "e-i64:64-i128:128-v16:16-v32:32-n16:32:64"
!nvvmir.version = !{!0}
!0 = !{i32 2, i32 0}
"""
_RELEASE = re.compile(rb"release (\d+)\.(\d+)")


class NvvmError(RuntimeError):
    """NVVM rejected the IR or an option."""


def compile_ir(modules: Sequence[str], options: Sequence[str], *, libdevice: bool = True) -> bytes:
    """Compile the modules into one PTX module, or into LTO-IR if the options include `-gen-lto`."""
    library, program = toolkit.load(toolkit.NVVM), ctypes.c_void_p()

    def call(function: str, *arguments: object) -> None:
        if status := getattr(library, function)(program, *arguments):
            log = toolkit.read_text(library, "nvvmGetProgramLog", program).strip()
            library.nvvmGetErrorString.restype = ctypes.c_char_p
            raise NvvmError(f"{library.nvvmGetErrorString(status).decode()}\n{log}".strip())

    if library.nvvmCreateProgram(ctypes.byref(program)):
        raise NvvmError("nvvmCreateProgram failed")
    try:
        for module in map(str.encode, modules):
            call("nvvmAddModuleToProgram", module, ctypes.c_size_t(len(module)), b"")
        call("nvvmVerifyProgram", len(options), toolkit.string_array(options))
        if libdevice:  # added last, since it does not pass the verifier
            module = toolkit.path_of(toolkit.LIBDEVICE).read_bytes()
            call("nvvmLazyAddModuleToProgram", module, ctypes.c_size_t(len(module)), b"")
        call("nvvmCompileProgram", len(options), toolkit.string_array(options))
        return toolkit.read_output(library, "nvvmGetCompiledResult", program)
    finally:
        library.nvvmDestroyProgram(ctypes.byref(program))


@functools.cache
def version() -> tuple[int, int]:
    """Return NVVM's CUDA release, which it reports only in the PTX that it emits."""
    ((major, minor),) = _RELEASE.findall(compile_ir([_EMPTY], [], libdevice=False))
    return int(major), int(minor)


@functools.cache
def supports(architecture: int) -> bool:
    try:
        compile_ir([_EMPTY], [f"-arch=compute_{architecture}"], libdevice=False)
    except NvvmError:
        return False
    return True
