"""The reader of edge lists, such as SNAP, KONECT and CSV. The vertices are the ids that appear."""

import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from warpstore.errors import FormatError
from warpstore.graph import lookalikes, names
from warpstore.graph.columns import Columns, choose_columns
from warpstore.graph.csr import Remarks
from warpstore.graph.direction import Evidence
from warpstore.graph.options import Options
from warpstore.graph.preamble import Preamble, parse_preamble, read_preamble
from warpstore.graph.records import Edges, RecordFile, Records, with_weights
from warpstore.graph.rows import read_rows
from warpstore.graph.scan import BLANKS
from warpstore.graph.text import Lines, TextFile
from warpstore.graph.vertex_ids import Numbering
from warpstore.graph.weights import Weights

# The edge counts in the headers of SNAP and TNTP, and of KONECT.
_EDGE_COUNT = re.compile(
    r"(?i)(?:#\s*Nodes:\s*\d+,?\s+Edges:|<NUMBER OF LINKS>)\s*(\d{1,20})(\s|$)"
)
_KONECT_COUNT = re.compile(r"%\s*(\d{1,20})\s+\d+\s+\d+$")

# Each side of a bipartite graph counts from 1, so this bit keeps them apart while they are read.
_SECOND_SIDE = np.uint64(2**63)
_MAX_BIPARTITE_ID = 2**62
_COPIED_RECORDS = 1 << 20


def read(
    file: TextFile,
    comments: list[Lines],
    first: Lines,
    options: Options,
    records: RecordFile,
    mirrored: RecordFile,
) -> Edges:
    """Read the edges from `first` on into `records`. `comments` are those above that line.

    `mirrored` is scratch space, for a file in which only some edges are undirected.
    """
    lines = read_preamble(file, comments, first)
    lookalikes.reject_other_formats(file, lines)
    top = parse_preamble(file, comments, lines, options)
    undescribed = not (options.columns or top.konect or top.names_endpoints)
    # With whitespace as the separator, a two-word title looks like a header.
    may_be_title = not top.has_header_row or top.separator == BLANKS
    may_start_with_header = undescribed and may_be_title and not options.header
    if may_start_with_header:
        lookalikes.check_first_row(file, top)
    if undescribed and not top.has_header_row:
        lookalikes.check_rows(file, top)
    kind, kind_of_weight = top.konect or ("", "")
    weighted = options.weights != "none" and kind_of_weight != "unweighted"
    columns = choose_columns(file, top, options, weighted=weighted)
    layout = columns.layout
    if kind == "bip":
        layout = replace(layout, limits=(1, _MAX_BIPARTITE_ID))

    numbering = Numbering()
    weights = _weights(file, columns, options, may_be_times=not top.konect)
    evidence = _evidence(file, top, columns)
    highest = total = 0  # the highest id after the first row, and the sum of all ids
    last = None
    for batch in read_rows(file, top.rows, layout):
        if len(batch.ids):
            highest = max(highest, int(batch.ids.max())) if records.count else 0
            last, total = batch, (total + int(batch.ids.sum())) % 2**64
        if kind == "bip":
            batch.ids[:, 1] |= _SECOND_SIDE
        block = with_weights(numbering.number(batch.ids), weights.parse(batch))
        records.append(block)
        if (both_ways := evidence.read_batch(batch)) is not None:
            mirrored.append(_reversed(block[both_ways]))
    if last is None:
        raise FormatError(f"{file.path} holds no edges")
    if may_start_with_header:
        lookalikes.check_count_line(file, top, records.count - 1, highest)
    lookalikes.check_total_row(file, layout, last, total)
    undirected = _is_undirected(evidence, options)
    _check_count(file, top, records.count, undirected)

    ids, rank = _ranked(numbering.ids)
    note = _join_sides(ids) if kind == "bip" else ""
    if evidence.is_mixed:
        note = "some edges are undirected, and those are counted from each end"
        for start in range(0, mirrored.count, _COPIED_RECORDS):
            records.append(mirrored.read(start, min(start + _COPIED_RECORDS, mirrored.count)))

    def read_ranked(start: int, stop: int) -> Records:
        block = records.read(start, stop)
        block[:, :2] = rank.take(block[:, :2])
        return block

    remarks = Remarks(note, columns="from {} to {}".format(*map(columns.describe, layout.columns)))
    edges = Edges(len(ids), records.count, read_ranked, ids, undirected, remarks=remarks)
    return weights.describe(edges)


def _weights(file: TextFile, columns: Columns, options: Options, *, may_be_times: bool) -> Weights:
    column = columns.layout.weight_column
    return Weights(
        file,
        columns.layout,
        options,
        problem=columns.weights_problem,
        origin="" if column is None else columns.describe(column),
        may_be_times=may_be_times and columns.weights_unnamed,
    )


def _evidence(file: TextFile, top: Preamble, columns: Columns) -> Evidence:
    column, key = columns.layout.direction_column, None
    if column is not None:
        key = names.key(columns.names[column]) if columns.names else ""
    evidence = Evidence(file, key)
    prose = [*top.comments, *top.titles]
    if top.header:
        # A title such as "undirected graph" looks like a header, and a real header may have that
        # word.
        is_title = not top.names_endpoints and column is None
        prose = [line for line in prose if line != top.header.line] + [top.header.line] * is_title
    for line in sorted(prose):
        evidence.read_comment(line)
    return evidence


def _is_undirected(evidence: Evidence, options: Options) -> bool:
    if options.direction in ("directed", "undirected"):
        return options.direction == "undirected"
    try:
        return evidence.is_undirected()
    except FormatError:
        if options.direction == "any":
            return False
        raise


def _check_count(file: TextFile, top: Preamble, rows: int, undirected: bool) -> None:
    """Reject a file with fewer edges than it declares. Some count both directions of each."""
    # KONECT's "positive" may put repeated edges in one row.
    konect = top.konect is not None and top.konect[1] != "positive"
    for line in (*top.comments_above(), *top.titles):
        counted = _EDGE_COUNT.match(line.text) or (konect and _KONECT_COUNT.match(line.text))
        if counted and rows < int(counted[1]) != (2 * rows if undirected else 0):
            raise file.error(
                line.number,
                f"this counts {int(counted[1]):,} edges, and the file ends after {rows:,}, so it "
                "is cut short. If it is meant to hold only those, correct or delete this line",
            )


def _reversed(block: Records) -> Records:
    """Return the edges reversed, without self-loops, which are stored once."""
    others: Records = block[block[:, 0] != block[:, 1]]
    others[:, :2] = others[:, 1::-1]
    return others


def _ranked(ids: NDArray[np.uint64]) -> tuple[NDArray[np.uint64], NDArray[np.uint32]]:
    """Return the sorted ids, and each id's rank among them."""
    order = np.argsort(ids)
    rank = np.empty(len(ids), np.uint32)
    rank[order] = np.arange(len(ids), dtype=np.uint32)
    return ids[order], rank


def _join_sides(ids: NDArray[np.uint64]) -> str:
    """Renumber the second side's ids to follow the first's, and return a note for the user."""
    split = int(ids.searchsorted(_SECOND_SIDE))
    last_of_first = ids[split - 1]
    ids[split:] -= _SECOND_SIDE - last_of_first
    return f"bipartite, so {last_of_first} is added to the ids of the second column"
