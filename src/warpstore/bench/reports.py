"""Saves and loads figures as JSON, and validates the output paths."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from warpstore.bench.timing import Cost, Figure, Peer
from warpstore.extras import require

_CHART_SUFFIXES = (".png", ".svg", ".pdf")


class Result(NamedTuple):
    name: str
    conditions: str
    figures: list[Figure | Cost]


def check_destinations(json_path: Path | None, chart_path: Path | None) -> None:
    """Raise ValueError for a bad output path. Call it before measuring, to fail early."""
    for path in filter(None, (json_path, chart_path)):
        if problem := _why_unwritable(path):
            raise ValueError(f"cannot write {path}: {problem}")
    if chart_path is None:
        return
    if chart_path.suffix.lower() not in _CHART_SUFFIXES:
        suffixes = ", ".join(_CHART_SUFFIXES)
        raise ValueError(f"a chart's name ends in one of {suffixes}, and {chart_path} does not")
    if json_path is not None and json_path.resolve() == chart_path.resolve():
        raise ValueError(f"the figures and the chart cannot both go to {chart_path}")
    require("matplotlib", "bench", "a chart")


def write_json(path: Path, results: list[Result]) -> None:
    benchmarks = [
        {
            "name": name,
            "conditions": conditions,
            "figures": [dataclasses.asdict(each) for each in figures],
        }
        for name, conditions, figures in results
    ]
    path.write_text(json.dumps({"version": 1, "benchmarks": benchmarks}, indent=2) + "\n")


def read_json(path: Path) -> list[Result]:
    return [
        Result(each["name"], each["conditions"], list(map(_figure, each["figures"])))
        for each in json.loads(path.read_text())["benchmarks"]
    ]


def _figure(fields: dict[str, Any]) -> Figure | Cost:
    if "peer_stopped" not in fields:
        return Figure(**fields)
    more = tuple(Peer(*each) for each in fields.pop("more_peers", ()))
    return Cost(**fields, more_peers=more)


def _why_unwritable(path: Path) -> str | None:
    if path.is_dir():
        return "it is a folder"
    if not path.parent.is_dir():
        return "its folder does not exist"
    return None if os.access(path if path.exists() else path.parent, os.W_OK) else "it is read-only"
