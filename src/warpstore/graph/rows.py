"""Parsing of the rows of edges below a header, with error messages for bad rows."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.graph import scan
from warpstore.graph.text import Lines, TextFile, quoted

MAX_ID = 2**64 - 1

# These start like a comment, but are a spreadsheet's error in place of an id.
_SPREADSHEET_ERROR = re.compile(rb"^#(N/A|(REF|VALUE|DIV/0|NUM|NULL)!|NAME\?)", re.MULTILINE)
_GROUPED = re.compile(r"\d{1,3}([.,'\s]\d{3})+")
_SHORTEST_ROW = len("0 0\n")


@dataclass(frozen=True)
class Layout:
    """The format of every row of a file."""

    separator: int
    columns: tuple[int, int]  # of the source and the target
    widths: tuple[int, int]  # the minimum and maximum number of columns; enough for `columns`
    limits: tuple[int, int] = (0, MAX_ID)  # the lowest and the highest id
    rows: int | None = None  # the number of rows, if the header declares it
    weight_column: int | None = None
    direction_column: int | None = None  # gives each edge's direction
    named_columns: int = 0  # how many columns a header names
    advice: str = ""  # appended to the error for a row of the wrong width

    @property
    def label_from(self) -> int:
        """With whitespace separators, the first column whose text may take the rest of the line."""
        read = self.weight_column or 0, self.direction_column or 0
        return max(max(self.columns) + 1, self.named_columns - 1, *read)


class Batch(NamedTuple):
    """The edges from a chunk of lines. Spans are undefined for a column that the layout lacks."""

    chunk: Lines
    ids: NDArray[np.uint64]
    weights: scan.Spans
    directions: scan.Spans


def is_comment(line: Lines) -> bool:
    return line.text.startswith(("#", "%", "//")) and not _SPREADSHEET_ERROR.match(line.data)


def fields(line: Lines, separator: int, *, label_from: int | None = None) -> list[str]:
    """Split a line into fields as `read_rows` does, stopping at a bad quote."""
    spans = np.empty((len(line.data), 2), np.int64)
    data = np.frombuffer(line.data, np.uint8)
    count, _, _ = scan.split(data, 0, separator, label_from or len(spans), spans)
    return [line.data[start:stop].decode(errors="replace") for start, stop in spans[:count]]


def read_rows(file: TextFile, first: Iterable[Lines], layout: Layout) -> Iterator[Batch]:
    """Parse the `first` lines, of which there is at least one, and then the rest of the file."""
    limits = np.uint64(layout.limits[0]), np.uint64(layout.limits[1])
    weight, direction = layout.weight_column, layout.direction_column
    extras = -1 if weight is None else weight, -1 if direction is None else direction
    spans = np.empty((max(*layout.columns, *extras) + 1, 2), np.int64)
    form = layout.separator, layout.columns, layout.widths, limits, layout.label_from, extras
    total = 0
    for chunk in chain(first, file.chunks()):
        lost = _SPREADSHEET_ERROR.search(chunk.data) if b"#" in chunk.data else None
        data = np.frombuffer(chunk.data, np.uint8)[: lost.start() if lost else None]
        room = len(data) // _SHORTEST_ROW + 1
        if layout.rows is not None:
            room = min(room, layout.rows - total)
        ids = np.empty((room, 2), np.uint64)
        extra_spans = np.empty((2, room if max(extras) >= 0 else 0, 2), np.int64)
        count, status, start, column = scan.scan(data, *form, spans, ids, extra_spans)
        if status != scan.OK:
            line = _line_at(chunk, start)
            raise file.error(line.number, _explain(status, line, column, layout))
        if lost:
            problem = f"{quoted(lost[0].decode())} is a spreadsheet's error, not a vertex id"
            raise file.error(chunk.number_at(lost.start()), problem)
        total += count
        last = chunk
        yield Batch(chunk, ids[:count], extra_spans[0, :count], extra_spans[1, :count])
    if layout.rows is not None and total < layout.rows:
        raise file.error(
            last.number_at(len(last.data) - 1),
            f"the file ends after {total:,} of the {layout.rows:,} entries that its header counts",
        )


def _line_at(chunk: Lines, start: int) -> Lines:
    return Lines(chunk.number_at(start), chunk.data[start : chunk.data.index(b"\n", start) + 1])


def _explain(status: int, line: Lines, column: int, layout: Layout) -> str:
    found = fields(line, layout.separator, label_from=layout.label_from)
    if status == scan.BAD_QUOTE:
        return f"a quoted field does not end at a separator on this line: {quoted(line.text)}"
    if status == scan.TOO_MANY_ROWS:
        return f"there are more entries than the {layout.rows:,} that the header counts"
    if status == scan.BAD_WIDTH:
        fewest, most = layout.widths
        expected = fewest if len(found) < fewest else most
        between = "blanks" if layout.separator == scan.BLANKS else repr(chr(layout.separator))
        return (
            f"expected {expected} columns separated by {between}, "
            f"found {len(found)}: {quoted(line.text)}{layout.advice}"
        )
    if not found[column]:
        return f"column {column + 1} has no vertex id: {quoted(line.text)}"
    value = quoted(found[column])
    if status == scan.INEXACT or _GROUPED.fullmatch(found[column]):
        return f"{value} may have been rounded or grouped: write vertex ids as plain digits"
    if status == scan.OUT_OF_RANGE:
        return f"vertex id {value} is not between {layout.limits[0]} and {layout.limits[1]}"
    return f"{value} is not a vertex id, which is a whole number and not negative"
