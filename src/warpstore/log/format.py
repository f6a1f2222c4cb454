"""A log file's header: its description and two superblocks. See docs/reference/log-format.md."""

import struct
from typing import NamedTuple

import numpy as np

from warpstore.errors import CorruptionError, UnsupportedError
from warpstore.io import checksum
from warpstore.io.datafile import DataFile

MAGIC = b"WARPSLOG"
VERSION = 1
BLOCK = 4096
SUPERBLOCKS = BLOCK, 2 * BLOCK
FRAMES_START = 3 * BLOCK  # where frames can start
PARTITION_BITS = 28
MOST_PARTITIONS = 1 << PARTITION_BITS
LARGEST_CAPACITY = 1 << 35

_DESCRIPTION = struct.Struct("<8sIHHQQ")
_SUPERBLOCK = struct.Struct("<5q")


class Description(NamedTuple):
    shared: bool
    always_durable: bool
    partitions: int
    capacity: int

    @property
    def kind(self) -> str:
        return "shared" if self.shared else "thread"

    @property
    def durability(self) -> str:
        return "always" if self.always_durable else "on_commit"


class Superblock(NamedTuple):
    epoch: int
    start: int
    end: int  # of the frames that had been synced when it was written
    closed: bool
    size: int = 0  # that the file has at least


class Header(NamedTuple):
    description: Description
    superblock: Superblock
    spare: int  # the position of the copy that was not used


class _AmbiguousError(UnsupportedError, CorruptionError):
    """Damage that cannot be told from a file of another kind. Either base class catches it."""


def damage(
    path: str, offset: int, what: str, kind: type[CorruptionError] = CorruptionError
) -> CorruptionError:
    error = kind(f"the log {path!r} is damaged at byte {offset}: {what}")
    error.offset = offset
    return error


def new_header(description: Description, epoch: int) -> bytes:
    superblock = _sealed(
        _SUPERBLOCK.pack(*Superblock(epoch, FRAMES_START, FRAMES_START, closed=False))
    )
    return _sealed(_DESCRIPTION.pack(MAGIC, VERSION, *description)) + 2 * superblock


def is_log(head: bytes) -> bool:
    """Return whether these bytes start a log, even one whose magic number is damaged or cut."""
    return MAGIC.startswith(head[: len(MAGIC)]) or any(
        _is_sealed(head[at : at + BLOCK]) for at in SUPERBLOCKS
    )


def read_header(file: DataFile) -> Header:
    """Read and check the first three blocks, and update the file's `size`."""
    head = file.read(0, FRAMES_START)
    # After reading the superblocks, which a running writer updates once the file has grown.
    file.refresh_size()
    size = file.size
    description = _describe(file.path, head)
    intact = [at for at in SUPERBLOCKS if _is_sealed(head[at : at + BLOCK])]
    if not intact:
        raise damage(file.path, BLOCK, "neither superblock matches its checksum")
    superblock = Superblock(*_SUPERBLOCK.unpack_from(head, intact[0]))
    spare = sum(SUPERBLOCKS) - intact[0]
    # Superblocks are written only while the file is longer than this, so no crash has torn one.
    if superblock.closed and size == superblock.end and spare not in intact:
        raise damage(file.path, spare, "a superblock does not match its checksum")
    if (
        not FRAMES_START <= superblock.start <= superblock.end
        or superblock.start % BLOCK
        or superblock.end % BLOCK
    ):
        raise damage(file.path, intact[0], "a superblock makes no sense")
    if size < (least := max(superblock.end, superblock.size)):
        raise damage(file.path, size, f"it is cut short, from at least {least} bytes")
    return Header(description, superblock, spare)


def _describe(path: str, head: bytes) -> Description:
    if MAGIC.startswith(head):
        raise damage(path, len(head), "it is cut short" if head else "it is empty", _AmbiguousError)
    if not is_log(head):
        raise UnsupportedError(f"{path!r} is not a warpstore log")
    magic, version, *fields = _DESCRIPTION.unpack_from(head.ljust(BLOCK, b"\0"))
    intact = _is_sealed(head[:BLOCK])
    if magic == MAGIC and version > VERSION:
        newer = f"it is of format version {version}, and this warpstore reads version {VERSION}"
        if intact:
            raise UnsupportedError(f"cannot open the log {path!r}: {newer}; upgrade warpstore")
        raise damage(
            path, 0, f"its first block does not match its checksum; {newer}", _AmbiguousError
        )
    if len(head) < FRAMES_START:
        raise damage(path, len(head), "it is cut short inside its header")
    if not intact:
        raise damage(path, 0, "its first block does not match its checksum")
    shared, always_durable, partitions, capacity = fields
    possible = 1 <= partitions <= MOST_PARTITIONS and 1 <= capacity <= LARGEST_CAPACITY
    if not possible or (magic, version) != (MAGIC, VERSION) or shared > 1 or always_durable > 1:
        raise damage(path, 0, "its first block makes no sense")
    return Description(bool(shared), bool(always_durable), partitions, capacity)


def _sealed(fields: bytes) -> bytes:
    block = np.frombuffer(bytearray(fields.ljust(BLOCK, b"\0")), np.uint8)
    checksum.seal(block.ctypes.data, BLOCK)
    return block.tobytes()


def _is_sealed(data: bytes) -> bool:
    block = np.frombuffer(bytearray(data), np.uint8)
    return len(data) == BLOCK and checksum.is_sealed(block.ctypes.data, BLOCK)
