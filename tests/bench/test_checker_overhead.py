"""`warpstore bench check`, at a size that says nothing of speed."""

import sys
from contextlib import nullcontext

import pytest
from racing import ScriptedEngine, finding

import warpstore as ws
from warpstore.bench import checker_overhead, checker_workloads, racecheck, timing
from warpstore.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def few_trials(monkeypatch):
    monkeypatch.setattr(timing, "TRIALS", 1)


def stand_in(folder, body):
    """For compute-sanitizer. `program` is what it was asked to run."""
    tool = folder / "tool"
    tool.write_text(f"#!{sys.executable}\nimport os, sys\nprogram = sys.argv[3:]\n{body}\n")
    tool.chmod(0o755)
    return str(tool)


@pytest.mark.parametrize("name", checker_workloads.WORKLOADS)
def test_a_workload_is_right_and_makes_the_launches_it_claims(dev, name):
    workload = checker_workloads.WORKLOADS[name](dev, checker_workloads.TINY)
    with ws.check(strict=True) as report:
        workload.trial(nullcontext())
    assert (report.launches, report.complete) == (workload.launches, True)


@pytest.mark.parametrize("gaps", [(), ["a bound was hit"]])
def test_a_report_that_is_not_clean_and_complete_stops_it(cpu, monkeypatch, gaps):
    ScriptedEngine(monkeypatch).queue(*([] if gaps else [finding()]), gaps=gaps)
    monkeypatch.setattr(checker_workloads, "require", lambda correct, what: None)
    with pytest.raises(ws.Error, match="should check clean and complete"):
        checker_overhead.time_workload(cpu, "saxpy")


def test_the_peers_child_times_each_workload(cpu, tmp_path):
    tool = stand_in(tmp_path, "os.execv(program[0], program)")
    timings = racecheck.time_workloads(tool, cpu, ["saxpy", "spin lock"])
    assert list(timings) == ["saxpy", "spin lock"]
    assert all(each.seconds > 0 and not each.stopped for each in timings.values())


def test_a_workload_at_the_limit_is_stopped_and_the_next_goes_on(cpu, tmp_path):
    body = """
from warpstore.bench import racecheck
for name in program[6:]:
    if name == "matmul":
        with racecheck._watchdog(0.01):
            while True: pass
    print(f"timed {name}: 0.5", flush=True)"""
    timings = racecheck.time_workloads(stand_in(tmp_path, body), cpu, ["scan", "matmul", "bfs"])
    assert timings["matmul"] == racecheck.Timing(racecheck.LIMIT, stopped=True)
    assert timings["scan"] == timings["bfs"] == racecheck.Timing(0.5)


def test_a_peer_that_fails_says_why(cpu, tmp_path):
    tool = stand_in(tmp_path, "print('========= Error: Device not supported')")
    failure = racecheck.Timing(None, failure="Error: Device not supported")
    assert racecheck.time_workloads(tool, cpu, ["a", "b"]) == {"a": failure, "b": failure}


def test_the_figures_beside_their_peers(cpu, monkeypatch, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    theirs = dict.fromkeys(checker_workloads.WORKLOADS, racecheck.Timing(100))
    theirs["scan"] = racecheck.Timing(25600, stopped=True)
    monkeypatch.setattr(racecheck, "find_tool", lambda gpu: "tool")
    monkeypatch.setattr(racecheck, "time_workloads", lambda *_: theirs)
    monkeypatch.setattr(
        checker_overhead, "time_workload", lambda _, name: checker_overhead.Times(name, 2, 8)
    )
    with pytest.raises(SystemExit):
        main(["bench", "check", "--device", "cpu", "--plot", str(tmp_path / "chart.svg")])
    assert "against racecheck" in (tmp_path / "chart.svg").read_text()
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "saxpy 4 x slower; racecheck 50" in rows
    assert "scan 4 x slower; racecheck more than 12,800" in rows
    assert rows[-1] == "geometric mean 4 x slower; racecheck more than 100"
