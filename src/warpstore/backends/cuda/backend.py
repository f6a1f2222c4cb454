"""One GPU, through its primary context, which PyTorch and CuPy use too."""

import ctypes
import threading
from collections.abc import Callable

from cuda.bindings import driver as cu

from warpstore.backends.cuda import capture, tensor_map
from warpstore.backends.cuda.assembler import load_ptx
from warpstore.backends.cuda.driver import (
    OLDEST_ARCHITECTURE,
    Context,
    call,
    count_gpus,
    driver_version,
    gpu_architecture,
    gpu_attribute,
    gpu_name,
)
from warpstore.backends.cuda.events import EventPool
from warpstore.backends.cuda.function import CudaFunction
from warpstore.backends.cuda.libraries import Libraries
from warpstore.backends.cuda.memory import Adopted, Allocator
from warpstore.backends.protocol import DLPACK_CUDA, Event, Function, Memory, Stream
from warpstore.backends.tensor_map import TensorMap
from warpstore.errors import DeviceError


class CudaBackend:
    is_emulated = False

    def __init__(self, ordinal: int) -> None:
        self.name = f"cuda:{ordinal}"
        try:
            count = count_gpus()
        except DeviceError as error:
            raise DeviceError(f"{self.name} cannot be used: {error}") from None
        if ordinal >= count:
            none = "no NVIDIA GPU was found, and `warpstore doctor` says why"
            found = f"the last GPU is cuda:{count - 1}" if count else none
            raise DeviceError(f"{self.name} is not there; {found}")
        self.description = name = gpu_name(ordinal)
        self.architecture = gpu_architecture(ordinal)
        if self.architecture < OLDEST_ARCHITECTURE:
            raise DeviceError(f"the {name} is too old; warpstore needs compute capability 7.5")
        self.dlpack_device = (DLPACK_CUDA, ordinal)
        self._multiprocessors = gpu_attribute(ordinal, "MULTIPROCESSOR_COUNT")
        self.block_shared = gpu_attribute(ordinal, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.context = Context(ordinal)
        self._events = EventPool(self.context)
        self._allocator = Allocator(self.context, self._events)
        self.total_memory = self._allocator.total
        self._libraries = Libraries(self.context)
        self.lock = threading.RLock()

    def allocate(self, nbytes: int, stream: Stream, *, zeroed: bool) -> Memory:
        memory = self._allocator.allocate(nbytes, stream)
        if zeroed and nbytes:
            self.clear(memory.address, nbytes, stream)
            self._allocator.note_use(memory, stream)
        return memory

    def allocate_host(self, nbytes: int) -> Memory:
        memory = self._allocator.allocate_host(nbytes)
        ctypes.memset(memory.address, 0, nbytes)
        return memory

    def pin(self, address: int, nbytes: int, owner: object, *, writable: bool) -> Memory:
        return self._allocator.pin(address, nbytes, owner, writable=writable)

    def adopt(self, address: int, nbytes: int, owner: object, *, writable: bool) -> Memory:
        return Adopted(address, nbytes, owner)

    def upload(self, target: int, host_source: int, nbytes: int, stream: Stream) -> None:
        with self.context:
            call(cu.cuMemcpyHtoDAsync, target, host_source, nbytes, stream)
            # The driver has staged pageable memory by now, but reads pinned memory later.
            kind = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
            unknown_to_driver = cu.cuPointerGetAttribute(kind, host_source)[0]
            if not unknown_to_driver:
                call(cu.cuStreamSynchronize, stream)

    def download(self, host_target: int, source: int, nbytes: int, stream: Stream) -> None:
        with self.context:
            call(cu.cuMemcpyDtoHAsync, host_target, source, nbytes, stream)
            call(cu.cuStreamSynchronize, stream)

    def clear(self, target: int, nbytes: int, stream: Stream) -> None:
        with self.context:
            call(cu.cuMemsetD8Async, target, 0, nbytes, stream)

    def load(self, ptx: str, entry: str) -> Function:
        def load_code(code: bytes) -> Function:
            library = self._libraries.load(code)
            return CudaFunction(
                self._events, library, entry, self._multiprocessors, self.block_shared
            )

        return load_ptx(ptx, self.architecture, driver_version(), load_code)

    def encode_tensor_map(self, tensor: TensorMap) -> bytes:
        with self.context:
            return tensor_map.encode(tensor)

    def new_stream(self) -> Stream:
        with self.context:
            return int(call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def record(self, stream: Stream) -> Event:
        return self._events.record(stream)

    def record_all_streams(self) -> Event | None:
        return self._events.record_all_streams()

    def is_capturing(self, stream: Stream) -> bool:
        return capture.is_capturing(self.context, stream)

    def capture_query(self, stream: Stream) -> Callable[[], bool]:
        return capture.capture_query(self.context, stream)

    def capture_id(self, stream: Stream) -> int:
        return capture.capture_id(self.context, stream)

    def watch_graph(self, stream: Stream) -> Callable[[], bool]:
        return capture.watch_graph(self.context, stream)

    def synchronize(self) -> None:
        with self._allocator.trimming():
            self._libraries.synchronize_and_unload()
