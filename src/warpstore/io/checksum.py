"""CRC-32C, and blocks that end with that of all their other bytes.

The processor computes it. zlib's CRC is several times slower, and native code cannot call it.
"""

from warpstore.native.decorators import jit
from warpstore.native.intrinsics import crc32c_byte, crc32c_step, load8, load64, store64

SEAL_BYTES = 8  # the checksum, as a 64-bit number

_ONES = 0xFFFFFFFF


@jit
def crc32c(address: int, nbytes: int) -> int:
    return extend(0, address, nbytes)


@jit
def extend(earlier: int, address: int, nbytes: int) -> int:
    """Of the bytes whose checksum is `earlier`, and then these."""
    crc, whole = earlier ^ _ONES, nbytes & -8
    for offset in range(0, whole, 8):
        crc = crc32c_step(crc, load64(address + offset))
    for offset in range(whole, nbytes):
        crc = crc32c_byte(crc, load8(address + offset))
    return crc ^ _ONES


@jit
def seal(address: int, nbytes: int) -> None:
    """`nbytes` is a multiple of 8, and includes the seal."""
    store64(address + nbytes - SEAL_BYTES, crc32c(address, nbytes - SEAL_BYTES))


@jit
def is_sealed(address: int, nbytes: int) -> bool:
    return load64(address + nbytes - SEAL_BYTES) == crc32c(address, nbytes - SEAL_BYTES)
