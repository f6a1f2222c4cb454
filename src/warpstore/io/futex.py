"""Process-private futex calls: sleep on a 32-bit word until another thread wakes it."""

import ctypes
import platform

from warpstore.io.file_table import libc
from warpstore.native import intrinsics
from warpstore.native.decorators import jit

_FUTEX = {"x86_64": 202, "aarch64": 98}[platform.machine()]
_WAIT, _WAKE, _COMPARE_AND_REQUEUE = 128, 129, 132
_syscall = intrinsics.libc("syscall")


@jit
def sleep(word: int, seen: int, timespec: int) -> None:
    """Sleep while the word equals `seen`, until any `timespec` expires. It may wake early."""
    _syscall(_FUTEX, word, _WAIT, seen, timespec)


@jit
def wake(word: int) -> None:
    """Wake one thread that is sleeping on the word."""
    _syscall(_FUTEX, word, _WAKE, 1, 0)


@jit
def holds(word: int, value: int) -> bool:
    """Return whether a word equals `value`. One that cannot be read does not, and does no harm."""
    return _syscall(_FUTEX, word, _COMPARE_AND_REQUEUE, 0, 0, word, value) == 0


def holds_in_python(word: int, value: int) -> bool:
    arguments = _FUTEX, word, _COMPARE_AND_REQUEUE, 0, 0, word, value
    return not libc.syscall(*map(ctypes.c_long, arguments))
