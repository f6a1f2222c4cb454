"""The public functions. They import the readers late, since those load Numba."""

import os
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from warpstore import scratch
from warpstore.graph.algorithms.pagerank import DAMPING, TOLERANCE, check_settings
from warpstore.graph.csr import Csr
from warpstore.graph.runner import Outcome, Runner
from warpstore.runtime.device import Device

Name = str | os.PathLike[str]


class Result(NamedTuple):
    """`values[i]` belongs to the vertex whose id is `vertices[i]`. The ids rise."""

    vertices: NDArray[np.uint64]
    values: NDArray[Any]


class Graph:
    """A graph with its edges on disk, ready for any number of algorithms. Get one from `load`."""

    def __init__(self, csr: Csr, remove_files: Callable[[], None]) -> None:
        self._csr = csr
        self._release = weakref.finalize(self, remove_files)

    @property
    def num_vertices(self) -> int:
        return self._csr.vertices

    @property
    def num_edges(self) -> int:
        """An undirected edge counts once from each end."""
        return self._csr.edges

    @property
    def undirected(self) -> bool:
        return self._csr.undirected

    def close(self) -> None:
        """Remove the graph's temporary files."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: object, traceback: object) -> None:
        self.close()

    def __repr__(self) -> str:
        kind = "undirected" if self.undirected else "directed"
        weights = self._csr.remarks.weights or None
        return f"<Graph: {self.num_vertices} vertices, {self.num_edges} edges, {kind}, {weights=}>"


def load(
    graph: Name,
    *,
    columns: Sequence[str] | Sequence[int] | None = None,
    header: bool = False,
    directed: bool = False,
    undirected: bool = False,
    weights: str = "auto",
) -> Graph:
    """Read a text file, a .bel set, a converted folder or "rmat:SCALE".

    An edge list that can be read in more than one way raises FormatError, until these settle it:

    - `columns`: the source, the target and perhaps the weight, as names in the header or as
      positions counted from 1.
    - `header`: the first row is no edge, even though it is numbers.
    - `directed` or `undirected`: what every edge is, whatever the file says.
    - `weights`: "none" to leave them out, "decimal-point" or "decimal-comma" for how they are
      written, or "uint32" or "float32" for their type in a .bel set.
    """
    return _load(
        graph,
        columns=columns,
        header=header,
        directed=directed,
        undirected=undirected,
        weights=weights,
    )


def convert(
    graph: Name,
    folder: Name,
    *,
    columns: Sequence[str] | Sequence[int] | None = None,
    header: bool = False,
    directed: bool = False,
    undirected: bool = False,
    weights: str = "auto",
) -> None:
    """Write what `load` would read as a new `folder`, which loads with no parsing or sorting."""
    from warpstore.graph import sources

    sources.convert(
        os.fsdecode(graph),
        Path(folder),
        columns=columns,
        header=header,
        directed=directed,
        undirected=undirected,
        weights=weights,
    )


def bfs(
    graph: Graph | Name,
    *,
    source: int | None = None,
    cache: int | str | None = None,
    device: Device | str | None = None,
) -> Result:
    """The fewest edges from `source` to each vertex, or -1 if no path leads there."""
    runner = Runner(cache, device)
    return _solve(graph, lambda csr: runner.bfs(csr, source))


def sssp(
    graph: Graph | Name,
    *,
    source: int | None = None,
    cache: int | str | None = None,
    device: Device | str | None = None,
) -> Result:
    """The least total weight from `source` to each vertex, or inf if no path leads there."""
    runner = Runner(cache, device)
    return _solve(graph, lambda csr: runner.sssp(csr, source), weights="auto")


def cc(
    graph: Graph | Name, *, cache: int | str | None = None, device: Device | str | None = None
) -> Result:
    """The smallest id in each vertex's component, whichever way the edges point."""
    return _solve(graph, Runner(cache, device).cc, any_direction=True)


def pagerank(
    graph: Graph | Name,
    *,
    damping: float = DAMPING,
    tolerance: float = TOLERANCE,
    cache: int | str | None = None,
    device: Device | str | None = None,
) -> Result:
    """Each vertex's PageRank, with weights left out. The ranks add up to 1."""
    check_settings(damping, tolerance)
    runner = Runner(cache, device)
    return _solve(graph, lambda csr: runner.pagerank(csr, damping, tolerance))


def _load(graph: Name, **options: Any) -> Graph:
    from warpstore.graph import sources

    name = os.fsdecode(graph)
    folder = scratch.folder()
    try:
        csr = sources.load(name, Path(folder.name), **options)
    except BaseException:
        folder.cleanup()
        raise
    return Graph(csr, folder.cleanup)


def _solve(graph: Graph | Name, algorithm: Callable[[Csr], Outcome], **options: Any) -> Result:
    if not isinstance(graph, Graph):
        with _load(graph, **options) as loaded:
            return _solve(loaded, algorithm)
    if not graph._release.alive:
        raise ValueError("the graph is closed")
    csr = graph._csr
    values = algorithm(csr).run.values
    ids = np.arange(csr.vertices, dtype=np.uint64) if csr.ids is None else csr.ids.copy()
    return Result(ids, values)
