"""Loads Numba's kernels on the CPU device, and launches them there."""

import re
import weakref
from types import SimpleNamespace
from typing import Any

from numba.cuda import types

from warpstore.backends import protocol
from warpstore.backends.cpu.memory import Region
from warpstore.checker.adapters import numba_arguments, numba_memory, numba_ptx
from warpstore.checker.adapters.kernels import ForeignKernel
from warpstore.checker.adapters.launches import emulate, emulate_as_gap
from warpstore.compiler.cuda_cpp import Compiled
from warpstore.compiler.parameters import Parameter
from warpstore.errors import DeviceError, KernelError
from warpstore.ptx import parser
from warpstore.ptx.signature import declared_parameters
from warpstore.runtime.device import device
from warpstore.runtime.launch import checked_shape
from warpstore.runtime.loaded_kernel import LoadedKernel
from warpstore.runtime.observer import Reach, Request
from warpstore.runtime.queue import runtime_of
from warpstore.runtime.variables import Allocated

_MOST_THREADS = 1024
_MOST_SHARED_BYTES = 48 << 10  # Numba never opts in to more
_LAUNCH_BOUND = re.compile(r"^\.maxntid (\d+)", re.M)


class Module:
    """One kernel and its variables. It refers to none of Numba's objects, so they can be freed."""

    def __init__(self, name: str, ptx: str, entry: str) -> None:
        cpu = device("cpu")
        self._variables = Allocated(runtime_of(cpu), parser.parse(ptx))
        self._unmodelled: str | None = None
        try:
            self.kernel: LoadedKernel = ForeignKernel(cpu, name, ptx, entry, find=self.find)
        except ValueError as error:
            parameters = list(map(Parameter.from_ptx, declared_parameters(ptx, entry)))
            compiled = Compiled(ptx, entry, parameters)
            self.kernel = LoadedKernel(runtime_of(cpu), name, compiled, self._variables)
            self._unmodelled = str(error)

    def find(self, name: str) -> range | None:
        place = self._variables.places.get(name)
        return range(place.address, place.address + place.nbytes) if place else None

    def launch(
        self, compiled: Any, dispatcher: Any, may_check: bool, _: object, config: Any, *rest: Any
    ) -> None:
        """Run the kernel to its end. The last arguments are those of `cuda.core.launch`."""
        values = rest[1:]
        launch = self._configure(config, numba_arguments.packed(values))
        views = numba_arguments.views(compiled, dispatcher, values)
        spans = list(views.values())
        try:
            with numba_memory.narrowed_to(spans, keep_whole=_has_pointers(compiled)):
                if not may_check:
                    self.kernel.function.launch(launch)
                elif self._unmodelled:
                    emulate_as_gap(Request(self.kernel, launch, spans), self._unmodelled)
                else:
                    emulate(Request(self.kernel, launch, spans, reach=Reach(views)))
        except KernelError as error:
            error.args = (str(error).replace(self.kernel.compiled.entry, self.kernel.name),)
            raise

    def _configure(self, config: Any, packed: list[bytes]) -> protocol.Launch:
        grid, block, shared = checked_shape(config.grid, config.block, config.shmem_size or 0)
        if shared > _MOST_SHARED_BYTES:
            raise ValueError(
                f"Numba gives a block at most {_MOST_SHARED_BYTES} bytes of shared memory, "
                f"not {shared}"
            )
        sizes = [each.nbytes for each in self.kernel.compiled.parameters]
        if len(packed) != len(sizes):
            raise TypeError(f"{self.kernel.name} was given the wrong number of arguments")
        parameters = [value[:size] for value, size in zip(packed, sizes, strict=True)]
        return protocol.Launch(grid, block, parameters, shared, cooperative=config.is_cooperative)


class Function:
    """Stands in for a kernel that the driver has loaded, and for its module and attributes."""

    initialized = True

    def __init__(self, library: Any) -> None:
        self._library, self.name = library, library._entry_name  # noqa: SLF001
        callbacks = *library._setup_functions, *library._teardown_functions  # noqa: SLF001
        # Numba's own, for float16, only warns about speed.
        if not all(getattr(each, "__module__", "").startswith("numba.") for each in callbacks):
            raise DeviceError("the cpu device has no module to give to linked code's callbacks")
        library.get_cubin()  # never run, but what would not link for a GPU must fail here too

    @property
    def module(self) -> "Function":
        return self

    attrs = module

    @property
    def kernel(self) -> SimpleNamespace:
        return SimpleNamespace(attributes=SimpleNamespace(max_threads_per_block=self.maxthreads))

    @property
    def maxthreads(self) -> int:
        bound = _LAUNCH_BOUND.search(self._library.get_asm_str())
        return int(bound[1]) if bound else _MOST_THREADS

    @property
    def shared(self) -> int:
        ptx = numba_ptx.linked(self._library, self._library.get_asm_strs())
        return Module(self.name, ptx, self.name).kernel.function.static_shared

    def set_shared_memory_carveout(self, carveout: int) -> None:
        """Check the hint. The CPU device has no cache to trade for shared memory."""
        if not -1 <= carveout <= 100:
            raise ValueError(f"a carveout is between -1 and 100, not {carveout}")

    def get_global_symbol(self, name: str) -> tuple[Any, int]:
        module = _modules.get(self._library)
        if not (place := module and module.find(name)):
            raise DeviceError(f"no kernel that has run on the cpu device has a variable {name}")
        allocation = numba_memory.Allocation(Region(place.start, len(place), module))
        return allocation.pointer(None), len(place)

    def __getattr__(self, name: str) -> Any:
        error = AttributeError if name.startswith("_") else DeviceError
        raise error(
            f"a loaded kernel's `{name}` needs a GPU, and this check runs on the cpu device"
        )


_modules = weakref.WeakKeyDictionary[object, Module]()


def load(name: str, compiled: Any, dispatcher: Any) -> Module:
    """Return a kernel's module, which has Python lines if there is a dispatcher."""
    if module := _modules.get(compiled.library):
        return module
    try:
        ptx, entry = numba_ptx.with_lines(compiled, dispatcher)
    except ValueError as error:
        raise DeviceError(f"{name} cannot run on the cpu device: {error}") from None
    return _modules.setdefault(compiled.library, Module(name, ptx, entry))


def _has_pointers(compiled: Any) -> bool:
    """Say whether a kernel takes raw pointers, or refers to global device arrays."""

    def is_pointer(kind: Any) -> bool:
        is_tuple = isinstance(kind, types.BaseTuple)
        return any(map(is_pointer, kind)) if is_tuple else isinstance(kind, types.CPointer)

    return any(map(is_pointer, compiled.argument_types)) or bool(
        compiled.library.referenced_objects
    )
