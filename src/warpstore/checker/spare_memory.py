"""Keeps a GPU launch's workspace for the next launch, until no check is open.

To allocate and free one takes longer than most kernels do.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from warpstore.runtime import observer

if TYPE_CHECKING:
    from warpstore.backends.protocol import Backend, Memory
    from warpstore.runtime.queue import Queue

MAX_BYTES = 1 << 30

_kept: dict[Backend, Memory] = {}


def take(queue: Queue, nbytes: int, zeroed: int) -> Memory:
    """Return at least `nbytes`, of which the first `zeroed` are zeros."""
    backend = queue.runtime.backend
    if backend.is_emulated:  # its new pages are zeros, and cost nothing until they are touched
        return queue.allocate(nbytes, zeroed=True)
    if not (memory := _kept.pop(backend, None)) or memory.nbytes < nbytes:
        del memory  # the new block may need its room
        memory = queue.allocate(nbytes)
    queue.clear(memory.address, zeroed)
    return memory


def keep(queue: Queue, memory: Memory) -> None:
    """Keep memory that no kernel uses any more."""
    if memory.nbytes <= MAX_BYTES and not queue.runtime.backend.is_emulated:
        _kept[queue.runtime.backend] = memory
    if not observer.installed:  # a launch can outlast its check
        free()


def free() -> None:
    _kept.clear()
