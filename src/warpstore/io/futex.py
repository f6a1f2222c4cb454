"""Sleeping on a 32-bit word until another thread of the process wakes it."""

import platform

from warpstore.native import intrinsics
from warpstore.native.decorators import jit

_FUTEX = {"x86_64": 202, "aarch64": 98}[platform.machine()]
_WAIT, _WAKE = 128, 129
_syscall = intrinsics.libc("syscall")


@jit
def sleep(word: int, seen: int, timespec: int) -> None:
    """Returns at once if the word has changed, and may return early. No timespec is no limit."""
    _syscall(_FUTEX, word, _WAIT, seen, timespec)


@jit
def wake(word: int) -> None:
    _syscall(_FUTEX, word, _WAKE, 1, 0)
