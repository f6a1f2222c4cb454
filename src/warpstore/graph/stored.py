"""Validation and reading of graphs that are already stored as CSR.

The kernels index by offsets and neighbours without bounds checks, so all are validated here first.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warpstore.errors import FormatError
from warpstore.graph.csr import MAX_VERTICES, Csr, require_memory
from warpstore.graph.flatfile import FlatFile
from warpstore.graph.progress import Progress, parallel_for
from warpstore.graph.records import Edges, Records, with_weights

BLOCK_VALUES = 1 << 20


def read_offsets(file: FlatFile) -> NDArray[np.int64]:
    vertices = max(file.count - 1, 0)
    if not 1 <= vertices <= MAX_VERTICES:
        raise FormatError(
            f"{file.path} has the offsets of {vertices:,} vertices, "
            f"and a graph has from 1 to {MAX_VERTICES:,}"
        )
    require_memory(vertices)
    offsets = file.read()
    if offsets[0] != 0:
        raise FormatError(f"{file.path} is damaged: its offsets start at {offsets[0]}, not at 0")
    if (falls := offsets[1:] < offsets[:-1]).any():
        at = int(falls.argmax())
        raise FormatError(
            f"{file.path} is damaged: its offsets fall from {offsets[at]} to {offsets[at + 1]} "
            f"after entry {at}"
        )
    if offsets[-1] >= 2**63:
        raise FormatError(f"{file.path} is damaged: its last offset is {offsets[-1]}")
    return offsets.view(np.int64)


def check_neighbours(file: FlatFile, vertices: int, progress: Progress) -> None:
    if found := first_where(file, lambda block: block >= vertices, "Checking edges", progress):
        raise FormatError(
            f"{file.path} is damaged: edge {found[0]} leads to vertex {found[1]}, "
            f"and the last vertex is {vertices - 1}"
        )


def attach_weights(graph: Csr, file: FlatFile, origin: str, progress: Progress) -> Csr:
    """Return `graph` with these weights, or with only the reason if they are invalid."""
    if found := first_where(file, lambda block: ~(block >= 0), "Checking weights", progress):
        fault = "negative" if found[1] < 0 else "not a number"
        problem = f"{file.path}: the weight {found[1]:g} of edge {found[0]} is {fault}"
        return graph.without_weights(problem)
    return replace(graph, weights=file, remarks=graph.remarks._replace(weights=origin))


def first_where(
    file: FlatFile,
    test: Callable[[NDArray[Any]], NDArray[np.bool_]],
    stage: str,
    progress: Progress,
) -> tuple[int, Any] | None:
    """Return the index and value of the first element that passes `test`, or None."""
    found: list[tuple[int, Any]] = []

    def search(block: int) -> None:
        start = block * BLOCK_VALUES
        if found and found[0][0] < start:
            return
        values = file.read(start, start + BLOCK_VALUES)
        passed = test(values)
        if passed[at := int(passed.argmax())]:
            found.append((start + at, values[at]))

    parallel_for(search, -(-file.count // BLOCK_VALUES), stage, progress)
    return min(found, default=None)


def edges_of(graph: Csr) -> Edges:
    """Return the stored edges as directed records, to be sorted again."""

    def read(start: int, stop: int) -> Records:
        first, last = graph.offsets.searchsorted([start, stop - 1], side="right") - 1
        degrees = np.diff(graph.offsets[first : last + 2].clip(start, stop))
        ends = np.empty((stop - start, 2), np.uint32)
        ends[:, 0] = np.repeat(np.arange(first, last + 1, dtype=np.uint32), degrees)
        ends[:, 1] = graph.neighbours.read(start, stop)
        return with_weights(ends, graph.weights.read(start, stop) if graph.weights else None)

    dtype = graph.weights.dtype if graph.weights else None
    return Edges(graph.vertices, graph.edges, read, graph.ids, False, dtype, graph.remarks)
