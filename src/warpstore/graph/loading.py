"""From what the user calls a graph to a CSR on disk."""

import re
from dataclasses import replace
from pathlib import Path

from warpstore.errors import FormatError
from warpstore.graph import bel, edgelist, folder, matrixmarket, stored
from warpstore.graph.build import build
from warpstore.graph.csr import Csr
from warpstore.graph.progress import Progress, quiet
from warpstore.graph.records import Edges, RecordFile, record_file
from warpstore.graph.rmat import rmat
from warpstore.graph.rows import is_comment
from warpstore.graph.text import TextFile, open_text

_BEL_WEIGHTS = ("uint32", "float32")


def load(
    graph: str,
    scratch: Path,
    *,
    undirected: bool = False,
    weights: str = "none",
    progress: Progress = quiet,
    copy: bool = False,
) -> Csr:
    """Edges that need sorting, or any if `copy` is set, go into new files in `scratch`.

    The graph is undirected if `undirected` is set or the file says that it is.
    """
    bel_files = bel.find(Path(graph))
    _check_weights(weights, graph, is_bel=bel_files is not None)
    weighted = weights != "none"

    def sort(edges: Edges) -> Csr:
        return build(replace(edges, undirected=undirected or edges.undirected), scratch, progress)

    if graph.startswith("rmat:"):
        return sort(rmat(_scale(graph), weighted=weighted))
    if bel_files:
        ready = bel.read(bel_files, weights, progress)
    elif Path(graph).is_dir():
        ready = folder.read(Path(graph), weighted, progress)
    else:
        with open_text(Path(graph), progress) as file, record_file(scratch) as records:
            return sort(_read(file, records, weighted))
    if undirected and not ready.undirected:
        return sort(stored.edges_of(ready))
    if copy:
        copied = build(stored.edges_of(ready), scratch, progress)
        return replace(copied, undirected=ready.undirected)
    return ready


def convert(
    graph: str, path: Path, *, undirected: bool, weights: str, progress: Progress = quiet
) -> Csr:
    """Returns the graph only to describe it: its files have moved."""
    with folder.creating(path) as draft:
        csr = load(
            graph, draft, undirected=undirected, weights=weights, progress=progress, copy=True
        )
        progress("Saving", 0, 0)
        folder.write(csr, draft)
    return csr


def files_of(graph: str) -> list[Path]:
    """Every file that the graph may be read from."""
    path = Path(graph)
    return bel.find(path) or [path, *(path / name for name in folder.FILES)]


def _check_weights(weights: str, graph: str, *, is_bel: bool) -> None:
    if weights not in ("auto", "none", *_BEL_WEIGHTS):
        raise ValueError(f"weights must be 'auto', 'none', 'uint32' or 'float32', not {weights!r}")
    if weights in _BEL_WEIGHTS and not is_bel:
        raise ValueError(f"{weights} weights are for a .bel set, and {graph} is not one")


def _scale(graph: str) -> int:
    if match := re.fullmatch(r"rmat:([0-9]{1,9})", graph):
        return int(match[1])
    raise ValueError(f"{graph!r} is not rmat:SCALE with a whole number, such as rmat:20")


def _read(file: TextFile, records: RecordFile, weighted: bool) -> Edges:
    """The comments at the top tell the format."""
    opening, banner = "", None
    for line in file.lines():
        if is_comment(line):
            opening = opening or line.text
            banner = banner or (line if matrixmarket.is_banner(line) else None)
        elif not line.text:
            continue
        elif banner:
            return matrixmarket.read(file, banner, line, records, weighted)
        elif ".mtx" in file.path.suffixes[-2:]:
            # As an edge list, its size line would pass for an edge.
            problem = (
                "a %%MatrixMarket banner must come first; rename the file if it is an edge list"
            )
            raise file.error(line.number, problem)
        else:
            return edgelist.read(file, opening, line, records, weighted)
    raise FormatError(f"{file.path} holds no edges")
