"""The last page of a store's file of keys, which counts the commits that its log must have.

It is written after each commit and takes no sync. So a crash can leave it behind the log or torn,
and never ahead. One that is ahead shows that the log is an older copy. Needs no device.
"""

import struct

import numpy as np

from warpstore.io import checksum, file_table, syscalls
from warpstore.io.datafile import DataFile
from warpstore.store.format import PAGE

_MAGIC = b"WARPSEEN"
_FIELDS = struct.Struct("<8sQ")


def read(keys: DataFile) -> int | None:
    """Return the count of commits, or None if the last page is not an intact counter."""
    data = keys.read(keys.size - PAGE, PAGE) if keys.size >= PAGE else b""
    if len(data) < PAGE or not data.startswith(_MAGIC):
        return None
    page = np.frombuffer(bytearray(data), np.uint8)
    return _FIELDS.unpack_from(data)[1] if checksum.is_sealed(page.ctypes.data, PAGE) else None


def write(keys: DataFile, position: int, commits: int) -> None:
    """Write the page, ignoring any failure. No batch depends on it, so it causes no sync."""
    page = np.frombuffer(bytearray(_FIELDS.pack(_MAGIC, commits).ljust(PAGE, b"\0")), np.uint8)
    checksum.seal(page.ctypes.data, PAGE)
    needs_sync = keys.get(file_table.UNSYNCED)
    syscalls.write(keys.record, position, PAGE, page.ctypes.data)
    keys.put(file_table.UNSYNCED, needs_sync)
