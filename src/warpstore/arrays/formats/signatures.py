"""Signatures of files that must not be read as raw data, such as archives and LFS pointers.

Raw data can start with any short magic number, so each check also validates the structure after it.
"""

import io
import itertools
import pickletools
import re
import struct
import tarfile
import zlib
from collections.abc import Callable
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from warpstore.io.datafile import DataFile

_HEAD_BYTES, _TAIL_BYTES = 4096, 16
_ZSTD, _ZSTD_LARGEST_BLOCK, _ZSTD_BLOCKS_WALKED = b"\x28\xb5\x2f\xfd", 128 << 10, 4
_ZSTD_SKIPPABLE = rb"[\x50-\x5f]\x2a\x4d\x18"
_PICKLE_OPCODES_CHECKED = 8
_LARGEST_WEB_PAGE = 8 << 20  # a longer file is a corpus of web pages
_TEXT_SUFFIXES = ".csv", ".tsv", ".txt", ".json", ".jsonl"
_CONTROL = rb"\x00-\x08\x0b\x0c\x0e-\x1f"
_SAVE = "save the array with np.save"
_UNPACK = "unpack it first"


class _Sample:
    """The first and last bytes of a file."""

    def __init__(self, file: DataFile) -> None:
        self.file, self.head = file, file.read(0, _HEAD_BYTES)

    @cached_property
    def tail(self) -> bytes:
        return self.file.read(max(self.file.size - _TAIL_BYTES, 0), _TAIL_BYTES)

    def matches(self, pattern: bytes) -> re.Match[bytes] | None:
        return re.match(pattern, self.head, re.S)


def _is_deflated(sample: _Sample) -> bool:
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # with gzip's header or zlib's
    try:
        unpacked = stream.decompress(sample.head)
    except zlib.error:
        return False
    return stream.eof or len(unpacked) > _HEAD_BYTES // 4


def _is_zlib(sample: _Sample) -> bool:
    """Check for a zlib stream. Reject a long file that starts with fixed Huffman codes.

    Those codes decode almost any run of padding, and only short streams start with them.
    """
    is_long = sample.file.size > _HEAD_BYTES // 4
    return not (is_long and sample.head[2] & 0b110 == 0b010) and _is_deflated(sample)


def _is_zstd(sample: _Sample) -> bool:
    """Check for zstd by following the first frame's chain of blocks."""
    position = sample.head.index(_ZSTD) + len(_ZSTD)
    flags = sample.head[position]
    single = flags >> 5 & 1
    position += 2 - single + (0, 1, 2, 4)[flags & 3] + (single, 2, 4, 8)[flags >> 6]
    for _ in range(_ZSTD_BLOCKS_WALKED):
        header = int.from_bytes(sample.file.read(position, 3), "little")
        is_last, kind, size = header & 1, header >> 1 & 3, header >> 3
        if flags & 8 or kind == 3 or size > _ZSTD_LARGEST_BLOCK or not (size or is_last):
            return False
        position += 3 + (1 if kind == 1 else size)
        if is_last:
            position += flags & 4  # a checksum
            following = re.match(
                _ZSTD_SKIPPABLE + b"|" + re.escape(_ZSTD), sample.file.read(position, 4)
            )
            return position == sample.file.size or bool(following)
        if position + 3 > sample.file.size:  # a truncated download, or a chance match
            return sample.file.path.endswith((".zst", ".zstd"))
    return True


def _is_lz4(sample: _Sample) -> bool:
    flags, largest = sample.head[4], 1 << 8 + 2 * (sample.head[5] >> 4)
    first = sample.head[7 + (flags & 8) + 4 * (flags & 1) :][:4]
    size = int.from_bytes(first, "little") & 0x7FFFFFFF
    return flags & 0xC2 == 0x40 and (0 < size <= largest or sample.file.size < 32)


def _is_tar(sample: _Sample) -> bool:
    try:
        tarfile.TarInfo.frombuf(sample.head[: tarfile.BLOCKSIZE], "latin-1", "strict")
    except tarfile.HeaderError:
        return False
    return True


def _is_zip(sample: _Sample) -> bool:
    name = sample.head[30:][: int.from_bytes(sample.head[26:28], "little")]
    return bool(re.fullmatch(rb"[^%b]+" % _CONTROL, name))


def _is_pickle(sample: _Sample) -> bool:
    if not sample.tail.endswith(b"."):
        return False
    stream = io.BytesIO(sample.head)
    try:
        count = len(list(itertools.islice(pickletools.genops(stream), _PICKLE_OPCODES_CHECKED)))
    except ValueError:  # may be just an early item that is longer than the sample
        is_framed = sample.matches(rb".[\x04\x05]\x95...\0{5}")
        return bool(is_framed or (sample.matches(rb"..[B\]}]") and b"\x94" in sample.tail[-4:]))
    return count == _PICKLE_OPCODES_CHECKED or (count > 2 and stream.tell() == sample.file.size)


def _is_arrow_stream(sample: _Sample) -> bool:
    """Check that the first message is a flatbuffer whose root table points to a small vtable."""
    length, root = struct.unpack_from("<2I", sample.head, 4)
    back = int.from_bytes(sample.head[8 + root :][:4], "little")
    vtable_bytes = int.from_bytes(sample.head[8 + root - back :][:2], "little")
    return length % 8 == 0 and 0 < back < root < length and 8 <= vtable_bytes <= min(back, 16)


def _ends_as_it_starts(sample: _Sample) -> bool:
    return sample.tail.endswith(sample.head[:4]) and sample.file.size > 12 and sample.tail[-5] < 16


class _Kind(NamedTuple):
    name: str
    remedy: str
    start: bytes  # a regular expression for the file's first bytes
    confirm: Callable[[_Sample], bool] = lambda sample: True


# Formats that hold no plain array at any offset.
_OPAQUE = [
    _Kind(
        "a Git LFS pointer",
        "fetch the file itself with `git lfs pull`",
        rb"(\xef\xbb\xbf)?version https?://(git-lfs|hawser)",
    ),
    _Kind(
        "a git-annex pointer",
        "fetch the file itself with `git annex get`",
        rb"((\.\./)*\.git)?/annex/objects/[ -~]+\s*\Z",
    ),
    _Kind(
        "a DVC pointer",
        "fetch the file itself with `dvc pull`",
        rb"([ -~]*\r?\n)*?outs:\r?\n *- (md5|hash|path|etag|checksum): ",
    ),
    _Kind("a Xet pointer", "fetch the file itself with git-xet", rb"# xet version \d"),
    _Kind(
        "a web page or a server's error message",
        "download the file again, from its direct link",
        rb"(?i)(\xef\xbb\xbf)?\s*(<!--.*?-->\s*)?(<!doctype html|<html[\s>][^%b]{16}"
        rb"|(<\?xml [^>]*>\s*)?<error>\s*<code>|\{\s*\"(error|message|detail)\"\s*:[^\n%b]*\}\s*\Z"
        rb"|(\d+:? )?((entry|repository|revision) )?not found\.?\s*\Z"
        rb"|invalid username or password|access to \w+ \S+ is restricted)" % (_CONTROL, _CONTROL),
        lambda sample: sample.file.size <= _LARGEST_WEB_PAGE,
    ),
    _Kind("compressed with gzip", _UNPACK, rb"\x1f\x8b\x08", _is_deflated),
    _Kind("compressed with zlib", _UNPACK, rb"\x78[\x5e\x9c\xda]", _is_zlib),
    _Kind("compressed with bzip2", _UNPACK, rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    _Kind(
        "compressed with xz",
        _UNPACK,
        rb"\xfd7zXZ\x00",
        lambda sample: struct.pack("<I", zlib.crc32(sample.head[6:8])) == sample.head[8:12],
    ),
    _Kind(
        "compressed with zstd",
        _UNPACK,
        rb"(%b\x04\0\0\0....)?%b." % (_ZSTD_SKIPPABLE, re.escape(_ZSTD)),
        _is_zstd,
    ),
    _Kind("compressed with lz4", _UNPACK, rb"\x04\x22\x4d\x18.[\x40\x50\x60\x70]", _is_lz4),
    _Kind(
        "a 7z archive",
        _UNPACK,
        rb"7z\xbc\xaf\x27\x1c",
        lambda sample: struct.pack("<I", zlib.crc32(sample.head[12:32])) == sample.head[8:12],
    ),
    _Kind("a RAR archive", _UNPACK, rb"Rar!\x1a\x07(\x00..\x73|\x01\x00.{5,6}\x01)"),
]
# Formats that may hold a plain array, which a caller who knows its offset can read.
_CONTAINERS = [
    _Kind(
        "a zip archive, such as .npz or .pt",
        "load it, and save the array alone with np.save",
        rb"PK\x03\x04[\0-\x3f]...[\0\x08\x09\x0c\x0e\x5d\x5f\x63]\0",
        _is_zip,
    ),
    _Kind("an empty zip archive", _SAVE, rb"PK\x05\x06\0{18}\Z"),
    _Kind("a tar archive", _UNPACK, rb".{148}[ 0-7]{6}", _is_tar),
    _Kind(
        "a pickle from torch.save",
        "load it, and save the tensor with np.save or safetensors",
        rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19",
    ),
    _Kind("a pickle", f"load it, and {_SAVE}", rb"\x80[\x02-\x05]", _is_pickle),
    _Kind("HDF5", _SAVE, rb"(.{512}|.{1024}|.{2048})?\x89HDF\r\n\x1a\n[\0-\x03]"),
    _Kind("a MATLAB file", _SAVE, rb"MATLAB \d\.\d MAT-file"),
    _Kind("NetCDF", _SAVE, rb"CDF[\x01\x02]....\0\0\0\x0a\0\0..\0\0\0.[A-Za-z_]"),
    _Kind("Parquet", _SAVE, rb"PAR1\x15[\0\x04\x06]\x15"),
    _Kind("Parquet", _SAVE, rb"PAR1", _ends_as_it_starts),
    _Kind("an Arrow or Feather file", _SAVE, rb"ARROW1\0\0\xff{4}"),
    _Kind("an Arrow or Feather file", _SAVE, rb"ARROW1\0\0", lambda s: s.tail.endswith(b"ARROW1")),
    _Kind("an Arrow or Feather file", _SAVE, rb"FEA1", _ends_as_it_starts),
    _Kind("an Arrow stream", _SAVE, rb"\xff{4}...\0.\0\0\0", _is_arrow_stream),
    _Kind("Avro", _SAVE, rb"Obj\x01.{2,12}avro\."),
    _Kind(
        "GGUF",
        "save the tensor with np.save or safetensors",
        rb"GGUF[\x01-\x03]\0\0\0.{12,24}\0\0[a-z][\w.-]{3}",
    ),
    _Kind("a SQLite database", _SAVE, rb"SQLite format 3\0"),
    _Kind("a Megatron index", "open the .bin file beside it", rb"MMIDIDX\0\0\x01\0{7}"),
    _Kind("a warpstore log", "open it with Log.open", rb"WARPSLOG"),
    _Kind("a WAV file", _SAVE, rb"RIFF....WAVE[ -~]{4}"),
    _Kind("a PNG image", f"decode it, and {_SAVE}", rb"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"),
    _Kind("a JPEG image", f"decode it, and {_SAVE}", rb"\xff\xd8\xff[\xe0\xe1]..(JFIF|Exif)\0"),
]


def identify(file: DataFile, dtype: np.dtype[Any] | None, *, from_start: bool = True) -> str | None:
    """Return a message that names the file's format and a remedy, or None if it may be raw data.

    Formats that may hold a plain array are reported only if it would be read `from_start`.
    """
    sample = _Sample(file)
    for kind in _OPAQUE + _CONTAINERS * from_start:
        if sample.matches(kind.start) and kind.confirm(sample):
            return f"it is {kind.name}; {kind.remedy}"
    # Text is valid raw data for a byte or string dtype.
    is_numeric = dtype is None or (dtype.itemsize > 1 and dtype.kind not in "SU")
    if from_start and is_numeric and _is_text(sample):
        return f"it is text; parse it, and {_SAVE}"
    return None


def _is_text(sample: _Sample) -> bool:
    if not sample.head or re.search(rb"[%b]" % _CONTROL, sample.head):
        return False
    if PurePath(sample.file.path).suffix.lower() in _TEXT_SUFFIXES:
        return True
    rows = sample.head.split(b"\n")[1:-1]  # skip any header row, and the partial last row
    return bool(rows) and all(re.fullmatch(rb"[-+.,;\deE\s]+", row) for row in rows)
