"""Graph algorithms over edges that stay on disk."""

from warpstore.graph.interface import Graph, Result, bfs, cc, convert, load, pagerank, sssp

__all__ = ["Graph", "Result", "bfs", "cc", "convert", "load", "pagerank", "sssp"]
