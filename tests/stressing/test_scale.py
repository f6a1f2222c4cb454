import sys
from pathlib import Path

import numpy as np
import pytest

from stress.assertions import WrongResultError
from stress.scale import __main__ as command
from stress.scale import cpu_device, graph_verification, keys
from stress.scale.parts import PARTS
from stress.scale.steps import Plan, Step
from warpstore import graph
from warpstore.bench.suite import Workload

ROOT = Path(__file__).parents[2]
TINY = Workload(file_bytes=1 << 18, graph_scale=6, simulated_threads=256, keys=256)


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.slow
def test_each_part_runs(dev, tmp_path, monkeypatch, name):
    monkeypatch.setattr(cpu_device, "_LAUNCHES", 1)
    rows = list(PARTS[name].measure(Plan(dev, TINY, 2, tmp_path)))
    assert len(rows) >= 3
    assert all(row.seconds > 0 and row.host_bytes > 0 for row in rows)


def test_a_step_sees_memory_that_is_gone_by_its_end(dev):
    with (step := Step(dev, "", "", 1)):
        dev.empty(64 << 20, "u1")
        held = np.ones(64 << 20, "u1")
        while step.row().added_host_bytes < held.nbytes // 2:
            pass
        del held
    assert step.row().added_host_bytes >= 32 << 20
    assert dev.name == "cpu" or step.row().gpu_bytes >= 64 << 20


def test_wrong_keys_are_found(dev):
    numbers, made = keys.make(dev, range(100), 100)
    with pytest.raises(WrongResultError):
        keys.verify(numbers, made, "keys out of order", rising=True)
    with pytest.raises(WrongResultError):
        keys.verify(dev.zeros(100, "uint64"), made, "other keys' values")


def test_one_wrong_edge_depth_or_label_is_found(dev, tmp_path):
    graph.convert("rmat:6", folder := tmp_path / "graph", undirected=True)
    offsets, edges = (np.load(folder / f"{name}.npy") for name in ("offsets", "neighbours"))
    depths, labels = graph.bfs(folder, device=dev).values, graph.cc(folder, device=dev).values
    for spoilt, verify in [
        (edges, lambda: graph_verification.verify_edges(offsets, edges, 6)),
        (depths, lambda: graph_verification.verify_depths(offsets, edges, depths)),
        (labels, lambda: graph_verification.verify_components(offsets, edges, depths, labels)),
    ]:
        verify()
        spoilt[9] += 1
        with pytest.raises(WrongResultError):
            verify()
        spoilt[9] -= 1


@pytest.mark.slow
def test_the_command_prints_both_sizes_and_fails_with_a_part(cpu, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "src"), prepend=":")
    monkeypatch.setattr(sys, "argv", ["scale", "log", "--device=cpu", "--times=2"])
    assert command.main() == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("reopen")]
    assert ["2.0x" in line for line in lines] == [False, True]
    sys.argv.append("--patience=0.01")
    assert command.main() == 1
