import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.slow, pytest.mark.no_memcheck("it runs in a child")]


@pytest.fixture
def soak(dev, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "src"), prepend=":")
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def run(*options):
        tiny = "--size=8", "--threads=3", "--seconds=1", "--shared-gpu", f"--device={dev.name}"
        command = [sys.executable, "-m", "stress.soak", *tiny, *options]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)

    return run


def test_every_job_runs_and_nothing_leaks(soak):
    done = soak()
    assert done.returncode == 0, done.stdout + done.stderr
    for work in ("arrays opened", "logs opened", "stores opened", "checks", "graph algorithms"):
        assert re.search(rf"(?m)^{work} +[1-9]", done.stdout)


def test_each_gauge_finds_its_leak(soak):
    done = soak("--plant=leaks")
    gauges = done.stdout.partition("slack\n")[2].partition("\n\n")[0].splitlines()
    assert done.returncode == 1
    assert len(gauges) >= 10, done.stderr
    assert all(line.endswith("LEAK") for line in gauges), done.stdout
    assert re.search(r"more objects of: list [1-9]", done.stdout)


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--plant=wrong"], "WrongResultError"), (["--plant=hang", "--patience=1"], " in _hang")],
)
def test_a_wrong_result_or_a_hang_ends_it(soak, options, words):
    done = soak(*options)
    assert done.returncode == 1
    assert words in done.stderr
