"""What the tests of other libraries' kernels share. Racing lines end in `RACE`."""

import importlib.util
import inspect
import os
from pathlib import Path

import pytest

import warpstore as ws


def needs_gpu_and(library):
    """Skips the calling module, before it imports the library."""
    if importlib.util.find_spec(library) is None or ws.device().name == "cpu":
        pytest.skip(f"it needs a GPU and {library}", allow_module_level=True)


def with_this_package():
    """The environment for a child process. PYTHONPATH may also pick a library's version."""
    paths = str(Path(ws.__file__).parents[1]), os.environ.get("PYTHONPATH")
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def marked(function):
    path = inspect.getsourcefile(function)
    lines, first = inspect.getsourcelines(function)
    return {(path, n) for n, line in enumerate(lines, first) if line.rstrip().endswith("RACE")}


def marked_in(path):
    lines = enumerate(Path(path).read_text().split("\n"), 1)
    return {(str(path), number) for number, line in lines if line.endswith(" RACE")}


def assert_races_at(report, lines):
    assert report.complete, str(report)
    found = {(each.file, each.line) for race in report.findings for each in race.accesses}
    assert found == lines, str(report)


def assert_unchecked(report, reason):
    assert len(report.gaps) == 1, str(report)
    assert reason in report.gaps[0]
