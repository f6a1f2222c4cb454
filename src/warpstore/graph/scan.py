"""The byte-level loops of the text readers: lines to fields, and fields to vertex ids.

Every buffer ends in a line feed, which is what stops each loop.
"""

import numpy as np
from numpy.typing import NDArray

from warpstore.native.decorators import jit

Bytes = NDArray[np.uint8]
Spans = NDArray[np.int64]  # a row for each field: start, stop

BLANKS = ord(" ")  # as a separator: any run of spaces and tabs
OK, BAD_QUOTE, BAD_WIDTH, NOT_AN_ID, INEXACT, OUT_OF_RANGE, TOO_MANY_ROWS = range(7)

_END, _TAB, _SPACE, _QUOTE, _HASH, _PERCENT, _SLASH = b'\n\t "#%/'
_PLUS, _POINT, _ZERO, _NINE, _LOWER_E, _UPPER_E = b"+.09eE"
_TEN = np.uint64(10)
_TENTH_OF_MAX, _LAST_DIGIT_OF_MAX = (np.uint64(part) for part in divmod(2**64 - 1, 10))
_EXACT_IN_A_DOUBLE = np.uint64(2**53)


@jit
def scan(
    data: Bytes,
    separator: int,
    columns: tuple[int, int],
    widths: tuple[int, int],
    limits: tuple[np.uint64, np.uint64],
    label_from: int,
    extra_columns: tuple[int, int],
    spans: Spans,
    out: NDArray[np.uint64],
    extra_spans: Spans,
) -> tuple[int, int, int, int]:
    """Read two ids from each row into `out`, until the data ends or a line is bad.

    `extra_spans[k]` gets the field `extra_columns[k]` unless that is -1; it is empty in a short
    row. Return the rows read, the status, where the last line starts, and the column at fault.
    """
    rows = line = stop = 0
    while stop < len(data):
        line = stop
        fields, filled, stop = split(data, line, separator, label_from, spans)
        if stop < 0:
            return rows, BAD_QUOTE, line, 0
        if filled == 0:
            continue
        if fields < widths[0] or filled > widths[1]:
            return rows, BAD_WIDTH, line, 0
        if rows == len(out):
            return rows, TOO_MANY_ROWS, line, 0
        for end in range(2):
            column = columns[end]
            id_, status = _parse_id(data, spans[column, 0], spans[column, 1])
            if status == OK and not limits[0] <= id_ <= limits[1]:
                status = OUT_OF_RANGE
            if status != OK:
                return rows, status, line, column
            out[rows, end] = id_
        for extra in range(2):
            column = extra_columns[extra]
            if column >= 0:
                extra_spans[extra, rows, 0] = spans[column, 0] if column < fields else line
                extra_spans[extra, rows, 1] = spans[column, 1] if column < fields else line
        rows += 1
    return rows, OK, line, 0


@jit
def split(
    data: Bytes, at: int, separator: int, label_from: int, spans: Spans
) -> tuple[int, int, int]:
    """Find the fields of one line, without quotes and padding, and store those that fit `spans`.

    Return their count, their count without trailing empty ones, and where the next line starts, or
    -1 for a bad quote. With whitespace separators, a non-numeric field from index `label_from` on
    is a label, and takes the rest of the line.
    """
    blanks = separator == BLANKS
    other_separator = _TAB if blanks else separator
    padding = _SPACE if separator == _TAB else _TAB
    fields = filled = 0
    while True:
        while data[at] == _SPACE or data[at] == padding:
            at += 1
        first = data[at]
        if fields == 0 or blanks:
            comment = first in (_HASH, _PERCENT) or (first == _SLASH and data[at + 1] == _SLASH)
            if comment or first == _END:
                break
        if first == _QUOTE:
            start = at = at + 1
            while data[at] != _QUOTE or data[at + 1] == _QUOTE:
                if data[at] == _END:
                    return fields, filled, -1
                at += 2 if data[at] == _QUOTE else 1
            stop, at = at, at + 1
            while not blanks and (data[at] == _SPACE or data[at] == padding):
                at += 1
            if data[at] != _END and data[at] != separator and data[at] != other_separator:
                return fields, filled, -1
        else:
            start = at
            label = blanks and fields >= label_from and not _PLUS <= first <= _NINE
            while data[at] != _END:
                if not label and (data[at] == separator or data[at] == other_separator):
                    break
                at += 1
            stop = at
        while start < stop and (data[stop - 1] == _SPACE or data[stop - 1] == _TAB):
            stop -= 1
        while start < stop and data[start] == _SPACE:
            start += 1
        if fields < len(spans):
            spans[fields, 0] = start
            spans[fields, 1] = stop
        fields += 1
        if start < stop:
            filled = fields
        if data[at] == _END:
            break
        at += 1
    while data[at] != _END:
        at += 1
    return fields, filled, at + 1


@jit
def _parse_id(data: Bytes, at: int, stop: int) -> tuple[np.uint64, int]:
    value = np.uint64(0)
    if data[at] == _PLUS:
        at += 1
    start = at
    while at < stop and _ZERO <= data[at] <= _NINE:
        digit = np.uint64(data[at] - _ZERO)
        if value >= _TENTH_OF_MAX and (value > _TENTH_OF_MAX or digit > _LAST_DIGIT_OF_MAX):
            return value, OUT_OF_RANGE
        value = value * _TEN + digit
        at += 1
    if at == start:
        return value, NOT_AN_ID
    return (value, OK) if at == stop else _finish_float(data, at, stop, value)


@jit
def _finish_float(data: Bytes, at: int, stop: int, value: np.uint64) -> tuple[np.uint64, int]:
    """Parse the rest of an id that is written as a float.

    Accept 12.0, 1.200e+01 and 1e+05, as pandas, NumPy and R write ids, but not 1.23e+11.
    """
    if data[at] == _POINT:
        at += 1
    start = at
    while at < stop and _ZERO <= data[at] <= _NINE:
        at += 1
    places = at - start
    exponent = 0
    if at < stop:
        if data[at] != _LOWER_E and data[at] != _UPPER_E:
            return value, NOT_AN_ID
        at += 2 if data[at + 1] == _PLUS else 1
        if not 1 <= stop - at <= 3:
            return value, NOT_AN_ID
        for i in range(at, stop):
            if not _ZERO <= data[i] <= _NINE:
                return value, NOT_AN_ID
            exponent = 10 * exponent + data[i] - _ZERO
    elif places == 3:  # 1.000 is a thousand in much of the world
        return value, INEXACT
    if 0 < places < exponent:
        return value, INEXACT
    for place in range(max(places, exponent)):
        digit = data[start + place] - _ZERO if place < places else 0
        if place >= exponent and digit != 0:
            return value, NOT_AN_ID
        if place < exponent and value < _EXACT_IN_A_DOUBLE:
            value = value * _TEN + np.uint64(digit)
    return value, OK if value < _EXACT_IN_A_DOUBLE else INEXACT
