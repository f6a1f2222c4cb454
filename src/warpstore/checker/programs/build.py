"""Builds programs, and the stand-in that they link, with nvcc."""

import contextlib
import hashlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from warpstore.checker.programs.flags import adapt, check_path
from warpstore.compiler import diskcache
from warpstore.errors import CompileError
from warpstore.runtime.device import Device
from warpstore.runtime.queue import runtime_of

_SOURCES = Path(__file__).with_name("standin")
_LIBRARY = "warpstore-libcudart.so"
# The file name of NVIDIA's library, and the version of each of its symbols.
_REPLACED = "libcudart.so.13"
_FUNCTION = re.compile(r"\b(cuda[A-Z]\w*)\s*\(")
_HEADERS = """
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
    options = adapt(flags, runtime_of(device).backend.architecture)
    binary = folder.absolute() / (re.sub(r"[^\w.-]", "_", sources[0].stem) or "program")
    # nvcc would take a name that starts with a dash for a flag.
    inputs = [f"./{each}" if str(each).startswith("-") else str(each) for each in sources]
    # Given -cudart=none, nvcc does not link separate device code. So it gets an empty library.
    (folder / "libcudart.a").write_bytes(b"!<arch>\n")
    options = ["-cudart=shared", "-cudadevrt=none", "--no-compress", f"-L{folder}", *options]
    command = [*options, *inputs, str(library()), "-o", str(binary)]
    _nvcc(command, folder, f"{sources[0]} did not build")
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
                built.replace(home / _LIBRARY)
        except OSError as error:
            raise CompileError(
                f"cannot build in {home} ({error.strerror}); set WARPSTORE_CACHE_DIR to a folder"
            ) from None
    return home / _LIBRARY


def _build_library(folder: Path) -> Path:
    failure = "the stand-in for the CUDA runtime did not build; it needs CUDA 13 and g++"
    (folder / "headers.cpp").write_text(_HEADERS)
    declarations = _nvcc(["-E", str(folder / "headers.cpp")], folder, failure)
    functions = sorted({*_FUNCTION.findall(declarations), "cudaProfilerStart", "cudaProfilerStop"})
    (folder / "functions.inc").write_text("".join(f"FORWARD({name})\n" for name in functions))
    (folder / "exports").write_text(f"{_REPLACED} {{ global: cuda*; __cuda*; local: *; }};\n")
    # With no soname, a program that links it records its whole path, and finds it anywhere.
    options = ["-shared", "-std=c++17", "-cudart=none", "-cudadevrt=none", "-nodlink", "-I."]
    options += ["-Xcompiler=-fPIC,-pthread", "-Xlinker=--version-script=exports", "-o", _LIBRARY]
    _nvcc([*options, *map(str, sorted(_SOURCES.glob("*.cpp")))], folder, failure, cwd=folder)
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
