"""The `warpstore bench` command."""

from pathlib import Path
from typing import Annotated

import typer

from warpstore.bench.timing import Cost, Figure, format_number
from warpstore.cli.options import DeviceName
from warpstore.cli.terminal import progress_bar, show

Names = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="NAME",
        help="calls, feed, array, graph, disk, log, skiplist, store, jit, loader, cpu, check "
        "or start. Default: all.",
    ),
]
Json = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Save the figures as JSON.")
]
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
Ops = Annotated[
    int, typer.Option(metavar="N", help="For skiplist: the operations of each thread in a mix.")
]


def bench(
    names: Names = None,
    json: Json = None,
    plot: Plot = None,
    mix: Mix = None,
    ops_per_thread: Ops = 16,
    device: DeviceName = None,
) -> None:
    """Measure warpstore against its baselines, and verify every result.

    A bar is the target that warpstore aims for. The exit status is 0 even if one is missed.
    Temporary files go to TMPDIR, and take up to 20 GiB on a GPU.
    """
    import warpstore as ws
    from warpstore.bench import reports, requirements, skiplists, suite

    for name in names or ():
        if name not in suite.BENCHMARKS:
            raise ValueError(f"there is no benchmark {name!r}; try {', '.join(suite.BENCHMARKS)}")
    mixes = skiplists.Mixes.parse(mix or (), ops_per_thread)
    benchmarks = suite.BENCHMARKS | {"skiplist": lambda dev: suite.skiplist(dev, mixes)}
    reports.check_destinations(json, plot)
    dev = ws.device(device)
    requirements.require_for(names or suite.BENCHMARKS, dev)
    results: list[reports.Result] = []
    for name in dict.fromkeys(names or suite.BENCHMARKS):
        result = reports.Result(name, suite.conditions(name, dev), [])
        with progress_bar() as progress:
            progress(f"Measuring {name}", 0, 0)
            result.figures.extend(benchmarks[name](dev))
        show([(name, result.conditions)])
        show((figure.work, _format_figure(figure)) for figure in result.figures)
        results.append(result)
        if json is not None:
            reports.write_json(json, results)  # now, since a later benchmark may fail
    if plot is not None:
        from warpstore.bench import chart

        chart.write(plot, results)


def _format_figure(figure: Figure | Cost) -> str:
    text = f"{format_number(figure.value):>7} {figure.unit}"
    if isinstance(figure, Cost):
        for name, value, stopped in figure.peers:
            text += f"; {name}"
            if value is not None:
                text += f" {'more than ' * stopped}{format_number(value)}"
        if figure.bar is not None:
            text += f"; bar {format_number(figure.bar)} {_verdict(figure.value <= figure.bar)}"
        return text
    text += f", {format_number(figure.ratio)} x {figure.peer} ({format_number(figure.peer_value)})"
    if figure.ceiling is not None:
        text += f"; ceiling {format_number(figure.ceiling)}"
    if figure.bar is not None:
        text += f"; bar {format_number(figure.bar)} x {_verdict(figure.ratio >= figure.bar)}"
    if figure.least is not None:
        met = figure.value >= figure.least
        text += f"; bar {format_number(figure.least)} {figure.unit} {_verdict(met)}"
    return text


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"
