"""`warpstore bench`."""

from pathlib import Path
from typing import Annotated

import typer

from warpstore.bench.measuring import Cost, Figure
from warpstore.cli.options import DeviceName
from warpstore.cli.terminal import progress_bar, show

Names = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="NAME",
        help="array, graph, disk, log, skiplist, store, jit, loader, cpu, check or start. "
        "Default: all.",
    ),
]
Json = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Save the figures.")]
Plot = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Save a chart, as .png, .svg or .pdf.")
]
Mix = Annotated[
    list[str] | None,
    typer.Option(
        metavar="I/E/F",
        help="For skiplist: percent of inserts, erases and finds. Default: 20/20/60 and 40/40/20.",
    ),
]
Ops = Annotated[int, typer.Option(metavar="N", help="For skiplist: a thread's share of a mix.")]


def bench(
    names: Names = None,
    json: Json = None,
    plot: Plot = None,
    mix: Mix = None,
    ops_per_thread: Ops = 16,
    device: DeviceName = None,
) -> None:
    """Measure warpstore beside its peers, and check every result."""
    import warpstore as ws
    from warpstore.bench import ordered, reports, suite

    for name in names or ():
        if name not in suite.BENCHMARKS:
            raise ValueError(f"there is no benchmark {name!r}; try {', '.join(suite.BENCHMARKS)}")
    mixes = ordered.Mixes.parse(mix or (), ops_per_thread)
    benchmarks = suite.BENCHMARKS | {"skiplist": lambda dev: suite.skiplist(dev, mixes)}
    reports.check_destinations(json, plot)
    dev = ws.device(device)
    results: list[reports.Result] = []
    for name in dict.fromkeys(names or suite.BENCHMARKS):
        result = reports.Result(name, suite.conditions(name, dev), [])
        with progress_bar() as progress:
            progress(f"Measuring {name}", 0, 0)
            result.figures.extend(benchmarks[name](dev))
        show([(name, result.conditions)])
        show((figure.work, _compare(figure)) for figure in result.figures)
        results.append(result)
    if json is not None:
        reports.write_json(json, results)
    if plot is not None:
        reports.write_chart(plot, results)


def _compare(figure: Figure | Cost) -> str:
    text = f"{_number(figure.value):>7} {figure.unit}"
    if isinstance(figure, Cost):
        if figure.peer is not None:
            text += f"; {figure.peer}"
        if figure.peer_value is not None:
            text += f" {'more than ' * figure.peer_stopped}{_number(figure.peer_value)}"
        if figure.bar is not None:
            text += f"; bar {figure.bar:g} {_verdict(figure.value <= figure.bar)}"
        return text
    text += f", {_number(figure.ratio)} x {figure.peer} ({_number(figure.peer_value)})"
    if figure.ceiling is not None:
        text += f"; ceiling {_number(figure.ceiling)}"
    if figure.bar is not None:
        text += f"; bar {figure.bar:,g} x {_verdict(figure.ratio >= figure.bar)}"
    if figure.least is not None:
        text += f"; bar {figure.least:,g} {figure.unit} {_verdict(figure.value >= figure.least)}"
    return text


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"
