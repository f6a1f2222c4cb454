"""What a store's files hold, and where. See docs/reference/store-format.md."""

import enum
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from warpstore.arrays.formats import npy
from warpstore.errors import CorruptionError, FormatError, UnsupportedError
from warpstore.runtime.shapes import MOST_AXES, parse_dtype, parse_shape

MAGIC = b"WARPSTOR"
VERSION = 1
LOG, KEYS, ROWS = "log", "keys", "rows"
PAGE = 4096
SMALLEST_ROW, LARGEST_ROW = 4, 64 << 10
NOWHERE = 2**32 - 1  # in place of a slot or a segment
ENTRY = np.dtype([("key", "<u8"), ("sum", "<u4")])

SEGMENT_BYTES = 8 << 20  # at most, in a new store
_FEWEST_SLOTS, _MOST_SLOTS = 64, 1 << 16
_FEWEST_ROW_BYTES = 4 * PAGE  # of a segment
_DESCRIPTION = struct.Struct("<8sII")


class Partition(enum.IntEnum):
    DESCRIPTION = 0
    HEAD = 1
    TAIL = 2
    SNAPSHOT = 3
    CHANGES = 4


class Geometry(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    slots: int  # of a segment

    @classmethod
    def new(cls, dtype: Any, shape: int | Sequence[int]) -> Self:
        geometry = cls(parse_dtype(dtype), parse_shape(shape), 0)
        if min(geometry.shape, default=0) < 0:
            raise ValueError(f"a row's shape cannot have a negative length: {geometry.shape}")
        if not SMALLEST_ROW <= (nbytes := geometry.row_bytes) <= LARGEST_ROW:
            raise ValueError(
                f"a row has from {SMALLEST_ROW} B to 64 KiB, and {geometry} takes {nbytes:,} B"
            )
        if len(geometry.shape) == MOST_AXES:
            raise ValueError(f"a row has at most {MOST_AXES - 1} axes, to leave one for the keys")
        most = 1 << (SEGMENT_BYTES // (nbytes + ENTRY.itemsize) | 1).bit_length() - 1
        fewest = max(1 << ((_FEWEST_ROW_BYTES - 1) // nbytes).bit_length(), _FEWEST_SLOTS)
        return geometry._replace(slots=min(max(most, fewest), _MOST_SLOTS))

    @classmethod
    def decode(cls, data: bytes, path: str) -> tuple[Self, int]:
        """Parse the description at the start of `data`, and return its length too."""
        if len(data) < _DESCRIPTION.size or not data.startswith(MAGIC):
            raise UnsupportedError(f"{path!r} has a log, but is not a warpstore store")
        _, version, slots = _DESCRIPTION.unpack_from(data)
        if version > VERSION:
            raise UnsupportedError(
                f"cannot open the store {path!r}: it is of format version {version}, "
                f"and this warpstore reads version {VERSION}; upgrade warpstore"
            )
        header = data[_DESCRIPTION.size :]
        try:
            layout = npy.read_header(lambda position, nbytes: header[position:][:nbytes])
        except FormatError as error:
            raise type(error)(f"cannot read the type of the store {path!r}: {error}") from None
        geometry = cls(layout.dtype, layout.shape, slots)
        if not (
            version == VERSION
            and SMALLEST_ROW <= geometry.row_bytes <= LARGEST_ROW
            and slots.bit_count() == 1
            and _FEWEST_SLOTS <= slots <= _MOST_SLOTS
            and slots * geometry.row_bytes >= _FEWEST_ROW_BYTES
        ):
            raise damage(path, LOG, 0, "its description makes no sense")
        return geometry, _DESCRIPTION.size + layout.offset

    def encode(self) -> bytes:
        return _DESCRIPTION.pack(MAGIC, VERSION, self.slots) + npy.header(self.shape, self.dtype)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def block_bytes(self) -> int:
        """The size of a segment's block in the file of keys."""
        return _whole_pages(self.slots * ENTRY.itemsize)

    @property
    def segment_bytes(self) -> int:
        return self.slots * self.row_bytes + self.block_bytes

    @property
    def most_segments(self) -> int:
        return NOWHERE // self.slots

    def rows_size(self, slots: int) -> int:
        """Return the size of a file of rows that holds the first `slots`."""
        return _whole_pages(slots * self.row_bytes)

    def fresh_slot(self, slot: int) -> int:
        """Return the first slot from `slot` on that shares no page with any before `slot`."""
        return -(-self.rows_size(slot) // self.row_bytes)

    def __str__(self) -> str:
        return f"{self.shape} of {self.dtype}"


def damage(folder: str, name: str, offset: int, what: str) -> CorruptionError:
    place = f"{name!r} at byte {offset}" if offset or name != LOG else repr(name)
    error = CorruptionError(f"the store {folder!r} is damaged, in {place}: {what}")
    error.offset = offset
    return error


def _whole_pages(nbytes: int) -> int:
    return -(-nbytes // PAGE) * PAGE
