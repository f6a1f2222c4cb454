"""The three blocks that start a log's file. See docs/reference/log-format.md."""

import struct
from typing import NamedTuple

import numpy as np

from warpstore.errors import CorruptionError, UnsupportedError
from warpstore.io import checksum
from warpstore.io.datafile import DataFile

MAGIC = b"WARPSLOG"
VERSION = 1
BLOCK = 4096
ANCHORS = BLOCK, 2 * BLOCK
FRONT = 3 * BLOCK  # where frames can start
PARTITION_BITS = 28
MOST_PARTITIONS = 1 << PARTITION_BITS
LARGEST_CAPACITY = 1 << 35

_DESCRIPTION = struct.Struct("<8sIHHQQ")
_ANCHOR = struct.Struct("<5q")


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


class Anchor(NamedTuple):
    epoch: int
    start: int
    end: int  # of the frames that had been synced when it was written
    closed: bool
    size: int = 0  # that the file has at least


class Head(NamedTuple):
    description: Description
    anchor: Anchor
    spare: int  # the position of the copy that was not used


class _EitherError(UnsupportedError, CorruptionError):
    """Where damage cannot be told from a file of another kind. Catch it by either base."""


def damage(
    path: str, offset: int, what: str, kind: type[CorruptionError] = CorruptionError
) -> CorruptionError:
    error = kind(f"the log {path!r} is damaged at byte {offset}: {what}")
    error.offset = offset
    return error


def new_head(description: Description, epoch: int) -> bytes:
    anchor = _sealed(_ANCHOR.pack(*Anchor(epoch, FRONT, FRONT, closed=False)))
    return _sealed(_DESCRIPTION.pack(MAGIC, VERSION, *description)) + 2 * anchor


def is_log(head: bytes) -> bool:
    """Even one whose magic number is damaged or cut short."""
    return MAGIC.startswith(head[: len(MAGIC)]) or any(
        _is_sealed(head[at : at + BLOCK]) for at in ANCHORS
    )


def read_head(file: DataFile) -> Head:
    """Read and check the first three blocks, and update the file's `size`."""
    head = file.read(0, FRONT)
    file.refresh_size()  # after the anchors, which a running writer updates once the file has grown
    size = file.size
    description = _describe(file.path, head)
    intact = [at for at in ANCHORS if _is_sealed(head[at : at + BLOCK])]
    if not intact:
        raise damage(file.path, BLOCK, "neither anchor matches its checksum")
    anchor = Anchor(*_ANCHOR.unpack_from(head, intact[0]))
    spare = sum(ANCHORS) - intact[0]
    # Anchors are written only while the file is longer than this, so no crash has torn one.
    if anchor.closed and size == anchor.end and spare not in intact:
        raise damage(file.path, spare, "an anchor does not match its checksum")
    if not FRONT <= anchor.start <= anchor.end or anchor.start % BLOCK or anchor.end % BLOCK:
        raise damage(file.path, intact[0], "an anchor makes no sense")
    if size < (least := max(anchor.end, anchor.size)):
        raise damage(file.path, size, f"it is cut short, from at least {least} bytes")
    return Head(description, anchor, spare)


def _describe(path: str, head: bytes) -> Description:
    if MAGIC.startswith(head):
        raise damage(path, len(head), "it is cut short" if head else "it is empty", _EitherError)
    if not is_log(head):
        raise UnsupportedError(f"{path!r} is not a warpstore log")
    magic, version, *fields = _DESCRIPTION.unpack_from(head.ljust(BLOCK, b"\0"))
    intact = _is_sealed(head[:BLOCK])
    if magic == MAGIC and version > VERSION:
        newer = f"it is of format version {version}, and this warpstore reads version {VERSION}"
        if intact:
            raise UnsupportedError(f"cannot open the log {path!r}: {newer}; upgrade warpstore")
        raise damage(path, 0, f"its first block does not match its checksum; {newer}", _EitherError)
    if len(head) < FRONT:
        raise damage(path, len(head), "it is cut short inside its head")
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
