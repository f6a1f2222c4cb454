"""Detection of whether an edge list is directed, from comments or a column such as Gephi's Type."""

import re

import numpy as np
from numpy.typing import NDArray

from warpstore.graph.rows import Batch, is_comment
from warpstore.graph.scan import Bytes, Spans
from warpstore.graph.text import Lines, TextFile, quoted
from warpstore.native.decorators import jit

_KEYWORDS = (b"direct", b"sym")
_COMMENT = re.compile(rb"(?:^|[ \t])(?:#|%|//).*", re.MULTILINE)
# Standard banners. SNAP's "Directed graph" may go on to call its edges undirected, in which case
# the file lists both directions.
_BANNER = re.compile(
    r"%\s*(?P<konect>a?sym|bip)(\s|[,;]*$)|#\s*(?P<snap>(un)?directed) graph(:| \(each unordered)"
)
_SETTING = re.compile(r"""(?:\b|is_?)(un)?directed["']?\s*[:=?]\s*["']?(\w+)""")
_TRUE, _FALSE = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")
_FILLER = re.compile(
    r"\b(this|the|it|an?|is|are|all|and|graph|network|edges?|links?|list|edgelist|file|data|type"
    r"|kind|simple|connected|(un)?weighted)\b|\W"
)
_QUALIFIER = re.compile(r"\b(not?|non|from|was|were|if|or|input|version|origin\w*|conver\w*)\b")
_MAY_BE_UNDIRECTED = re.compile(r"(un|non|not|bi)[- ]?direct|\bsymmetric|both directions")
_ADVICE = "give --directed or --undirected"

# For each kind of column: the words for a directed edge, and those for an undirected one.
_TYPE_WORDS = ("directed",), ("undirected", "mutual")
_FLAG_WORDS = {
    "directed": (_TRUE, _FALSE),
    "isdirected": (_TRUE, _FALSE),
    "undirected": (_FALSE, _TRUE),
    # A two-way street may or may not have a row for each direction.
    "oneway": (_TRUE, ()),
}
_PACKED_BYTES = 8


def mentions_direction(line: Lines) -> bool:
    lowered = line.data.lower()
    return any(word in lowered for word in _KEYWORDS)


def is_column(keys: list[str], column: int, sample: list[str]) -> bool:
    """Return whether a column gives each edge's direction. `keys` is empty without a header."""
    key = keys[column] if column < len(keys) else ""
    if key == "oneway" and {"osmid", "key"} & set(keys):  # OSMnx has a row for each direction
        return False
    if key in _FLAG_WORDS or any(cell.lower() in ("directed", "undirected") for cell in sample):
        return True
    return key == "type" and all(cell.lower() == "mutual" for cell in sample)


class Evidence:
    """What a file's comments and rows say about its direction."""

    def __init__(self, file: TextFile, column_key: str | None) -> None:
        self._file = file
        self._banner: bool | None = None  # whether the banner says undirected
        self._statements: dict[bool, Lines] = {}  # the first comment for each answer
        self._hint: Lines | None = None  # an ambiguous comment that may mean undirected
        self._rows: dict[bool | None, int] = {}  # the first line of each kind; None is unknown
        self._is_flag = column_key in _FLAG_WORDS
        self._words = None
        if column_key is not None:
            flags = _FLAG_WORDS.get(column_key, ((), ()))
            self._words = [_packed(a + b) for a, b in zip(_TYPE_WORDS, flags, strict=True)]

    def read_comment(self, line: Lines) -> None:
        text = line.text.lower()
        if banner := _BANNER.match(text):
            undirected = (banner["konect"] or banner["snap"]) not in ("asym", "directed")
            self._statements.setdefault(undirected, line)
            self._banner = undirected if self._banner is None else self._banner
        elif stated := _stated(text):
            for undirected in stated:
                if self._banner is None or len(re.findall(r"\w+", text)) <= 2:
                    self._statements.setdefault(undirected, line)
        elif _MAY_BE_UNDIRECTED.search(text):
            self._hint = self._hint or line

    def read_batch(self, batch: Batch) -> NDArray[np.bool_] | None:
        """Read a batch's comments. Return its mask of undirected edges, if a column gives one."""
        chunk = batch.chunk
        if any(mark in chunk.data for mark in (b"#", b"%", b"/")) and mentions_direction(chunk):
            self._read_comments_among_rows(chunk)
        if self._words is None:
            return None
        words = np.empty(len(batch.ids), np.uint64)
        _pack(np.frombuffer(chunk.data, np.uint8), batch.directions, words)
        directed, undirected = (np.isin(words, known) for known in self._words)
        for kind, rows in ((False, directed), (True, undirected), (None, ~(directed | undirected))):
            if kind not in self._rows and rows.any():
                self._rows[kind] = chunk.number_at(batch.directions[rows.argmax(), 0])
        return undirected

    @property
    def is_mixed(self) -> bool:
        return True in self._rows and False in self._rows

    def is_undirected(self) -> bool:
        """Return whether every edge is undirected. Raise FormatError if that is ambiguous."""
        file, rows, statements = self._file, self._rows, self._statements
        if None in rows and (self._is_flag or True in rows):
            problem = "cannot tell from this row's column whether its edge goes one way or both"
            raise file.ambiguity(rows[None], f"{problem}: {_ADVICE}")
        for undirected, line in statements.items():
            other = statements.get(not undirected)
            if (against := other.number if other else rows.get(not undirected)) is not None:
                kind = "directed" if undirected else "undirected"
                problem = f"{quoted(line.text)} disagrees with line {against}, which says {kind}"
                raise file.ambiguity(line.number, f"{problem}: {_ADVICE}")
        if self._hint and not statements and not {True, False} & set(rows):
            problem = f"{quoted(self._hint.text)} may mean that the graph is undirected"
            raise file.ambiguity(self._hint.number, f"{problem}: {_ADVICE}")
        return (True in statements or True in rows) and not self.is_mixed

    def _read_comments_among_rows(self, chunk: Lines) -> None:
        number, counted = chunk.number, 0
        for comment in _COMMENT.finditer(chunk.data):
            start = chunk.data.rfind(b"\n", 0, comment.start()) + 1
            number, counted = number + chunk.data.count(b"\n", counted, start), start
            line = Lines(number, chunk.data[start : comment.end()] + b"\n")
            if is_comment(line):
                self.read_comment(line)
            elif b"undirected" in comment[0].lower():  # it may apply to this edge alone
                self._hint = self._hint or line


def _stated(text: str) -> set[bool]:
    """Return what a comment clearly states: True for undirected, and False for directed."""
    if setting := _SETTING.search(text):
        if setting[2] in _TRUE + _FALSE:
            return {(setting[2] in _TRUE) == bool(setting[1])}
        if not setting[2].isdecimal() and len(re.findall(r"\w+", text)) == 2:
            return set()
    if _QUALIFIER.search(text):
        return set()
    clauses = {_FILLER.sub("", clause) for clause in re.split(r"[,;:.=()\[\]]|\s-+\s", text)}
    found = {word == "undirected" for word in ("directed", "undirected") if word in clauses}
    return found or ({True} if re.match(r"\W*undirected (graph|network)\b", text) else set())


def _packed(words: tuple[str, ...]) -> NDArray[np.uint64]:
    return np.array([int.from_bytes(word.encode()[:_PACKED_BYTES]) for word in words], np.uint64)


@jit
def _pack(data: Bytes, spans: Spans, words: NDArray[np.uint64]) -> None:
    """Pack the first bytes of each field, in lower case, into one integer."""
    for row in range(len(spans)):
        word = np.uint64(0)
        for at in range(spans[row, 0], min(spans[row, 1], spans[row, 0] + _PACKED_BYTES)):
            word = word << np.uint64(8) | np.uint64(data[at] | 0x20)
        words[row] = word
