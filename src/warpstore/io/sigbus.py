"""A SIGBUS handler for mapped files that are truncated or cannot be read.

The handler flags the file and maps zeros over its mapping, so that the copy can finish. The reader
then sees the flag and retries with a system call, which reports the error. Any other SIGBUS goes to
the previous handler.
"""

import ctypes
import mmap
import signal

from warpstore.io import file_table
from warpstore.io.file_table import (
    FIRST_ACTION,
    MAPPING,
    NEXT_ACTION,
    RECORD_BYTES,
    RECORDS,
    RECORDS_USED,
    SIZE,
    UNMAPPED,
    table_address,
)
from warpstore.native import intrinsics
from warpstore.native.decorators import c_function
from warpstore.native.intrinsics import load32, load64, store64

_SIGBUS = int(signal.SIGBUS)
_SA_SIGINFO, _SA_ONSTACK = 0x4, 0x8000000
_SI_CODE, _SI_ADDR = 8, 16  # in siginfo_t
_MAP_NORESERVE = 0x4000
_ZEROS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | file_table.MAP_FIXED | _MAP_NORESERVE
_READABLE = mmap.PROT_READ

_mmap = intrinsics.libc("mmap")
_sigaction = intrinsics.libc("sigaction")
_raise = intrinsics.libc("raise")


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


@c_function
def _handler(number: int, information: int, context: int) -> int:
    is_fault = 0 < load32(information + _SI_CODE) < 128  # otherwise a process sent it
    if is_fault:
        address = load64(information + _SI_ADDR)
        for index in range(load64(table_address(RECORDS_USED))):
            record = table_address(RECORDS + index * RECORD_BYTES)
            mapping = load64(record + MAPPING)
            length = load64(record + SIZE)
            if mapping != 0 and mapping <= address < mapping + length:
                store64(record + UNMAPPED, 1)
                if _mmap(mapping, length, _READABLE, _ZEROS, -1, 0) == mapping:
                    return 0
    # A fault recurs when its instruction is retried; a signal from a process must be raised again.
    _sigaction(_SIGBUS, table_address(load64(table_address(NEXT_ACTION))), 0)
    store64(table_address(NEXT_ACTION), FIRST_ACTION)  # a later handler may chain to ours
    if not is_fault:
        _raise(_SIGBUS)
    return 0


_ours = _Action(handler=_handler(), flags=_SA_SIGINFO | _SA_ONSTACK)


def install() -> None:
    """Install the handler. Call it before each launch: faulthandler and others may replace it."""
    old = _Action()
    file_table.libc.sigaction(_SIGBUS, None, ctypes.byref(old))
    if old.handler == _ours.handler:
        return
    is_default_or_ignored = (old.handler or 0) in (signal.SIG_DFL, signal.SIG_IGN)
    place = (
        FIRST_ACTION
        if is_default_or_ignored or not file_table.get(NEXT_ACTION)
        else file_table.LATEST_ACTION
    )
    ctypes.memmove(file_table.address(place), ctypes.byref(old), ctypes.sizeof(old))
    file_table.put(NEXT_ACTION, place)
    file_table.libc.sigaction(_SIGBUS, ctypes.byref(_ours), None)
