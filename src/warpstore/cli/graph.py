"""`warpstore graph`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warpstore import scratch
from warpstore.cli.options import DeviceName
from warpstore.cli.terminal import progress_bar, show
from warpstore.sizes import format_size, parse_size

if TYPE_CHECKING:
    from warpstore.graph.csr import Csr

_PAGE_SIZE = 4096
_SMALLEST_CACHE = 8 * _PAGE_SIZE

app = typer.Typer(help="Graph algorithms over edges that stay on disk.", no_args_is_help=True)

Graph = Annotated[
    str,
    typer.Argument(
        metavar="GRAPH",
        help="An edge list (SNAP, KONECT, CSV) or a Matrix Market file, compressed or not; "
        "or rmat:SCALE, a generated graph of 2^SCALE vertices.",
    ),
]
CacheSize = Annotated[
    str | None,
    typer.Option(
        "--cache",
        metavar="SIZE",
        help="Device memory for edges, such as 512MiB. Default: an eighth of their size.",
    ),
]
Source = Annotated[
    int | None,
    typer.Option(
        metavar="V", help="The vertex to start from. Default: the smallest id with an out-edge."
    ),
]
Undirected = Annotated[bool, typer.Option("--undirected", help="Follow edges both ways.")]
Out = Annotated[
    Path | None,
    typer.Option(metavar="FILE.csv", help="Write each vertex's depth, or -1 if it is unreached."),
]


@app.command()
def bfs(
    graph: Graph,
    cache_size: CacheSize = None,
    source: Source = None,
    undirected: Undirected = False,
    out: Out = None,
    device: DeviceName = None,
) -> None:
    """Search breadth first, reading the edges through a cache on the device."""
    import warpstore as ws
    from warpstore.graph import results
    from warpstore.graph.bfs import bfs as search
    from warpstore.graph.load import load

    chosen_size = None if cache_size is None else _parse_cache_size(cache_size)
    if out is not None:
        results.check_destination(out, graph)
    dev = ws.device(device)

    with scratch.folder() as folder, progress_bar() as progress:
        csr = load(graph, Path(folder), undirected=undirected, progress=progress)
        start = csr.first_with_edges() if source is None else csr.vertex_of(source)
        size = chosen_size or _default_cache_size(csr)
        progress("Searching", 0, 0)
        with ws.Cache(size, page_size=_PAGE_SIZE, device=dev) as cache:
            traversal = search(csr.offsets, cache.open(csr.neighbours), start, dev)
            capacity, stats = cache.capacity, cache.stats()
        if out is not None:
            results.write_csv(out, csr, traversal.depths, progress)

    reached = _count(int((traversal.depths >= 0).sum()), "vertex", "vertices")
    speed = _rate(traversal.edges, traversal.seconds)
    rows = [
        ("device", str(dev)),
        *_describe(graph, csr),
        ("cache", f"{format_size(capacity)} for {format_size(csr.edge_bytes)} of edges"),
        ("reached", f"{reached} from vertex {csr.id_of(start)}, to depth {traversal.depths.max()}"),
        ("time", _duration(traversal.seconds)),
        ("speed", f"{speed} edges a second, over {_count(traversal.edges, 'edge', 'edges')}"),
        ("hit rate", _hit_rate(stats.hits, stats.misses)),
        ("bytes read", format_size(stats.bytes_read)),
    ]
    show(rows if out is None else [*rows, ("wrote", str(out))])


def _parse_cache_size(text: str) -> int:
    size = parse_size(text)
    if size < _SMALLEST_CACHE:
        raise ValueError(f"--cache must be at least {format_size(_SMALLEST_CACHE)}, not {text}")
    return size


def _default_cache_size(csr: "Csr") -> int:
    pages = math.ceil(csr.edge_bytes / 8 / _PAGE_SIZE)
    return max(pages * _PAGE_SIZE, _SMALLEST_CACHE)


def _describe(name: str, csr: "Csr") -> list[tuple[str, str]]:
    vertices, edges = _count(csr.vertices, "vertex", "vertices"), _count(csr.edges, "edge", "edges")
    kind = "undirected, so counted from each end" if csr.undirected else "directed"
    rows = [("graph", f"{name}: {vertices}, {edges} ({kind})")]
    return [*rows, ("", csr.note)] if csr.note else rows


def _count(number: int, singular: str, plural: str) -> str:
    return f"{number:,} {singular if number == 1 else plural}"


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
    return f"{hits / lookups:.1%} of {_count(lookups, 'lookup', 'lookups')}" if lookups else "none"
