"""The device code that a program registers. Each module is loaded when it is first needed."""

import contextlib
import functools
import re
from collections import defaultdict
from dataclasses import dataclass, field

from warpstore.checker.programs import fatbin
from warpstore.checker.programs.allocations import Allocation, Allocations, Kind
from warpstore.checker.programs.calls import Handler, Int32, RefusedError, Status, handles, require
from warpstore.checker.programs.channel import Channel
from warpstore.checker.programs.clusters import ClusterRules
from warpstore.compiler.cuda_cpp import Compiled
from warpstore.compiler.parameters import Parameter
from warpstore.errors import CompileError, DeviceError
from warpstore.ptx import linking, names, parser, printer, tree
from warpstore.ptx.signature import declared_parameters
from warpstore.ptx.targets import Target
from warpstore.runtime.device import Device
from warpstore.runtime.loaded_kernel import LoadedKernel
from warpstore.runtime.observer import Span
from warpstore.runtime.queue import runtime_of
from warpstore.runtime.variables import Allocated, is_managed

_TARGET = re.compile(r"\.target sm_(\d+)")
# nvcc links this into every program with separate device code. Only launches from kernels use it.
_DEVICE_RUNTIME = "_cuda_device_runtime_cu_"


@dataclass
class _Module:
    fatbins: list[int] = field(default_factory=list)
    # The program reaches a managed variable through a pointer: its address, and the name.
    managed: dict[int, str] = field(default_factory=dict)
    loaded: tuple[linking.Slicer, Allocated] | None = None
    kernels: dict[str, LoadedKernel] = field(default_factory=dict)
    cluster_rules: dict[str, ClusterRules] = field(default_factory=dict)


class Modules(Handler):
    def __init__(self, channel: Channel, device: Device, allocations: Allocations) -> None:
        super().__init__(channel)
        self._device, self._allocations = device, allocations
        self._modules: dict[int, _Module] = defaultdict(_Module)
        # Retained, since their variables are still listed among the allocations.
        self._unregistered: list[_Module] = []
        # Keyed by the address of the host stub or shadow variable in the program.
        self._kernels: dict[int, tuple[_Module, str]] = {}
        self._variables: dict[int, tuple[_Module, str]] = {}
        self._backend = runtime_of(device).backend
        # The target of some device code that is built only for other devices.
        self.foreign_target: Target | None = None
        # Whether some kernel may call malloc, whose memory is not among the allocations.
        self.uses_heap = False

    def kernel(self, stub: int) -> LoadedKernel:
        require(stub in self._kernels, Status.INVALID_FUNCTION)
        module, entry = self._kernels[stub]
        if entry not in module.kernels:
            slicer, variables = self._load(module)
            sliced = slicer.slice(entry)
            module.cluster_rules[entry] = ClusterRules.of(sliced.definitions[entry])
            ptx = printer.render(sliced)
            parameters = [Parameter.from_ptx(each) for each in declared_parameters(ptx, entry)]
            compiled = Compiled(ptx, entry, parameters)
            module.kernels[entry] = LoadedKernel(
                runtime_of(self._device), names.readable(entry), compiled, variables
            )
        return module.kernels[entry]

    def cluster_rules(self, stub: int) -> ClusterRules:
        self.kernel(stub)
        module, entry = self._kernels[stub]
        return module.cluster_rules[entry]

    def variable(self, symbol: int) -> Span:
        if symbol in self._variables:
            module, name = self._variables[symbol]
            if span := self._load(module)[1].places.get(name):
                return span
        # The program names a managed variable by its real address.
        elif (found := self._allocations.find(symbol)) and found.span.address == symbol:
            require(found.kind is Kind.MANAGED and not found.memory, Status.INVALID_SYMBOL)
            return found.span
        raise RefusedError(Status.INVALID_SYMBOL)

    def reset(self) -> None:
        """Reinitialise the modules' variables."""
        for module in self._modules.values():
            was_loaded, module.loaded = module.loaded, None
            module.kernels.clear()
            if was_loaded and module.managed:
                self._load(module)

    @handles("registerCode", after_failure=True)
    def register_code(self, handle: int, address: int) -> None:
        self._modules[handle].fatbins.append(address)
        # Registration is deferred, so the code's library may have been unloaded since.
        if not self.foreign_target and self._channel.is_mapped(address):
            with contextlib.suppress(CompileError):
                self.foreign_target = self._foreign_target(address)

    @handles("unregisterCode", after_failure=True)
    def unregister_code(self, handle: int) -> None:
        """Forget a module, since another library may be loaded at the same address."""
        if module := self._modules.pop(handle, None):
            self._unregistered.append(module)

    @handles("registerKernel", after_failure=True)
    def register_kernel(self, handle: int, stub: int, name: int, length: int) -> None:
        self._kernels[stub] = self._modules[handle], self._channel.read(name, length).decode()

    @handles("registerVariable", after_failure=True)
    def register_variable(
        self, handle: int, shadow: int, name: int, length: int, managed: Int32
    ) -> None:
        module, text = self._modules[handle], self._channel.read(name, length).decode()
        self._variables[shadow] = module, text
        if managed:
            module.managed[shadow] = text

    @handles("loadModule", after_failure=True)
    def load_module(self, handle: int) -> None:
        self._load(self._modules[handle])

    @handles("cudaGetSymbolAddress")
    def symbol_address(self, result: int, symbol: int) -> None:
        self._write_result(result, "Q", self.variable(symbol).address)

    @handles("cudaGetSymbolSize")
    def symbol_size(self, result: int, symbol: int) -> None:
        self._write_result(result, "Q", self.variable(symbol).nbytes)

    def _load(self, module: _Module) -> tuple[linking.Slicer, Allocated]:
        if module.loaded is None:
            texts = tuple(filter(None, map(self._ptx, module.fatbins)))
            linked, slicer = _link(texts)
            variables = Allocated(
                runtime_of(self._device), linked, lambda n: self._allocations.arena.allocate(n)
            )
            for name, span in variables.places.items():
                kind = Kind.MANAGED if is_managed(variables.declared[name]) else Kind.DEVICE
                self._allocations.add(Allocation(span, kind, None))
            for pointer, name in module.managed.items():
                self._write_result(pointer, "Q", variables.places[name].address)
            declared = (each for each in linked.items if isinstance(each, tree.Function))
            self.uses_heap |= any("malloc" in each.name for each in declared if not each.body)
            module.loaded = slicer, variables
        return module.loaded

    def _reader(self, address: int) -> fatbin.Reader:
        return lambda offset, nbytes: bytes(self._channel.read(address + offset, nbytes))

    def _foreign_target(self, address: int) -> Target | None:
        target = fatbin.ptx_target(self._reader(address), self._backend.architecture)
        return None if not target or target.runs_on(self._backend.architecture) else target

    def _ptx(self, address: int) -> str | None:
        architecture = self._backend.architecture
        ptx = fatbin.extract_ptx(self._reader(address), architecture)
        if _DEVICE_RUNTIME in ptx:
            return None
        # The CPU device runs PTX of any target, until it reaches an instruction that it lacks.
        if not self._backend.is_emulated and (target := self._foreign_target(address)):
            raise DeviceError(mismatch(target, architecture))
        return ptx


def mismatch(target: Target, architecture: int) -> str:
    return f"the program is built for {target}, and the device is {Target(architecture)}"


def ptx_architecture(kernel: LoadedKernel) -> int:
    return int(_TARGET.findall(kernel.compiled.ptx)[0])


# A program is often run several times over, with other seeds.
@functools.lru_cache(maxsize=8)
def _link(texts: tuple[str, ...]) -> tuple[tree.Module, linking.Slicer]:
    linked = linking.link([parser.parse(text) for text in texts])
    return linked, linking.Slicer(linked)
