"""A text file as numbered UTF-8 lines, however it was compressed, encoded or ended."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from warpstore.errors import FormatError
from warpstore.graph.progress import Progress

MAX_LINE = 1 << 20  # characters
_SNIFFED_BYTES = 512
_QUOTED_CHARACTERS = 60

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive or a workbook: unpack it, or save it as CSV",
    rb".{257}ustar[\x00 ]": "a tar archive: unpack it, and name the file of edges inside",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd: decompress it first",
    rb"\x1f\x8b": "compressed twice: decompress it first",
    rb"\x93NUMPY": "a NumPy array: save the edges as text",
    rb"PAR1": "a Parquet file: save the edges as CSV",
}
# The marks of UTF-32 come first, since one of them starts like one of UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Lines(NamedTuple):
    """One or more whole lines, each ending in a line feed."""

    number: int  # of the first, counted from 1
    data: bytes

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace").strip()


class TextFile:
    """Gives single lines for a file's header, and then the rest in large runs."""

    def __init__(self, path: Path, stream: TextIO, report: Callable[[], None]) -> None:
        self.path = path
        self._stream = stream
        self._report = report
        self._next_number = 1

    def lines(self) -> Iterator[Lines]:
        while line := self._read(0):
            yield line

    def runs(self) -> Iterator[Lines]:
        while run := self._read(MAX_LINE):
            yield run
            self._report()

    def error(self, line: int, problem: str) -> FormatError:
        return FormatError(f"{self.path}, line {line}: {problem}")

    def _read(self, characters: int) -> Lines | None:
        """Reads that many characters, and on to the end of the line."""
        with _naming_damage(self.path):
            text = self._stream.read(characters) + self._stream.readline(MAX_LINE + 1)
        if not text:
            return None
        text = text.removesuffix("\n")
        lines = Lines(self._next_number, text.encode(errors="surrogateescape") + b"\n")
        self._next_number += lines.data.count(b"\n")
        if len(text) - (text.rfind("\n") + 1) > MAX_LINE:
            raise self.error(self._next_number - 1, f"it is over {MAX_LINE:,} characters long")
        return lines


@contextmanager
def open_text(path: Path, progress: Progress) -> Iterator[TextFile]:
    """Goes by the content and not the name, and reads only forwards, so a pipe works too."""
    with ExitStack() as stack:
        stream = raw = stack.enter_context(path.open("rb"))
        start = raw.peek(_SNIFFED_BYTES)
        for magic, decompress in _DECOMPRESSORS.items():
            if re.match(magic, start):
                stream = stack.enter_context(decompress(raw))
        with _naming_damage(path):
            encoding = _encoding(path, stream.peek(_SNIFFED_BYTES)[:_SNIFFED_BYTES])
        # Comments and labels come in any 8-bit encoding, and their bytes do not matter.
        errors = "surrogateescape" if encoding == "utf-8-sig" else "replace"
        text = stack.enter_context(io.TextIOWrapper(stream, encoding, errors))
        size = os.fstat(raw.fileno()).st_size

        def report() -> None:
            progress("Reading edges", raw.tell() if raw.seekable() else 0, size)

        yield TextFile(path, text, report)


def quoted(text: str) -> str:
    """A piece of the user's file, made short and printable for a message."""
    return repr(text[:_QUOTED_CHARACTERS]) + ("..." if len(text) > _QUOTED_CHARACTERS else "")


def _encoding(path: Path, start: bytes) -> str:
    for magic, advice in _NOT_TEXT.items():
        if re.match(magic, start, re.DOTALL):
            raise FormatError(f"{path} is {advice}")
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    if re.match(rb"([\t-~]\x00){3}", start):
        return "utf-16-le"
    if re.match(rb"(\x00[\t-~]){3}", start):
        return "utf-16-be"
    if b"\x00" in start:
        raise FormatError(f"{path} is a binary file, not an edge list or a Matrix Market file")
    return "utf-8-sig"


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except EOFError as error:
        raise FormatError(f"{path} is cut short: its compressed data ends early") from error
    except (zlib.error, lzma.LZMAError, OSError) as error:
        # The decompressors' own OSErrors have no errno.
        if isinstance(error, OSError) and error.errno is not None:
            raise
        raise FormatError(f"{path} has damaged compressed data: {error}") from error
