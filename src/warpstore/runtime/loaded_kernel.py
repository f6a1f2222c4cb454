"""A kernel's code on a device. The public Kernel is a handle to one."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from warpstore.backends.protocol import Function
from warpstore.compiler.cuda_cpp import Compiled, compile_source
from warpstore.ptx import parser, tree
from warpstore.runtime.arguments import Slot
from warpstore.runtime.variables import Variables, load_alone

if TYPE_CHECKING:
    from warpstore.runtime.runtime import Runtime


class LoadedKernel:
    function: Function

    def __init__(
        self, runtime: Runtime, name: str, compiled: Compiled, variables: Variables | None = None
    ) -> None:
        """`variables` are those of a module that other kernels come from too."""
        self.runtime, self.name, self.compiled = runtime, name, compiled
        if variables is None:
            self.function, self.variables = load_alone(runtime, compiled)
        else:
            self.function = variables.load(parser.parse(compiled.ptx), compiled.entry)
            self.variables = variables

    def variant(self, module: tree.Module) -> Function:
        """Load a rewritten form, which uses this kernel's variables while this kernel lives."""
        return self.variables.load(module, self.compiled.entry)

    @functools.cached_property
    def slots(self) -> list[Slot]:
        return [Slot(each) for each in self.compiled.parameters]

    @functools.cached_property
    def indirect(self) -> tuple[Function, list[int]]:
        """A form that reads its parameters from a block of memory, and their offsets there."""
        from warpstore.ptx.indirect import with_indirect_parameters

        module = parser.parse(self.compiled.ptx)
        module, offsets = with_indirect_parameters(module, self.compiled.entry)
        return self.variant(module), offsets


def package_kernel(runtime: Runtime, source: Path, name: str) -> LoadedKernel:
    """Return one of the package's kernels, compiled on first use. It raises no kernel's error."""
    if not (kernel := runtime.package_kernels.get((source, name))):
        architecture = runtime.backend.architecture
        compiled = compile_source(source.read_text(), name, architecture, [source.parent], {}, ())
        kernel = runtime.package_kernels[source, name] = LoadedKernel(runtime, name, compiled)
    return kernel
