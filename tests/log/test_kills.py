"""SIGKILL, for a log's writer and for the two examples."""

import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
from logs import stored
from support import run_script, start_script

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_a_writer_is_killed_at_random_moments(dev, tmp_path, seed):
    if dev.name == "cpu" and seed:
        pytest.skip("one run is enough where there are so few ways to be killed")
    kills = 12
    done = run_script(Path(__file__).with_name("killer.py").read_text(), dev, tmp_path, kills, seed)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) >= kills // 2  # in the middle of the kernel


def kill_when(process, condition):
    with process:
        while not condition():
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.002)
        process.kill()


@pytest.fixture
def example(dev, monkeypatch):
    monkeypatch.setenv("WARPSTORE_DEVICE", dev.name)
    return lambda name: runpy.run_path(EXAMPLES / f"{name}.py")


@pytest.mark.slow
def test_an_unfinished_batch_is_rolled_back(dev, tmp_path, example, capsys):
    """It is killed after the third batch's flush, when all of that batch is in the array."""
    script = f"""
import os, runpy, signal, warpstore as ws
clear, calls = ws.Log.clear, iter([False, False, True])
ws.Log.clear = lambda log: os.kill(os.getpid(), signal.SIGKILL) if next(calls) else clear(log)
runpy.run_path({str(EXAMPLES / "undo_log.py")!r}, run_name="__main__")
"""
    assert run_script(script, dev, tmp_path).stdout.endswith("batches done: 2\n")
    assert np.load(tmp_path / "accounts.npy")[-1] == 3
    undo_log = example("undo_log")
    undo_log["main"](tmp_path, 0)
    assert capsys.readouterr().out == "rolled back an unfinished batch\ntotal: 0\n"
    assert np.array_equal(np.load(tmp_path / "accounts.npy"), balances(undo_log, 2))


def balances(undo_log, batches):
    expected = np.zeros(undo_log["ACCOUNTS"] + 1, "int64")
    for payers, payees in map(undo_log["parties"], range(batches)):
        expected[payers] -= np.arange(len(payers))
        expected[payees] += np.arange(len(payees))
    expected[-1] = batches
    return expected


def test_batches_are_whole_after_a_kill_from_outside(dev, tmp_path, example):
    process = start_script((EXAMPLES / "undo_log.py").read_text(), dev, tmp_path, 10**9)
    assert process.stdout.readline() == "batches done: 1\n"
    kill_when(process, lambda: np.load(tmp_path / "accounts.npy")[-1] > 1)
    undo_log = example("undo_log")
    undo_log["main"](tmp_path, 0)
    accounts = np.load(tmp_path / "accounts.npy")
    assert accounts[-1] >= 1
    assert np.array_equal(accounts, balances(undo_log, accounts[-1]))


@pytest.mark.slow
def test_a_long_kernel_goes_on_from_where_it_was_killed(dev, tmp_path, example, capsys):
    killed, whole = tmp_path / "killed.log", tmp_path / "whole.log"
    process = start_script((EXAMPLES / "resume.py").read_text(), dev, killed, 10**9)
    kill_when(process, lambda: killed.exists() and killed.stat().st_size > 200_000)
    resume = example("resume")
    rounds = np.array([len(each) // resume["STATE"].itemsize for each in stored(killed)])
    for path in (killed, whole):
        resume["main"](path, int(rounds.max()) + 3)
    assert capsys.readouterr().out.startswith(f"rounds done before: {rounds.sum()}\n")
    assert 0 < rounds.max() < resume["MOST_ROUNDS"]
    assert stored(killed) == stored(whole)
