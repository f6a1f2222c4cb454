"""Loading a graph, by its path or name, as a CSR on disk."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from warpstore.errors import FormatError
from warpstore.graph import bel, edgelist, folder, matrixmarket, stored
from warpstore.graph.build import build
from warpstore.graph.csr import Csr
from warpstore.graph.options import BEL_TYPES, DECIMAL_MARKS, Options, parse_options
from warpstore.graph.preamble import next_content
from warpstore.graph.progress import Progress, quiet
from warpstore.graph.records import Edges, RecordFile, record_file
from warpstore.graph.rmat import rmat
from warpstore.graph.text import Lines, TextFile, open_text


def load(
    graph: str, scratch: Path, *, progress: Progress = quiet, copy: bool = False, **given: Any
) -> Csr:
    """Read a graph, with the options that `parse_options` takes.

    Edges that need sorting, or all edges if `copy` is set, go into new files in `scratch`.
    """
    options = parse_options(**given)
    bel_files = bel.find(Path(graph))
    if options.weights in BEL_TYPES and not bel_files:
        raise ValueError(f"{options.weights} weights are for a .bel set, and {graph} is not one")
    weighted, undirected = options.weights != "none", options.direction == "undirected"

    def sort(edges: Edges) -> Csr:
        _check_direction(graph, options, edges.undirected)
        return build(replace(edges, undirected=undirected or edges.undirected), scratch, progress)

    if not (graph.startswith("rmat:") or bel_files or Path(graph).is_dir()):
        with record_file(scratch) as records:
            with open_text(Path(graph), progress) as file:
                edges = _read(file, records, options, scratch)
            return sort(edges)
    _reject_columns(graph, options)
    if options.weights in DECIMAL_MARKS:
        raise ValueError(f"{options.weights} weights are for a text file, and {graph} is not one")
    if graph.startswith("rmat:"):
        return sort(rmat(_scale(graph), weighted=weighted))
    if bel_files:
        ready = bel.read(bel_files, options.weights, progress)
    else:
        ready = folder.read(Path(graph), weighted, progress)
    _check_direction(graph, options, ready.undirected)
    if undirected and not ready.undirected:
        return sort(stored.edges_of(ready))
    if copy:
        copied = build(stored.edges_of(ready), scratch, progress)
        return replace(copied, undirected=ready.undirected)
    return ready


def convert(graph: str, path: Path, *, progress: Progress = quiet, **given: Any) -> Csr:
    """Write a graph as a folder. Return a Csr that is only for reporting: its files have moved."""
    with folder.creating(path) as staging:
        csr = load(graph, staging, progress=progress, copy=True, **given)
        progress("Saving", 0, 0)
        folder.write(csr, staging)
    return csr


def files_of(graph: str) -> list[Path]:
    """Return every file that the graph may be read from."""
    path = Path(graph)
    return bel.find(path) or [path, *(path / name for name in folder.FILES)]


def _reject_columns(graph: Path | str, options: Options) -> None:
    if options.columns or options.header:
        raise ValueError(f"--columns and --header are for an edge list, and {graph} is not one")


def _check_direction(graph: str, options: Options, undirected: bool) -> None:
    if undirected and options.direction == "directed":
        raise ValueError(f"{graph} is stored as undirected, so it cannot be read as directed")


def _scale(graph: str) -> int:
    if match := re.fullmatch(r"rmat:([0-9]{1,9})", graph):
        return int(match[1])
    raise ValueError(f"{graph!r} is not rmat:SCALE with a whole number, such as rmat:20")


def _read(file: TextFile, records: RecordFile, options: Options, scratch: Path) -> Edges:
    """Read a text file, detecting its format from the comments at the top."""
    comments: list[Lines] = []
    first = next_content(file, comments)
    if first is None:
        raise FormatError(f"{file.path} holds no edges")
    if banner := next(filter(matrixmarket.is_banner, comments), None):
        _reject_columns(file.path, options)
        return matrixmarket.read(file, banner, first, records, options)
    if ".mtx" in file.path.suffixes[-2:] and not options.columns:
        # Read as an edge list, its size line would be mistaken for an edge.
        problem = "a %%MatrixMarket banner must come first; for an edge list, give --columns"
        raise file.ambiguity(first.number, problem)
    with record_file(scratch) as mirrored:
        return edgelist.read(file, comments, first, options, records, mirrored)
