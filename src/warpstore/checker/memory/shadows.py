"""Which words of fresh global memory have been written, from one launch to the next.

Memory is watched from its allocation, and only for as long as every write to it is seen. Memory
that is not watched counts as initialised.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeVar

from warpstore.backends.protocol import Memory
from warpstore.checker.memory import layout
from warpstore.errors import CapacityError
from warpstore.runtime.observer import Span

if TYPE_CHECKING:
    from warpstore.runtime.queue import Queue

_Key = TypeVar("_Key")

_MOST_WATCHED = 1024
_MOST_BYTES = 1 << 30  # that are watched. Their shadows take a quarter of that from the program.
_MOST_PENDING = 4096


class Shadow:
    """The shadow of one allocation. It gets device memory when a kernel first needs it."""

    def __init__(self, device: str, address: int, nbytes: int) -> None:
        self.device, self.start, self.end = device, address, address + nbytes
        self.pending: list[tuple[int, int]] = []  # what copies have written, and it does not show
        self._memory: Memory | None = None

    def bias(self, queue: Queue) -> int:
        """Bring it up to date, and return what to add to a word's number to get its shadow."""
        if not self._memory:
            self._memory = queue.allocate(layout.shadow_bytes(self.end - self.start), zeroed=True)
        origin = self.start // layout.WIDEST_ACCESS * layout.WIDEST_ACCESS
        bias = self._memory.address - (origin >> layout.WORD_SHIFT)
        while self.pending:
            start, end = self.pending.pop()
            first, last = start >> layout.WORD_SHIFT, end - 1 >> layout.WORD_SHIFT
            queue.copy_in(bias + first, b"\xff" * (last - first + 1))
        return bias % 2**64


_lock = threading.RLock()
_watched = weakref.WeakKeyDictionary[Memory, Shadow]()


def watch(device: str, memory: Memory, nbytes: int) -> None:
    """Take note that nothing has written the first `nbytes` of a new allocation."""
    with _lock:
        total = nbytes + sum(each.end - each.start for each in _watched.values())
        if nbytes and total <= _MOST_BYTES and len(_watched) < _MOST_WATCHED:
            _watched[memory] = Shadow(device, memory.address, nbytes)


def note_copy(device: str, span: Span) -> None:
    """Take note of a copy or a fill."""
    with _lock:
        for memory, shadow in _overlapping(device, span):
            start, end = (
                max(span.address, shadow.start),
                min(span.address + span.nbytes, shadow.end),
            )
            if shadow.pending and shadow.pending[-1][1] == start:
                start = shadow.pending.pop()[0]
            shadow.pending.append((start, end))
            if (start, end) == (shadow.start, shadow.end) or len(shadow.pending) > _MOST_PENDING:
                del _watched[memory]


def forget() -> None:
    """Count all memory as initialised, since something may write it unseen."""
    with _lock:
        _watched.clear()


def find(queue: Queue, bounds: Mapping[_Key, Span]) -> dict[_Key, tuple[Shadow, int]]:
    """Return the shadows that cover some of these bounds, each with its bias."""
    found = {}
    with _lock:
        for key, span in bounds.items():
            for memory, shadow in _overlapping(queue.runtime.backend.name, span):
                is_covered = shadow.start <= span.address <= shadow.end - span.nbytes
                try:
                    if is_covered and not memory.exported:
                        found[key] = shadow, shadow.bias(queue)
                        continue
                except CapacityError:
                    pass
                del _watched[memory]
    return found


def is_watching() -> bool:
    return bool(_watched)


def _overlapping(device: str, span: Span) -> list[tuple[Memory, Shadow]]:
    return [
        (memory, shadow)
        for memory, shadow in _watched.items()
        if shadow.start < span.address + span.nbytes and span.address < shadow.end
        if shadow.device == device
    ]
