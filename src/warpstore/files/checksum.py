"""Blocks that end with the CRC-32C of all their other bytes.

The processor computes it. zlib's CRC is several times slower, and native code cannot call it.
"""

from warpstore.intrinsics import crc32c_step, load64, store64
from warpstore.native import jit

SEAL_BYTES = 8  # the checksum, as a 64-bit number

_ONES = 0xFFFFFFFF


@jit
def _crc32c(address: int, nbytes: int) -> int:
    crc = _ONES
    for offset in range(0, nbytes, 8):
        crc = crc32c_step(crc, load64(address + offset))
    return crc ^ _ONES


@jit
def seal(address: int, nbytes: int) -> None:
    """`nbytes` is a multiple of 8, and includes the seal."""
    store64(address + nbytes - SEAL_BYTES, _crc32c(address, nbytes - SEAL_BYTES))


@jit
def is_sealed(address: int, nbytes: int) -> bool:
    return load64(address + nbytes - SEAL_BYTES) == _crc32c(address, nbytes - SEAL_BYTES)
