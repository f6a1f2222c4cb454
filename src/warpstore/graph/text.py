"""A text file as numbered UTF-8 lines, whatever its compression, encoding and line endings."""

import io
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from warpstore.errors import FormatError
from warpstore.graph.progress import Progress

MAX_LINE = 1 << 20  # characters
_START_BYTES = 512
_QUOTED_CHARACTERS = 60

# For error messages only: the first pattern that matches names the file's format.
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive or a workbook: unpack it, or save it as CSV",
    rb".{257}ustar[\x00 ]": "a tar archive: unpack it, and name the file of edges inside",
    rb"\x1f\x8b": "compressed twice: decompress it first",
    rb"\x93NUMPY": "a NumPy array: save the edges as text",
    rb"PAR1": "a Parquet file: save the edges as CSV",
    rb"": "a binary file, not an edge list or a Matrix Market file",
}


class Lines(NamedTuple):
    """One or more whole lines, each ending in a line feed."""

    number: int  # of the first, counted from 1
    data: bytes

    @property
    def text(self) -> str:
        return self.data.decode().strip()

    def number_at(self, position: int) -> int:
        """Return the number of the line that holds this byte."""
        return self.number + self.data.count(b"\n", 0, position)


class TextFile:
    """A reader of single lines for a file's header, and of large chunks for the rest."""

    def __init__(self, path: Path, stream: TextIO, report: Callable[[], None]) -> None:
        self.path = path
        self._stream = stream
        self._report = report
        self._next_number = 1

    def lines(self) -> Iterator[Lines]:
        while line := self._read(0):
            yield line

    def chunks(self) -> Iterator[Lines]:
        while chunk := self._read(MAX_LINE):
            yield chunk
            self._report()

    def error(self, line: int, problem: str) -> FormatError:
        return FormatError(f"{self.path}, line {line}: {problem}")

    def ambiguity(self, line: int, problem: str) -> FormatError:
        """Return an error whose `problem` names the command-line options that resolve it."""
        return self.error(line, f"{problem} (in Python, these are arguments of graph.load)")

    def _read(self, characters: int) -> Lines | None:
        """Read that many characters, and then the rest of the line."""
        with _decompression_errors(self.path):
            text = self._stream.read(characters) + self._stream.readline(MAX_LINE + 1)
        if not text:
            return None
        text = text.removesuffix("\n")
        lines = Lines(self._next_number, text.encode() + b"\n")
        self._next_number += lines.data.count(b"\n")
        if len(text) - (text.rfind("\n") + 1) > MAX_LINE:
            raise self.error(self._next_number - 1, f"it is over {MAX_LINE:,} characters long")
        return lines


@contextmanager
def open_text(path: Path, progress: Progress) -> Iterator[TextFile]:
    """Open a text file, detecting its compression and encoding from its content.

    It never seeks, so a pipe works.
    """
    from xopen import xopen  # lazily: generated and converted graphs do not need it

    with ExitStack() as stack:
        raw = stack.enter_context(path.open("rb", buffering=0))
        # Open it by descriptor, so that xopen cannot go by its suffix.
        stored = _peekable(stack.enter_context(open(raw.fileno(), "rb", closefd=False)))
        with _decompression_errors(path):
            stream = _peekable(stack.enter_context(xopen(stored, "rb", threads=0)))
            start = stream.peek()[:_START_BYTES]
        # This distinguishes the Unicode encodings by fixed rules, so no statistical guess can
        # garble a digit. Any other encoding is read as UTF-8, which affects only comments and
        # labels.
        encoding = json.detect_encoding(start)
        if re.search(r"[\x00-\x08]", start.decode(encoding, "replace")):
            kind = next(kind for magic, kind in _NOT_TEXT.items() if re.match(magic, start, re.S))
            raise FormatError(f"{path} is {kind}")
        text = stack.enter_context(io.TextIOWrapper(stream, encoding, "replace"))
        size = os.fstat(raw.fileno()).st_size

        def report() -> None:
            progress("Reading edges", raw.tell() if raw.seekable() else 0, size)

        yield TextFile(path, text, report)
        # bz2 and lzma stop silently at a later stream whose start is damaged.
        if stored.read(_START_BYTES).strip(b"\0"):
            raise FormatError(f"{path} has damaged compressed data: more follows its last stream")


def quoted(text: str) -> str:
    """Return a piece of the user's file, shortened and quoted for a message."""
    return repr(text[:_QUOTED_CHARACTERS]) + ("..." if len(text) > _QUOTED_CHARACTERS else "")


def _peekable(stream: Any) -> io.BufferedReader:
    """Buffer a buffered stream again, so that `peek` fills up however slowly a pipe is written."""
    return io.BufferedReader(stream)


@contextmanager
def _decompression_errors(path: Path) -> Iterator[None]:
    """Convert a decompressor's exceptions to FormatError."""
    try:
        yield
    except EOFError as error:
        raise FormatError(f"{path} is cut short: its compressed data ends early") from error
    except ImportError as error:
        raise FormatError(f"{path} must be decompressed first: {error}") from error
    except Exception as error:
        # Each decompressor has its own class of error, and none has an errno.
        if isinstance(error, MemoryError) or getattr(error, "errno", None) is not None:
            raise
        raise FormatError(f"{path} has damaged compressed data: {error}") from error
