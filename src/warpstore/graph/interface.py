"""The public graph API. It imports the readers lazily, since they load Numba."""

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
    """The result of an algorithm: one value for each vertex.

    Attributes:
        vertices: The vertex ids, as uint64, in ascending order.
        values: `values[i]` is the value of the vertex whose id is `vertices[i]`.
    """

    vertices: NDArray[np.uint64]
    values: NDArray[Any]


class Graph:
    """A graph with its edges on disk, which any number of algorithms can run on.

    Get one from `load`. Close it, or use it in a `with` block, to remove its temporary files. It
    holds no device memory between calls.
    """

    def __init__(self, csr: Csr, remove_files: Callable[[], None]) -> None:
        self._csr = csr
        self._release = weakref.finalize(self, remove_files)

    @property
    def num_vertices(self) -> int:
        """The number of vertices."""
        return self._csr.vertices

    @property
    def num_edges(self) -> int:
        """The number of stored edges. An undirected edge counts once in each direction."""
        return self._csr.edges

    @property
    def undirected(self) -> bool:
        """Whether every edge is undirected."""
        return self._csr.undirected

    def close(self) -> None:
        """Remove the graph's temporary files. Closing it again does nothing.

        Running an algorithm on a closed graph raises ValueError.
        """
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: object, traceback: object) -> None:
        self.close()

    def __repr__(self) -> str:
        kind = "undirected" if self.undirected else "directed"
        weights = self._csr.remarks.weights or None
        return f"<Graph: {self.num_vertices} vertices, {self.num_edges} edges, {kind}, {weights=}>"


def _csr_of(graph: Graph) -> Csr:
    if not graph._release.alive:  # noqa: SLF001
        raise ValueError("the graph is closed")
    return graph._csr  # noqa: SLF001


def load(
    graph: Name,
    *,
    columns: Sequence[str] | Sequence[int] | None = None,
    header: bool = False,
    directed: bool = False,
    undirected: bool = False,
    weights: str = "auto",
) -> Graph:
    """Read a graph, and sort its edges into temporary files if they need it.

    An ambiguous edge list raises FormatError, whose message names the option that resolves it.

    Args:
        graph: The path of an edge list, a Matrix Market file, a .bel set or a converted folder, or
            "rmat:SCALE" for a generated graph of 2**SCALE vertices.
        columns: An edge list's source, target and optional weight columns, as names in its header
            or as positions counted from 1. By default they are detected.
        header: Skip an edge list's first row, even if it is numeric.
        directed: Treat every edge as directed, whatever an edge list says.
        undirected: Treat every edge as undirected, whatever the file says.
        weights: "auto" to detect them, "none" to ignore them, "decimal-point" or "decimal-comma"
            for their notation in text, or "uint32" or "float32" for their type in a .bel set.

    Returns:
        A `Graph`. Unusable weights are dropped, and only `sssp` raises an error for them.

    Raises:
        FormatError: The file is malformed, damaged or ambiguous.
        ValueError: An option is invalid, or does not apply to this graph.
        TypeError: `columns` is not a sequence of names or of positions.
        CapacityError: There are too many vertices for the host's memory, or over 2**31 in an edge
            list.
        OSError: A file cannot be read, or the temporary files cannot be written.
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
    """Convert a graph to a new folder, which later loads with no parsing or sorting.

    The folder appears atomically, once it is complete and on disk.

    Args:
        graph: A path or "rmat:SCALE", as for `load`.
        folder: The folder to create.
        columns: The source, target and optional weight columns, as for `load`.
        header: Skip an edge list's first row, even if it is numeric.
        directed: Treat every edge as directed, whatever an edge list says.
        undirected: Treat every edge as undirected, whatever the file says.
        weights: How to read the weights, as for `load`.

    Raises:
        FileExistsError: `folder` already exists.
        FormatError: The file is malformed, damaged or ambiguous.
        ValueError: An option is invalid, or does not apply to this graph.
        TypeError: `columns` is not a sequence of names or of positions.
        CapacityError: There are too many vertices, as for `load`.
        OSError: A file cannot be read, or the folder cannot be written.
    """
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
    """Run a breadth-first search, and return each vertex's depth.

    Args:
        graph: A `Graph`, or a path or "rmat:SCALE" to load with the default options.
        source: The id of the starting vertex. By default, the smallest id with an out-edge.
        cache: The device memory for edges, in bytes or as text such as "64MiB". At least 32 KiB; by
            default an eighth of their size.
        device: A `Device` or its name. By default, that of `warpstore.device()`.

    Returns:
        A `Result` whose int32 values are the fewest edges from `source`, or -1 if unreachable.

    Raises:
        ValueError: `source` is not in the graph, the graph is closed, or `cache` is too small.
        FormatError: The file is malformed, ambiguous or has changed since it was loaded.
        CapacityError: The host or the device has too little memory.
        OSError: A file cannot be read.
    """
    runner = Runner(cache, device)
    return _solve(graph, lambda csr: runner.bfs(csr, source))


def sssp(
    graph: Graph | Name,
    *,
    source: int | None = None,
    cache: int | str | None = None,
    device: Device | str | None = None,
) -> Result:
    """Compute the shortest paths from one vertex. Without weights, each edge weighs 1.

    Args:
        graph: A `Graph`, or a path or "rmat:SCALE" to load with the default options.
        source: The id of the starting vertex. By default, the smallest id with an out-edge.
        cache: The device memory for edges and weights, in bytes or as text such as "64MiB". At
            least 32 KiB; by default an eighth of their size.
        device: A `Device` or its name. By default, that of `warpstore.device()`.

    Returns:
        A `Result` whose float64 values are the least total weight from `source`, or inf if
        unreachable.

    Raises:
        ValueError: `source` is not in the graph, the graph is closed, or `cache` is too small.
        FormatError: The weights are negative, not numbers or ambiguous, or the file is malformed,
            ambiguous or has changed since it was loaded.
        CapacityError: The host or the device has too little memory.
        OSError: A file cannot be read.
    """
    runner = Runner(cache, device)
    return _solve(graph, lambda csr: runner.sssp(csr, source), weights="auto")


def cc(
    graph: Graph | Name, *, cache: int | str | None = None, device: Device | str | None = None
) -> Result:
    """Find the weakly connected components, ignoring the direction of the edges.

    Args:
        graph: A `Graph`, or a path or "rmat:SCALE" to load with the default options.
        cache: The device memory for edges, in bytes or as text such as "64MiB". At least 32 KiB; by
            default an eighth of their size.
        device: A `Device` or its name. By default, that of `warpstore.device()`.

    Returns:
        A `Result` whose uint64 values are the smallest id in each vertex's component.

    Raises:
        ValueError: The graph is closed, or `cache` is too small.
        FormatError: The file is malformed, ambiguous or has changed since it was loaded.
        CapacityError: The host or the device has too little memory.
        OSError: A file cannot be read.
    """
    return _solve(graph, Runner(cache, device).cc, any_direction=True)


def pagerank(
    graph: Graph | Name,
    *,
    damping: float = DAMPING,
    tolerance: float = TOLERANCE,
    cache: int | str | None = None,
    device: Device | str | None = None,
) -> Result:
    """Compute each vertex's PageRank by power iteration, ignoring weights.

    The rank of a vertex with no out-edge is spread over all vertices.

    Args:
        graph: A `Graph`, or a path or "rmat:SCALE" to load with the default options.
        damping: The probability of following an edge: at least 0, and less than 1.
        tolerance: Stop when the ranks' absolute changes in one pass add up to less than this.
        cache: The device memory for edges, in bytes or as text such as "64MiB". At least 32 KiB; by
            default an eighth of their size.
        device: A `Device` or its name. By default, that of `warpstore.device()`.

    Returns:
        A `Result` whose float64 values are the ranks. They add up to 1.

    Raises:
        ValueError: `damping` or `tolerance` is out of range, the graph is closed, or `cache` is too
            small.
        FormatError: The file is malformed, ambiguous or has changed since it was loaded.
        CapacityError: The host or the device has too little memory.
        OSError: A file cannot be read.
    """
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
    csr = _csr_of(graph)
    values = algorithm(csr).run.values
    ids = np.arange(csr.vertices, dtype=np.uint64) if csr.ids is None else csr.ids.copy()
    return Result(ids, values)
