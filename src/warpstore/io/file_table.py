"""The process-wide table of open data files, volumes and system calls, shared with native code."""

import ctypes
import itertools
import mmap

import numpy as np
from llvmlite import binding

from warpstore.errors import CapacityError
from warpstore.native.intrinsics import symbol

MAX_FILES = MAX_VOLUMES = 65536  # a request names its volume in 16 bits
MAX_IO_THREADS = 14  # service threads per file; enough to saturate PCIe 5

# Byte offsets of the int64 words in the table's header. First the system calls, which tests
# replace.
PREAD = 0
PWRITE = 8
FDATASYNC = 16
RING_ENTER = 24  # `syscall`, since libc has no io_uring_enter
FTRUNCATE = 32
RECORDS_USED = 40  # high-water mark: no record at or past this index has been used
NEXT_ACTION = 48  # which saved action gets a SIGBUS that is not ours; zero if none is saved
FIRST_ACTION = 64  # the struct sigaction that our handler replaced first
LATEST_ACTION = 256  # the one that it replaced most recently

# A word for each volume: the address of its extent map (see extents.py), or zero.
VOLUMES = 512
# For truncation.py: three words for each volume, and one for each record.
LAUNCH_COUNTS = VOLUMES + 8 * MAX_VOLUMES
GUARDS = LAUNCH_COUNTS + 24 * MAX_VOLUMES
RECORDS = GUARDS + 8 * MAX_FILES

# Byte offsets of the int64 words in a file's record.
DESCRIPTOR = 0
SIZE = 8  # at open, or as this process has since resized it
MAPPING = 16  # the address of the file's first byte, or zero
UNMAPPED = 24  # the mapping cannot be trusted, so reads are system calls
READ_MODE = 32  # the read mode: MAPPED, BUFFERED or DIRECT
SYNC_ERROR = 40  # the errno of a failed sync, after which nothing in the file is trusted
FAULTY = 48  # set in a replica that has failed a read
SPARSE = 56  # the file was mostly holes when last checked
DIRECT_DESCRIPTOR = 64
ALIGNMENT = 72  # of direct reads
UNSYNCED = 80  # written since the last sync began
SYNC_LOCK = 88
FAILED_AT = 96  # the position of the latest failed read or write
FIRST_CANARY, LAST_CANARY = 104, 112  # in a Mapping's record: their addresses, once armed
STAMPS = 120  # in the first member of a set with a writer: the address of its stamps.STATE
TRAFFIC = 128  # I/O counters: a cache line for each thread, with these words
READS, BYTES_READ, WRITES, BYTES_WRITTEN, ERRORS = range(0, 40, 8)
TRAFFIC_BYTES = 64
RECORD_BYTES = TRAFFIC + MAX_IO_THREADS * TRAFFIC_BYTES

MAP_FIXED = 0x10

# Read modes: memcpy from the mapping, queued reads through the OS cache, and queued O_DIRECT reads.
MAPPED, BUFFERED, DIRECT = range(3)

_memory = mmap.mmap(-1, RECORDS + MAX_FILES * RECORD_BYTES, flags=mmap.MAP_PRIVATE)
_words = np.frombuffer(_memory, np.int64)
# A signal may arrive while Python is shutting down, so the table is never freed.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_words))
binding.add_symbol("warpstore_file_table", _words.ctypes.data)
table_address = symbol("warpstore_file_table")

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class IndexAllocator:
    """A thread-safe allocator, with a free list, of the indices in one part of the table."""

    def __init__(self, limit: int, noun: str) -> None:
        self._limit, self._noun = limit, noun
        self._never_used = itertools.count()
        self._free: list[int] = []

    def allocate(self) -> int:
        try:
            return self._free.pop()
        except IndexError:
            if (number := next(self._never_used)) < self._limit:
                return number
        raise CapacityError(f"a process can have {self._limit} {self._noun} open at once")

    def release(self, number: int) -> None:
        self._free.append(number)


record_numbers = IndexAllocator(MAX_FILES, "files")


def new_record() -> int:
    """Return the number of a record of zeros. Give it back to `record_numbers`."""
    number = record_numbers.allocate()
    words(record_offset(number), RECORD_BYTES)[:] = 0
    used = words(RECORDS_USED, 8)
    np.maximum(used, number + 1, out=used)  # in one step, so that no thread lowers it
    return number


def record_offset(number: int) -> int:
    return RECORDS + number * RECORD_BYTES


def map_file(descriptor: int, start: int, nbytes: int, *, is_private: bool = False) -> int:
    """Map a part of a file to read, or to copy on write. Return its address, or zero on failure."""
    protection = mmap.PROT_READ | mmap.PROT_WRITE * is_private
    flags = mmap.MAP_PRIVATE if is_private else mmap.MAP_SHARED
    return max(int(libc.mmap(0, nbytes, protection, flags, descriptor, start)), 0)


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
