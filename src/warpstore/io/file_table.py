"""The process's open data files and its system calls on them, where native code can find them."""

import ctypes
import itertools
import mmap

import numpy as np
from llvmlite import binding

from warpstore.errors import CapacityError
from warpstore.native.intrinsics import symbol

MOST_FILES = MOST_VOLUMES = 65536  # a request names its volume in 16 bits
MOST_THREADS = 14  # that serve one file. They are enough to fill PCIe 5

# Byte offsets of the int64 words at the head of the table. The system calls, which tests replace:
PREAD = 0
PWRITE = 8
FDATASYNC = 16
RING_ENTER = 24  # `syscall`, since libc has no io_uring_enter
FTRUNCATE = 32
FILES_EVER = 40  # no record at or past this index has been used
NEXT_ACTION = 48  # which of these two gets a SIGBUS that is not ours; zero before any is saved
FIRST_ACTION = 64  # the struct sigaction that our handler replaced first
LATEST_ACTION = 256  # and the one that it replaced last

# A volume is the address of its map, which extents.py describes, or zero.
VOLUMES = 512
RECORDS = VOLUMES + 8 * MOST_VOLUMES

# Byte offsets of the int64 words in a file's record.
DESCRIPTOR = 0
SIZE = 8  # when it was opened, or as this process has changed it since
MAPPING = 16  # the address of the file's first byte, or zero
UNMAPPED = 24  # the mapping cannot be trusted, so reads are system calls
WAY = 32  # one of the three below
SYNC_ERROR = 40  # the errno of a sync that failed, after which nothing in the file is trusted
AVOIDED = 48  # a replica that has failed a read
HOLLOW = 56  # it was nearly all holes when last looked at
DIRECT_DESCRIPTOR = 64
ALIGNMENT = 72  # of direct reads
UNSYNCED = 80  # it has been written since a sync last began
SYNC_LOCK = 88
FAILED_AT = 96  # the position of the latest read or write that failed
STAMPS = 120  # in the first member of a set that has a writer: the address of a stamps.STATE
TRAFFIC = 128  # a cache line for each thread, of these words:
READS, BYTES_READ, WRITES, BYTES_WRITTEN, ERRORS = range(0, 40, 8)
TRAFFIC_BYTES = 64
RECORD_BYTES = TRAFFIC + MOST_THREADS * TRAFFIC_BYTES

# The ways to read a file: by memcpy, queued through the OS cache, and queued past it.
MAPPED, BUFFERED, DIRECT = range(3)

_memory = mmap.mmap(-1, RECORDS + MOST_FILES * RECORD_BYTES, flags=mmap.MAP_PRIVATE)
_words = np.frombuffer(_memory, np.int64)
# A signal may arrive while Python is shutting down, so the table is never freed.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_words))
binding.add_symbol("warpstore_file_table", _words.ctypes.data)
table_address = symbol("warpstore_file_table")

libc = ctypes.CDLL(None, use_errno=True)


class Numbers:
    """Indices into a part of the table. Any thread may take one or give it back."""

    def __init__(self, most: int, things: str) -> None:
        self._most, self._things = most, things
        self._never_used = itertools.count()
        self._free: list[int] = []

    def take(self) -> int:
        try:
            return self._free.pop()
        except IndexError:
            if (number := next(self._never_used)) < self._most:
                return number
        raise CapacityError(f"a process can have {self._most} {self._things} open at once")

    def give_back(self, number: int) -> None:
        self._free.append(number)


def get(offset: int) -> int:
    return int(_words[offset // 8])


def put(offset: int, value: int) -> None:
    _words[offset // 8] = value


def words(offset: int, nbytes: int) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
    return _words[offset // 8 : (offset + nbytes) // 8]


def address(offset: int) -> int:
    return int(_words.ctypes.data) + offset


for _word, _function in {
    PREAD: libc.pread,
    PWRITE: libc.pwrite,
    FDATASYNC: libc.fdatasync,
    RING_ENTER: libc.syscall,
    FTRUNCATE: libc.ftruncate,
}.items():
    put(_word, ctypes.cast(_function, ctypes.c_void_p).value or 0)
