"""Finds the PTX in a fat binary, the container in which nvcc embeds device code."""

import ctypes
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from warpstore.errors import CompileError

HEADER = struct.Struct("<I2xHQ")  # magic, the header's size, the size of the entries
_MAGIC = 0xBA55ED50
_ENTRY = struct.Struct("<H2xIQI8xI8xQ8xQ")
_PTX = 1
_LZ4, _ZSTD = 0x2000, 0x8000


class _Entry(NamedTuple):
    kind: int
    header_bytes: int
    padded_bytes: int
    compressed_bytes: int
    architecture: int
    flags: int
    plain_bytes: int


def size(header: bytes) -> int:
    magic, header_bytes, entry_bytes = HEADER.unpack(header)
    if magic != _MAGIC:
        raise CompileError("the program's device code is in a form that warpstore does not know")
    return int(header_bytes + entry_bytes)


def extract_ptx(data: bytes, architecture: int) -> str:
    """Return the newest PTX that the architecture can run, or else the oldest there is."""
    found = {
        entry.architecture: (entry, body) for entry, body in _entries(data) if entry.kind == _PTX
    }
    if not found:
        raise CompileError(
            "the program has device code with no PTX; build it with "
            f"-arch=compute_{architecture}, or in CMake with CUDA_ARCHITECTURES={architecture}"
        )
    entry, body = found[max((each for each in found if each <= architecture), default=min(found))]
    if entry.flags & (_LZ4 | _ZSTD):
        body = _decompress(entry, body[: entry.compressed_bytes])
    return body.rstrip(b"\0").decode(errors="replace")


def _entries(data: bytes) -> Iterator[tuple[_Entry, bytes]]:
    offset = HEADER.unpack_from(data)[1]
    while offset + _ENTRY.size <= len(data):
        entry = _Entry(*_ENTRY.unpack_from(data, offset))
        start = offset + max(entry.header_bytes, _ENTRY.size)
        offset = start + entry.padded_bytes
        yield entry, data[start:offset]


def _decompress(entry: _Entry, packed: bytes) -> bytes:
    plain = ctypes.create_string_buffer(entry.plain_bytes)
    room, given = ctypes.c_size_t(len(plain)), ctypes.c_size_t(len(packed))
    if entry.flags & _ZSTD:
        written = _library("libzstd.so.1").ZSTD_decompress(plain, room, packed, given)
    else:
        written = _library("liblz4.so.1").LZ4_decompress_safe(packed, plain, given, room)
    if written != len(plain):
        raise CompileError("the program's PTX did not decompress; build it with --no-compress")
    return plain.raw


def _library(name: str) -> Any:
    try:
        return ctypes.CDLL(name)
    except OSError:
        raise CompileError(
            f"the program's PTX is compressed, and {name} is not installed; "
            "build it with nvcc's --no-compress"
        ) from None
