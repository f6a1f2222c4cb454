"""Compiles a Python function to PTX."""

import linecache
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numba import cuda
from numba.cuda import types
from numba.cuda.cudadrv import linkable_code
from numba.cuda.cudadrv.nvvm import llvm_replace

from warpstore.compiler import cuda_cpp, diskcache, linker, numba_cuda, nvrtc, nvvm, toolkit
from warpstore.compiler.cuda_cpp import GENERATED, INCLUDE_DIR, Compiled
from warpstore.compiler.includes import reachable_headers
from warpstore.compiler.parameters import Parameter
from warpstore.errors import CompileError
from warpstore.jit import entry
from warpstore.jit.call_sites import Shim
from warpstore.jit.diagnostics import DIAGNOSED, NO_GLOBAL_MEMORY, explain
from warpstore.jit.exceptions import coding_exceptions
from warpstore.jit.signature import Argument
from warpstore.ptx import linking, parser, printer
from warpstore.ptx.signature import declared_parameters

_NUMBA = Path(cuda.__file__).parent
# The linker drops Numba's line information if this flag's behaviour is not NVRTC's.
_DEBUG_FLAG = re.compile(r'i32 2(, !"Debug Info Version")')


class Built(NamedTuple):
    compiled: Compiled
    cooperative: bool


def build(dispatcher: Any, arguments: Sequence[Argument], architecture: int) -> Built:
    """Compile a kernel for one set of argument types, or raise CompileError."""
    function, target = dispatcher.py_func, cuda_cpp.target_for(architecture)
    toolkit.path_of(toolkit.NVVM)  # Numba would not say what is missing
    try:
        with (
            numba_cuda.compiling_for(target),
            coding_exceptions(),
            numba_cuda.without_source_parsing(),
        ):
            result = dispatcher.compile_device(tuple(map(entry.type_of, arguments)))
            if (returned := result.signature.return_type) != types.none:
                raise CompileError(f"a kernel returns nothing, and this returns {returned}")
            if result.library.referenced_objects:  # no launch would wait for the work on one
                raise CompileError(NO_GLOBAL_MEMORY)
            modules = [entry.trampoline(result, arguments), *sorted(set(result.library.llvm_strs))]
        symbol = "python_" + re.sub(r"\W", "_", function.__name__, flags=re.A)
        ptx = _link(symbol, arguments, result.library, modules, target)
    except Exception as error:  # Numba may raise any type for code that it cannot compile
        cause = None if isinstance(error, DIAGNOSED) else error
        raise CompileError(f"{function.__name__} did not compile:\n{explain(error)}") from cause
    *declared, tail = declared_parameters(ptx, symbol)
    parameters = [a.parameter(d.nbytes) for a, d in zip(arguments, declared, strict=True)]
    compiled = Compiled(
        ptx, symbol, [*parameters, Parameter.from_ptx(tail)], _source_text(function)
    )
    return Built(compiled, result.library.use_cooperative)


def _link(
    symbol: str, arguments: Sequence[Argument], library: Any, modules: list[str], target: int
) -> str:
    shims = [each for each in library._linking_files if isinstance(each, Shim)]  # noqa: SLF001
    modules = [_DEBUG_FLAG.sub(r"i32 1\1", each) for each in modules]
    # Else NVVM drops a function that comes before its first caller.
    modules = [each.replace("\ndefine linkonce_odr ", "\ndefine weak_odr ") for each in modules]
    sources = [(GENERATED, entry.source(symbol, arguments, shims))]
    sources += sorted(_linked_sources(library, modules))
    if library.use_cooperative:
        sources.append((GENERATED, numba_cuda.GRID_SYNC.read_text()))
        for numba_name, own_name in numba_cuda.GRID_CALLS.items():
            modules = [each.replace(f'@"{numba_name}"', f'@"{own_name}"') for each in modules]

    def link() -> bytes:
        return _compile_and_link(sources, modules, target).encode()

    texts = [text for _, text in sources]
    headers = reachable_headers("\n".join(texts).encode(), [INCLUDE_DIR])
    if headers is None:
        return link().decode()
    inputs = [_toolchain(), str(target), GENERATED, *modules, *texts]
    return diskcache.cached("python", [*inputs, *headers.values()], link).decode()


def _compile_and_link(sources: list[tuple[str, str]], modules: list[str], target: int) -> str:
    """Return the PTX. The tools may be of different releases, since other packages pin some."""
    known = (each for each in reversed(nvrtc.architectures()) if each <= target)
    target = next(each for each in known if nvvm.supports(each) and linker.supports(each))
    modules, options = list(map(llvm_replace, modules)), [f"-arch=compute_{target}", "-opt=3"]
    # Numba's copies of the float16 headers are left out: they must be of NVRTC's release.
    if linker.version() >= max(nvrtc.version(), nvvm.version()):
        units = [cuda_cpp.compile_unit(text, name, target) for name, text in sources]
        units.append(nvvm.compile_ir(modules, [*options, "-gen-lto"]))
        return linker.link_to_ptx(units, target)
    # nvJitLink reads no LTO-IR newer than itself. Joined as PTX, the calls are not inlined.
    texts = [cuda_cpp.compile_relocatable(text, name, target) for name, text in sources]
    texts.append(nvvm.compile_ir(modules, options).rstrip(b"\0").decode(errors="replace"))
    return printer.render(linking.link([parser.parse(each) for each in texts]))


def _linked_sources(library: Any, modules: list[str]) -> Iterator[tuple[str, str]]:
    """Yield Numba's own C++, as for float16, and the sources of `cuda.declare_device`."""
    files = [each for each in library._linking_files if not isinstance(each, Shim)]  # noqa: SLF001
    if any("numba_attempt_nocopy_reshape" in each for each in modules):
        files.append(str(_NUMBA / "reshape_funcs.cu"))
    for each in map(linkable_code.LinkableCode.from_path_or_obj, files):
        if not isinstance(each, linkable_code.CUSource) or each.nrt:
            raise CompileError(f"{each.name} cannot be linked: only CUDA C++ source can")
        yield each.name, each.data if isinstance(each.data, str) else each.data.decode()


def _toolchain() -> str:
    components = toolkit.NVVM, toolkit.LIBDEVICE, toolkit.NVJITLINK
    return " ".join([cuda_cpp.toolchain_identity(), *map(toolkit.identity, components)])


def _source_text(function: Any) -> tuple[str, str] | None:
    """Return the function's file name and text. A notebook's cell is in no file on disk."""
    name = function.__code__.co_filename
    lines = linecache.getlines(name, function.__globals__)
    return (name, "".join(lines)) if lines else None
