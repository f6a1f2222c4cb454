"""Pinned memory is used again and never freed, since freeing it waits for every kernel."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from warpstore.backends.protocol import Memory
from warpstore.io.buffers import contiguous
from warpstore.runtime.queue import Queue

_spare: dict[tuple[object, int], list[Memory]] = defaultdict(list)
_every: list[Memory] = []


def take(queue: Queue, nbytes: int) -> Memory:
    """It holds whatever its last user left."""
    with contextlib.suppress(IndexError):
        return _spare[queue.runtime, nbytes].pop()
    pages = contiguous(nbytes)
    _every.append(memory := queue.pin(pages.ctypes.data, nbytes, pages))
    return memory


def give_back(queue: Queue, memory: Memory) -> None:
    _spare[queue.runtime, memory.nbytes].append(memory)


@contextlib.contextmanager
def borrowed(queue: Queue, nbytes: int, count: int) -> Iterator[list[Memory]]:
    """After Ctrl-C they are not used again, since a kernel or a thread may still be at them."""
    taken: list[Memory] = []
    try:
        taken.extend(take(queue, nbytes) for _ in range(count))
        yield taken
    except (KeyboardInterrupt, SystemExit):
        taken.clear()
        raise
    finally:
        for memory in taken:
            give_back(queue, memory)
