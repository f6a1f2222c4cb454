"""The limits that a program sets on its kernels' stacks, heap and output."""

from cuda.bindings import driver as cu

from warpstore.backends.cpu.address_space import HEAP_BYTES
from warpstore.backends.cpu.backend import CpuBackend
from warpstore.backends.cuda.driver import Context, call
from warpstore.backends.protocol import Backend
from warpstore.checker.programs.calls import Handler, Int32, Status, handles, require
from warpstore.checker.programs.channel import Channel

# Values of cudaLimit. Those that follow are hints, or concern launches from kernels.
_STACK, _PRINTF, _HEAP = range(3)
_DEFAULTS = {_STACK: 1024, _PRINTF: 1 << 20, _HEAP: HEAP_BYTES, 3: 2, 4: 2048, 5: 64, 6: 0}


class Limits(Handler):
    def __init__(self, channel: Channel, backend: Backend) -> None:
        super().__init__(channel)
        self._ordinal = backend.dlpack_device[1]
        self._values = dict(_DEFAULTS)
        self._space = backend.space if isinstance(backend, CpuBackend) else None
        self._earlier_blocks = set(self._space.heap if self._space else ())

    def reset(self) -> None:
        """Restore the defaults, and free what kernels left in the CPU device's heap."""
        self._values = dict(_DEFAULTS)
        if self._space:
            self._space.heap_limit = HEAP_BYTES
            for address in self._space.heap.keys() - self._earlier_blocks:
                self._space.free(address)

    @handles("cudaDeviceSetLimit")
    def set_limit(self, limit: Int32, value: int) -> None:
        require(limit in self._values, Status.UNSUPPORTED_LIMIT)
        if self._space and limit == _HEAP:
            self._space.heap_limit = value
        elif not self._space and limit in (_STACK, _PRINTF, _HEAP):
            with Context(self._ordinal):
                # Only ever raised: the driver refuses a change once a kernel has used the limit.
                if value > call(cu.cuCtxGetLimit, cu.CUlimit(limit)):
                    require(not cu.cuCtxSetLimit(cu.CUlimit(limit), value)[0])
        self._values[limit] = value

    @handles("cudaDeviceGetLimit")
    def get_limit(self, result: int, limit: Int32) -> None:
        require(limit in self._values, Status.UNSUPPORTED_LIMIT)
        self._write_result(result, "Q", self._values[limit])
