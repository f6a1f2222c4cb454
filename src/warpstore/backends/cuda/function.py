"""A kernel loaded on a GPU."""

import ctypes
import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from warpstore.backends.cuda.driver import OneInt, call, failure
from warpstore.backends.cuda.events import CudaEvent, EventPool
from warpstore.backends.cuda.libraries import Library
from warpstore.backends.cuda.memory import Adopted
from warpstore.backends.protocol import Event, Launch, Memory, Start

_Attribute = cu.CUfunction_attribute
_CONFIG = struct.Struct("<7I4xQQI4x")  # a CUlaunchConfig
_ATTRIBUTE = struct.Struct("<I4x3I52x")  # a CUlaunchAttribute, whose value has up to three words
_COOPERATIVE, _CLUSTER_DIMENSION = 2, 4  # in CUlaunchAttributeID


class CudaFunction:
    def __init__(
        self, events: EventPool, library: Library, entry: str, multiprocessors: int, shared: int
    ) -> None:
        self._events, self._context = events, (context := events.context)
        self._library = library
        self._multiprocessors = multiprocessors
        self._resident: dict[tuple[int, int], int] = {}
        with context:
            kernel = call(cu.cuLibraryGetKernel, library.handle, entry.encode())
            self._handle = call(cu.cuKernelGetFunction, kernel)
            self.most_threads = self._get(_Attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
            self.registers = self._get(_Attribute.CU_FUNC_ATTRIBUTE_NUM_REGS)
            self.static_shared = self._get(_Attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
            self.most_shared = shared - self.static_shared
            dynamic = _Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cu.cuFuncSetAttribute, self._handle, dynamic, self.most_shared)
            # Clusters of 16 need this. A GPU with no clusters may refuse it, which does no harm.
            non_portable = _Attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            cu.cuFuncSetAttribute(self._handle, non_portable, 1)

    def launch(self, launch: Launch) -> None:
        self._check(launch)
        pointers = _pointer_array(len(launch.parameters))(*launch.parameters)
        shape = (*launch.grid, *launch.block, launch.shared, launch.stream)
        with self._context:
            if launch.cluster:
                function = ctypes.c_void_p(int(self._handle))
                if status := self._context.raw.launch(_config(launch), function, pointers, None):
                    raise failure(status, "cuLaunchKernelEx")
            elif launch.cooperative:
                call(cu.cuLaunchCooperativeKernel, self._handle, *shape, ctypes.addressof(pointers))
            else:
                call(cu.cuLaunchKernel, self._handle, *shape, ctypes.addressof(pointers), 0)

    def prepare(self, launch: Launch) -> Start:
        self._check(launch)
        config = _config(launch)
        context, events, raw = self._context, self._events, self._context.raw
        push, pop, pointer = raw.push_context, raw.pop_context, context.pointer
        launch_kernel, record, spare = raw.launch, raw.record_event, events.spare
        function, stream = ctypes.c_void_p(int(self._handle)), ctypes.c_void_p(launch.stream)
        array_type = _pointer_array(len(launch.parameters))

        def start(parameters: Sequence[bytes]) -> Event:
            try:
                handle = spare.pop()
            except IndexError:
                handle = events.create()
            push(pointer)
            try:
                status = launch_kernel(config, function, array_type(*parameters), None)
                status = status or record(handle, stream)
            finally:
                pop(None)
            event = CudaEvent(context, handle, spare)
            if status:
                raise failure(status, "cuLaunchKernelEx")
            return event

        def start_cooperative(parameters: Sequence[bytes]) -> Event:
            self.launch(launch._replace(parameters=parameters))
            return events.record(launch.stream)

        return start_cooperative if launch.cooperative else start

    def resident_blocks(self, block_threads: int, shared: int) -> int:
        if (known := self._resident.get(shape := (block_threads, shared))) is None:
            with self._context:
                each = call(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor, self._handle, *shape)
            known = self._resident[shape] = int(each) * self._multiprocessors
        return known

    def resident_clusters(self, launch: Launch) -> int:
        """Return how many of a launch's clusters the whole device runs at once."""
        count, function = OneInt(), ctypes.c_void_p(int(self._handle))
        with self._context:
            status = self._context.raw.count_clusters(count, function, _config(launch))
        if status and status != cu.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE:
            raise failure(status, "cuOccupancyMaxActiveClusters")
        return 0 if status else int(count[0])

    def variable(self, name: str) -> Memory | None:
        with self._context:
            for find in (cu.cuLibraryGetManaged, cu.cuLibraryGetGlobal):
                status, address, nbytes = find(self._library.handle, name.encode())
                if not status:
                    return Adopted(int(address), nbytes, self)
        if status != cu.CUresult.CUDA_ERROR_NOT_FOUND:
            raise failure(status, "cuLibraryGetGlobal")
        return None

    def _get(self, attribute: Any) -> int:
        return int(call(cu.cuFuncGetAttribute, attribute, self._handle))

    def _check(self, launch: Launch) -> None:
        threads = math.prod(launch.block)
        if threads > self.most_threads:
            raise ValueError(
                f"this kernel's registers or launch bounds allow {self.most_threads} threads "
                f"a block, not {threads}"
            )
        if launch.shared > self.most_shared:
            raise ValueError(
                f"this kernel can have {self.most_shared} bytes of dynamic shared memory, "
                f"not {launch.shared}"
            )
        if launch.cooperative:
            resident = self.resident_blocks(threads, launch.shared)
            if math.prod(launch.grid) > resident:
                raise ValueError(f"a cooperative grid of this kernel has at most {resident} blocks")


def _config(launch: Launch) -> bytes | ctypes.Array[ctypes.c_char]:
    """Return a CUlaunchConfig. Only that of a launch with clusters has attributes."""
    shape = *launch.grid, *launch.block, launch.shared, launch.stream
    if not launch.cluster:
        return _CONFIG.pack(*shape, 0, 0)
    attributes = [_ATTRIBUTE.pack(_CLUSTER_DIMENSION, *launch.cluster)]
    attributes += [_ATTRIBUTE.pack(_COOPERATIVE, 1, 0, 0)] * launch.cooperative
    # They follow it in one buffer, and so live as long as it does.
    config = ctypes.create_string_buffer(bytes(_CONFIG.size) + b"".join(attributes))
    _CONFIG.pack_into(config, 0, *shape, ctypes.addressof(config) + _CONFIG.size, len(attributes))
    return config


@functools.cache
def _pointer_array(count: int) -> Any:
    """Return a ctypes array type whose items point straight into `bytes` objects."""
    return ctypes.c_char_p * (count + 1)
