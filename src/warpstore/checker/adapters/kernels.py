"""Wraps another library's kernel as a LoadedKernel, so that the checker can instrument it."""

import functools
import os
import re
import weakref
from collections.abc import Callable, Hashable, Sequence

from warpstore.backends.protocol import Function, Launch
from warpstore.checker.analysis.flow import functions_of, reachable
from warpstore.compiler.cuda_cpp import Compiled
from warpstore.compiler.parameters import Parameter
from warpstore.ptx import parser, tree
from warpstore.ptx.signature import declared_parameters
from warpstore.runtime.device import Device
from warpstore.runtime.loaded_kernel import LoadedKernel
from warpstore.runtime.queue import runtime_of
from warpstore.runtime.variables import Borrowed, declared_in

# Strings and tables that the compiler numbers. In the library's module a name may mean another.
_UNNAMED = ("$str", "__unnamed", "_cudapy_cmem")
_DEVICE_LAUNCH = re.compile(r"(cuda|__cudaCDP\d)LaunchDevice")
_UNSAFE_IN_PATH = re.compile(rb"[^\w /.+-]")


class ForeignKernel(LoadedKernel):
    """On a GPU the library keeps the original, and only instrumented variants are loaded here."""

    def __init__(
        self,
        device: Device,
        name: str,
        ptx: str,
        entry: str,
        *,
        find: Callable[[str], range | None] = lambda name: None,
        source: tuple[str, str] | None = None,
    ) -> None:
        """`find` returns the address range of a variable in the library's module."""
        parameters = [Parameter.from_ptx(each) for each in declared_parameters(ptx, entry)]
        module = parser.parse(ptx)
        if any(map(_calls_through_pointer, functions_of(module, entry))):
            raise ValueError("it calls through a pointer, which may lead to unchecked code")
        used = {each for each in reachable(module, [entry]) if not each.startswith(_UNNAMED)}
        if any(map(_DEVICE_LAUNCH.match, used)):
            raise ValueError("it launches other kernels")
        variables = [each for each in declared_in(module) if each.name in used]
        self.runtime, self.name = runtime_of(device), name
        self.compiled = Compiled(ptx, entry, parameters, source)
        self.variables = Borrowed(runtime_of(device), variables, find)

    @functools.cached_property
    def function(self) -> Function:  # type: ignore[override]
        """The kernel as it is, for the CPU device, where its library cannot launch it."""
        return self.variant(parser.parse(self.compiled.ptx))

    def configure(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        values: Sequence[bytes],
        shared: int,
        stream: int,
        cooperative: bool,
    ) -> Launch:
        """Return a Launch. As the driver does, truncate each value to its parameter's size."""
        sizes = [each.nbytes for each in self.compiled.parameters]
        if len(values) != len(sizes):
            raise TypeError(f"it has {len(sizes)} parameters, and was given {len(values)}")
        for position, (value, size) in enumerate(zip(values, sizes, strict=True), 1):
            if len(value) < size:
                raise TypeError(
                    f"parameter {position} has {size} bytes, and was given {len(value)}"
                )
        packed = [value[:size] for value, size in zip(values, sizes, strict=True)]
        return Launch(_dim3(grid), _dim3(block), packed, int(shared), stream, bool(cooperative))


# A str is the reason why the kernel could not be built.
_built = weakref.WeakKeyDictionary[object, dict[Hashable, ForeignKernel | str]]()


def cached_kernel(
    owner: object, key: Hashable, build: Callable[[], ForeignKernel]
) -> ForeignKernel:
    """Build a kernel once while `owner` lives. A failure is cached too, and raises ValueError."""
    known = _built.setdefault(owner, {})
    if key not in known:
        try:
            known[key] = build()
        except Exception as error:
            known[key] = " ".join(str(error).split()) or repr(error)
    if isinstance(kernel := known[key], str):
        raise ValueError(kernel)
    return kernel


def pack_word(value: int) -> bytes:
    return (value % 2**64).to_bytes(8, "little")


def escape_path(path: str) -> str:
    """Escape a path for a PTX `.file` directive."""
    return _UNSAFE_IN_PATH.sub(lambda byte: b"\\%03o" % ord(byte[0]), os.fsencode(path)).decode()


def _calls_through_pointer(function: tree.Function) -> bool:
    return any(
        isinstance(each, tree.Prototype)
        or (isinstance(each, tree.Targets) and each.kind == "calltargets")
        for each in tree.walk(function.body or tree.Scope(()))
    )


def _dim3(extent: Sequence[int]) -> tuple[int, int, int]:
    x, y, z = map(int, (*extent, 1, 1)[:3])
    return x, y, z
