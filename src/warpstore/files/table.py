"""The process's open data files and its system calls on them, where native code can find them."""

import ctypes
import mmap

import numpy as np
from llvmlite import binding

from warpstore.intrinsics import symbol

MOST_FILES = 65536  # a request names its file in 16 bits

# Byte offsets of the int64 words at the head of the table.
PREAD = 0  # the system call, which tests replace
FILES_EVER = 8  # no record at or past this index has been used
NEXT_ACTION = 16  # which of these two gets a SIGBUS that is not ours; zero before any is saved
FIRST_ACTION = 64  # the struct sigaction that our handler replaced first
LATEST_ACTION = 256  # and the one that it replaced last
RECORDS = 512

# Byte offsets of the int64 words in a file's record.
DESCRIPTOR = 0
START = 8  # of the array in the file
LENGTH = 16  # of the array; zero in a record that is not in use
MAPPING = 24  # the address of the file's first byte, or zero
UNMAPPED = 32  # the mapping cannot be trusted, so reads are system calls
RECORD_BYTES = 64

_memory = mmap.mmap(-1, RECORDS + MOST_FILES * RECORD_BYTES, flags=mmap.MAP_PRIVATE)
_words = np.frombuffer(_memory, np.int64)
# A signal may arrive while Python is shutting down, so the table is never freed.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_words))
binding.add_symbol("warpstore_file_table", _words.ctypes.data)
table_address = symbol("warpstore_file_table")

libc = ctypes.CDLL(None, use_errno=True)


def get(offset: int) -> int:
    return int(_words[offset // 8])


def put(offset: int, value: int) -> None:
    _words[offset // 8] = value


def address(offset: int) -> int:
    return int(_words.ctypes.data) + offset


put(PREAD, ctypes.cast(libc.pread, ctypes.c_void_p).value or 0)
