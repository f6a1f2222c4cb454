"""The preamble of an edge list: its comments, titles, header and a sample of its rows."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from warpstore.errors import FormatError
from warpstore.graph import names
from warpstore.graph.direction import mentions_direction
from warpstore.graph.options import Options
from warpstore.graph.rows import fields, is_comment
from warpstore.graph.scan import BLANKS
from warpstore.graph.text import Lines, TextFile, quoted

_MAX_TITLE_LINES = 10
_SAMPLE_ROWS = 32
_KEPT_COMMENTS = 1000
_PUNCTUATION = ",;|"
_TAB = ord("\t")
_STARTS_A_NUMBER = re.compile(r"[-+.]?\d")
_PROSE = re.compile("and|are|by|for|in|is|of|on|the|with|graph|network")


@dataclass(frozen=True)
class Header:
    line: Lines
    names: list[str]
    # True for a comment or title that names the endpoints but does not line up with the rows.
    loose: bool = False

    @cached_property
    def keys(self) -> list[str]:
        return list(map(names.key, self.names))


@dataclass(frozen=True)
class Preamble:
    comments: list[Lines]  # above the rows, and among those of the sample
    titles: list[Lines]
    header: Header | None
    separator: int
    rows: list[Lines]  # the sample

    @cached_property
    def cells(self) -> list[list[str]]:
        return [fields(row, self.separator) for row in self.rows]

    def column(self, number: int) -> list[str]:
        """Return the sample's cells in a column, without the empty ones."""
        return [row[number] for row in self.cells if number < len(row) and row[number]]

    def comments_above(self) -> list[Lines]:
        return [line for line in self.comments if line.number < self.rows[0].number]

    @cached_property
    def konect(self) -> tuple[str, str] | None:
        """KONECT's first line: the kind of graph, and the kind of weight."""
        pattern = r"%\s*(sym|asym|bip)(?:\s+(\w+)|$)"
        found = (re.match(pattern, line.text.rstrip(",;"), re.I) for line in self.comments_above())
        return next(((m[1].lower(), (m[2] or "").lower()) for m in found if m), None)

    @property
    def has_header_row(self) -> bool:
        return bool(self.header and not self.header.loose and not is_comment(self.header.line))

    @property
    def names_endpoints(self) -> bool:
        return bool(
            self.header and not self.header.loose and names.named_endpoints(self.header.keys)
        )

    @property
    def is_whole_file(self) -> bool:
        return len(self.rows) < _SAMPLE_ROWS


def next_content(file: TextFile, comments: list[Lines]) -> Lines | None:
    """Return the next line that is not empty or a comment, adding comments to `comments`."""
    for line in file.lines():
        if is_comment(line):
            comments.append(line)
            # Only the start and end of a long run of comments describe the file.
            middle = -_KEPT_COMMENTS // 2
            if len(comments) > _KEPT_COMMENTS and not mentions_direction(comments[middle]):
                del comments[middle]
        elif line.text.strip(_PUNCTUATION + ' \t"'):
            return line
    return None


def read_preamble(file: TextFile, comments: list[Lines], first: Lines) -> list[Lines]:
    """Read enough lines from `first` on for any titles, a header and a sample."""
    lines = [first]
    while len(lines) < _MAX_TITLE_LINES + 2 + _SAMPLE_ROWS:
        if (line := next_content(file, comments)) is None:
            break
        lines.append(line)
    return lines


def parse_preamble(
    file: TextFile, comments: list[Lines], lines: list[Lines], options: Options
) -> Preamble:
    """Classify the first lines of a file as titles, a header and rows."""
    start = _below_clear_header(lines, options) or _first_row(file, lines, options)
    above, rows = lines[:start], lines[start:]
    if not rows:
        raise FormatError(f"{file.path} holds no edges")
    separator = _row_separator(rows[0])
    if above:
        separator = _shared_separator(above[-1], rows[0])
        last = Header(above[-1], fields(above[-1], separator))
        if _is_header(last, rows[0], separator, options):
            return Preamble(comments, above[:-1], last, separator, rows)
    if options.header:
        rows = rows[1:]
        if not rows:
            raise FormatError(f"{file.path} holds no edges")
        separator = _row_separator(rows[0])
    described = [*(line for line in comments if line.number < rows[0].number), *above]
    header = _header_in_prose(file, described, rows[0], separator, options)
    return Preamble(comments, above, header, separator, rows)


def find_names(wanted: list[str], header: list[str]) -> list[list[int]]:
    """Return the columns that match each name exactly, or else after normalisation."""
    keys = list(map(names.key, header))
    return [
        [column for column, each in enumerate(header) if each == name]
        or [column for column, each in enumerate(keys) if each and each == names.key(name)]
        for name in wanted
    ]


def _is_header(header: Header, row: Lines, separator: int, options: Options) -> bool:
    """Return whether a line is a header and not a title, which spaces also split into fields."""
    if len(header.names) < 2:
        return False
    if separator != BLANKS:  # A spreadsheet pads a title with empty cells.
        return any(header.names[1:]) or not names.may_be_source(header.keys[0])
    is_clear = options.names or names.named_endpoints(header.keys)
    if not is_clear and any(map(_PROSE.fullmatch, header.keys)):
        return False
    return len(fields(row, BLANKS, label_from=len(header.names) - 1)) >= len(header.names)


def _below_clear_header(lines: list[Lines], options: Options) -> int:
    """Return the index of the first row below a header that names the endpoints, or else 0."""
    for start, (line, row) in enumerate(pairwise(lines[: _MAX_TITLE_LINES + 2]), 1):
        separator = _shared_separator(line, row)
        found = fields(line, separator)
        if options.names and all(find_names(options.names, found)):
            return start
        if _is_numbered_header(found) and not options.header:
            return start
        if _numbers_in(fields(line, _row_separator(line)), options) == 2:
            break
        lines_up = separator != BLANKS or len(fields(row, BLANKS)) == len(found)
        if lines_up and not options.names and names.named_endpoints(list(map(names.key, found))):
            return start
    return 0


def _is_numbered_header(found: list[str]) -> bool:
    """Return whether this is the header that pandas writes for an index and unnamed columns."""
    return len(found) > 2 and found == ["", *map(str, range(len(found) - 1))]


def _first_row(file: TextFile, lines: list[Lines], options: Options) -> int:
    """Find the first line that is even partly numeric, so that a bad row is not skipped."""
    top = lines[: _MAX_TITLE_LINES + 2]
    start = next((at for at in range(len(top)) if _is_row(top, at, options)), None)
    if start is None:
        return 1  # These are not titles. The second line will be rejected as a bad row.
    if start > 1:
        separator = _shared_separator(top[start - 1], top[start])
        # Skip titles only if they cannot be edges between named vertices.
        if any(sum(map(bool, fields(title, separator))) > 1 for title in top[: start - 1]):
            if options.names:
                return start  # The error will list the header's names.
            problem = f"expected an edge, or a comment after #, found {quoted(top[start - 1].text)}"
            raise file.error(top[start - 1].number, problem)
    return start


def _is_row(lines: list[Lines], at: int, options: Options) -> bool:
    separator = _header_separator(lines[at - 1]) if at else BLANKS
    if separator != BLANKS and any(map(str.isdecimal, fields(lines[at], separator))):
        return True
    line = lines[at]
    separator = _row_separator(line)
    if at + 1 < len(lines) and not _STARTS_A_NUMBER.match(line.text):  # perhaps "Unnamed: 0,u,v"
        below = _row_separator(lines[at + 1])
        separator = below if below == _header_separator(line) else separator
    found = fields(line, separator)
    return not found or _numbers_in(found, options) > 0


def _numbers_in(found: list[str], options: Options) -> int:
    """Count how many of the two would-be endpoint fields start like a number."""
    ends = [found[column] for column in options.positions[:2] or (0, 1) if column < len(found)]
    return sum(_STARTS_A_NUMBER.match(field) is not None for field in ends)


def _header_in_prose(
    file: TextFile, lines: list[Lines], row: Lines, separator: int, options: Options
) -> Header | None:
    """Find the last comment or title that lists the columns, as np.savetxt and SNAP write one."""
    if options.positions:
        return None
    width = len(fields(row, separator))
    for line in reversed(lines):
        spellings = _word_lists(line)
        fitting = next((words for words in spellings if len(words) == width), None)
        header = Header(line, fitting or spellings[-1], loose=fitting is None)
        if len(header.names) < 2 or any(map(str.isdecimal, header.keys)):
            continue
        if options.names:
            if fitting and any(find_names(options.names, fitting)):
                return header
            continue
        if _lists_columns(file, header):
            return header
    return None


def _lists_columns(file: TextFile, header: Header) -> bool:
    """Return whether a line lists names. A sentence may also contain "from" and "to"."""
    keys, ends = header.keys, names.named_endpoints(header.keys)
    if ends in ((0, 1), (1, 0)):
        return True
    if any(map(_PROSE.fullmatch, keys)):
        return False
    if header.loose:
        unclear = ends is not None and names.numbers_rows(keys[0])
    elif ends and (_header_separator(header.line) != BLANKS or not names.may_be_source(keys[0])):
        return True
    else:
        unclear = len(keys) > 2 and (ends is not None or not names.may_be_source(keys[0]))
    if unclear:
        problem = (
            f"{quoted(header.line.text)} may name the columns, and put the endpoints elsewhere"
        )
        advice = "give their positions, as --columns 1,2 or --columns 2,3"
        raise file.ambiguity(header.line.number, f"{problem}: {advice}")
    return not header.loose and names.only_possible_endpoints(keys) == (0, 1)


def _word_lists(line: Lines) -> list[list[str]]:
    """Return the possible splits of a comment or a title into column names."""
    text = re.sub(rb"^\s*(#+|%+|//+) *(\w+: )?", b"", line.data)
    bare = Lines(line.number, text)
    found = fields(bare, _header_separator(bare))
    words = [word for word in found if names.key(word)]
    joined = Lines(line.number, re.sub(rb"(?i) (node|vertex|id)\b", rb"_\1", text))
    phrases = [word for word in fields(joined, _header_separator(bare)) if names.key(word)]
    return [words, phrases] if _header_separator(bare) == BLANKS else [words, found, words]


def _shared_separator(header: Lines, row: Lines) -> int:
    separator = _header_separator(header)
    fits = separator != BLANKS and len(fields(row, separator)) > 1
    return separator if fits else _row_separator(row)


def _header_separator(line: Lines) -> int:
    text = _unquoted(line)
    mark = max("\t" + _PUNCTUATION, key=text.count)
    return ord(mark) if mark in text else BLANKS


def _row_separator(line: Lines) -> int:
    text = _unquoted(line)
    if match := re.match(rf"\s*+[^\s{_PUNCTUATION}]*+\s*+([{_PUNCTUATION}])", text):
        return ord(match[1])
    # Split strictly on tabs only if they may delimit labels or empty cells.
    return _TAB if re.match(r" *\S+ *\t *\S+ *\t", text) else BLANKS


def _unquoted(line: Lines) -> str:
    return re.sub(r'"[^"]*"', "0", line.data.decode().rstrip())
