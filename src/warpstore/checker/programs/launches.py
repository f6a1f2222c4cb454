"""Handles a program's launches, and its queries about kernels."""

import contextlib
import ctypes
import struct
import sys
from collections.abc import Sequence

from warpstore.backends.protocol import Dim3
from warpstore.checker import routing
from warpstore.checker.programs.allocations import Allocations
from warpstore.checker.programs.calls import Handler, Int32, RefusedError, Status, handles, require
from warpstore.checker.programs.channel import Channel
from warpstore.checker.programs.modules import Modules, ptx_architecture
from warpstore.checker.programs.properties import Properties
from warpstore.checker.programs.streams import Streams
from warpstore.errors import KernelError
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.launch import PreparedLaunch
from warpstore.runtime.loaded_kernel import LoadedKernel
from warpstore.runtime.queue import Queue

# Upper bounds for a checked kernel. Occupancy is always computed as if the kernel were checked.
_CHECKED_REGISTERS = 64
_CHECKED_THREAD_BYTES, _CHECKED_BLOCK_BYTES = 40, 1024
# A launch that takes longer may be waiting for the program to write to managed or pinned memory.
_BLOCKING_SECONDS = 1.0
_WARP_SIZE = 32
_MAX_DYNAMIC_SHARED = 8  # in cudaFuncAttribute
# The status for each phrase in a kernel's error message, on either device.
_FAILURES = {
    "assert": Status.ASSERT,
    "out-of-bounds": Status.ILLEGAL_ADDRESS,
    "illegal memory": Status.ILLEGAL_ADDRESS,
}


class Launches(Handler):
    def __init__(
        self,
        channel: Channel,
        queue: Queue,
        modules: Modules,
        allocations: Allocations,
        streams: Streams,
        properties: Properties,
    ) -> None:
        super().__init__(channel)
        self._queue = queue
        self._modules, self._allocations, self._streams = modules, allocations, streams
        self._attribute = properties.attribute
        self._allowed_shared: dict[int, int] = {}
        # The sticky error that every later call returns, once a kernel has failed.
        self.failure = Status.SUCCESS

    @handles("cudaLaunchKernel", "__cudaLaunchKernel")
    def launch(self, *words: int) -> None:
        self._launch(words, cooperative=False)

    @handles("cudaLaunchCooperativeKernel")
    def launch_cooperative(self, *words: int) -> None:
        self._launch(words, cooperative=True)

    @handles("cudaFuncSetAttribute")
    def set_attribute(self, stub: int, attribute: Int32, value: Int32) -> None:
        static = self._modules.kernel(stub).function.static_shared
        if attribute == _MAX_DYNAMIC_SHARED:
            require(0 <= value <= self._attribute("MaxSharedMemoryPerBlockOptin") - static)
            self._allowed_shared[stub] = value

    @handles("describeKernel")
    def describe(self, result: int, stub: int) -> None:
        kernel = self._modules.kernel(stub)
        function, backend = kernel.function, kernel.runtime.backend
        sizes = function.most_threads, function.static_shared, self._max_shared(stub)
        versions = ptx_architecture(kernel), backend.architecture
        self._write_result(result, "6Q", *sizes, _CHECKED_REGISTERS, *versions)

    @handles(
        "cudaOccupancyMaxActiveBlocksPerMultiprocessor",
        "cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags",
    )
    def occupancy(self, result: int, stub: int, threads: Int32, shared: int) -> None:
        require(threads > 0)
        function, blocks = self._modules.kernel(stub).function, 0
        if threads <= function.most_threads and shared <= self._max_shared(stub):
            resident = function.resident_blocks(threads, shared)
            blocks = resident // self._attribute("MultiProcessorCount")
            room = self._attribute("MaxSharedMemoryPerMultiprocessor")
            whole_warps = threads + -threads % _WARP_SIZE
            when_checked = min(
                self._attribute("MaxThreadsPerMultiProcessor") // whole_warps,
                room // (shared + self._overhead(stub, whole_warps)),
            )
            blocks = min(blocks, max(when_checked, 1))
        self._write_result(result, "i", blocks)

    @handles("cudaOccupancyAvailableDynamicSMemPerBlock")
    def available_shared(self, result: int, stub: int, blocks: Int32, threads: Int32) -> None:
        require(blocks > 0 and threads > 0)
        share = self._attribute("MaxSharedMemoryPerMultiprocessor") // blocks
        available = min(share - self._overhead(stub, threads), self._max_shared(stub))
        self._write_result(result, "Q", max(available, 0))

    def _overhead(self, stub: int, threads: int) -> int:
        """Return the shared memory that a checked block needs beyond what its launch asks for."""
        static = self._modules.kernel(stub).function.static_shared
        reserved = self._attribute("ReservedSharedMemoryPerBlock")
        return static + reserved + _CHECKED_BLOCK_BYTES + threads * _CHECKED_THREAD_BYTES

    def _max_shared(self, stub: int) -> int:
        static = self._modules.kernel(stub).function.static_shared
        default = self._attribute("MaxSharedMemoryPerBlock") - static
        return self._allowed_shared.get(stub, max(default, 0))

    def _launch(self, words: Sequence[int], cooperative: bool) -> None:
        stub, grid, block = words[0], _dim3(*words[1:3]), _dim3(*words[3:5])
        pointers, shared, stream = words[5:8]
        self._streams.check(stream)
        kernel = self._modules.kernel(stub)
        if shared > (limit := self._max_shared(stub)):
            why = f"it asks for {shared} bytes of dynamic shared memory, and may have {limit}"
            raise _refusal(kernel, why, Status.INVALID_VALUE)
        packed = self._arguments(kernel, pointers)

        def bind(bound: Arguments) -> None:
            bound.packed = packed
            bound.spans = [(span, True) for span in self._allocations.spans]

        try:
            with contextlib.ExitStack() as stack:
                if self._allocations.shares_memory:
                    stack.enter_context(self._channel.finishing_after(_BLOCKING_SECONDS))
                launch = PreparedLaunch(
                    self._queue, kernel, grid, block, shared=shared, cooperative=cooperative
                )
                launch.launch((), binder=bind)
                self._queue.device.synchronize()
        except ValueError as error:
            too_large = "cooperative" in str(error)
            status = Status.COOPERATIVE_TOO_LARGE if too_large else Status.INVALID_CONFIGURATION
            raise _refusal(kernel, str(error), status) from None
        except KernelError as error:
            # As on a GPU, the launch succeeds and the next call finds out.
            message = str(error).replace(kernel.compiled.entry, kernel.name, 1)
            causes = (status for words, status in _FAILURES.items() if words in message)
            self.failure = next(causes, Status.LAUNCH_FAILURE)
            print(f"warpstore: {message}", file=sys.stderr, flush=True)
        finally:
            ctypes.CDLL(None).fflush(None)  # the driver prints for kernels through C's buffers

    def _arguments(self, kernel: LoadedKernel, pointers: int) -> list[bytes]:
        sizes = [parameter.nbytes for parameter in kernel.compiled.parameters]
        if not sizes:
            return []
        require(pointers)
        addresses = struct.unpack(f"<{len(sizes)}Q", self._channel.read(pointers, 8 * len(sizes)))
        return [bytes(self._channel.read(*each)) for each in zip(addresses, sizes, strict=True)]


def _dim3(first: int, second: int) -> Dim3:
    """Unpack a dim3 that was passed by value, in two words."""
    return first % 2**32, first >> 32, second % 2**32


def _refusal(kernel: LoadedKernel, why: str, status: Status) -> RefusedError:
    """Print why a launch was rejected, add a gap, and return the error for the program.

    Many programs ignore the status, and their users would think that the kernel was checked.
    """
    print(f"warpstore: {kernel.name} was not launched: {why}", file=sys.stderr, flush=True)
    routing.report_unchecked(kernel.name, ValueError(why))
    return RefusedError(status)
