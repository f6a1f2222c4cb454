"""Running an algorithm on a loaded graph, with its own cache and in the graph's own ids."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from warpstore.arrays.array import Array
from warpstore.arrays.cache import Cache
from warpstore.arrays.stats import Stats
from warpstore.errors import FormatError
from warpstore.graph.algorithms.bfs import bfs
from warpstore.graph.algorithms.cc import cc
from warpstore.graph.algorithms.pagerank import pagerank
from warpstore.graph.algorithms.sssp import sssp
from warpstore.graph.algorithms.tiles import PAGE_SIZE, Run
from warpstore.graph.csr import UNWEIGHTED_ADVICE, Csr
from warpstore.graph.flatfile import FlatFile
from warpstore.graph.progress import Progress, quiet
from warpstore.runtime.device import Device, as_device
from warpstore.sizes import format_size, parse_size

_SMALLEST_CACHE = 32 * 1024


class Outcome(NamedTuple):
    run: Run
    edge_bytes: int  # of the files that the kernels read
    capacity: int
    stats: Stats


class Runner:
    """Runs the algorithms. Create it before loading the graph, so that bad settings fail early."""

    def __init__(
        self, cache: int | str | None, device: Device | str | None, progress: Progress = quiet
    ) -> None:
        self._size = None if cache is None else parse_size(cache)
        if self._size is not None and self._size < _SMALLEST_CACHE:
            smallest = format_size(_SMALLEST_CACHE)
            raise ValueError(f"the cache must be at least {smallest}, not {cache}")
        self.device = as_device(device)
        self._progress = progress

    def bfs(self, graph: Csr, source: int | None) -> Outcome:
        start = starting_vertex(graph, source)
        return self._run(
            "Searching",
            lambda neighbours: bfs(graph.offsets, neighbours, start, self.device),
            graph.neighbours,
        )

    def sssp(self, graph: Csr, source: int | None) -> Outcome:
        if problem := graph.remarks.weights_problem:
            raise FormatError(f"{problem}; {UNWEIGHTED_ADVICE}")
        start = starting_vertex(graph, source)

        def search(neighbours: Array, weights: Array | None = None) -> Run:
            return sssp(graph.offsets, neighbours, weights, start, self.device)

        return self._run("Searching", search, *graph.files)

    def cc(self, graph: Csr) -> Outcome:
        def label(neighbours: Array) -> Run:
            run = cc(graph.offsets, neighbours, self.device)
            # Ids ascend with the vertex numbers, so the smallest vertex has the smallest id.
            labels = run.values.astype(np.uint64) if graph.ids is None else graph.ids[run.values]
            return run._replace(values=labels)

        return self._run("Joining components", label, graph.neighbours)

    def pagerank(self, graph: Csr, damping: float, tolerance: float) -> Outcome:
        def rank(neighbours: Array) -> Run:
            return pagerank(
                graph.offsets,
                neighbours,
                self.device,
                damping=damping,
                tolerance=tolerance,
                progress=self._progress,
            )

        return self._run("Preparing", rank, graph.neighbours)

    def _run(self, stage: str, algorithm: Callable[..., Run], *files: FlatFile) -> Outcome:
        edge_bytes = sum(file.nbytes for file in files)
        an_eighth = math.ceil(edge_bytes / 8 / PAGE_SIZE) * PAGE_SIZE
        size = self._size or max(an_eighth, _SMALLEST_CACHE)
        self._progress(stage, 0, 0)
        with Cache(size, page_size=PAGE_SIZE, device=self.device) as cache:
            run = algorithm(*(file.open(cache) for file in files))
            return Outcome(run, edge_bytes, cache.capacity, cache.stats())


def starting_vertex(graph: Csr, source: int | None) -> int:
    return graph.first_with_edges() if source is None else graph.vertex_of(operator.index(source))
