"""Selection of an edge list's columns: those that the user gave, or those that are unambiguous."""

import re
from dataclasses import replace
from typing import NamedTuple

from warpstore.graph import direction, names
from warpstore.graph.options import Options
from warpstore.graph.preamble import Header, Preamble, find_names
from warpstore.graph.rows import Layout, fields
from warpstore.graph.text import TextFile, quoted

_LISTED_COLUMNS = 40
_NUMBER = re.compile(r"[-+.,]?\d[\d.,eE+'\s-]*|inf(inity)?", re.I)
_DATE = re.compile(r"\d+-\d+-\d+")
_ONE_EDGE_A_ROW = (
    ". Each row must be one edge, so --columns cannot read adjacency lists. If line {} is a "
    "header, such as a count of vertices and edges, give --header"
)


class Columns(NamedTuple):
    layout: Layout
    names: list[str]  # empty if there is no header
    weights_problem: str = ""
    weights_unnamed: bool = False  # only their position suggests that they are weights

    def describe(self, column: int) -> str:
        name = self.names[column] if column < len(self.names) else ""
        return f"column {column + 1}" + (f" ({quoted(name)})" if name else "")


def choose_columns(file: TextFile, top: Preamble, options: Options, *, weighted: bool) -> Columns:
    """Choose the row layout. `weighted` is false if the user or the file rules out weights."""
    header = top.header if top.header and not top.header.loose else None
    if header and not _lines_up(file, top, header, options):
        header = None
    given = _given(file, top, header, options)
    ends = (given[0], given[1]) if given else _endpoints(file, top)
    weight, problem = None, ""
    if given[2:] and options.weights != "none":
        weight = given[2]
    elif weighted and not given:
        weight, problem = _weight(file, top, header, ends)
    keys = header.keys if header else []
    use_file_direction = options.direction in ("auto", "any")
    others = (
        column
        for column in range(max(len(keys), len(top.cells[0])))
        if column not in (*ends, weight)
    )
    marked = (c for c in others if direction.is_column(keys, c, top.column(c)))
    layout = Layout(
        top.separator,
        ends,
        (max(ends) + 1, len(keys)),
        weight_column=weight,
        direction_column=next(marked, None) if use_file_direction else None,
        named_columns=max([len(keys), *(column + 1 for column in given)]),
    )
    if header and top.has_header_row:  # with a header row, short rows are safe
        return Columns(layout, header.names, problem)
    # Require every row to be as wide as the first, or an adjacency list would parse as an edge
    # list.
    found = fields(top.rows[0], top.separator, label_from=layout.label_from)
    filled = max((number for number, field in enumerate(found, 1) if field), default=0)
    widths = max(filled, layout.widths[0]), max(len(found), layout.widths[0])
    advice = "" if options.header else _ONE_EDGE_A_ROW.format(top.rows[0].number)
    layout = replace(layout, widths=widths, advice=advice)
    return Columns(layout, header.names if header else [], problem, not header and not given)


def _lines_up(file: TextFile, top: Preamble, header: Header, options: Options) -> bool:
    """Return whether the header matches the rows' width. Raise if not, unless given positions."""
    found = fields(top.rows[0], top.separator, label_from=max(len(header.names) - 1, 2))
    wider = any(found[len(header.names) :])
    narrower = len(found) < len(header.names) and not header.keys[0]
    if (wider or narrower) and not options.positions:
        raise file.ambiguity(
            top.rows[0].number,
            f"expected {len(header.names)} columns, as the header has {_listed(header.names)}, and "
            f"found {len(found)}: {quoted(top.rows[0].text)}. Give their positions, as "
            "--columns 2,3 for rows that start with a row name",
        )
    return not (wider or narrower)


def _given(file: TextFile, top: Preamble, header: Header | None, options: Options) -> list[int]:
    """Return the columns that the user gave, counted from 0."""
    line = header.line if header else top.rows[0]
    present = header.names if header else top.cells[0]
    listed = f"its {'columns are' if header else 'first row is'} {_listed(present)}"
    if options.positions:
        if (last := max(options.positions)) >= len(present):
            raise file.error(line.number, f"--columns asks for column {last + 1}, and {listed}")
        return options.positions
    if not options.names:
        return []
    by_position = "give positions counted from 1, as --columns 1,2"
    if header is None:
        wanted = _listed(options.names)
        raise file.ambiguity(line.number, f"no header has {wanted}, and {listed}: {by_position}")
    matches = find_names(options.names, header.names)
    for name, columns in zip(options.names, matches, strict=True):
        if not columns:
            raise file.error(line.number, f"--columns asks for {quoted(name)}, and {listed}")
        if len(columns) > 1 or matches.count(columns) > 1:
            problem = f"{quoted(name)} does not name one column alone, since {listed}"
            raise file.ambiguity(line.number, f"{problem}: {by_position}")
    return [columns[0] for columns in matches]


def _endpoints(file: TextFile, top: Preamble) -> names.Endpoints:
    """Return the source and target columns, from the header if there is one."""
    header = top.header
    if header is None:
        return 0, 1
    ends = names.named_endpoints(header.keys) or names.only_possible_endpoints(header.keys)
    if ends is None:
        raise file.ambiguity(
            header.line.number,
            f"cannot tell which of the columns {_listed(header.names)} hold the edge: give their "
            "names or positions, as --columns SOURCE,TARGET or SOURCE,TARGET,WEIGHT",
        )
    # Neo4j's :START_ID(Person) and :END_ID(Movie) are separate id spaces.
    spaces = {space for end in ends for space in re.findall(r"_ID\((.*)\)", header.names[end])}
    if len(spaces) > 1:
        raise file.ambiguity(
            header.line.number,
            f"the endpoints are in different id spaces, {_listed(sorted(spaces))}: if equal ids "
            f"are the same vertex, give --columns {ends[0] + 1},{ends[1] + 1}",
        )
    return ends


def _weight(
    file: TextFile, top: Preamble, header: Header | None, ends: names.Endpoints
) -> tuple[int | None, str]:
    """Return the weight column or None, and a message if the choice is ambiguous."""
    if header:
        candidates = names.named_weights(header.keys, ends)
        if len(candidates) == 1:
            return candidates[0], ""
        unknown = (c for c, key in enumerate(header.keys) if names.may_be_weight(key))
        candidates = candidates or [c for c in unknown if c not in ends and _has_numbers(top, c)]
        line, found = header.line, _listed([header.names[column] for column in candidates])
    else:
        width = len(top.cells[0])
        if width > 2 and (top.konect or top.cells[0][2].startswith("{")):  # NetworkX's attributes
            return 2, ""
        candidates = [column for column in range(2, width) if _has_numbers(top, column)]
        if candidates in ([], [2]):
            is_weight = width > 2 and not direction.is_column([], 2, top.column(2))
            return 2 if is_weight else None, ""
        line, found = top.rows[0], " or ".join(f"column {c + 1}" for c in candidates[:3])
    if not candidates:
        return None, ""
    example = f"--columns {ends[0] + 1},{ends[1] + 1},{candidates[0] + 1}"
    problem = f"cannot tell if the weights are in {found}: name them third, as {example}"
    return None, str(file.ambiguity(line.number, problem))


def _has_numbers(top: Preamble, column: int) -> bool:
    """Return whether a column may hold numbers. One that is empty in the sample may have some."""
    cells = top.column(column)
    if not cells:
        return top.header is not None and not top.is_whole_file
    return any(_NUMBER.fullmatch(cell) and not _DATE.match(cell) for cell in cells)


def _listed(found: list[str]) -> str:
    more = f" and {len(found) - _LISTED_COLUMNS:,} more" if len(found) > _LISTED_COLUMNS else ""
    return ", ".join(map(quoted, found[:_LISTED_COLUMNS])) + more
