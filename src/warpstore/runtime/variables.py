"""A module's variables, which all its kernels and their rewritten forms share."""

from __future__ import annotations

import contextlib
import functools
import re
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING

from warpstore.backends.protocol import Function, Memory
from warpstore.compiler.cuda_cpp import Compiled
from warpstore.errors import CompileError
from warpstore.ptx import initializers, names, parser, printer, relocation, symbols, tree
from warpstore.ptx.tokens import malformed
from warpstore.runtime.observer import Span

if TYPE_CHECKING:
    from warpstore.runtime.runtime import Runtime

_ALLOCATOR_ALIGNMENT = 256
# A state space that is not part of an instruction or of a pointer parameter.
_DECLARATION = re.compile(r"\.(?<!\w\.)(?:global|const)\s[^;=()]*(?:\(\.\w+\)[^;=()]*)?(=[^;]*)?;")
_SYMBOL = re.compile(r"(?<![\w.])[A-Za-z_$]")
_PROBE = "__ws_probe"  # the variable whose name tells the types of the parameters
_INDIRECT_CALLS = (".callprototype", ".calltargets")


class Variables:
    """The base class, which also stands for a module with no variables."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._functions: list[str] = []

    @functools.cached_property
    def spans(self) -> dict[str, Span]:
        """The global variables, by their names in the PTX."""
        return {}

    def load(self, module: tree.Module, entry: str) -> Function:
        """Load some form of the module, so that it uses these variables."""
        shared, wanted = self._shared(), list[str]()
        if shared or self._functions:
            module, wanted = relocation.relocate(module, shared, self._functions)
        function = self._runtime.backend.load(printer.render(module), entry)
        if wanted and (table := function.variable(relocation.TABLE)):
            addresses = [shared[name].address for name in wanted]
            self._write(table.address, struct.pack(f"<{len(addresses)}Q", *addresses))
            self._runtime.side_queue.wait()
        return function

    def _shared(self) -> dict[str, Span]:
        return self.spans

    def _write(self, address: int, data: bytes) -> None:
        self._runtime.side_queue.copy_in(address, bytes(data))


class InKernel(Variables):
    """Variables inside a kernel that was loaded unchanged. Variants get copies of its constants."""

    def __init__(self, runtime: Runtime, ptx: str, function: Function) -> None:
        super().__init__(runtime)
        self._ptx, self._function = ptx, function
        self._memories: dict[str, Memory] = {}

    @functools.cached_property
    def spans(self) -> dict[str, Span]:
        for variable in declared_in(parser.parse(self._ptx)):
            if variable.space == "global" and (memory := self._function.variable(variable.name)):
                self._memories[variable.name] = memory
        return {
            name: Span(memory.address, memory.nbytes, names.readable(name))
            for name, memory in self._memories.items()
        }


class Allocated(Variables):
    """Variables and constants in memory of their own, so a pointer to one is good in any kernel."""

    def __init__(
        self,
        runtime: Runtime,
        module: tree.Module,
        allocate_managed: Callable[[int], Memory] | None = None,
    ) -> None:
        super().__init__(runtime)
        self._functions = symbols.address_taken(module)
        self._memories: list[Memory] = []
        self.declared = {each.name: each for each in declared_in(module)}
        self.places = {
            name: self._allocate(each, allocate_managed if is_managed(each) else None)
            for name, each in self.declared.items()
        }
        for name, variable in self.declared.items():
            if image := initializers.image(variable, functools.partial(self._address, variable)):
                self._write(self.places[name].address, image)
        runtime.side_queue.wait()

    @functools.cached_property
    def spans(self) -> dict[str, Span]:
        places = self.places.items()
        return {name: span for name, span in places if self.declared[name].space == "global"}

    def _shared(self) -> dict[str, Span]:
        return self.places

    def _allocate(self, variable: tree.Variable, special: Callable[[int], Memory] | None) -> Span:
        nbytes = variable.nbytes + max(variable.alignment - _ALLOCATOR_ALIGNMENT, 0)
        queue = self._runtime.side_queue
        memory = special(nbytes) if special else queue.allocate(nbytes, zeroed=True)
        self._memories.append(memory)
        address = memory.address + -memory.address % variable.alignment
        return Span(address, variable.nbytes, names.readable(variable.name))

    def _address(self, within: tree.Variable, reference: tree.Reference, offset: int) -> int:
        if reference.name in self.places:
            return self.places[reference.name].address + reference.offset
        if reference.name in self._functions:
            return relocation.function_token(reference.name)
        raise malformed(within.line, f"{within.name} cannot point to {reference.name}")


class Borrowed(Variables):
    """Variables in a module that another library has loaded from the same source."""

    def __init__(
        self, runtime: Runtime, variables: list[tree.Variable], find: Callable[[str], range | None]
    ) -> None:
        """Look the variables up with `find`. One that it does not know keeps its first value."""
        super().__init__(runtime)
        self._places: dict[str, Span] = {}
        self._constants = {each.name for each in variables if each.space == "const"}
        for each in variables:
            name, place = names.readable(each.name), find(each.name)
            if place is not None and len(place) == each.nbytes:
                self._places[each.name] = Span(place.start, each.nbytes, name)
            elif each.space == "global" and each.initializer is None:
                raise ValueError(f"its variable {name} is not in the module that was loaded")

    @functools.cached_property
    def spans(self) -> dict[str, Span]:
        return {name: span for name, span in self._places.items() if name not in self._constants}

    def _shared(self) -> dict[str, Span]:
        return self._places


def load_alone(runtime: Runtime, compiled: Compiled) -> tuple[Function, Variables]:
    """Load a kernel that shares its module with no other. Its PTX changes only if it must."""
    ptx, entry = compiled.ptx, compiled.entry
    values = [each[1] or "" for each in _DECLARATION.finditer(ptx) if _PROBE not in each[0]]
    if not values:
        return runtime.backend.load(ptx, entry), Variables(runtime)
    # An address of a function or a constant would mean nothing to a rewritten form.
    if any(map(_SYMBOL.search, values)) or any(each in ptx for each in _INDIRECT_CALLS):
        # A GPU may take what the parser does not, and errors should name the user's own lines.
        with contextlib.suppress(CompileError):
            module = parser.parse(ptx)
            variables = Allocated(runtime, module)
            return variables.load(module, entry), variables
    function = runtime.backend.load(ptx, entry)
    return function, InKernel(runtime, ptx, function)


def is_managed(variable: tree.Variable) -> bool:
    return ".managed" in variable.attributes


def declared_in(module: tree.Module) -> list[tree.Variable]:
    return [
        each
        for each in module.items
        if isinstance(each, tree.Variable)
        and each.space in ("global", "const")
        and each.linkage != "extern"
        and not each.type.endswith("ref")
        and _PROBE not in each.name
    ]
