"""Handles a program's launches."""

import contextlib
import ctypes
import struct
import sys
from collections.abc import Sequence

from warpstore.backends.protocol import Dim3
from warpstore.checker import routing
from warpstore.checker.programs.allocations import Allocations
from warpstore.checker.programs.calls import Handler, RefusedError, Status, handles, require
from warpstore.checker.programs.channel import Channel
from warpstore.checker.programs.functions import Functions
from warpstore.checker.programs.launch_config import LaunchConfig
from warpstore.checker.programs.modules import Modules
from warpstore.checker.programs.streams import Streams
from warpstore.errors import KernelError, UnsupportedInstructionError
from warpstore.ptx import names
from warpstore.runtime.arguments import Arguments
from warpstore.runtime.launch import PreparedLaunch
from warpstore.runtime.loaded_kernel import LoadedKernel
from warpstore.runtime.queue import Queue

# A launch that takes longer may be waiting for the program to write to managed or pinned memory.
_BLOCKING_SECONDS = 1.0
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
        functions: Functions,
    ) -> None:
        super().__init__(channel)
        self._queue = queue
        self._modules, self._allocations, self._streams = modules, allocations, streams
        self._functions = functions
        # The sticky error that every later call returns, once a kernel has failed.
        self.failure = Status.SUCCESS

    @handles("cudaLaunchKernel", "__cudaLaunchKernel")
    def launch(self, *words: int) -> None:
        self._launch(words[0], _config(words, cooperative=False), words[5])

    @handles("cudaLaunchCooperativeKernel")
    def launch_cooperative(self, *words: int) -> None:
        self._launch(words[0], _config(words, cooperative=True), words[5])

    @handles("configuredLaunch")
    def launch_configured(self, pointers: int, stub: int, flat_config: int) -> None:
        self._launch(stub, LaunchConfig.read(self._channel, flat_config), pointers)

    def _launch(self, stub: int, config: LaunchConfig, pointers: int) -> None:
        self._streams.check(config.stream)
        kernel = self._modules.kernel(stub)
        if config.shared > (limit := self._functions.max_shared(stub)):
            why = (
                f"it asks for {config.shared} bytes of dynamic shared memory, and may have {limit}"
            )
            raise _refusal(kernel, why, Status.INVALID_VALUE)
        try:
            cluster = self._functions.cluster(stub, config)
        except ValueError as error:
            raise _refusal(kernel, str(error), Status.INVALID_CLUSTER_SIZE) from None
        packed = self._arguments(kernel, pointers)

        def bind(bound: Arguments) -> None:
            bound.packed = packed
            bound.spans = bound.written = list(self._allocations.spans)
            bound.others = list(self._allocations.variables)
            bound.is_complete = not self._modules.uses_heap

        try:
            with contextlib.ExitStack() as stack:
                if self._allocations.shares_memory:
                    stack.enter_context(self._channel.finishing_after(_BLOCKING_SECONDS))
                launch = PreparedLaunch(
                    self._queue,
                    kernel,
                    config.grid,
                    config.block,
                    shared=config.shared,
                    cooperative=config.cooperative,
                    cluster=cluster,
                )
                launch.launch((), binder=bind)
                self._queue.device.synchronize()
        except ValueError as error:
            too_large = "cooperative" in str(error)
            status = Status.COOPERATIVE_TOO_LARGE if too_large else Status.INVALID_CONFIGURATION
            raise _refusal(kernel, str(error), status) from None
        except UnsupportedInstructionError as error:
            # No status would be true, and the program would be blamed for what it then does.
            raise UnsupportedInstructionError(_message(kernel, error)) from None
        except KernelError as error:
            # As on a GPU, the launch succeeds and the next call finds out.
            message = _message(kernel, error)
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


def _config(words: Sequence[int], *, cooperative: bool) -> LaunchConfig:
    """Return the configuration among the arguments of cudaLaunchKernel."""
    return LaunchConfig(_dim3(*words[1:3]), _dim3(*words[3:5]), words[6], words[7], cooperative)


def _dim3(first: int, second: int) -> Dim3:
    """Unpack a dim3 that was passed by value, in two words."""
    return first % 2**32, first >> 32, second % 2**32


def _message(kernel: LoadedKernel, error: Exception) -> str:
    return str(error).replace(kernel.compiled.entry, names.abbreviate(kernel.name), 1)


def _refusal(kernel: LoadedKernel, why: str, status: Status) -> RefusedError:
    """Print why a launch was rejected, add a gap, and return the error for the program.

    Many programs ignore the status, and their users would think that the kernel was checked.
    """
    name = names.abbreviate(kernel.name)
    print(f"warpstore: {name} was not launched: {why}", file=sys.stderr, flush=True)
    routing.report_unchecked(kernel.name, ValueError(why))
    return RefusedError(status)
