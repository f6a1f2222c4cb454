"""Edge lists: SNAP, KONECT, CSV and their like. The vertices are the ids that appear."""

import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from warpstore.graph.build import Edges, PairFile, Pairs
from warpstore.graph.columns import find_layout
from warpstore.graph.numbering import Numbering
from warpstore.graph.rows import read_rows
from warpstore.graph.text import Lines, TextFile

# KONECT's first line is its kind of graph and its kind of weight; SNAP's is a sentence.
_UNDIRECTED = re.compile(r"%\s*(sym|bip)(\s|$)|#\s*Undirected graph\b")
_BIPARTITE = re.compile(r"%\s*bip(\s|$)")

# Each side of a bipartite graph counts from 1, so this bit keeps them apart while they are read.
_SECOND_SIDE = np.uint64(2**63)
_MAX_BIPARTITE_ID = 2**62


def read(file: TextFile, opening: str, first: Lines, pairs: PairFile) -> Edges:
    """Reads from `first` on into `pairs`. `opening` is the file's first comment."""
    layout, row = find_layout(file, first)
    bipartite = _BIPARTITE.match(opening) is not None
    if bipartite:
        layout = replace(layout, limits=(1, _MAX_BIPARTITE_ID))
    numbering = Numbering()
    for batch in read_rows(file, row, layout):
        if bipartite:
            batch[:, 1] |= _SECOND_SIDE
        pairs.append(numbering.number(batch))

    order = np.argsort(numbering.ids)
    ids = numbering.ids[order]
    rank = np.empty(len(ids), np.uint32)
    rank[order] = np.arange(len(ids), dtype=np.uint32)

    def read_ranked(start: int, stop: int) -> Pairs:
        return rank.take(pairs.read(start, stop))

    undirected = _UNDIRECTED.match(opening) is not None
    note = _join_sides(ids) if bipartite else ""
    return Edges(len(ids), pairs.count, read_ranked, ids, undirected, note)


def _join_sides(ids: NDArray[np.uint64]) -> str:
    """Renames the second side's vertices to follow the first's, and says how."""
    split = int(ids.searchsorted(_SECOND_SIDE))
    last_of_first = ids[split - 1]
    ids[split:] -= _SECOND_SIDE - last_of_first
    return f"bipartite, so {last_of_first} is added to the ids of the second column"
