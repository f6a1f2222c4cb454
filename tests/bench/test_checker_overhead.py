"""`warpstore bench check`, at a size that says nothing of speed."""

import os
import sys
from contextlib import nullcontext

import numpy as np
import pytest
from racing import ScriptedEngine, finding

import warpstore as ws
from warpstore.bench import (
    checker_overhead,
    checker_real_workloads,
    checker_trials,
    checker_workloads,
    reports,
    sanitizer,
    timing,
)
from warpstore.checker.options import Options
from warpstore.checker.session import Check
from warpstore.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def few_trials(monkeypatch):
    monkeypatch.setattr(timing, "TRIALS", 1)


def stand_in(folder, body):
    """For compute-sanitizer. `program` is what it was asked to run."""
    path = folder / "sanitizer"
    head = "import os, sys, time\ntool, *program = sys.argv[2:]\nname, fifo = program[-2:]"
    path.write_text(f"#!{sys.executable}\n{head}\n{body}\n")
    path.chmod(0o755)
    return str(path)


def prepare(dev, name, **sizes):
    if reason := checker_real_workloads.left_out(dev).get(name):
        pytest.skip(reason)
    return checker_workloads.WORKLOADS[name](dev, checker_workloads.TINY._replace(**sizes))


@pytest.mark.parametrize("name", checker_workloads.WORKLOADS)
def test_a_workload_is_right_and_makes_the_launches_it_claims(dev, name):
    workload, check = prepare(dev, name), Check(Options(strict=True))
    workload.trial(check)
    assert (check.report.launches, check.report.complete) == (workload.launches, True)


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("name", checker_real_workloads.WORKLOADS)
def test_a_real_kernel_is_right_with_many_tiles(dev, name, seed):
    sizes = {"half_matrix_side": 512, "sequence": 256, "keys": 40 << 13, "repeats": 1}
    prepare(ws.device(dev.name, seed=seed), name, **sizes).trial(nullcontext())


@pytest.mark.parametrize("wrong", [np.uint32(1), np.float16(0.25), np.float16("nan")])
def test_one_wrong_element_stops_it(dev, wrong):
    before = np.zeros(1000, wrong.dtype)
    before[-1] = wrong
    workload = checker_trials.repeated(
        dev,
        checker_workloads.TINY,
        "idling",
        np.zeros_like(before),
        lambda out: lambda: None,
        before=before,
        tolerance=0.125,
    )
    with pytest.raises(ws.Error, match="wrong result: idling"):
        workload.trial(nullcontext())


@pytest.mark.parametrize("gaps", [(), ["a bound was hit"]])
def test_a_report_that_is_not_clean_and_complete_stops_it(cpu, monkeypatch, gaps):
    ScriptedEngine(monkeypatch).queue(*([] if gaps else [finding()]), gaps=gaps)
    monkeypatch.setattr(checker_trials, "require", lambda correct, what: None)
    with pytest.raises(ws.Error, match="should check clean and complete"):
        checker_overhead.time_workload(cpu, "histogram")


def test_a_child_times_a_workload_under_each_tool(cpu, tmp_path):
    program = stand_in(tmp_path, "os.execv(program[0], program)")
    timings = sanitizer.time_workloads(program, cpu, ["spin lock"])
    assert list(timings) == [("spin lock", "racecheck"), ("spin lock", "memcheck")]
    assert all(each.seconds > 0 and not each.stopped for each in timings.values())


def test_children_prepare_together_and_run_alone(cpu, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(4))
    body = f"""
def work(what, seconds):
    for edge in "(", ")":
        with open({str(tmp_path / "events")!r}, "a") as events:
            events.write(what + edge)
        time.sleep(seconds)
work("p", 0.2 if name == "b" else 0)
open(fifo).read()
work("r", 0.02)"""
    sanitizer.time_workloads(stand_in(tmp_path, body), cpu, ["a", "b"])
    preparing, running = (tmp_path / "events").read_text().split("r(", 1)
    assert (preparing.count("p)"), running) == (4, "r)" + "r(r)" * 3)


def test_a_workload_at_the_limit_is_stopped_and_the_next_goes_on(cpu, tmp_path):
    body = """
open(fifo).read()
if (name, tool) == ("matmul", "racecheck"):
    from warpstore.bench import sanitizer
    with sanitizer._watchdog(0.01):
        while True: pass
print("timed: 0.5")"""
    timings = sanitizer.time_workloads(stand_in(tmp_path, body), cpu, ["matmul", "bfs"])
    assert timings.pop(("matmul", "racecheck")) == sanitizer.Timing(sanitizer.LIMIT, stopped=True)
    assert list(timings.values()) == [sanitizer.Timing(0.5)] * 3


def test_a_peer_that_fails_says_why(cpu, tmp_path):
    program = stand_in(tmp_path, "print('========= Error: Device not supported')")
    failure = sanitizer.Timing(None, failure="Error: Device not supported")
    assert list(sanitizer.time_workloads(program, cpu, ["a"]).values()) == [failure] * 2


def test_a_peer_that_is_never_ready_is_ended(cpu, monkeypatch, tmp_path):
    monkeypatch.setattr(sanitizer, "_PREPARING_SECONDS", 0.05)
    timings = sanitizer.time_workloads(stand_in(tmp_path, "time.sleep(600)"), cpu, ["a"])
    assert {each.failure for each in timings.values()} == {"it did not end"}


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs the command with made-up times, and returns its lines."""
    theirs = {
        (name, tool): sanitizer.Timing(seconds)
        for name in checker_workloads.WORKLOADS
        for tool, seconds in (("racecheck", 100), ("memcheck", 20))
    }
    theirs["scan", "racecheck"] = sanitizer.Timing(25600, stopped=True)
    theirs["attention", "memcheck"] = sanitizer.Timing(None, failure="no room")
    monkeypatch.setattr(sanitizer, "find_program", lambda gpu: "sanitizer")
    monkeypatch.setattr(sanitizer, "time_workloads", lambda *_: theirs)

    def time_workload(device, name):
        return checker_overhead.Times(name, 2, 8 if name in checker_workloads.TEXTBOOK else 18)

    def run(*options):
        with pytest.raises(SystemExit):
            main(["bench", "check", "--device", "cpu", *map(str, options)])
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    monkeypatch.setattr(checker_overhead, "time_workload", time_workload)
    return run


def test_the_figures_beside_their_peers(bench, tmp_path):
    pytest.importorskip("matplotlib")
    chart, saved = tmp_path / "chart.svg", tmp_path / "figures.json"
    rows = bench("--plot", chart, "--json", saved)
    assert all(f"against {tool}" in chart.read_text() for tool in sanitizer.TOOLS)
    saxpy = reports.read_json(saved)[0].figures[0]
    assert saxpy.peers == [timing.Peer("racecheck", 50), timing.Peer("memcheck", 10)]
    assert {
        "saxpy 4 x slower; racecheck 50; memcheck 10",
        "scan 4 x slower; racecheck more than 12,800; memcheck 10",
        "geometric mean, textbook kernels 4 x slower; racecheck more than 100; memcheck 10",
        "attention 9 x slower; racecheck 50; memcheck failed: no room",
        "geometric mean, real kernels 9 x slower; racecheck 50; memcheck failed",
    } <= set(rows)


def test_kernels_that_a_gpu_cannot_run_are_left_out(bench, cpu, monkeypatch):
    monkeypatch.setattr(cpu._runtime.backend, "architecture", 89)
    rows = bench()
    assert "tma matmul is left out, since only sm_90 has wgmma" in " ".join(rows)
    assert [row.split(" 9 x")[0] for row in rows if "matmul 9 x" in row] == ["cp.async matmul"]
