"""Rejection of files that parse as an edge list with no header, but may be another format."""

import re
from itertools import pairwise

from warpstore.errors import FormatError
from warpstore.graph.preamble import Preamble
from warpstore.graph.rows import Batch, Layout, fields
from warpstore.graph.text import Lines, TextFile, quoted

_RESAVE = "which is not read: save it with one edge in each row, or as Matrix Market"
_OTHER_FORMATS = {
    r"version https://git-lfs": "a Git LFS pointer: fetch the file itself with `git lfs pull`",
    r"(?i)\*(network|vertices|arcs|edges)": f"in Pajek's format, {_RESAVE}",
    r"p\s+[a-z]+\s+\d+\s+\d+$": f"in the DIMACS format, {_RESAVE}",
    r"(Weighted)?AdjacencyGraph$": f"in Ligra's adjacency format, {_RESAVE}",
    r"<(\?xml|graphml|gexf)": f"XML, such as GraphML or GEXF, {_RESAVE}",
    r"graph\s*\[$": f"GML, {_RESAVE}",
    r"(strict\s+)?(di)?graph\b.*\{$": f"in the DOT language, {_RESAVE}",
}
_LIST_COMMENTS = {
    r"# GMT \w{3} \w{3} ": "is how NetworkX starts adjacency lists",
    r"(?i)\W+(adj(acency)?[ _-]?(list|matrix)|metis|chaco)": "names another format",
}
# With no more rows than this, a pattern among them may well be chance.
_FEW_ROWS = 8
_WIDEST_TABLE = 64  # exceeds the rows in a sample

Table = list[list[float]]


def reject_other_formats(file: TextFile, lines: list[Lines]) -> None:
    for line in lines:
        if line.text[:1].isdigit():
            return
        for pattern, kind in _OTHER_FORMATS.items():
            if re.match(pattern, line.text):
                raise file.error(line.number, f"the file is {kind}")


def check_rows(file: TextFile, top: Preamble) -> None:
    """Reject a sample whose rows may not be edges, or whose endpoints may not come first."""
    above = top.comments_above()
    for line in above:
        for pattern, meaning in _LIST_COMMENTS.items():
            if re.match(pattern, line.text):
                raise _ambiguous(file, top, line, f"{quoted(line.text)} {meaning}")
    if above and re.fullmatch(r"# \d+", above[-1].text):
        reason = f"{quoted(above[-1].text)} is how an LGL file starts a vertex's neighbours"
        raise _ambiguous(file, top, above[-1], reason)
    width, table = _width(top), _table(top)
    if width < 3 or any(len(row) < 3 for row in table):
        return
    whole = all(row[2].is_integer() and row[2] >= 0 for row in table)
    if _is_matrix(table, width):
        reason = f"these {width} rows of {width} numbers may be an adjacency matrix"
    elif whole and len(table) == 2 and (width > 3 or _is_edge_index(table)):
        reason = "these two rows may be all the sources and all the targets"
    elif whole and width > 3:
        reason = f"the rows have {width:,} columns and no header, and any may hold the endpoints"
    elif whole and _first_counts_rows(table):
        reason = "the first column counts up, so it may number the edges or adjacency lists"
    elif whole and top.is_whole_file and _is_adjacency_list(table):
        reason = "each row may be a vertex and its two neighbours"
    else:
        return
    raise _ambiguous(file, top, top.rows[0], reason)


def check_first_row(file: TextFile, top: Preamble) -> None:
    """Reject a first row that may be the header 0,1,2, which pandas writes for unnamed columns."""
    first, table = top.cells[0], _table(top)
    if len(first) < 2 or first != list(map(str, range(len(first)))):
        return
    if top.comments_above() or top.header or len(table) < 2:
        return
    ends = [row[:2] for row in table[1:]]
    # A list that starts with the edge 0 -> 1 is probably sorted, so the next edges have small ids.
    nearby = [any(end <= 2 for end in pair) for pair in ends]
    if b" " not in top.rows[0].data:
        is_edge = len(first) == 2 and nearby[0] and [0, 1] not in ends
    else:  # pandas seldom separates with spaces, so require more evidence
        only_whole_weight = len(ends) > 1 and {"." in cell for cell in top.column(2)[1:]} == {True}
        is_edge = any(nearby) and ends[0] != [0, 1] and not only_whole_weight
        is_edge |= len(first) == len(table) == 2
    if is_edge:
        return
    problem = f"{quoted(top.rows[0].text)} may be an edge, or the header that pandas writes"
    raise file.ambiguity(top.rows[0].number, f"{problem}: {_header_or_edge(top)}")


def check_count_line(file: TextFile, top: Preamble, rows: int, highest: int) -> None:
    """Reject a first row that may count the `rows` below it, whose largest id is `highest`."""
    first = top.cells[0]
    if not rows or len(first) > 3 or not all(re.fullmatch("[0-9]{1,20}", n) for n in first):
        return
    n, m, *third = map(int, first)
    # Some files list an undirected edge in both directions, and some are truncated.
    counts_edges = m == rows or (rows > _FEW_ROWS and n - highest <= 1 and m >= 2 * n)
    is_size_line = n == m and third == [rows]
    is_metis = n == rows and bool(third) and third[0] in (0, 1, 10, 11) and 2 * m in (2 * n, 3 * n)
    is_reversed = rows > _FEW_ROWS and n == rows and m >= highest
    if (n >= highest and (counts_edges or is_size_line or is_metis)) or is_reversed:
        problem = f"{quoted(top.rows[0].text)} may be an edge, or count the vertices and the edges"
        metis = f". It may also start METIS adjacency lists, {_RESAVE}" if n == rows else ""
        raise file.ambiguity(top.rows[0].number, f"{problem}: {_header_or_edge(top)}{metis}")


def check_total_row(file: TextFile, layout: Layout, last: Batch, total: int) -> None:
    """Reject a spreadsheet's row of totals. `total` is the sum of every id, modulo 2**64."""
    if 0 in layout.columns or not total or 2 * int(last.ids[-1].sum()) != total:
        return
    text = last.chunk.data.rstrip(b'\n \t,;|"')
    start = text.rfind(b"\n") + 1
    if re.match(rb'(?i)"?(grand )?(total|sum|gesamt|somm)', text[start:]):
        problem = "this row is the sum of those above, not an edge: delete it"
        raise file.error(last.chunk.number_at(start), problem)


def _header_or_edge(top: Preamble) -> str:
    skip = "put # before it" if top.has_header_row else "give --header"
    return f"{skip} to skip it, or --columns {_in_order(top)} to read it as an edge"


def _in_order(top: Preamble) -> str:
    return "1,2" if _width(top) == 2 else "1,2,3"


def _ambiguous(file: TextFile, top: Preamble, line: Lines, reason: str) -> FormatError:
    return file.ambiguity(
        line.number,
        f"{reason}. If each row is one edge, give the positions of its source, target and any "
        f"weight, as --columns {_in_order(top)}. If not, save it with one edge in each row",
    )


def _width(top: Preamble) -> int:
    """Return the number of columns in the first row, without trailing empty ones."""
    found = fields(top.rows[0], top.separator, label_from=2)
    return max((number for number, field in enumerate(found, 1) if field), default=0)


def _table(top: Preamble) -> Table:
    """Return the leading numeric fields of each row of the sample."""
    table: Table = []
    for cells in top.cells:
        table.append([])
        for cell in cells[:_WIDEST_TABLE]:
            try:
                table[-1].append(float(cell))
            except ValueError:
                break
    return table


def _is_matrix(table: Table, width: int) -> bool:
    if any(len(row) != width for row in table) or len(table) != width:
        return False
    entries = [entry for row in table for entry in row]
    no_loops = not any(row[at] for at, row in enumerate(table))
    return width > 3 or no_loops or entries.count(0) > 3 or set(entries) <= {0, 1}


def _is_edge_index(table: Table) -> bool:
    """Return whether two rows of three read better as columns: as a path, or with no self-loop."""
    sources, targets = table
    is_path = sources[1:3] == targets[:2]
    return is_path or any(row[0] == row[1] for row in table)


def _first_counts_rows(table: Table) -> bool:
    """Return whether the first column counts up, and the other two make as plausible a graph."""
    firsts, seconds, thirds = ([row[column] for row in table] for column in range(3))
    if len(table) < 2 or any(b != a + 1 for a, b in pairwise(firsts)):
        return False
    if any(a == b for a, b in zip(firsts, seconds, strict=True)):
        return True
    if len(set(thirds)) == 1:
        return not set(firsts) & set(seconds) and len(table) > 2
    if seconds[:-1] == firsts[1:]:  # a path, as written
        return thirds[:-1] == seconds[1:]
    as_written = sum(second in firsts for second in seconds)
    shifted = sum(third in seconds for third in thirds)
    return len(table) > _FEW_ROWS or shifted >= as_written


def _is_adjacency_list(table: Table) -> bool:
    """Return whether each vertex has one row, which lists two other vertices."""
    vertices = {row[0] for row in table}
    rows = [set(row[:3]) for row in table]
    return len(vertices) == len(table) and all(len(row) == 3 and row <= vertices for row in rows)
