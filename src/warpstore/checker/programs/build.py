"""Builds programs, and the stand-in that they link, with nvcc."""

import contextlib
import ctypes
import hashlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from warpstore.checker.programs.flags import adapt, check_path, requested_targets, target_for
from warpstore.compiler import diskcache
from warpstore.errors import CompileError
from warpstore.ptx.targets import closest
from warpstore.runtime.device import Device
from warpstore.runtime.queue import runtime_of

_SOURCES = Path(__file__).with_name("standin")
_LIBRARY = "warpstore-libcudart.so"
# The file name of NVIDIA's library, and the version of each of its symbols.
_REPLACED = "libcudart.so.13"
_DRIVER = "libcuda.so.1"
_RUNTIME_FUNCTION = re.compile(r"\b(cuda[A-Z]\w*)\s*\(")
_DRIVER_FUNCTION = re.compile(r"\bCUresult\s+(cu[A-Z]\w*)\s*\(")
_SHARED_LIBRARY = "-shared", "-cudart=none", "-cudadevrt=none", "-nodlink"
_NO_STAND_IN = "the stand-in for the CUDA runtime did not build; it needs CUDA 13 and g++"
_HEADERS = """
#include <cuda.h>
#include <cuda_runtime_api.h>
#if __has_include(<cuda_profiler_api.h>)
#include <cuda_profiler_api.h>
#endif
"""


def build(sources: Sequence[Path], flags: Sequence[str], folder: Path, device: Device) -> Path:
    """Build the program in `folder`, with only PTX as device code, and return its path."""
    if not sources:
        raise ValueError("a program needs at least one source file")
    for source in sources:
        if not source.is_file():
            raise ValueError(f"there is no file {source}")
        check_path(source)
    check_path(folder)
    architecture = runtime_of(device).backend.architecture
    options = adapt(flags, architecture)
    binary = folder.absolute() / (re.sub(r"[^\w.-]", "_", sources[0].stem) or "program")
    # nvcc would take a name that starts with a dash for a flag.
    inputs = [f"./{each}" if str(each).startswith("-") else str(each) for each in sources]
    # Given -cudart=none, nvcc does not link separate device code. So it gets an empty library.
    (folder / "libcudart.a").write_bytes(b"!<arch>\n")
    options = ["-cudart=shared", "-cudadevrt=none", "--no-compress", f"-L{folder}", *options]
    command = [*options, *inputs, str(library()), "-o", str(binary)]
    _nvcc(command, folder, f"{sources[0]} did not build{_why_retargeted(flags, architecture)}")
    return binary


def library() -> Path:
    """Return the stand-in for the CUDA runtime library, which is built once into the disk cache."""
    nvcc = _find_nvcc().resolve()
    digest = hashlib.sha256(os.fsencode(f"{nvcc} {nvcc.stat().st_mtime_ns}"))
    for source in (Path(__file__), *sorted(_SOURCES.iterdir())):
        digest.update(source.read_bytes())
    home = diskcache.directory().absolute() / "standin" / digest.hexdigest()[:16]
    check_path(home)
    if not (home / _LIBRARY).exists():
        try:
            check_path(_SOURCES)
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=home) as folder:
                built = _build_library(Path(folder))
                with contextlib.suppress(FileExistsError):
                    (home / _REPLACED).symlink_to(_LIBRARY)
                (home / "driver").mkdir(exist_ok=True)
                _build_empty_driver(Path(folder)).replace(home / "driver" / _DRIVER)
                built.replace(home / _LIBRARY)
        except OSError as error:
            raise CompileError(
                f"cannot build in {home} ({error.strerror}); set WARPSTORE_CACHE_DIR to a folder"
            ) from None
    return home / _LIBRARY


def driver_folder() -> Path | None:
    """Return a folder with an empty driver library, or None if this machine has NVIDIA's.

    A program that was linked with `-lcuda` needs one to start. The stand-in takes its calls.
    """
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return library().parent / "driver"
    return None


def _why_retargeted(flags: Sequence[str], architecture: int) -> str:
    asked = requested_targets(flags)
    if not asked or (built := target_for(asked, architecture)) in asked:
        return ""
    return f" for {built}, which the device runs in place of {closest(asked, architecture)}"


def _build_empty_driver(folder: Path) -> Path:
    (folder / "empty.cpp").touch()
    _nvcc([*_SHARED_LIBRARY, "empty.cpp", "-o", _DRIVER], folder, _NO_STAND_IN, cwd=folder)
    return folder / _DRIVER


def _build_library(folder: Path) -> Path:
    (folder / "headers.cpp").write_text(_HEADERS)
    declarations = _nvcc(["-E", str(folder / "headers.cpp")], folder, _NO_STAND_IN)
    runtime = {*_RUNTIME_FUNCTION.findall(declarations), "cudaProfilerStart", "cudaProfilerStop"}
    driver = set(_DRIVER_FUNCTION.findall(declarations))
    forwarders = [f"FORWARD({name}, call)\n" for name in sorted(runtime)]
    forwarders += [f"FORWARD({name}, call_driver)\n" for name in sorted(driver)]
    (folder / "functions.inc").write_text("".join(forwarders))
    (folder / "exports").write_text(f"{_REPLACED} {{ global: cu*; __cuda*; local: *; }};\n")
    # With no soname, a program that links it records its whole path, and finds it anywhere.
    options = [*_SHARED_LIBRARY, "-std=c++17", "-I.", "-ldl", "-Xcompiler=-fPIC,-pthread"]
    options += ["-Xlinker=--version-script=exports", "-o", _LIBRARY]
    _nvcc([*options, *map(str, sorted(_SOURCES.glob("*.cpp")))], folder, _NO_STAND_IN, cwd=folder)
    return folder / _LIBRARY


def _find_nvcc() -> Path:
    roots = filter(None, [os.environ.get("CUDA_HOME"), "/usr/local/cuda"])
    places = [os.environ.get("PATH", os.defpath), *(f"{root}/bin" for root in roots)]
    if not (found := shutil.which("nvcc", path=os.pathsep.join(places))):
        raise CompileError(
            "whole programs need nvcc, which was not found; install the CUDA 13 toolkit, "
            "and put nvcc on PATH or set CUDA_HOME"
        )
    return Path(found).absolute()


def _nvcc(arguments: Sequence[str], scratch: Path, failure: str, cwd: Path | None = None) -> str:
    """Run nvcc and return its output. Its children and temporary files never outlive the call."""
    chosen = os.environ.get("NVCC_CCBIN") or any(
        each.startswith(("-ccbin", "--compiler-bindir")) for each in arguments
    )
    if not (chosen or shutil.which("g++")):
        raise CompileError("nvcc needs a host compiler, and g++ was not found; install it")
    with (
        tempfile.TemporaryDirectory(dir=scratch.absolute()) as temporary,
        subprocess.Popen(
            [_find_nvcc(), *arguments],
            cwd=cwd,
            env={**os.environ, "TMPDIR": temporary},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        ) as process,
    ):
        try:
            output = process.communicate()[0].decode(errors="replace")
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        raise CompileError(f"{failure}:\n{output.strip()}")
    return output
