"""`warpstore bench`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warpstore.cli.options import DeviceName
from warpstore.cli.terminal import progress_bar, show

if TYPE_CHECKING:
    from warpstore.bench.measuring import Figure

Names = Annotated[
    list[str] | None, typer.Argument(metavar="[NAME]...", help="array or cpu. Default: both.")
]
Json = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Save the figures.")]
Plot = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Save a chart, as .png, .svg or .pdf.")
]


def bench(
    names: Names = None, json: Json = None, plot: Plot = None, device: DeviceName = None
) -> None:
    """Measure warpstore beside its peers, and check every result."""
    import warpstore as ws
    from warpstore.bench import reports, suite

    for name in names or ():
        if name not in suite.BENCHMARKS:
            raise ValueError(f"there is no benchmark {name!r}; try {' or '.join(suite.BENCHMARKS)}")
    reports.check_destinations(json, plot)
    dev = ws.device(device)
    results: list[reports.Result] = []
    for name in dict.fromkeys(names or suite.BENCHMARKS):
        result = reports.Result(name, suite.conditions(name, dev), [])
        with progress_bar() as progress:
            progress(f"Measuring {name}", 0, 0)
            result.figures.extend(suite.BENCHMARKS[name](dev))
        show([(name, result.conditions)])
        show((figure.work, _compare(figure)) for figure in result.figures)
        results.append(result)
    if json is not None:
        reports.write_json(json, results)
    if plot is not None:
        reports.write_chart(plot, results)


def _compare(figure: "Figure") -> str:
    text = (
        f"{figure.value:9,.1f} {figure.unit}, {figure.ratio:,.2f} x {figure.peer} "
        f"({figure.peer_value:,.1f})"
    )
    if figure.ceiling is not None:
        text += f"; ceiling {figure.ceiling:,.1f}"
    if figure.bar is not None:
        text += f"; bar {figure.bar:,g} x {'met' if figure.ratio >= figure.bar else 'MISSED'}"
    return text
