import re

import pytest

from warpstore.bench import reports
from warpstore.bench.timing import Cost, Figure

chart = pytest.importorskip("warpstore.bench.chart")

FIGURES = [
    Figure("near", "GB/s", 8, "a copy", 10, bar=0.7),
    Figure("near", "GB/s", 8, "a loop", 0.008, bar=2000),
    Figure("too few", "M/s", 30, "a sort", 10, least=40),
    Cost("too long", "s", 4, bar=3, peer="a read", peer_value=2),
    Cost("$checked$", "x slower", 5, bar=15, peer="a tool", peer_value=100, peer_stopped=True),
    Cost("alone", "s", 1),
]
RESULTS = [reports.Result("some", "a device", FIGURES), reports.Result("none", "a device", [])]


@pytest.fixture
def saved(tmp_path):
    reports.write_json(tmp_path / "figures.json", RESULTS)
    return tmp_path / "figures.json"


def ratios(path):
    """Each ratio that is written at the right, and whether it has the colour of a miss."""
    found = re.findall(r"anchor: end; fill: (#\w+).*>(.*).</text>", path.read_text())
    return [(ratio, color == chart._MISSED) for color, ratio in found]


def test_each_figure_with_a_peer_has_its_ratio_and_a_miss_stands_out(tmp_path):
    chart.write(tmp_path / "chart.svg", RESULTS)
    assert ratios(tmp_path / "chart.svg") == [
        ("0.80", False),
        ("1,000", True),
        ("3.00", True),
        ("0.50", True),
        ("&gt;20", False),
    ]


@pytest.mark.parametrize("suffix", ["svg", "png", "pdf"])
def test_saved_figures_give_the_same_file(saved, tmp_path, suffix):
    first, second = tmp_path / f"first.{suffix}", tmp_path / f"second.{suffix}"
    chart.write(first, RESULTS[:1])
    chart.redraw(saved, second)
    assert first.read_bytes() == second.read_bytes()


def test_globs_pick_figures(saved, tmp_path):
    chart.redraw(saved, tmp_path / "chart.svg", "* against a copy", "too few*")
    assert ratios(tmp_path / "chart.svg") == [("0.80", False), ("3.00", True)]
    with pytest.raises(ValueError, match="matches 'far'"):
        chart.redraw(saved, tmp_path / "chart.svg", "near*", "far")
