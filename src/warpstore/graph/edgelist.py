"""Edge lists: SNAP, KONECT, CSV and their like. The vertices are the ids that appear."""

import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from warpstore.graph.columns import find_layout
from warpstore.graph.csr import Remarks
from warpstore.graph.numbering import Numbering
from warpstore.graph.records import Edges, RecordFile, Records, with_weights
from warpstore.graph.rows import read_rows
from warpstore.graph.text import Lines, TextFile
from warpstore.graph.weights import Weights

# KONECT's first line is its kind of graph and its kind of weight; SNAP's is a sentence.
_UNDIRECTED = re.compile(r"%\s*(sym|bip)(\s|$)|#\s*Undirected graph\b")
_BIPARTITE = re.compile(r"%\s*bip(\s|$)")

# Each side of a bipartite graph counts from 1, so this bit keeps them apart while they are read.
_SECOND_SIDE = np.uint64(2**63)
_MAX_BIPARTITE_ID = 2**62


def read(file: TextFile, opening: str, first: Lines, records: RecordFile, weighted: bool) -> Edges:
    """Reads from `first` on into `records`. `opening` is the file's first comment."""
    layout, row = find_layout(file, first)
    bipartite = _BIPARTITE.match(opening) is not None
    if bipartite:
        layout = replace(layout, limits=(1, _MAX_BIPARTITE_ID))
    numbering = Numbering()
    weights = _weights(file, layout.weight_columns if weighted else ())
    for batch, values in read_rows(file, row, layout, weights):
        if bipartite:
            batch[:, 1] |= _SECOND_SIDE
        records.append(with_weights(numbering.number(batch), values))

    order = np.argsort(numbering.ids)
    ids = numbering.ids[order]
    rank = np.empty(len(ids), np.uint32)
    rank[order] = np.arange(len(ids), dtype=np.uint32)

    def read_ranked(start: int, stop: int) -> Records:
        block = records.read(start, stop)
        block[:, :2] = rank.take(block[:, :2])
        return block

    undirected = _UNDIRECTED.match(opening) is not None
    remarks = Remarks(_join_sides(ids) if bipartite else "")
    edges = Edges(len(ids), records.count, read_ranked, ids, undirected, remarks=remarks)
    return weights.describe(edges)


def _weights(file: TextFile, columns: tuple[int, ...]) -> Weights:
    if len(columns) > 1:
        problem = f"cannot tell which column of {file.path} holds the weights: name it weight"
        return Weights(file, problem=problem)
    return Weights(file, columns[0] if columns else None)


def _join_sides(ids: NDArray[np.uint64]) -> str:
    """Renames the second side's vertices to follow the first's, and says how."""
    split = int(ids.searchsorted(_SECOND_SIDE))
    last_of_first = ids[split - 1]
    ids[split:] -= _SECOND_SIDE - last_of_first
    return f"bipartite, so {last_of_first} is added to the ids of the second column"
