"""What a native call on a file gives: zero, or the file, what was being done and why it failed."""

import errno
from typing import NamedTuple

from warpstore.io.file_table import RECORD_BYTES, RECORDS, table_address
from warpstore.native.decorators import jit

READING, WRITING, SYNCING = range(3)
CUT_SHORT = 1023  # a code, beside the errnos

_ACTION_SHIFT, _FILE_SHIFT = 10, 12
_NO_ROOM = errno.ENOSPC, errno.EDQUOT


class Failure(NamedTuple):
    file: int  # its number, or -1 for a request that made no sense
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
def is_for_want_of_room(status: int) -> bool:
    return status % (1 << _ACTION_SHIFT) in _NO_ROOM
