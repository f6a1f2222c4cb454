"""A pool of pinned host memory, which is never freed, since that would wait for every kernel.

Any thread may call it with no lock: each change to the pool is one atomic list operation.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from warpstore.backends.protocol import Memory
from warpstore.io.buffers import contiguous
from warpstore.runtime.queue import Queue

_spare: dict[tuple[object, int], list[Memory]] = defaultdict(list)  # by runtime and size
_allocated: list[Memory] = []


def take(queue: Queue, nbytes: int) -> Memory:
    """Return a buffer from the pool, or a new one. It holds whatever its last user left."""
    with contextlib.suppress(IndexError):
        return _spare[queue.runtime, nbytes].pop()
    pages = contiguous(nbytes)
    _allocated.append(memory := queue.pin(pages.ctypes.data, nbytes, pages))
    return memory


def release(queue: Queue, memory: Memory) -> None:
    _spare[queue.runtime, memory.nbytes].append(memory)


@contextlib.contextmanager
def buffers(queue: Queue, nbytes: int, count: int) -> Iterator[list[Memory]]:
    """Yield buffers for a block. Ctrl-C leaks them, since a kernel or thread may still use them."""
    taken: list[Memory] = []
    try:
        taken.extend(take(queue, nbytes) for _ in range(count))
        yield taken
    except (KeyboardInterrupt, SystemExit):
        taken.clear()
        raise
    finally:
        for memory in taken:
            release(queue, memory)
