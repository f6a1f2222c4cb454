"""From what the user calls a graph to a CSR on disk."""

import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from warpstore.errors import FormatError
from warpstore.graph import edgelist, matrixmarket
from warpstore.graph.build import Edges, PairFile, Progress, build, pair_file
from warpstore.graph.csr import Csr
from warpstore.graph.rmat import rmat
from warpstore.graph.rows import is_comment
from warpstore.graph.text import TextFile, open_text


def load(
    graph: str, folder: Path, *, undirected: bool = False, progress: Progress | None = None
) -> Csr:
    """Reads a file or generates `rmat:SCALE`, and leaves the edges in a new file in `folder`.

    The graph is undirected if `undirected` is set or the file says that it is.
    """
    progress = progress or (lambda stage, done, total: None)
    with ExitStack() as stack:
        if graph.startswith("rmat:"):
            edges = rmat(_scale(graph))
        else:
            file = stack.enter_context(open_text(Path(graph), progress))
            edges = _read(file, stack.enter_context(pair_file(folder)))
        return build(replace(edges, undirected=undirected or edges.undirected), folder, progress)


def _scale(graph: str) -> int:
    if match := re.fullmatch(r"rmat:([0-9]{1,9})", graph):
        return int(match[1])
    raise ValueError(f"{graph!r} is not rmat:SCALE with a whole number, such as rmat:20")


def _read(file: TextFile, pairs: PairFile) -> Edges:
    """The comments at the top tell the format."""
    opening, banner = "", None
    for line in file.lines():
        if is_comment(line):
            opening = opening or line.text
            banner = banner or (line if matrixmarket.is_banner(line) else None)
        elif not line.text:
            continue
        elif banner:
            return matrixmarket.read(file, banner, line, pairs)
        elif ".mtx" in file.path.suffixes[-2:]:
            # As an edge list, its size line would pass for an edge.
            problem = (
                "a %%MatrixMarket banner must come first; rename the file if it is an edge list"
            )
            raise file.error(line.number, problem)
        else:
            return edgelist.read(file, opening, line, pairs)
    raise FormatError(f"{file.path} holds no edges")
