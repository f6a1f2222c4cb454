"""The skip list's own code under the checker, and what it orders for its users."""

import shutil

import numpy as np
import pytest
from checking import assert_clean, check_internal_kernels
from lists import Call, assert_valid, half_compacted, items, play

import warpstore as ws
from warpstore.compiler.cuda_cpp import INCLUDE_DIR
from warpstore.primitives import scan
from warpstore.skiplist import batches, state

pytestmark = pytest.mark.slow

INSERTS = """#include <warpstore.cuh>
extern "C" __global__ void k(ws::SkipList<unsigned, unsigned> index) {
  for (unsigned turn = 0; turn < 3; ++turn) index.insert(turn * gridDim.x + blockIdx.x, 1);
}"""

HANDOVER = """#include <warpstore.cuh>
extern "C" __global__ void k(ws::SkipList<unsigned, unsigned> index, int* data, unsigned key,
                             bool is_early) {
  unsigned at = 0;
  if (blockIdx.x == 0) {
    if (is_early) index.assign(key, 7);
    data[7] = 5;
    if (!is_early) index.assign(key, 7);
  } else {
    while (!index.find(key, at) || at != 7) __nanosleep(1000);
    data[0] = data[at];
  }
}"""
SMALL = {"key": "uint32", "value": "uint32"}


def test_every_call_is_clean(dev):
    rng = np.random.default_rng(0)
    index = half_compacted(dev, np.arange(0, 24, 2), capacity=1000)
    crowded = ws.SkipList(capacity=5, device=dev)
    with ws.check(strict=True, raises=False) as report:
        for block in (4, 48):
            play(index, rng.integers(1, 7, (48, 6)), rng.integers(0, 24, (48, 6)), 1, block=block)
        play(crowded, Call.INSERT, np.arange(40) % 5, block=8)  # where freed nodes are reused
    assert_clean(report)
    assert_valid(index)


def test_a_small_batch_in_several_blocks_is_clean(dev):
    index, keys = ws.SkipList(device=dev, **SMALL), dev.asarray(np.arange(300) % 7)
    with ws.check(strict=True, raises=False) as report:
        index.assign(keys, 1)
        assert index.contains(keys).numpy().all()
        with pytest.raises(ValueError, match="does not fit"):
            index.contains(dev.asarray(np.array([-1, -2])))
    assert_clean(report)


def test_the_batch_calls_and_the_compaction_are_clean(dev, monkeypatch):
    if dev.name == "cpu":
        pytest.skip("twenty checked kernels take the CPU device half a minute to translate")
    check_internal_kernels(monkeypatch)
    monkeypatch.setattr(state, "_FEWEST_CHANGES", 60)
    keys, index = np.arange(40) * 7 % 25, half_compacted(dev, np.arange(9), capacity=0, **SMALL)
    with ws.check(strict=True, raises=False) as report:
        index.assign(keys, 1)
        monkeypatch.setattr(batches, "_MOST_IN_ONE_LAUNCH", 0)
        index.assign(keys + 5, 1)
        index.apply(np.arange(40) % 3, keys, 1)
        index.insert(np.arange(200)[::-1] // 2, 1)
        monkeypatch.setattr(scan, "_SHORT_ROW", 0)
        index.erase(dev.asarray(keys))
        index.insert(np.arange(10000)[::-1] % 100, 1)
        index.find(keys), index.lower_bound(keys)
        assert len(items(index)) == 100
    assert_clean(report)


@pytest.mark.parametrize("weak", [False, True])
def test_without_the_release_that_publishes_a_node_there_is_a_race(dev, tmp_path, weak):
    headers = shutil.copytree(INCLUDE_DIR, tmp_path / "include")
    linked = headers / "warpstore" / "skiplist" / "linked.cuh"
    publishing = "compare_swap(link, expected, node << 1) != expected"
    assert publishing in linked.read_text()
    unreleased = "!replace_acquire(link, expected, node << 1)"
    linked.write_text(linked.read_text().replace(publishing, unreleased))
    kernel = dev.compile(INSERTS, "k", include_dirs=[headers] * weak)
    with ws.check(raises=False) as report:
        kernel.launch(8, 1, ws.SkipList(capacity=24, device=dev, **SMALL))
    assert report.complete
    assert ("missing-release" in {each.kind for each in report.findings}) == weak
    assert bool(report.findings) == weak


@pytest.mark.parametrize("key", [0, 1, 2], ids=["in the run", "linked", "new"])
def test_a_value_hands_over_what_was_written_before_it(dev, key):
    for is_early in (False, True):
        index, data = half_compacted(dev, [0, 1], capacity=3, **SMALL), dev.zeros(8, "int32")
        with ws.check(strict=True, raises=False) as report:
            dev.compile(HANDOVER, "k").launch(2, 1, index, data, key, is_early)
        assert (bool(report.findings), report.complete, report.launches) == (is_early, True, 1)
