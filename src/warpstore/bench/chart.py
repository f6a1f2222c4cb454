"""A chart of each figure as a multiple of its peer's speed.

Everything is placed in points from the top left, so that no font's metrics move anything and the
same figures give the same file. The chart has its own white card, for light and dark pages alike.
"""

import fnmatch
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.figure
import matplotlib.style
from matplotlib.patches import FancyBboxPatch, Rectangle

from warpstore.bench.reports import Result, read_json
from warpstore.bench.timing import Cost, Figure, format_number

_WIDTH, _MARGIN = 660, 18
_PLOT_LEFT, _PLOT_WIDTH = 345, 235
_LINE, _ROW, _THICKNESS = 12, 33, 15
_LARGEST_LINEAR = 4  # past this ratio, a panel's scale is logarithmic
_INK, _FAINT, _RULE = "#1f2328", "#59636e", "#d1d9e0"
_MET, _MISSED = "#2f7ed8", "#d9620f"
_TIMES = "\N{MULTIPLICATION SIGN}"
_STYLE = {
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "svg.fonttype": "none",
    "svg.hashsalt": "warpstore",
    "text.parse_math": False,
}
_UNDATED = {".svg": {"Date": None, "Creator": None}, ".pdf": {"CreationDate": None}}


class _Row(NamedTuple):
    work: str
    detail: str
    ratio: float
    bar: float | None  # as a ratio
    at_least: bool  # the peer was stopped

    @property
    def missed(self) -> bool:
        return self.bar is not None and self.ratio < self.bar


def write(path: Path, results: Sequence[Result]) -> None:
    """Draw the chart to a file. Figures with no peer are left out."""
    panels = [
        (
            f"{name}: {conditions}",
            [_row(f, f.peer_value) for f in _by_peer(figures) if f.peer_value],
        )
        for name, conditions, figures in results
    ]
    with matplotlib.style.context(["default", _STYLE]):
        card = _Card()
        card.heading([row for _, rows in panels for row in rows])
        for title, rows in panels:
            card.panel(title, rows)
        card.save(path)


def redraw(json_path: str, chart_path: str, *globs: str) -> None:
    """Draw a chart from a `bench --json` file. Globs select figures by "WORK against PEER"."""
    results = [r._replace(figures=_by_peer(r.figures)) for r in read_json(Path(json_path))]
    titles = {each: f"{each.work} against {each.peer}" for r in results for each in r.figures}
    picked: set[str] = set()
    for glob in globs or ["*"]:
        if not (found := fnmatch.filter(titles.values(), glob)):
            raise ValueError(f"no figure in {json_path} matches {glob!r}")
        picked.update(found)
    for result in results:
        result.figures[:] = [each for each in result.figures if titles[each] in picked]
    write(Path(chart_path), [result for result in results if result.figures])


def _by_peer(figures: Sequence[Figure | Cost]) -> list[Figure | Cost]:
    """Split each cost that has several peers into one for each."""
    split: list[Figure | Cost] = []
    for figure in figures:
        if isinstance(figure, Cost) and figure.more_peers:
            split += [figure.beside([peer]) for peer in figure.peers]
        else:
            split.append(figure)
    return split


def _row(figure: Figure | Cost, peer_value: float) -> _Row:
    ours, peer = format_number(figure.value), (figure.peer or "").rstrip(",")
    stopped = isinstance(figure, Cost) and figure.peer_stopped
    detail = f"{ours} {figure.unit}, against {peer}: {'over ' * stopped}{format_number(peer_value)}"
    if isinstance(figure, Cost):
        bar = figure.bar and peer_value / figure.bar
        return _Row(figure.work, detail, peer_value / figure.value, bar, stopped)
    bars = filter(None, (figure.bar, figure.least and figure.least / peer_value))
    return _Row(figure.work, detail, figure.ratio, max(bars, default=None), stopped)


class _Scale:
    """A linear axis from zero, or for large ratios a logarithmic one whose bars start at 1."""

    def __init__(self, rows: Sequence[_Row]) -> None:
        ratios = [1, *(row.ratio for row in rows), *(row.bar for row in rows if row.bar)]
        self._linear = max(ratios) <= _LARGEST_LINEAR
        self.origin = 0 if self._linear else 1
        if self._linear:
            self._low, self._high = 0, max(2, math.ceil(max(ratios)))
        else:
            self._low = math.floor(math.log10(min(ratios)))
            self._high = math.ceil(math.log10(max(ratios)))
        steps = range(self._low, self._high + 1)
        self.ticks = [step if self._linear else 10.0**step for step in steps]

    def x(self, ratio: float) -> float:
        place = ratio if self._linear else math.log10(ratio)
        return _PLOT_LEFT + _PLOT_WIDTH * (place - self._low) / (self._high - self._low)


class _Card:
    def __init__(self) -> None:
        self._canvas = matplotlib.figure.Figure()
        self._axes = self._canvas.add_axes((0, 0, 1, 1))
        self._axes.set_axis_off()
        self._y: float = _MARGIN

    def heading(self, rows: Sequence[_Row]) -> None:
        self._y += _LINE
        self._text(_MARGIN, self._y, "Speed, as a multiple of a peer's", 13, _INK, weight="bold")
        if any(row.bar for row in rows):
            self._box(_PLOT_LEFT, self._y - 9, 1.5, 11, _INK)
            self._text(_PLOT_LEFT + 7, self._y, "warpstore's target", 9, _FAINT)
        if any(row.missed for row in rows):
            self._box(_PLOT_LEFT + 118, self._y - 8, 9, 9, _MISSED)
            self._text(_PLOT_LEFT + 132, self._y, "target missed", 9, _FAINT)

    def panel(self, title: str, rows: Sequence[_Row]) -> None:
        self._y += _LINE
        self._box(_MARGIN, self._y, _WIDTH - 2 * _MARGIN, 0.75, _RULE)
        self._y += 4
        for line in textwrap.wrap(title + ("" if rows else "; no figure has a peer"), 125):
            self._y += _LINE
            self._text(_MARGIN, self._y, line, 9, _FAINT)
        if not rows:
            return
        scale, top = _Scale(rows), self._y + 8
        self._y = top
        for row in rows:
            self._draw(row, scale)
        for tick in scale.ticks:
            color = _FAINT if tick == 1 else _RULE
            self._box(scale.x(tick) - 0.4, top, 0.8, self._y - top, color, zorder=0.5)
            label = "the peer" if tick == 1 else format_number(tick) + _TIMES * bool(tick)
            self._text(scale.x(tick), self._y + 11, label, 8, _FAINT, ha="center")
        self._y += 11

    def save(self, path: Path) -> None:
        height = self._y + _MARGIN
        size = (0.5, 0.5), _WIDTH - 1, height - 1
        self._axes.add_artist(
            FancyBboxPatch(*size, "round,pad=0,rounding_size=6", fc="white", ec=_RULE, zorder=0)
        )
        self._axes.set(xlim=(0, _WIDTH), ylim=(height, 0))
        self._canvas.set_size_inches(_WIDTH / 72, height / 72)
        metadata = _UNDATED.get(path.suffix.lower())
        self._canvas.savefig(path, dpi=144, transparent=True, metadata=metadata)

    def _draw(self, row: _Row, scale: _Scale) -> None:
        top = self._y
        self._y += 3
        for text, size, color, width in ((row.work, 10, _INK, 60), (row.detail, 8.5, _FAINT, 70)):
            for line in textwrap.wrap(text, width):
                self._y += _LINE
                self._text(_MARGIN, self._y - 1, line, size, color)
        self._y += _ROW - 3 - 2 * _LINE
        middle = (top + self._y) / 2
        left, right = sorted((scale.x(scale.origin), scale.x(row.ratio)))
        color = _MISSED if row.missed else _MET
        self._box(left, middle - _THICKNESS / 2, right - left, _THICKNESS, color)
        if row.bar:
            self._box(scale.x(row.bar) - 0.75, middle - 10.5, 1.5, 21, _INK)
        ratio = f"{row.ratio:.2f}" if row.ratio < 10 else f"{row.ratio:,.0f}"
        label, color = f"{'>' * row.at_least}{ratio}{_TIMES}", _MISSED if row.missed else _INK
        self._text(_WIDTH - _MARGIN, middle + 4, label, 11, color, ha="right", weight="bold")

    def _text(self, x: float, y: float, text: str, size: float, color: str, **more: Any) -> None:
        self._axes.text(x, y, text, size=size, color=color, **more)

    def _box(
        self, x: float, y: float, width: float, height: float, color: str, zorder: float = 1
    ) -> None:
        box = Rectangle((x, y), width, height, fc=color, lw=0, zorder=zorder, clip_on=False)
        self._axes.add_artist(box)
