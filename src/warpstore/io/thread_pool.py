"""A thread pool that replaces io_uring where the system forbids it. Each worker has one mailbox.

A mailbox's state has one writer at a time: the queue's thread moves it from idle to submitted and
from done to idle, and the worker from submitted to done. Each store to the state releases the
mailbox's other words.
"""

import threading

import numpy as np

from warpstore.io import futex, gc_pause
from warpstore.io.file_table import PREAD, PWRITE, table_address
from warpstore.native.decorators import jit
from warpstore.native.intrinsics import call, load32, load64, store32, store64

_IDLE, _SUBMITTED, _DONE, _STOPPED = range(4)
# Byte offsets of a mailbox's words. The mailboxes follow one cache line that holds their count.
_STATE, _WRITES, _DESCRIPTOR, _POSITION, _NBYTES, _MEMORY, _TAG, _MOVED = range(0, 64, 8)
_MAILBOX_BYTES = 64


class WorkerPool:
    def __init__(self, count: int) -> None:
        self._words = np.zeros((1 + count, _MAILBOX_BYTES // 8), np.int64)
        self.address: int = self._words.ctypes.data
        self._threads: list[threading.Thread] = []
        self._words[0] = _STOPPED
        _work(self.address)  # compiles it; the stopped state makes it return
        for index in range(1, 1 + count):
            mailbox = self.address + index * _MAILBOX_BYTES
            # The thread holds a reference to the words, so that they outlive it.
            thread = threading.Thread(
                target=lambda mailbox, words: _work(mailbox),
                args=(mailbox, self._words),
                name="warpstore-io",
                daemon=True,
            )
            try:
                with gc_pause.paused():
                    thread.start()
            except RuntimeError:
                break  # the thread limit is reached; carry on with fewer
            self._threads.append(thread)
        self.count = self._words[0, 0] = len(self._threads)

    def close(self) -> None:
        """Stop and join the workers. No operation may be in flight."""
        for index, thread in enumerate(self._threads, 1):
            self._words[index, 0] = _STOPPED
            futex.wake(self.address + index * _MAILBOX_BYTES)
            thread.join()


@jit
def _work(mailbox: int) -> None:
    while True:  # Numba cannot type an assignment in the condition
        state = load32(mailbox + _STATE)
        if state == _STOPPED:
            return
        if state == _SUBMITTED:
            function = load64(table_address(PWRITE if load64(mailbox + _WRITES) else PREAD))
            memory, nbytes = load64(mailbox + _MEMORY), load64(mailbox + _NBYTES)
            moved = call(
                function, load64(mailbox + _DESCRIPTOR), memory, nbytes, load64(mailbox + _POSITION)
            )
            store64(mailbox + _MOVED, max(moved, 0))
            store32(mailbox + _STATE, _DONE)
        else:
            futex.sleep(mailbox + _STATE, state, 0)


@jit
def _find_mailbox(pool: int, state: int) -> int:
    for mailbox in range(
        pool + _MAILBOX_BYTES, pool + (1 + load64(pool)) * _MAILBOX_BYTES, _MAILBOX_BYTES
    ):
        if load32(mailbox + _STATE) == state:
            return mailbox
    return 0


@jit
def push(
    pool: int, writes: bool, descriptor: int, position: int, nbytes: int, memory: int, tag: int
) -> None:
    """Hand a read or write to an idle worker. There must be one."""
    mailbox = _find_mailbox(pool, _IDLE)
    store64(mailbox + _WRITES, writes)
    store64(mailbox + _DESCRIPTOR, descriptor)
    store64(mailbox + _POSITION, position)
    store64(mailbox + _NBYTES, nbytes)
    store64(mailbox + _MEMORY, memory)
    store64(mailbox + _TAG, tag)
    store32(mailbox + _STATE, _SUBMITTED)
    futex.wake(mailbox + _STATE)


@jit
def pop(pool: int) -> tuple[int, int]:
    """Return the tag of a finished operation, or zero, and how many bytes it transferred."""
    mailbox = _find_mailbox(pool, _DONE)
    if not mailbox:
        return 0, 0
    store32(mailbox + _STATE, _IDLE)
    return load64(mailbox + _TAG), load64(mailbox + _MOVED)
