"""Finds the PTX in a fat binary, the container in which nvcc embeds device code."""

import ctypes
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from warpstore.errors import CompileError
from warpstore.ptx.targets import Target, closest

_HEADER = struct.Struct("<I2xHQ")  # magic, the header's size, the size of the entries
_MAGIC = 0xBA55ED50
_ENTRY = struct.Struct("<H2xIQI8xI8xQ8xQ")
_PTX = 1
_LZ4, _ZSTD = 0x2000, 0x8000
_SUFFIXES = {0x100000: "a", 0x200000: "f"}  # by their flags

# Returns a number of a fat binary's bytes, from an offset.
Reader = Callable[[int, int], bytes]


class _Entry(NamedTuple):
    kind: int
    header_bytes: int
    padded_bytes: int
    compressed_bytes: int
    architecture: int
    flags: int
    plain_bytes: int

    @property
    def target(self) -> Target:
        suffixes = (suffix for flag, suffix in _SUFFIXES.items() if self.flags & flag)
        return Target(self.architecture, next(suffixes, ""))


def ptx_target(read: Reader, architecture: int) -> Target | None:
    """Return the target of the PTX that `extract_ptx` would pick, if there is any."""
    found = [entry.target for entry, _ in _entries(read) if entry.kind == _PTX]
    return closest(found, architecture) if found else None


def extract_ptx(read: Reader, architecture: int) -> str:
    """Return the richest PTX that the architecture can run, or else the nearest there is."""
    entries = list(_entries(read))
    found = {entry.target: (entry, start) for entry, start in entries if entry.kind == _PTX}
    # A GPU would run this code, and PTX for any other target may leave parts of it out.
    specific = Target(architecture, "a")
    needs_specific = any(entry.target == specific for entry, _ in entries)
    if not found or (needs_specific and specific not in found):
        wanted = specific if needs_specific else Target(architecture)
        raise CompileError(
            f"the program has device code with no PTX for {wanted}; build it with "
            f"-gencode arch={wanted.virtual},code={wanted.virtual}, or in CMake with "
            f"CUDA_ARCHITECTURES={wanted.architecture}{wanted.suffix}"
        )
    entry, start = found[closest(found, architecture)]
    body = read(start, entry.padded_bytes)
    if entry.flags & (_LZ4 | _ZSTD):
        body = _decompress(entry, body[: entry.compressed_bytes])
    return body.rstrip(b"\0").decode(errors="replace")


def _entries(read: Reader) -> Iterator[tuple[_Entry, int]]:
    """Yield each entry, and the offset of its contents."""
    magic, offset, entry_bytes = _HEADER.unpack(read(0, _HEADER.size))
    if magic != _MAGIC:
        raise CompileError("the program's device code is in a form that warpstore does not know")
    end = offset + entry_bytes
    while offset + _ENTRY.size <= end:
        entry = _Entry(*_ENTRY.unpack(read(offset, _ENTRY.size)))
        start = offset + max(entry.header_bytes, _ENTRY.size)
        offset = start + entry.padded_bytes
        yield entry, start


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
