"""The rows that `warpstore graph` prints."""

import numpy as np

from warpstore.graph.algorithms.tiles import Run
from warpstore.graph.csr import Csr
from warpstore.graph.runner import Outcome, starting_vertex
from warpstore.sizes import format_count, format_size

Rows = list[tuple[str, str]]


def graph(name: str, csr: Csr) -> Rows:
    kind = "undirected, so counted from each end" if csr.undirected else "directed"
    rows = [("graph", f"{name}: {_vertices(csr.vertices)}, {_edges(csr.edges)} ({kind})")]
    details = ("", csr.remarks.note), ("columns", csr.remarks.columns)
    return rows + [row for row in details if row[1]]


def weights(csr: Csr) -> Rows:
    if problem := csr.remarks.weights_problem:
        return [("weights", f"left out, so sssp will refuse this graph: {problem}")]
    return [("weights", csr.remarks.weights or "none, so each edge counts as 1")]


def depths(csr: Csr, source: int | None, run: Run) -> Rows:
    return _reached(csr, source, int((run.values >= 0).sum()), f"depth {run.values.max()}")


def distances(csr: Csr, source: int | None, run: Run) -> Rows:
    reached = np.isfinite(run.values)
    farthest = run.values.max(where=reached, initial=0)
    return _reached(csr, source, int(reached.sum()), f"distance {farthest:.10g}")


def components(run: Run) -> Rows:
    _, sizes = np.unique(run.values, return_counts=True)
    return [("components", f"{len(sizes):,}; the largest has {_vertices(int(sizes.max()))}")]


def ranks(csr: Csr, run: Run) -> Rows:
    top = int(run.values.argmax())
    passes = format_count(run.passes, "pass", "passes")
    return [("top rank", f"{run.values[top]:.6g} at vertex {csr.id_of(top)}, after {passes}")]


def unused(source: int | None) -> Rows:
    return [] if source is None else [("", "--source was not used: it is for bfs and sssp")]


def costs(outcome: Outcome) -> Rows:
    run, stats = outcome.run, outcome.stats
    sizes = format_size(outcome.capacity), format_size(outcome.edge_bytes)
    return [
        ("cache", "{} for {} of edges".format(*sizes)),
        ("time", _duration(run.seconds)),
        ("speed", f"{_rate(run.edges, run.seconds)} edges a second, over {_edges(run.edges)}"),
        ("hit rate", _hit_rate(stats.hits, stats.misses)),
        ("bytes read", format_size(stats.bytes_read)),
    ]


def _reached(csr: Csr, source: int | None, count: int, how_far: str) -> Rows:
    start = csr.id_of(starting_vertex(csr, source))
    return [("reached", f"{_vertices(count)} from vertex {start}, to {how_far}")]


def _vertices(number: int) -> str:
    return format_count(number, "vertex", "vertices")


def _edges(number: int) -> str:
    return format_count(number, "edge", "edges")


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.2f} ms"


def _rate(count: int, seconds: float) -> str:
    rate = count / seconds if seconds else 0.0
    for scale, word in ((1e9, "billion"), (1e6, "million")):
        if rate >= scale:
            return f"{rate / scale:.2f} {word}"
    return f"{rate:,.0f}"


def _hit_rate(hits: int, misses: int) -> str:
    lookups = hits + misses
    return (
        f"{hits / lookups:.1%} of {format_count(lookups, 'lookup', 'lookups')}"
        if lookups
        else "none"
    )
