"""SIGKILL, for a store's writer and for the example."""

import runpy
from pathlib import Path

import pytest
from stores import stored
from support import run_script, start_script

EXAMPLE = Path(__file__).parents[2] / "examples" / "embeddings.py"


@pytest.mark.slow
def test_a_kill_leaves_whole_batches_and_every_acknowledged_one(dev, tmp_path):
    kills = 20 if dev.name == "cpu" else 6
    done = run_script(Path(__file__).with_name("killer.py").read_text(), dev, tmp_path, kills, 0)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) >= 3 * kills


@pytest.mark.slow
def test_training_goes_on_from_where_it_was_killed(dev, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WARPSTORE_DEVICE", dev.name)
    killed, whole, example = tmp_path / "killed", tmp_path / "whole", runpy.run_path(EXAMPLE)
    with start_script(EXAMPLE.read_text(), dev, killed, 10**9) as process:
        assert any(line.startswith("step 3:") for line in process.stdout)
        process.kill()
    done = int.from_bytes(stored(killed)[1][1:], "little")
    for path in (killed, whole):
        example["main"](path, done + 8)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == f"steps done before: {done}"
    assert done >= 3
    assert stored(killed) == stored(whole)
    assert float(lines[-1].split()[-1]) < float(lines[10].split()[-1]) * 0.9
    assert sum(map(len, stored(whole)[0].values())) == 4 * example["CACHE_BYTES"]
