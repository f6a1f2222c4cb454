"""A mutex in one int64 word, for native threads that hold it across system calls.

The exchange in `acquire` pairs with the store in `release`.
"""

from warpstore.native import intrinsics
from warpstore.native.decorators import inlined
from warpstore.native.intrinsics import exchange64, store64

_usleep = intrinsics.libc("usleep")


@inlined
def acquire(address: int, sleep_microseconds: int) -> None:
    """Take the lock, sleeping between tries."""
    while exchange64(address, 1):
        _usleep(sleep_microseconds)


@inlined
def release(address: int) -> None:
    store64(address, 0)
