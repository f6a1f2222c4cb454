"""Pinned memory is used again and never freed, since freeing it waits for every kernel."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from warpstore.backends.protocol import Backend, Memory
from warpstore.io.buffers import contiguous

_spare: dict[tuple[Backend, int], list[Memory]] = defaultdict(list)
_every: list[Memory] = []


def take(backend: Backend, nbytes: int) -> Memory:
    """It holds whatever its last user left."""
    with contextlib.suppress(IndexError):
        return _spare[backend, nbytes].pop()
    pages = contiguous(nbytes)
    _every.append(memory := backend.pin(pages.ctypes.data, nbytes, pages))
    return memory


def give_back(backend: Backend, memory: Memory) -> None:
    _spare[backend, memory.nbytes].append(memory)


@contextlib.contextmanager
def borrowed(backend: Backend, nbytes: int, count: int) -> Iterator[list[Memory]]:
    """After Ctrl-C they are not used again, since a kernel or a thread may still be at them."""
    taken: list[Memory] = []
    try:
        taken.extend(take(backend, nbytes) for _ in range(count))
        yield taken
    except (KeyboardInterrupt, SystemExit):
        taken.clear()
        raise
    finally:
        for memory in taken:
            give_back(backend, memory)
