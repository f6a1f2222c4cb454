"""The pinned words in which the kernels of read.cu report to a caller that waits for them."""

import ctypes
from typing import Self

from warpstore.runtime.arguments import Address
from warpstore.runtime.queue import Queue
from warpstore.service import pinned

_BYTES = 4096
_Words = ctypes.c_uint64 * 2


class Status:
    """One read's, for a `with` block that waits for its kernels.

    Unlike an error record, it stops no other work, so a bad key spoils no batch.
    """

    def __init__(self, queue: Queue) -> None:
        self._queue, self._memory = queue, pinned.take(queue, _BYTES)
        self.address = Address(self._memory.address)
        self._words = _Words.from_address(self.address)
        self._words[0] = self._words[1] = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None or issubclass(kind, Exception):  # after Ctrl-C a kernel may still write it
            pinned.release(self._queue, self._memory)

    @property
    def has_negative_key(self) -> bool:
        return bool(self._words[0])

    @property
    def damage(self) -> tuple[int, int] | None:
        """The position of a damaged row among the keys, and its slot."""
        slot, position = divmod(self._words[1], 1 << 32)
        return (position - 1, slot) if position else None
