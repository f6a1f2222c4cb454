"""The `cpu` device behind the backend protocol."""

import ctypes
import mmap
import platform
import threading
from collections.abc import Callable

from warpstore.backends.cpu import tensor_map
from warpstore.backends.cpu.address_space import AddressSpace
from warpstore.backends.cpu.events import Past
from warpstore.backends.cpu.memory import Bytes, Region
from warpstore.backends.cpu.program import MAX_SHARED_BYTES
from warpstore.backends.protocol import DEFAULT_STREAM, Event, Function, Memory, Stream
from warpstore.backends.tensor_map import TensorMap
from warpstore.errors import DeviceError

_NO_GRAPHS = "the cpu device does not capture graphs"


class CpuBackend:
    name = "cpu"
    architecture = 90
    dlpack_device = (1, 0)
    is_emulated = True
    total_memory = 0
    block_shared = MAX_SHARED_BYTES

    def __init__(self) -> None:
        self.description = f"{platform.machine()} CPU, running PTX for sm_{self.architecture}"
        self.space = AddressSpace()
        # Reentrant, since a finaliser or a signal handler can run in the middle of a launch.
        self.lock = threading.RLock()

    def allocate(self, nbytes: int, stream: Stream, *, zeroed: bool) -> Memory:
        storage = Bytes(nbytes)
        return self.space.add(Region(storage.address, nbytes, storage))

    def allocate_host(self, nbytes: int) -> Memory:
        storage = Bytes(nbytes, mmap.PAGESIZE)
        return self.space.add(Region(storage.address, nbytes, storage, host_visible=True))

    def pin(self, address: int, nbytes: int, owner: object, *, writable: bool) -> Memory:
        return self.adopt(address, nbytes, owner, writable=writable)

    def adopt(
        self,
        address: int,
        nbytes: int,
        owner: object,
        *,
        writable: bool,
        host_visible: bool = True,
        name: str = "",
    ) -> Memory:
        """Wrap another library's memory. A spin on it is a deadlock unless it is `host_visible`."""
        return self.space.add(Region(address, nbytes, owner, writable, host_visible, name))

    def upload(self, target: int, host_source: int, nbytes: int, stream: Stream) -> None:
        ctypes.memmove(target, host_source, nbytes)

    def download(self, host_target: int, source: int, nbytes: int, stream: Stream) -> None:
        ctypes.memmove(host_target, source, nbytes)

    def clear(self, target: int, nbytes: int, stream: Stream) -> None:
        ctypes.memset(target, 0, nbytes)

    def load(self, ptx: str, entry: str) -> Function:
        # LLVM takes a while to import, and a program may only want memory.
        from warpstore.backends.cpu.function import CpuFunction

        return CpuFunction(ptx, entry, self.space, self.lock)

    def encode_tensor_map(self, tensor: TensorMap) -> bytes:
        return tensor_map.encode(tensor)

    def new_stream(self) -> Stream:
        return DEFAULT_STREAM

    def record(self, stream: Stream) -> Event:
        return Past()

    def record_all_streams(self) -> Event | None:
        return Past()

    def is_capturing(self, stream: Stream) -> bool:
        return False

    def capture_query(self, stream: Stream) -> Callable[[], bool]:
        return lambda: self.is_capturing(stream)

    def capture_id(self, stream: Stream) -> int:
        raise DeviceError(_NO_GRAPHS)

    def watch_graph(self, stream: Stream) -> Callable[[], bool]:
        raise DeviceError(_NO_GRAPHS)

    def synchronize(self) -> None:
        """Wait for a launch that another Python thread is running."""
        with self.lock:
            return
