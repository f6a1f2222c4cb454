"""Status codes of native file calls: zero for success, or a packed file, action and error code."""

import errno
from typing import NamedTuple

from warpstore.io.file_table import RECORD_BYTES, RECORDS, table_address
from warpstore.native.decorators import jit

READING, WRITING, SYNCING = range(3)
CUT_SHORT = 1023  # an error code outside the range of errno: the file was truncated

_ACTION_SHIFT, _FILE_SHIFT = 10, 12
_NO_ROOM = errno.ENOSPC, errno.EDQUOT


class Failure(NamedTuple):
    """A nonzero status, unpacked."""

    file: int  # its index in the file table, or -1 for an invalid request
    action: int
    code: int

    @classmethod
    def of(cls, status: int) -> "Failure":
        rest, code = divmod(status, 1 << _ACTION_SHIFT)
        return cls((status >> _FILE_SHIFT) - 1, rest % 4, code)


@jit
def status_of(record: int, action: int, code: int) -> int:
    file = (record - table_address(RECORDS)) // RECORD_BYTES
    return (file + 1) << _FILE_SHIFT | action << _ACTION_SHIFT | code


@jit
def is_disk_full(status: int) -> bool:
    """Return whether a status means that the disk or the quota is full."""
    return status % (1 << _ACTION_SHIFT) in _NO_ROOM
