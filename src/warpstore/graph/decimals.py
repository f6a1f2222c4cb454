"""Parsing of numbers with a decimal point or comma, and an optional thousands separator."""

import math
import re

import numpy as np
from numpy.typing import NDArray

from warpstore.graph.scan import Bytes, Spans
from warpstore.native.decorators import jit

# Flags for how a number is written. The flags for a comma are those for a point, shifted by SHIFTS.
WHOLE = 1  # no point or comma
DECIMAL = 2  # the mark can only be a decimal mark: 0.5
EITHER = 4  # the mark may be a thousands separator: 1.234
PADDED = 8  # EITHER, and as a decimal it would have a trailing zero: 1.200
LONG = 128  # not parsed yet, but has only characters that `float` accepts: 1.5e-07
SHIFTS = {".": 0, ",": 3}
OTHER_MARK = {".": ",", ",": "."}

_COMMA_SHIFT = SHIFTS[","]
_POINT, _COMMA, _ZERO, _NINE, _PLUS, _MINUS, _LOWER_E = b".,09+-e"
_EXACT_DIGITS = 15
_PLAIN = re.compile(r"[-+]?((\d++\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)", re.I | re.A)
# Spaces of any width and apostrophes never mark decimals.
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d?\d?([{other}\s'\u2019])\d{{3}}(\1\d{{3}})*([{mark}]\d*)?")
    for mark, other in OTHER_MARK.items()
}


def parse(text: str, mark: str) -> float:
    """Parse a number whose decimal mark is `mark`. Return NaN if it is not a number."""
    if OTHER_MARK[mark] in text or not _PLAIN.fullmatch(plain := text.replace(mark, ".")):
        grouped = _GROUPED[mark].fullmatch(text)
        return float(text.replace(grouped[1], "").replace(mark, ".")) if grouped else math.nan
    return float(plain)


def parse_either(text: str) -> tuple[float, int]:
    """Parse a number that `parse_short` skipped, and return its value and its flags."""
    for mark, shift in SHIFTS.items():
        if not math.isnan(value := parse(text, mark)):
            return value, DECIMAL << shift if "." in text or "," in text else 0
    return math.nan, 0


@jit
def parse_short(
    data: Bytes, spans: Spans, values: NDArray[np.float64], spellings: NDArray[np.uint8]
) -> None:
    """Parse short decimals with either mark, for which one division is correctly rounded.

    An empty field gives 0, and any other text NaN. `spellings` receives the flags.
    """
    for row in range(len(spans)):
        start, stop = spans[row, 0], spans[row, 1]
        whole, scale, digits, marks, shift, others = 0.0, 1.0, 0, 0, 0, 0
        for at in range(start, stop):
            if _ZERO <= data[at] <= _NINE:
                whole = 10 * whole + (data[at] - _ZERO)
                scale *= 10 if marks else 1
                digits += 1
            elif data[at] == _POINT or data[at] == _COMMA:
                marks += 1
                shift |= _COMMA_SHIFT if data[at] == _COMMA else 0
            elif data[at] != _PLUS and data[at] != _MINUS and data[at] | 0x20 != _LOWER_E:
                others += 1
        short = 1 <= digits <= _EXACT_DIGITS and marks <= 1 and digits + marks == stop - start
        values[row] = whole / scale if short or start == stop else np.nan
        if not short:
            long = digits and not others and not shift and marks <= 1
            spellings[row] = LONG | (DECIMAL if marks else 0) if long else 0
        elif not marks:
            spellings[row] = WHOLE
        elif scale == 1000 and 4 <= digits <= 6 and data[start] != _ZERO:
            spellings[row] = (EITHER | (PADDED if data[stop - 1] == _ZERO else 0)) << shift
        else:
            spellings[row] = DECIMAL << shift
