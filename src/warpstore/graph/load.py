"""From what the user calls a graph to a CSR on disk."""

import re
from dataclasses import replace
from pathlib import Path

from warpstore.graph.build import Progress, build
from warpstore.graph.csr import Csr
from warpstore.graph.rmat import rmat


def load(
    graph: str, folder: Path, *, undirected: bool = False, progress: Progress | None = None
) -> Csr:
    """Generates `rmat:SCALE`, and leaves its edges in a new file in `folder`."""
    match = re.fullmatch(r"rmat:([0-9]{1,9})", graph)
    if not match:
        raise ValueError(f"{graph!r} is not rmat:SCALE with a whole number, such as rmat:20")
    edges = replace(rmat(int(match[1])), undirected=undirected)
    return build(edges, folder, progress or (lambda stage, done, total: None))
