"""CRC-32C, and sealed blocks: blocks that end with the checksum of their other bytes.

It uses the CPU's CRC instruction. zlib's CRC is several times slower, and native code cannot call
it.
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
    """Extend the checksum `earlier` over `nbytes` more bytes at `address`."""
    crc, whole = earlier ^ _ONES, nbytes & -8
    for offset in range(0, whole, 8):
        crc = crc32c_step(crc, load64(address + offset))
    for offset in range(whole, nbytes):
        crc = crc32c_byte(crc, load8(address + offset))
    return crc ^ _ONES


@jit
def seal(address: int, nbytes: int) -> None:
    """Store a block's checksum in its last 8 bytes. `nbytes` includes them; a multiple of 8."""
    store64(address + nbytes - SEAL_BYTES, crc32c(address, nbytes - SEAL_BYTES))


@jit
def is_sealed(address: int, nbytes: int) -> bool:
    """Return whether a block ends with its correct checksum."""
    return load64(address + nbytes - SEAL_BYTES) == crc32c(address, nbytes - SEAL_BYTES)
