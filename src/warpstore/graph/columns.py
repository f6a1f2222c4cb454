"""Works out an edge list's separator and columns from its first lines."""

import re
from dataclasses import replace
from itertools import chain

from warpstore.errors import FormatError
from warpstore.graph.rows import Layout, fields, is_comment
from warpstore.graph.scan import BLANKS
from warpstore.graph.text import Lines, TextFile, quoted

_MAX_TITLE_LINES = 10
_PUNCTUATION = ",;|"
_TAB = ord("\t")

# Column names are matched in lower case, with only their letters and digits. A bare
# "start" or "end" is more often a time than a vertex.
_NOUN = "(node|vertex)?(id|idx|index)?"
_SOURCE = re.compile(f"{_NOUN}(source|src|from|origin){_NOUN}|start(node|id|nodeid)")
_TARGET = re.compile(f"{_NOUN}(target|tgt|dst|dest|destination|to){_NOUN}|end(node|id|nodeid)")
_ATTRIBUTE = re.compile(
    r"|unnamed\d+|index|row|edge(id)?|weight|value|cost|length|distance|count|rating"
    r"|label|type|time(stamp)?|date|year"
)
_NO_WEIGHT = r"|unnamed\d+|index|row|edge|(edge)?id|key|name|label|type|time(stamp)?|date|year"
# The first of these to match any column decides.
_WEIGHTS = (
    re.compile("(edge)?weights?"),
    re.compile("w|wt|value|cost|length|dist(ance)?"),
    re.compile(f"(?!({_NO_WEIGHT})$).*"),
)


def find_layout(file: TextFile, first: Lines) -> tuple[Layout, Lines]:
    """Reads on from `first` to the first edge, and returns the layout and that line."""
    above: list[Lines] = []
    for line in chain([first], file.lines()):
        if is_comment(line) or not line.text.strip(_PUNCTUATION + ' \t"'):
            continue
        if _is_row(line, above):
            return _layout(file, above, line), line
        above.append(line)
        if len(above) > _MAX_TITLE_LINES + 1:
            break
    if len(above) > 1:
        # These are no titles. As a row, the second will be refused for what it holds.
        return _layout(file, above[:1], above[1]), above[1]
    raise FormatError(f"{file.path} holds no edges")


def _is_row(line: Lines, above: list[Lines]) -> bool:
    """A line that is even partly numbers is a row, so that a bad one is reported, not skipped."""
    if above:
        separator = _separator(above[-1], is_header=True)
        if _named_ends(_names(above[-1], separator)):
            return True
        if separator != BLANKS and any(map(str.isdecimal, fields(line, separator))):
            return True
    found = fields(line, _separator(line, is_header=False))
    return not found or any(re.match(r"[-+.]?\d", field) for field in found[:2])


def _layout(file: TextFile, above: list[Lines], row: Lines) -> Layout:
    separator = _separator(row, is_header=False)
    if not above:
        return _layout_like(row, separator, (0, 1))
    header = above[-1]
    headers_separator = _separator(header, is_header=True)
    if headers_separator != BLANKS and len(fields(row, headers_separator)) > 1:
        separator = headers_separator
    names = _names(header, separator)
    # Titles are skipped only if they cannot be edges between vertices with names.
    if not _named_ends(names) and any(sum(map(bool, fields(t, separator))) > 1 for t in above[:-1]):
        problem = f"expected an edge, or a comment after #, found {quoted(header.text)}"
        raise file.error(header.number, problem)
    if len(names) < 2:  # a title
        return _layout_like(row, separator, (0, 1))
    if separator == BLANKS:
        width = len(fields(row, BLANKS, label_from=len(names) - 1))
        if width < len(names):  # a title, or names with spaces in them
            return _layout_like(row, separator, (1, 0) if _named_ends(names) == (1, 0) else (0, 1))
        if width == len(names):
            layout = _layout_like(row, separator, _ends(file, header, names))
            return replace(layout, weight_columns=_weight_columns(names, layout.columns))
    # Short rows are safe here, since the header says which columns matter.
    columns = _ends(file, header, names)
    widths = max(columns) + 1, len(names)
    return Layout(separator, columns, widths, weight_columns=_weight_columns(names, columns))


def _layout_like(row: Lines, separator: int, columns: tuple[int, int]) -> Layout:
    """Every row must be as wide as this one, or an adjacency list would pass for an edge list."""
    needed = max(columns) + 1
    found = fields(row, separator, label_from=needed)
    filled = max((number for number, field in enumerate(found, 1) if field), default=0)
    widths = max(filled, needed), max(len(found), needed)
    return Layout(separator, columns, widths, weight_columns=(2,) if len(found) > 2 else ())


def _separator(line: Lines, *, is_header: bool) -> int:
    text = re.sub(r'"[^"]*"', "0", line.data.decode(errors="replace").rstrip())
    if is_header:
        mark = max("\t" + _PUNCTUATION, key=text.count)
        return ord(mark) if mark in text else BLANKS
    if match := re.match(rf"\s*+[^\s{_PUNCTUATION}]*+\s*+([{_PUNCTUATION}])", text):
        return ord(match[1])
    # Tabs are taken strictly only where they may hold labels and empty cells apart.
    return _TAB if re.match(r" *\S+ *\t *\S+ *\t", text) else BLANKS


def _names(header: Lines, separator: int) -> list[str]:
    return [re.sub(r"[\W_]", "", name.lower()) for name in fields(header, separator)]


def _matching(pattern: re.Pattern[str], names: list[str]) -> list[int]:
    return [column for column, name in enumerate(names) if pattern.fullmatch(name)]


def _named_ends(names: list[str]) -> tuple[int, int] | None:
    sources, targets = _matching(_SOURCE, names), _matching(_TARGET, names)
    return (sources[0], targets[0]) if len(sources) == len(targets) == 1 else None


def _weight_columns(names: list[str], ends: tuple[int, int]) -> tuple[int, ...]:
    for pattern in _WEIGHTS:
        if columns := tuple(c for c in _matching(pattern, names) if c not in ends):
            return columns
    return ()


def _ends(file: TextFile, header: Lines, names: list[str]) -> tuple[int, int]:
    """The columns named as source and target, or else the first two that may hold vertices."""
    if named := _named_ends(names):
        return named
    attributes = set(_matching(_ATTRIBUTE, names) if len(names) > 2 else [])
    candidates = [column for column in range(len(names)) if column not in attributes]
    if len(candidates) >= 2:
        source, target = candidates[:2]
        may_number_the_edges = names[source] == "id" and len(candidates) > 2
        sources, targets = _matching(_SOURCE, names), _matching(_TARGET, names)
        agrees = sources[:1] in ([], [source]) and targets[:1] in ([], [target])
        if agrees and not may_number_the_edges:
            return source, target
    raise file.error(
        header.number, "cannot tell which columns hold the edge: name them source and target"
    )
