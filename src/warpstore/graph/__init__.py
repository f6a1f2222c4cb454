"""Graph algorithms over edges that stay on disk."""

import typing as _typing

from warpstore import lazy as _lazy

__all__ = ["Graph", "Result", "bfs", "cc", "convert", "load", "pagerank", "sssp"]

if _typing.TYPE_CHECKING:
    from warpstore.graph.interface import Graph, Result, bfs, cc, convert, load, pagerank, sssp
else:
    __getattr__, __dir__ = _lazy.names(__name__, dict.fromkeys(__all__, "interface"))
