"""Calls that run together on the same keys."""

import numpy as np
import pytest
from histories import Event, assert_linearizable, is_linearizable
from lists import Call, assert_valid, half_compacted, items, script, start

import warpstore as ws

CALLS = [Call.INSERT] * 3 + [Call.ERASE] * 3 + [Call.FIND] * 2 + [Call.ASSIGN, Call.CONTAINS]

SCANS = """#include <warpstore.cuh>
// Multiples of 3 stay. Even blocks churn the other keys, and odd ones walk from a key of their own.
extern "C" __global__ void k(ws::SkipList<int, int> index, int keys, int turns, int* faults) {
  unsigned noise = ws::detail::thread_noise(0);
  for (int turn = 0; turn < turns; ++turn) {
    noise = ws::detail::scramble(noise + 1);
    int own = noise % keys, last = own - 1, key, value;
    if (blockIdx.x % 2 == 0) {
      if (own % 3 == 0) index.assign(own, own);
      else if (!index.erase(own)) index.insert(own, own);
      continue;
    }
    int stays = (own + 2) / 3 * 3;
    if (!index.lower_bound(own, key, value) || key < own || key > stays) atomicAdd(faults, 1);
    index.for_each_from(own, [&](int key, int value) {
      if (key <= last || key > stays || value != key) atomicAdd(faults, 1);
      if (key == stays) stays += 3;
      last = key;
      return key < own + 12;
    });
    if (stays <= min(own + 12, keys - 1)) atomicAdd(faults, 1);
  }
}"""


@pytest.mark.parametrize("seeds", np.arange(64).reshape(4, -1).tolist(), ids=lambda s: str(s[0]))
@pytest.mark.slow
def test_histories_are_linearizable(dev, seeds):
    """A group of threads shares four keys, and the next group's keys are their neighbours."""
    groups, overlaps = 2 if dev.name == "cpu" else 24, 0
    for seed in seeds:
        rng, seeded = np.random.default_rng(seed), ws.device(dev.name, seed=seed)
        shape = groups * 12, 16
        keys = rng.integers(0, 4, shape) + 4 * rng.permutation(shape[0])[:, None] % (4 * groups)
        steps = script(rng.choice(CALLS, shape), keys, 1000 + np.arange(keys.size).reshape(shape))
        index = half_compacted(
            seeded, rng.permutation(4 * groups)[: 3 * groups], capacity=keys.size
        )
        before = dict(items(index))
        played = start(index, steps, block=int(rng.choice([1, 4, 32])), timed=True).numpy()
        assert_valid(index)
        overlaps += assert_linearizable(played, before, dict(items(index)))
    assert overlaps > len(seeds) * keys.size // 10


@pytest.mark.parametrize(
    ("calls", "last"),
    [
        ([(Call.INSERT, 1, 5, 0, 3), (Call.INSERT, 1, 6, 1, 2)], 5),
        ([(Call.INSERT, 1, 5, 0, 1), (Call.FIND, 0, 0, 2, 3)], 5),
        ([(Call.ASSIGN, 1, 5, 0, 1), (Call.ASSIGN, 1, 6, 2, 3), (Call.FIND, 1, 5, 4, 5)], 6),
        ([(Call.INSERT, 1, 5, 0, 1), (Call.ERASE, 1, 0, 2, 5), (Call.ERASE, 1, 0, 3, 4)], None),
        ([(Call.ASSIGN, 1, 5, 0, 9), (Call.ERASE, 1, 0, 1, 2), (Call.FIND, 1, 5, 3, 4)], 5),
        ([(Call.INSERT, 1, 5, 0, 1)], None),
    ],
)
def test_an_impossible_history_is_refused(calls, last):
    events = [Event(call, ok, 0, *rest) for call, ok, *rest in calls]
    assert not is_linearizable(events, None, last)


@pytest.mark.parametrize("seed", range(4))
def test_a_walk_sees_every_key_that_stays(dev, seed):
    seeded, (blocks, turns) = ws.device(dev.name, seed=seed), (4, 12)
    blocks *= 1 if dev.name == "cpu" else 64
    dtypes = {"key": "int32", "value": "int32"}
    index = half_compacted(seeded, np.arange(61), capacity=blocks * 32 * turns, **dtypes)
    faults = dev.zeros(1, "int32")
    seeded.compile(SCANS, "k").launch(blocks, 32, index, 61, turns, faults)
    assert faults.numpy()[0] == 0
    assert_valid(index)
