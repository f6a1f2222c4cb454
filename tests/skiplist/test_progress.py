"""A thread that stops blocks nobody."""

import functools
import itertools
import re

import numpy as np
import pytest
from histories import assert_linearizable
from lists import (
    PLAYER,
    STEP,
    Call,
    assert_valid,
    compact,
    items,
    play,
    refuse_to_compact,
    script,
    top_level,
)

import warpstore as ws
from warpstore.runtime.kernel import loaded
from warpstore.skiplist import state

FIELDS = "at", "steps", "stopped", "done", "blocked", "patience", "lock"
STAGE = np.dtype([(name, "u4") for name in FIELDS])
ATOMIC = re.compile(r"(?m)^\s*(?:(?:ld|st)\.(?:acquire|release|relaxed)|atom|red|fence)\.\S*gpu")
OTHERS = 4

# The run has 0 to 31, and the nodes have multiples of 100.
TALL = next(node for node in itertools.count(4) if top_level(node) >= 4)
NODES = 100 * np.arange(1, TALL)
NEW = int(NODES[len(NODES) // 2]) + 50
I, A, E, F = Call.INSERT, Call.ASSIGN, Call.ERASE, Call.FIND  # noqa: E741


@functools.cache
def stoppable(dev):
    source = PLAYER.with_name("stopping.cu").read_text()
    ptx = loaded(dev.compile(source, "stopping", include_dirs=[PLAYER.parent])).compiled.ptx
    head, body = ptx.split(".entry stopping")
    body, count = ATOMIC.subn(lambda found: "call step, ();\n" + found[0], body)
    assert count > 50
    return dev.load_ptx(f"{head}.entry stopping{body}", "stopping")


def prepared(dev):
    index = ws.SkipList(capacity=len(NODES) + 40, device=dev)
    index.insert(range(32), 7)
    compact(index).erase(range(1, 32))
    index.insert(NODES, 7)
    return index


def run(index, own, others, stop_at, *, locks=0, patience=10**6):
    """Return the played script and the stage. The others go through their calls from each start."""
    dev, length = index._device, max(len(own), len(others))
    steps, stage = np.zeros((32 + OTHERS, length), STEP), np.zeros(1, STAGE)
    steps[0, : len(own)] = script(*zip(*own, strict=True)).ravel()
    for thread in range(OTHERS):
        turned = np.roll(script(*zip(*others, strict=True)).ravel(), thread + stop_at)
        steps[32 + thread, : len(others)] = turned
    steps["value"] = 10 + np.arange(steps.size).reshape(steps.shape)
    stage["at"], stage["patience"] = stop_at, patience
    played, stage, clock = dev.asarray(steps), dev.asarray(stage), dev.zeros(1, "uint32")
    stoppable(dev).launch(1, 32 + OTHERS, index, played, length, clock, stage, locks)
    return played.numpy(), stage.numpy()[0]


@pytest.mark.parametrize(
    "own",
    [
        [(I, NEW), (E, NEW)],
        [(A, 100), (F, 100), (Call.LOWER_BOUND, 1)],
        [(A, 0), (F, 0), (E, 0), (I, 0)],
    ],
    ids=["a tall node", "reads", "the run"],
)
@pytest.mark.slow
def test_others_finish_while_a_thread_stands_at_each_atomic_step(dev, own):
    key = own[0][1]
    others = [(F, key), (I, key), (E, key), (I, key + 1), (A, key), (Call.LOWER_BOUND, key)]
    before = dict(items(prepared(dev)))
    for stop_at in itertools.count(1):
        index = prepared(dev)
        played, stage = run(index, own, others, stop_at)
        assert not stage["blocked"], stop_at
        assert_valid(index)
        assert_linearizable(played, before, dict(items(index)))
        if stage["steps"] < stop_at:
            break
    assert stop_at > 15


def test_the_same_calls_under_a_lock_are_seen_to_block(dev):
    _, stage = run(prepared(dev), [(I, NEW)], [(F, NEW)], 5, locks=1, patience=2000)
    assert stage["blocked"]


@pytest.mark.parametrize("slack", [0, 10])
def test_a_thread_that_stops_with_the_last_node_blocks_nobody(dev, monkeypatch, slack):
    monkeypatch.setattr(state, "_FEWEST_CHANGES", slack)
    uses_of_the_reserve = 0
    for stop_at in itertools.count(1):
        index = ws.SkipList(capacity=1, device=dev)
        played, stage = run(index, [(I, 5)], [(I, 5)], stop_at)
        assert (stage["blocked"], played["ok"].sum()) == (0, 1)
        assert_valid(index)
        uses_of_the_reserve += index._state._counts().taken > 1
        with monkeypatch.context() as patched:
            refuse_to_compact(patched)
            assert not play(index, I, 5)["ok"].any()
            assert_valid(index)
        assert index.insert([5, 6], 1).numpy().tolist() == [False, True]
        assert_valid(index)
        if stage["steps"] < stop_at:
            break
    assert uses_of_the_reserve


@pytest.mark.parametrize("ranges", [1, 2, 4, 16])
def test_keys_that_come_round_robin_from_several_ranges_all_get_upper_levels(ranges):
    """`assert_valid` holds the device to these heights."""
    tops = np.array([top_level(node) for node in range(4096)])
    assert ((tops.reshape(-1, 256) >= 4).sum(axis=1) == 1).all()
    assert np.diff(np.flatnonzero(tops.reshape(-1, ranges).T.ravel())).max() < 50
