"""Detection, in native code, that an open file was deleted. Writes to such a file still succeed."""

import ctypes
import errno
import os

import numpy as np
from numpy.typing import NDArray

from warpstore.errors import StorageError
from warpstore.io.file_table import libc
from warpstore.io.syscalls import last_errno
from warpstore.native import intrinsics
from warpstore.native.decorators import jit
from warpstore.native.intrinsics import load8, load32, load64

# Byte offsets in a probe: the descriptor or -1, an empty string, its link in /proc, and a buffer.
_DESCRIPTOR, _EMPTY, _LINK, _BUFFER = 0, 8, 16, 64
_BUFFER_BYTES = 4096
_AT_EMPTY_PATH, _STATX_NLINK, _NLINK_OFFSET = 0x1000, 4, 16
_ESTALE = errno.ESTALE
# NFS and FUSE rename an open file that is deleted ("silly rename") to a prefix and hex digits.
SILLY_RENAME_FILE_SYSTEMS = 0x6969, 0x65735546  # their statfs magic numbers
_NFS, _FUSE = (int.from_bytes(each, "little") for each in (b"/.nfs", b"/.fuse_h"))
_NFS_MASK = (1 << 40) - 1
_SHORTEST_HIDDEN_NAME = 16
_SLASH = ord("/")

_statx, _readlink = intrinsics.libc("statx"), intrinsics.libc("readlink")


def new_probe(descriptor: int) -> NDArray[np.uint8]:
    """Allocate the state whose address `is_deleted` takes. One thread at a time may use it."""
    probe = np.zeros(_BUFFER + _BUFFER_BYTES, np.uint8)
    status = os.fstat(descriptor)
    # Some file systems give every file a link count of zero.
    probe[_DESCRIPTOR:_EMPTY].view(np.int64)[0] = descriptor if status.st_nlink else -1
    # readlink adds microseconds to a commit, so use it only where it is needed.
    if _file_system_type(descriptor) in SILLY_RENAME_FILE_SYSTEMS:
        link = f"/proc/self/fd/{descriptor}".encode()
        probe[_LINK:][: len(link)] = np.frombuffer(link, np.uint8)
    return probe


def _file_system_type(descriptor: int) -> int:
    statfs = (ctypes.c_long * 16)()
    libc.fstatfs(descriptor, statfs)
    return int(statfs[0])


def deleted_error(path: str) -> StorageError:
    reason = "it was deleted or replaced while open, so writes to it are lost"
    return StorageError(errno.ENOENT, reason, path)


@jit
def is_deleted(probe: int) -> bool:
    """Return whether the file has been unlinked. A renamed file does not count."""
    descriptor, buffer = load64(probe + _DESCRIPTOR), probe + _BUFFER
    if descriptor < 0:
        return False
    # Not fstat: asking for the times would make the next write update the inode.
    if _statx(descriptor, probe + _EMPTY, _AT_EMPTY_PATH, _STATX_NLINK, buffer) & 0xFFFFFFFF:
        return last_errno() == _ESTALE
    links = load32(buffer + _NLINK_OFFSET)
    return links == 0 or (links == 1 and load8(probe + _LINK) != 0 and _has_hidden_name(probe))


@jit
def _has_hidden_name(probe: int) -> bool:
    buffer = probe + _BUFFER
    end = name = buffer + _readlink(probe + _LINK, buffer, _BUFFER_BYTES)
    while name > buffer and (name == end or load8(name) != _SLASH):
        name -= 1
    if end - name < _SHORTEST_HIDDEN_NAME:
        return False
    start = 0
    for index in range(8):
        start |= load8(name + index) << 8 * index
    return start == _FUSE or start & _NFS_MASK == _NFS
