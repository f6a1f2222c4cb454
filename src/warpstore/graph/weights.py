"""The weights of a text file.

Only shortest paths need them, and a third column may hold anything. So a bad weight does not stop
the reading: it is remembered, and raised if the weights are ever asked for.
"""

import math
import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from warpstore.graph.records import Edges
from warpstore.graph.scan import Bytes, Spans
from warpstore.graph.text import Lines, TextFile, quoted
from warpstore.native import jit

_NUMBER = re.compile(rb"[-+]?((\d++\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)", re.I)
# NetworkX writes an edge's attributes as a dict.
_WEIGHT_IN_DICT = re.compile(rb"""['"]weight['"]+: *(?:np\.\w+\()?([^,)}]*)""")
_POINT, _ZERO, _NINE = b".09"
_EXACT_DIGITS = 15


class Weights:
    """Reads the weights in `column`, if there is one and no `problem` with it is known."""

    def __init__(self, file: TextFile, column: int | None = None, problem: str = "") -> None:
        self.column = column
        self._file = file
        self._problem = problem
        self._first_gap = ""
        self._any_given = False

    def parse(self, run: Lines, spans: Spans, separator: int) -> NDArray[np.float64] | None:
        if self.column is None:
            return None
        values = np.zeros(len(spans))
        if self._problem:
            return values
        _parse_plain(np.frombuffer(run.data, np.uint8), spans, values)
        gaps = np.flatnonzero(spans[:, 0] == spans[:, 1])
        if len(gaps) and not self._first_gap:
            self._first_gap = self._at(run, spans[gaps[0], 0], "this edge has no weight")
        self._any_given |= len(gaps) < len(spans)
        others = np.flatnonzero(np.isnan(values))
        for row, (start, stop) in zip(others.tolist(), spans[others].tolist(), strict=True):
            values[row] = value = _parse_any(run.data[start:stop], separator)
            if not value >= 0:
                text = quoted(run.data[start:stop].decode(errors="replace"))
                fault = "negative" if value < 0 else "not a number"
                self._problem = self._at(run, start, f"the weight {text} is {fault}")
                break
        return values

    def describe(self, edges: Edges) -> Edges:
        """Once every row is read: `edges` with its weights, or with why it has none."""
        problem = self._problem or (self._first_gap if self._any_given else "")
        if problem or self.column is None or not self._any_given:
            return replace(edges, remarks=edges.remarks._replace(weights_problem=problem))
        remarks = edges.remarks._replace(weights=f"column {self.column + 1}")
        return replace(edges, weight_dtype=np.dtype(np.float64), remarks=remarks)

    def _at(self, run: Lines, position: int, problem: str) -> str:
        return str(self._file.error(run.number + run.data.count(b"\n", 0, position), problem))


def _parse_any(text: bytes, separator: int) -> float:
    """NaN if it is no number."""
    if text.startswith(b"{"):
        found = _WEIGHT_IN_DICT.search(text)
        if not found:
            return 1.0 if text.endswith(b"}") else math.nan
        text = found[1]
    elif separator == ord(";"):  # which is used where the comma is the decimal mark
        text = text.replace(b",", b".")
    return float(text) if _NUMBER.fullmatch(text) else math.nan


@jit
def _parse_plain(data: Bytes, spans: Spans, values: NDArray[np.float64]) -> None:
    """Takes short decimals, where one division rounds correctly. Leaves NaN for any other text."""
    for row in range(len(spans)):
        start, stop = spans[row, 0], spans[row, 1]
        whole, scale, digits, points = 0.0, 1.0, 0, 0
        for at in range(start, stop):
            if _ZERO <= data[at] <= _NINE:
                whole = 10 * whole + (data[at] - _ZERO)
                scale *= 10 if points else 1
                digits += 1
            elif data[at] == _POINT:
                points += 1
        plain = 1 <= digits <= _EXACT_DIGITS and points <= 1 and digits + points == stop - start
        values[row] = whole / scale if plain or start == stop else np.nan
