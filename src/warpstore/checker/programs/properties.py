"""Handles a program's queries about its device. A program sees exactly one."""

import functools

from cuda.bindings import driver as cu
from cuda.bindings import runtime as cudart

from warpstore.backends.cpu.grid import MAX_RESIDENT_BLOCKS, MAX_RESIDENT_THREADS
from warpstore.backends.cpu.program import MAX_SHARED_BYTES
from warpstore.backends.cuda.driver import OLDEST_DRIVER, call
from warpstore.backends.protocol import Backend
from warpstore.checker.programs.allocations import Allocations
from warpstore.checker.programs.calls import Handler, Int32, Status, handles, require
from warpstore.checker.programs.channel import Channel
from warpstore.sizes import host_memory_bytes

# As many as the checker's registers leave room for.
_MULTIPROCESSOR_THREADS = 1024
# Persistent kernels launch a block for each, so there must be as many as a cluster has blocks.
_CPU_MULTIPROCESSORS = MAX_RESIDENT_THREADS // _MULTIPROCESSOR_THREADS
_ON_EVERY_DEVICE = {
    "MaxThreadsPerMultiProcessor": _MULTIPROCESSOR_THREADS,
    **dict.fromkeys(["PageableMemoryAccess", "HostRegisterSupported"], 0),
}
# Attributes that are not listed are zero.
_ON_THE_CPU = {
    **dict.fromkeys(["MaxThreadsPerBlock", "MaxBlockDimX", "MaxBlockDimY"], 1024),
    **dict.fromkeys(["MaxGridDimX", "MaxPitch"], 2**31 - 1),
    **dict.fromkeys(["MaxGridDimY", "MaxGridDimZ"], 65535),
    **dict.fromkeys(["MaxRegistersPerBlock", "MaxRegistersPerMultiprocessor"], 65536),
    **dict.fromkeys(["ClockRate", "MemoryClockRate"], 1_000_000),
    **dict.fromkeys(["CanMapHostMemory", "UnifiedAddressing", "CooperativeLaunch"], 1),
    **dict.fromkeys(["ManagedMemory", "ConcurrentManagedAccess", "MemoryPoolsSupported"], 1),
    **dict.fromkeys(["AsyncEngineCount", "GpuOverlap", "StreamPrioritiesSupported"], 1),
    # The second is the driver's TENSOR_MAP_ACCESS_SUPPORTED.
    **dict.fromkeys(["ClusterLaunch", "Reserved127"], 1),
    "MaxBlockDimZ": 64,
    "WarpSize": 32,
    "MultiProcessorCount": _CPU_MULTIPROCESSORS,
    "MaxBlocksPerMultiprocessor": MAX_RESIDENT_BLOCKS // _CPU_MULTIPROCESSORS,
    "MaxSharedMemoryPerBlock": 48 << 10,
    "MaxSharedMemoryPerBlockOptin": MAX_SHARED_BYTES,
    "MaxSharedMemoryPerMultiprocessor": MAX_SHARED_BYTES + 1024,
    "ReservedSharedMemoryPerBlock": 1024,
    "TotalConstantMemory": 64 << 10,
    "TextureAlignment": 256,
    "TexturePitchAlignment": 32,
    "GlobalMemoryBusWidth": 64,
    "L2CacheSize": 1 << 20,
}
_POOL_HANDLE = 0x100


class Properties(Handler):
    def __init__(self, channel: Channel, backend: Backend, allocations: Allocations) -> None:
        super().__init__(channel)
        self._backend, self._allocations = backend, allocations
        self._gpu = None if backend.name == "cpu" else backend.dlpack_device[1]
        self._flags = 0

    def attribute(self, name: str) -> int:
        """Return an attribute by its name in cudaDeviceAttr, without the prefix."""
        if name in _ON_EVERY_DEVICE:
            return _ON_EVERY_DEVICE[name]
        if self._gpu is not None:
            number = getattr(cudart.cudaDeviceAttr, f"cudaDevAttr{name}").value
            status, value = cu.cuDeviceGetAttribute(cu.CUdevice_attribute(number), self._gpu)
            require(not status)
            return int(value)
        major, minor = divmod(self._backend.architecture, 10)
        version = {"ComputeCapabilityMajor": major, "ComputeCapabilityMinor": minor}
        return (_ON_THE_CPU | version).get(name, 0)

    @handles("cudaDeviceGetAttribute", "cuDeviceGetAttribute", after_failure=True)
    def get_attribute(self, result: int, number: Int32, device: Int32) -> None:
        self.set_device(device)
        require(number in _attribute_names())
        self._write_result(result, "i", self.attribute(_attribute_names()[number]))

    @handles("describeDevice", after_failure=True)
    def describe(self, device: Int32, name: int, room: int, total: int) -> None:
        self.set_device(device)
        self._write_result(name, f"{room - 1}sx", self._backend.description.encode())
        self._write_result(total, "Q", self._total_bytes())

    @handles("cudaMemGetInfo")
    def memory_info(self, free: int, total: int) -> None:
        """Report half the memory as free, since the checker's shadow memory needs room too."""
        used = sum(span.nbytes for span in self._allocations.spans)
        self._write_result(free, "Q", max(self._total_bytes() // 2 - used, 0))
        self._write_result(total, "Q", self._total_bytes())

    @handles("cudaGetDeviceCount", "cuDeviceGetCount", after_failure=True)
    def count(self, result: int) -> None:
        self._write_result(result, "i", 1)

    @handles(
        "cudaGetDevice",
        "cudaChooseDevice",
        "cudaDeviceCanAccessPeer",
        "cuCtxGetDevice",
        after_failure=True,
    )
    def return_zero(self, result: int) -> None:
        self._write_result(result, "i", 0)

    @handles("cuDeviceGet", after_failure=True)
    def get_device(self, result: int, ordinal: Int32) -> None:
        self.set_device(ordinal)
        self._write_result(result, "i", ordinal)

    @handles("cuDeviceGetName", after_failure=True)
    def get_name(self, result: int, room: Int32, device: Int32) -> None:
        self.set_device(device)
        require(room > 0)
        name = self._backend.description.encode()[: room - 1]
        self._write_result(result, f"{len(name)}sx", name)

    @handles("cudaSetDevice", "cudaInitDevice", after_failure=True)
    def set_device(self, device: Int32) -> None:
        require(device == 0, Status.INVALID_DEVICE)

    @handles("cudaSetDeviceFlags")
    def set_flags(self, flags: Int32) -> None:
        self._flags = flags

    @handles("cudaGetDeviceFlags")
    def get_flags(self, result: int) -> None:
        self._write_result(result, "i", self._flags)

    @handles(
        "cudaDriverGetVersion", "cudaRuntimeGetVersion", "cuDriverGetVersion", after_failure=True
    )
    def version(self, result: int) -> None:
        self._write_result(result, "i", OLDEST_DRIVER)

    @handles("cudaDeviceGetDefaultMemPool", "cudaDeviceGetMemPool")
    def pool(self, result: int, device: Int32) -> None:
        self.set_device(device)
        self._write_result(result, "Q", _POOL_HANDLE)

    @handles("describeError", after_failure=True)
    def describe_error(self, result: int, room: int, status: Int32, as_name: Int32) -> None:
        describe = cudart.cudaGetErrorName if as_name else cudart.cudaGetErrorString
        try:
            text = describe(cudart.cudaError_t(status))[1]
        except ValueError:
            text = b"unrecognized error code"
        self._write_result(result, f"{room - 1}sx", text)

    @handles("describeDriverError", after_failure=True)
    def describe_driver_error(self, result: int, room: int, status: Int32, as_name: Int32) -> None:
        """Write nothing for an unknown error. A message is the runtime's, which needs no driver."""
        if name := next((each.name for each in cu.CUresult if each == status), None):
            if as_name:
                self._write_result(result, f"{room - 1}sx", name.encode())
            else:
                self.describe_error(result, room, status, as_name)

    def _total_bytes(self) -> int:
        if self._gpu is None:
            return host_memory_bytes()
        return int(call(cu.cuDeviceTotalMem, self._gpu))


def cpu_attribute(number: int) -> int:
    """Return an attribute of the CPU device by its number, which the driver and runtime share."""
    return (_ON_THE_CPU | _ON_EVERY_DEVICE).get(_attribute_names().get(number, ""), 0)


@functools.cache
def _attribute_names() -> dict[int, str]:
    return {each.value: each.name.removeprefix("cudaDevAttr") for each in cudart.cudaDeviceAttr}
