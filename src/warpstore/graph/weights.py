"""The weights of a text file.

Only shortest paths need them, and a third column may hold anything. So a bad weight does not stop
the reading: the error is recorded, and raised only if the weights are used.
"""

import math
import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from warpstore.graph import decimals
from warpstore.graph.decimals import DECIMAL, EITHER, LONG, OTHER_MARK, PADDED, SHIFTS, WHOLE
from warpstore.graph.options import DECIMAL_MARKS, Options
from warpstore.graph.records import Edges
from warpstore.graph.rows import Batch, Layout
from warpstore.graph.text import TextFile, quoted

# NetworkX writes an edge's attributes as a dict.
_WEIGHT_IN_DICT = re.compile(r"""['"]weight['"]+: *(?:np\.\w+\()?([^,)}]*)""")
# Years, dates as YYYYMMDD, and Unix times from 1980 on, in seconds or finer units.
_TIMES = ((1900, 2100), (19_000_101, 21_001_231), (3e8, 5e18))
# Spreadsheets write these separators in every locale.
_SPREADSHEET_SEPARATORS = b";\t|"


class Weights:
    """The parser of the layout's weight column. It does nothing more once it has a `problem`."""

    def __init__(
        self,
        file: TextFile,
        layout: Layout,
        options: Options,
        *,
        problem: str = "",
        origin: str = "",
        may_be_times: bool = False,
    ) -> None:
        self._file = file
        self._column, self._separator = layout.weight_column, layout.separator
        self._mark = DECIMAL_MARKS.get(options.weights)
        self._required = len(options.columns) > 2
        self._problem = problem
        self._origin = origin
        self._may_be_times = may_be_times
        self._first_gap = ""
        self._first: tuple[int, str] | None = None  # a weight's line and text
        self._first_ambiguous: dict[str, tuple[int, str]] = {}  # for each mark
        self._spellings = 0
        self._lowest, self._highest = math.inf, -math.inf

    def parse(self, batch: Batch) -> NDArray[np.float64] | None:
        if self._column is None:
            return None
        spans = batch.weights
        values = np.zeros(len(spans))
        if self._problem or not len(spans):
            return values
        spellings = np.empty(len(spans), np.uint8)
        decimals.parse_short(np.frombuffer(batch.chunk.data, np.uint8), spans, values, spellings)
        gaps = spans[:, 0] == spans[:, 1]
        if gaps.any() and not self._first_gap:
            line, _ = _cell(batch, int(gaps.argmax()))
            self._first_gap = str(self._file.error(line, "this edge has no weight"))
        if self._first is None and not gaps.all():
            self._first = _cell(batch, int(gaps.argmin()))
        _parse_long(batch, np.flatnonzero(spellings & LONG), values)
        if self._mark:
            values[spellings & ((DECIMAL | EITHER) << SHIFTS[OTHER_MARK[self._mark]]) != 0] = np.nan
        else:
            self._note_spellings(batch, spellings)
        self._parse_rest(batch, values)
        self._lowest = min(self._lowest, values.min())
        self._highest = max(self._highest, values.max())
        return values

    def describe(self, edges: Edges) -> Edges:
        """Return `edges` with its weights, or the reason for having none. Call it last."""
        gap = self._first_gap if self._first or self._required else ""
        problem = self._problem or gap or self._mark_ambiguity() or self._time_ambiguity()
        if problem or self._column is None or self._first is None:
            return replace(edges, remarks=edges.remarks._replace(weights_problem=problem))
        remarks = edges.remarks._replace(weights=self._origin or f"column {self._column + 1}")
        return replace(edges, weight_dtype=np.dtype(np.float64), remarks=remarks)

    def _note_spellings(self, batch: Batch, spellings: NDArray[np.uint8]) -> None:
        self._spellings |= int(np.bitwise_or.reduce(spellings))
        for mark, shift in SHIFTS.items():
            if self._spellings >> shift & EITHER and mark not in self._first_ambiguous:
                row = int((spellings >> shift & EITHER).argmax())
                self._first_ambiguous[mark] = _cell(batch, row)

    def _parse_rest(self, batch: Batch, values: NDArray[np.float64]) -> None:
        """Parse the values that are NaN or negative one by one, stopping at an invalid weight."""
        rows = np.flatnonzero(~(values >= 0))
        for row, (start, stop) in zip(rows.tolist(), batch.weights[rows].tolist(), strict=True):
            text = batch.chunk.data[start:stop].decode()
            if text.startswith("{"):
                value = _weight_in_dict(text)
            elif self._mark:
                value = decimals.parse(text, self._mark)
            else:
                value, spelling = decimals.parse_either(text)
                self._spellings |= spelling
            values[row] = value
            if not value >= 0:
                fault = "negative" if value < 0 else "not a number"
                problem = f"the weight {quoted(text)} is {fault}"
                self._problem = str(self._file.error(batch.chunk.number_at(start), problem))
                return

    def _mark_ambiguity(self) -> str:
        """Return an error for 1.200 or 1,200, unless other weights or the separator resolve it."""
        usual = "," if self._separator == ord(";") else "."
        for mark, (line, text) in self._first_ambiguous.items():
            own, other = (self._spellings >> SHIFTS[each] for each in (mark, OTHER_MARK[mark]))
            # No decimal format writes both 1.200 and 900.
            uneven = own & PADDED and self._spellings & WHOLE
            suspect = mark != usual or (uneven and self._separator in _SPREADSHEET_SEPARATORS)
            if other & DECIMAL or (suspect and not own & DECIMAL):
                small, large = (decimals.parse(text, each) for each in (mark, OTHER_MARK[mark]))
                problem = (
                    f"the weight {quoted(text)} may be {small:g} or {large:g}: "
                    "give --weights decimal-point or --weights decimal-comma"
                )
                return str(self._file.ambiguity(line, problem))
        return ""

    def _time_ambiguity(self) -> str:
        """Return an error if an unnamed column may hold timestamps."""
        if self._may_be_times and self._first:
            for earliest, latest in _TIMES:
                if earliest <= self._lowest and self._highest <= latest:
                    problem = (
                        f"column 3 has no name, and {quoted(self._first[1])} and all below it may "
                        "be times: if they are weights, give --columns 1,2,3"
                    )
                    return str(self._file.ambiguity(self._first[0], problem))
        return ""


def _parse_long(batch: Batch, rows: NDArray[np.intp], values: NDArray[np.float64]) -> None:
    """Parse these rows with `float`. Leave them all unchanged if one is not a number."""
    data, (starts, stops) = batch.chunk.data, batch.weights[rows].T.tolist()
    with suppress(ValueError):
        values[rows] = [float(data[start:stop]) for start, stop in zip(starts, stops, strict=True)]


def _cell(batch: Batch, row: int) -> tuple[int, str]:
    """Return a weight's line number and text."""
    start, stop = batch.weights[row].tolist()
    return batch.chunk.number_at(start), batch.chunk.data[start:stop].decode()


def _weight_in_dict(text: str) -> float:
    if found := _WEIGHT_IN_DICT.search(text):
        return decimals.parse(found[1], ".")
    return 1.0 if text.endswith("}") else math.nan
