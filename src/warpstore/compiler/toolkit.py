"""Locating and loading the parts of the CUDA 13 toolkit that compile kernels.

cuda.bindings uses any library of the right name that is already loaded, and beside a PyTorch built
for CUDA 12 that is the wrong one. So each library is opened by its path, with RTLD_LOCAL so that
other packages do not bind to its symbols in place of their own.
"""

import ctypes
import functools
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from warpstore.errors import CompileError

MAJOR = 13

_LIBRARIES = ("lib", "lib64", "nvvm/lib64")
_HEADERS = ("include", "targets/x86_64-linux/include")


class Component(NamedTuple):
    name: str
    package: str  # the wheel that provides it
    file: str
    folders: tuple[str, ...]  # where wheels, NVIDIA's installer and conda put it


NVRTC = Component("NVRTC", "nvidia-cuda-nvrtc", f"libnvrtc.so.{MAJOR}", _LIBRARIES)
NVJITLINK = Component("nvJitLink", "nvidia-nvjitlink", f"libnvJitLink.so.{MAJOR}", _LIBRARIES)
NVVM = Component("NVVM", "nvidia-nvvm", "libnvvm.so.4", _LIBRARIES)
LIBDEVICE = Component("libdevice", "nvidia-nvvm", "libdevice.10.bc", ("nvvm/libdevice",))
RUNTIME_HEADERS = Component("runtime", "nvidia-cuda-runtime", "cuda_runtime_api.h", _HEADERS)
CRT_HEADERS = Component("crt", "nvidia-cuda-crt", "crt/host_defines.h", _HEADERS)
CCCL = Component("CCCL", "nvidia-cuda-cccl", "cuda/version", tuple(f"{h}/cccl" for h in _HEADERS))
HEADERS = (RUNTIME_HEADERS, CRT_HEADERS, CCCL)


@functools.cache
def find(component: Component) -> Path | None:
    """Return the directory that holds the component, preferring a wheel to an installed toolkit."""
    folders = (root / folder for root in _roots() for folder in component.folders)
    return next((each for each in folders if os.access(each / component.file, os.R_OK)), None)


def path_of(component: Component) -> Path:
    if (folder := find(component)) is None:
        raise CompileError(
            f"{component.name} for CUDA {MAJOR} was not found; it comes with {component.package}"
        )
    return folder / component.file


@functools.cache
def load(component: Component) -> ctypes.CDLL:
    path = path_of(component)
    # NVRTC loads its builtins by bare name, which works only if they are already loaded.
    needed = path.parent.glob(f"libnvrtc-builtins.so.{MAJOR}.*") if component is NVRTC else ()
    try:
        for each in needed:
            ctypes.CDLL(os.fspath(each), os.RTLD_LOCAL)
        return ctypes.CDLL(os.fspath(path), os.RTLD_LOCAL)
    except OSError as error:
        raise CompileError(
            f"{component.name} did not load; see `warpstore doctor`: {error}"
        ) from None


@functools.cache
def identity(component: Component) -> str:
    """Return a cache key that changes when the component is replaced, even by the same version."""
    if (folder := find(component)) is None:
        return ""
    status = (folder / component.file).stat()
    return repr((str(folder), status.st_size, status.st_mtime_ns))


def include_directories() -> list[Path]:
    return list(dict.fromkeys(filter(None, map(find, HEADERS))))


def string_array(values: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(values))(*map(os.fsencode, values))


def read_output(library: ctypes.CDLL, getter: str, handle: ctypes.c_void_p) -> bytes:
    """Return a result or a log, using the function `getter` and its companion `<getter>Size`."""
    size = ctypes.c_size_t()
    failed = getattr(library, f"{getter}Size")(handle, ctypes.byref(size))
    output = ctypes.create_string_buffer(size.value + 1)
    if failed or (size.value and getattr(library, getter)(handle, output)):
        raise CompileError(f"{getter} failed")
    return output.raw[: size.value]


def read_text(library: ctypes.CDLL, getter: str, handle: ctypes.c_void_p) -> str:
    return read_output(library, getter, handle).rstrip(b"\0").decode(errors="replace")


def _roots() -> Iterator[Path]:
    for entry in sys.path:
        yield Path(entry, "nvidia", f"cu{MAJOR}").absolute()
    nvcc = shutil.which("nvcc")
    named = map(os.environ.get, ("CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"))
    for root in filter(None, [*named, nvcc and Path(nvcc).resolve().parents[1], "/usr/local/cuda"]):
        # NVVM and the headers have the same file names in every major version, so check libcudart.
        marks = (Path(root, folder, f"libcudart.so.{MAJOR}") for folder in _LIBRARIES)
        if any(os.access(mark, os.F_OK) for mark in marks):
            yield Path(root).absolute()
