"""The library functions that the host provides to kernels: printf, assert, malloc and free."""

import ctypes
import sys
from collections.abc import Callable

from warpstore.backends.cpu import faults, printf
from warpstore.backends.cpu.grid import Grid
from warpstore.backends.cpu.runtime.records import Array
from warpstore.backends.cpu.runtime.state import Space, Thread

# Each function's number of arguments.
HOST_FUNCTIONS = {"vprintf": 2, "__assertfail": 5, "malloc": 1, "free": 1}

_MAX_STRING_BYTES = 1 << 20


class HostCalls:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    @property
    def _thread(self) -> Thread:
        thread = self._grid.machine.stopped_thread
        assert thread
        return thread

    def answer(self) -> None:
        """Run the call that the stopped thread made, and store its result in the thread."""
        thread, words = self._thread, Array(self._grid.machine.detail, int)
        name = self._grid.program.sites[thread.site].note
        arguments = [words[index] % 2**64 for index in range(HOST_FUNCTIONS[name])]
        functions: dict[str, Callable[..., int]] = {
            "vprintf": self._print,
            "__assertfail": self._fail_assertion,
            "malloc": self._allocate,
            "free": self._free,
        }
        thread.value = functions[name](*arguments)

    def _print(self, template: int, arguments: int) -> int:
        if not template:
            return -1
        text, count = printf.render(self._string(template), arguments, self._read, self._string)
        sys.stdout.write(text.decode(errors="replace"))
        sys.stdout.flush()
        return count

    def _fail_assertion(self, message: int, file: int, line: int, function: int, _: int) -> int:
        condition, path = (self._string(each).decode(errors="replace") for each in (message, file))
        raise faults.thread_error(self._grid, f"assertion `{condition}` failed at {path}:{line}")

    def _allocate(self, nbytes: int) -> int:
        region = self._grid.space.malloc(max(nbytes, 1))
        if region:
            self._grid.grant(region)
        return region.address if region else 0

    def _free(self, address: int) -> int:
        if region := self._grid.space.free(address):
            self._grid.revoke(region)
        elif address:
            raise faults.thread_error(
                self._grid, f"free of {address:#x}, which malloc has not given out"
            )
        return 0

    def _read(self, address: int, nbytes: int) -> bytes:
        start, available = self._extent(address)
        if available < nbytes:
            raise faults.thread_error(
                self._grid, f"out-of-bounds read of an argument at {address:#x}"
            )
        return ctypes.string_at(start, nbytes)

    def _string(self, address: int, limit: int = _MAX_STRING_BYTES) -> bytes:
        start, available = self._extent(address)
        view = (ctypes.c_char * min(available, limit)).from_address(start)
        text = view.value
        if len(text) == available < limit:
            raise faults.thread_error(self._grid, f"out-of-bounds read of a string at {address:#x}")
        return text

    def _extent(self, address: int) -> tuple[int, int]:
        """Return the host address for a generic one, and how many bytes are readable there."""
        grid, thread = self._grid, self._thread
        space, offset = faults.split_generic(address)
        if space == Space.LOCAL:
            return thread.stack + offset, max(thread.local_bytes - offset, 0)
        if space == Space.SHARED:
            offset -= thread.block.window
        bases = {Space.SHARED: thread.block.shared, Space.CONST: grid.machine.constants}
        return bases.get(space, 0) + offset, grid.readable[space].bytes_from(offset)
