"""Process-private futex calls: sleep on a 32-bit word until another thread wakes it."""

import platform

from warpstore.native import intrinsics
from warpstore.native.decorators import jit

_FUTEX = {"x86_64": 202, "aarch64": 98}[platform.machine()]
_WAIT, _WAKE = 128, 129
_syscall = intrinsics.libc("syscall")


@jit
def sleep(word: int, seen: int, timespec: int) -> None:
    """Sleep while the word equals `seen`, until any `timespec` expires. It may wake early."""
    _syscall(_FUTEX, word, _WAIT, seen, timespec)


@jit
def wake(word: int) -> None:
    """Wake one thread that is sleeping on the word."""
    _syscall(_FUTEX, word, _WAKE, 1, 0)
