"""`warpstore graph`."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from warpstore import scratch
from warpstore.cli import graph_report as report
from warpstore.cli.options import DeviceName
from warpstore.cli.terminal import progress_bar, show
from warpstore.graph import results
from warpstore.graph.algorithms.pagerank import DAMPING, TOLERANCE, check_settings
from warpstore.graph.csr import Csr
from warpstore.graph.runner import Outcome, Runner

app = typer.Typer(help="Run a graph algorithm over edges that stay on disk.", no_args_is_help=True)

Graph = Annotated[
    str,
    typer.Argument(
        metavar="GRAPH",
        help="An edge list (SNAP, KONECT, CSV) or a Matrix Market file, compressed or not; a .bel "
        "set; a converted folder; or rmat:SCALE, a generated graph of 2^SCALE vertices.",
    ),
]
CacheSize = Annotated[
    str | None,
    typer.Option(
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
# Accepted and ignored, so that the same options work for all four algorithms.
UnusedSource = Annotated[int | None, typer.Option(hidden=True)]
Columns = Annotated[
    str | None,
    typer.Option(
        metavar="FROM,TO[,WEIGHT]",
        help="An edge list's columns: names in its header, or positions counted from 1.",
    ),
]
Header = Annotated[
    bool, typer.Option("--header", help="Treat the first row as a header, even if it is numeric.")
]
Directed = Annotated[
    bool, typer.Option("--directed", help="Treat edges as directed, whatever the edge list says.")
]
Undirected = Annotated[bool, typer.Option("--undirected", help="Follow edges both ways.")]
Weights = Annotated[
    str,
    typer.Option(
        metavar="KIND",
        help="auto, for the file's own; none, to count each edge as 1; decimal-point or "
        "decimal-comma, for how they are written; or uint32 or float32, for a .bel.val file.",
    ),
]
Out = Annotated[
    Path | None, typer.Option(metavar="FILE.csv", help="Write a vertex,value row for each vertex.")
]


@app.command()
def bfs(
    graph: Graph,
    cache: CacheSize = None,
    source: Source = None,
    columns: Columns = None,
    header: Header = False,
    directed: Directed = False,
    undirected: Undirected = False,
    out: Out = None,
    device: DeviceName = None,
) -> None:
    """Search breadth first. A vertex's value is its depth, or -1 if it is unreached."""

    def solve(runner: Runner, csr: Csr) -> tuple[Outcome, report.Rows]:
        outcome = runner.bfs(csr, source)
        return outcome, report.depths(csr, source, outcome.run)

    _run(solve, graph, cache, out, device, **_options(columns, header, directed, undirected))


@app.command()
def cc(
    graph: Graph,
    cache: CacheSize = None,
    source: UnusedSource = None,
    columns: Columns = None,
    header: Header = False,
    directed: Annotated[bool, typer.Option("--directed", hidden=True)] = False,
    undirected: Annotated[
        bool, typer.Option("--undirected", help="Ignored: components follow edges both ways.")
    ] = False,
    out: Out = None,
    device: DeviceName = None,
) -> None:
    """Find weak components. A vertex's value is the smallest id in its component."""

    def solve(runner: Runner, csr: Csr) -> tuple[Outcome, report.Rows]:
        outcome = runner.cc(csr)
        return outcome, report.components(outcome.run) + report.unused(source)

    options = _options(columns, header, directed=False, undirected=False)
    _run(solve, graph, cache, out, device, any_direction=True, **options)


@app.command()
def sssp(
    graph: Graph,
    cache: CacheSize = None,
    source: Source = None,
    columns: Columns = None,
    header: Header = False,
    directed: Directed = False,
    undirected: Undirected = False,
    weights: Weights = "auto",
    out: Out = None,
    device: DeviceName = None,
) -> None:
    """Find shortest paths. A vertex's value is its distance, or inf if it is unreached."""

    def solve(runner: Runner, csr: Csr) -> tuple[Outcome, report.Rows]:
        outcome = runner.sssp(csr, source)
        return outcome, report.weights(csr) + report.distances(csr, source, outcome.run)

    options = _options(columns, header, directed, undirected)
    _run(solve, graph, cache, out, device, weights=weights, **options)


@app.command()
def pagerank(
    graph: Graph,
    cache: CacheSize = None,
    source: UnusedSource = None,
    columns: Columns = None,
    header: Header = False,
    directed: Directed = False,
    undirected: Undirected = False,
    damping: Annotated[
        float, typer.Option(metavar="D", help="The chance of following an edge.")
    ] = DAMPING,
    tolerance: Annotated[
        float, typer.Option(metavar="T", help="Stop when a pass's total change is less than this.")
    ] = TOLERANCE,
    out: Out = None,
    device: DeviceName = None,
) -> None:
    """Rank the vertices, ignoring weights. The values add up to 1."""
    check_settings(damping, tolerance)

    def solve(runner: Runner, csr: Csr) -> tuple[Outcome, report.Rows]:
        outcome = runner.pagerank(csr, damping, tolerance)
        return outcome, report.ranks(csr, outcome.run) + report.unused(source)

    _run(solve, graph, cache, out, device, **_options(columns, header, directed, undirected))


@app.command(short_help="Write a graph as a folder that loads quickly.")
def convert(
    graph: Graph,
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="It must not exist yet.")],
    columns: Columns = None,
    header: Header = False,
    directed: Directed = False,
    undirected: Undirected = False,
    weights: Weights = "auto",
    device: Annotated[str | None, typer.Option(hidden=True)] = None,  # every command takes it
) -> None:
    """Write a graph as a folder of .npy files, which loads with no parsing or sorting."""
    from warpstore.graph import sources

    options = _options(columns, header, directed, undirected)
    with progress_bar() as progress:
        csr = sources.convert(graph, folder, weights=weights, progress=progress, **options)
    show([*report.graph(graph, csr), *report.weights(csr), ("wrote", str(folder))])


def _options(columns: str | None, header: bool, directed: bool, undirected: bool) -> dict[str, Any]:
    chosen = None if columns is None else _split_columns(columns)
    return {"columns": chosen, "header": header, "directed": directed, "undirected": undirected}


def _split_columns(text: str) -> list[str] | list[int]:
    """Parse --columns. Numbers are positions, unless one is 0: then they are pandas' names."""
    rows = csv.reader(text.splitlines(), skipinitialspace=True)
    names = [name.strip() for row in rows for name in row]
    if all(name.isdecimal() and int(name) for name in names):
        return list(map(int, names))
    return names


def _run(
    solve: Callable[[Runner, Csr], tuple[Outcome, report.Rows]],
    graph: str,
    cache: str | None,
    out: Path | None,
    device: str | None,
    **options: Any,
) -> None:
    from warpstore.graph.sources import files_of, load

    if out is not None:
        results.check_destination(out, files_of(graph))
    with scratch.folder() as folder, progress_bar() as progress:
        runner = Runner(cache, device, progress)
        csr = load(graph, Path(folder), progress=progress, **options)
        outcome, findings = solve(runner, csr)
        if out is not None:
            results.write_csv(out, csr, outcome.run.values, progress)
    rows = [("device", str(runner.device)), *report.graph(graph, csr), *findings]
    rows += report.costs(outcome)
    show(rows if out is None else [*rows, ("wrote", str(out))])
