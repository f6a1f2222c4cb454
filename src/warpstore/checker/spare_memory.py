"""Keeps a GPU launch's workspace for the next launch, until this process has no check of its own.

To allocate and free one takes longer than most kernels do.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from warpstore.checker import routing

if TYPE_CHECKING:
    from warpstore.backends.protocol import Backend, Memory
    from warpstore.runtime.queue import Queue

MAX_SHARE = 1 / 32  # of the GPU's memory, which is what its allocator keeps too

_kept: dict[Backend, Memory] = {}


def take(queue: Queue, nbytes: int, zeroed: int) -> Memory:
    """Return at least `nbytes`, of which the first `zeroed` are zeros.

    Keep it alive until the queue has cleared it.
    """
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
    backend = queue.runtime.backend
    if memory.nbytes <= MAX_SHARE * backend.total_memory:
        _kept[backend] = memory
    if not routing.local:  # a launch can outlast its check, or belong to another process's
        free()


def free() -> None:
    _kept.clear()
