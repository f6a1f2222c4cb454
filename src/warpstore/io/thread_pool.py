"""Threads that stand in for an io_uring where the system forbids one. Each has one desk.

A desk's state has one writer at a time: the queue's thread takes it from idle to asked and from
done to idle, and the helper from asked to done. Each store releases the desk's other words.
"""

import threading

import numpy as np

from warpstore.io import futex, gc_pause
from warpstore.io.file_table import PREAD, PWRITE, table_address
from warpstore.native.decorators import jit
from warpstore.native.intrinsics import call, load32, load64, store32, store64

_IDLE, _ASKED, _DONE, _STOPPED = range(4)
# Byte offsets of a desk's words. The desks follow one line, which counts them.
_STATE, _WRITES, _DESCRIPTOR, _POSITION, _NBYTES, _MEMORY, _TAG, _MOVED = range(0, 64, 8)
_DESK_BYTES = 64


class Helpers:
    def __init__(self, count: int) -> None:
        self._words = np.zeros((1 + count, _DESK_BYTES // 8), np.int64)
        self.address: int = self._words.ctypes.data
        self._threads: list[threading.Thread] = []
        self._words[0] = _STOPPED
        _work(self.address)  # compiles it, and returns
        for index in range(1, 1 + count):
            desk = self.address + index * _DESK_BYTES
            # The words go along, so that they outlive the thread.
            thread = threading.Thread(
                target=lambda desk, words: _work(desk),
                args=(desk, self._words),
                name="warpstore-io",
                daemon=True,
            )
            try:
                with gc_pause.paused():
                    thread.start()
            except RuntimeError:
                break  # no more threads are allowed, and fewer will do
            self._threads.append(thread)
        self.count = self._words[0, 0] = len(self._threads)

    def close(self) -> None:
        """Nothing may be under way."""
        for index, thread in enumerate(self._threads, 1):
            self._words[index, 0] = _STOPPED
            futex.wake(self.address + index * _DESK_BYTES)
            thread.join()


@jit
def _work(desk: int) -> None:
    while True:  # Numba cannot type an assignment in the condition
        state = load32(desk + _STATE)
        if state == _STOPPED:
            return
        if state == _ASKED:
            function = load64(table_address(PWRITE if load64(desk + _WRITES) else PREAD))
            memory, nbytes = load64(desk + _MEMORY), load64(desk + _NBYTES)
            moved = call(
                function, load64(desk + _DESCRIPTOR), memory, nbytes, load64(desk + _POSITION)
            )
            store64(desk + _MOVED, max(moved, 0))
            store32(desk + _STATE, _DONE)
        else:
            futex.sleep(desk + _STATE, state, 0)


@jit
def _desk_that_is(desks: int, state: int) -> int:
    for desk in range(desks + _DESK_BYTES, desks + (1 + load64(desks)) * _DESK_BYTES, _DESK_BYTES):
        if load32(desk + _STATE) == state:
            return desk
    return 0


@jit
def push(
    desks: int, writes: bool, descriptor: int, position: int, nbytes: int, memory: int, tag: int
) -> None:
    """A desk must be idle."""
    desk = _desk_that_is(desks, _IDLE)
    store64(desk + _WRITES, writes)
    store64(desk + _DESCRIPTOR, descriptor)
    store64(desk + _POSITION, position)
    store64(desk + _NBYTES, nbytes)
    store64(desk + _MEMORY, memory)
    store64(desk + _TAG, tag)
    store32(desk + _STATE, _ASKED)
    futex.wake(desk + _STATE)


@jit
def pop(desks: int) -> tuple[int, int]:
    """As in ring.py."""
    desk = _desk_that_is(desks, _DONE)
    if not desk:
        return 0, 0
    store32(desk + _STATE, _IDLE)
    return load64(desk + _TAG), load64(desk + _MOVED)
