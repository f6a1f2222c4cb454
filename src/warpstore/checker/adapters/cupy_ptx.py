"""Recompiles a CuPy kernel's source to PTX, with CuPy's options and line information."""

# ruff: noqa: SLF001  (CuPy's header list and NVRTC wrapper are private)

import contextlib
import functools
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from warpstore.checker.adapters.kernels import escape_path
from warpstore.compiler.cuda_cpp import target_for
from warpstore.ptx.names import readable

# The file name that the compiler sees, so that no path is pasted into the C++.
_PLACEHOLDER = "__ws_source.cu"
_NAMES_PLACEHOLDER = re.compile(rf'(?m)^(\s*\.file\s+\d+\s+)"[^"\n]*{re.escape(_PLACEHOLDER)}"')
_IS_PTX = re.compile(rb"(?m)^\s*\.version\s")
_CUCOMPLEX = re.compile(r"(?m)^[ \t]*#[ \t]*include[ \t]*<[ \t]*cuComplex\.h[ \t]*>")


def with_lines(raw: Any, architecture: int) -> tuple[str, tuple[str, str] | None]:
    """Return the PTX, and the name and text of the source if no file contains it."""
    if raw.file_path is not None:
        data = Path(raw.file_path).read_bytes().rstrip(b"\0")
        if b"\0" in data or not _IS_PTX.search(data):
            raise ValueError(f"{raw.file_path} is not PTX")
        return data.decode(errors="replace"), None
    place = find_literal(raw.code, raw)
    path, line = place or (re.split(r"[^\w:]", readable(raw.name))[0] + ".cu", 1)
    state = raw.__getstate__()
    source = f'#line {line} "{_PLACEHOLDER}"\n{raw.code}'
    if state["translate_cucomplex"]:
        source = _with_thrust(source)
    ptx = _compile(source, raw.options, raw.backend, state["name_expressions"], architecture)
    ptx = _NAMES_PLACEHOLDER.sub(lambda match: f'{match[1]}"{escape_path(path)}"', ptx)
    return ptx, None if place else (path, raw.code)


def find_literal(text: str, holder: object) -> tuple[str, int] | None:
    """Return the Python file that contains the text verbatim, and the line where it begins."""
    for path in dict.fromkeys(_likely_files(text, holder)):
        with contextlib.suppress(OSError, UnicodeError):
            before, found, _ = Path(path).read_text("utf-8").partition(text)
            if found:
                return path, before.count("\n") + 1
    return None


def _likely_files(*held: object) -> Iterator[str]:
    """Yield the files on the call stack, and of modules that have one of `held` as a global."""
    yield from (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    identities = set(map(id, held))
    for module in list(sys.modules.values()):
        # An ordinary attribute access would load a lazy module.
        with contextlib.suppress(AttributeError, KeyError):
            scope = object.__getattribute__(module, "__dict__")
            if not identities.isdisjoint(map(id, list(scope.values()))) and scope["__file__"]:
                yield scope["__file__"]


def _with_thrust(source: str) -> str:
    from cupy._core import core

    headers = "".join(f"#include <{each}>\n" for each in core._cupy_header_list)
    return headers + _CUCOMPLEX.sub("#include <cupy/cuComplex_bridge.h>", source)


@functools.lru_cache(maxsize=16)  # a module's kernels share it
def _compile(
    source: str,
    options: tuple[str, ...],
    backend: str,
    expressions: tuple[str, ...] | None,
    architecture: int,
) -> str:
    from cupy._core import core
    from cupy.cuda import compiler

    target = target_for(architecture)
    options = (*core.assemble_cupy_compiler_options(options), "-ftz=true", "-lineinfo")
    if backend == "nvcc":
        ptx = compiler.compile_using_nvcc(source, options, str(target), code_type="ptx")
    else:
        options += (f"-arch=compute_{target}", "--device-as-default-execution-space")
        ptx, _ = compiler._NVRTCProgram(source, name_expressions=expressions).compile(options)
    return str(ptx.decode(errors="replace")).rstrip("\0")
