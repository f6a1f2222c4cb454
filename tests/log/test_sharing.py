"""Many threads on one partition of a shared log."""

from collections import Counter

import numpy as np
import pytest
from logs import DURABILITIES, Call, Script, contents, stored
from support import full_grid

import warpstore as ws

FLOOD = """#include <warpstore.cuh>
extern "C" __global__ void flood(ws::Log log, unsigned* appended) {
  unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  appended[thread] = log.append(make_uint3(thread, ~thread, thread));
}"""


def seeded(dev):
    return [ws.device(dev.name, seed=seed) for seed in range(3)]


def split(data, records):
    """`data` as a run of whole records, which their first six bytes tell apart."""
    by_start, found = {each[:6]: each for each in records}, []
    while data:
        found.append(by_start[data[:6]])
        assert data.startswith(found[-1])
        data = data[len(found[-1]) :]
    return found


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("partitions", [1, 3, 40])
def test_appends_never_interleave_and_keep_each_threads_order(
    ring_dev, path, durability, partitions
):
    nbytes = np.random.default_rng(0).integers(6, 30, (5, 192))
    options = {"capacity": 1 << 15, "kind": "shared", "durability": durability, "overwrite": True}
    for dev in seeded(ring_dev):
        with ws.Log.create(path, partitions=partitions, device=dev, **options) as log:
            script = Script(Call.APPEND, nbytes)
            assert script.start(log).results().all()
            stacks = contents(log)
            assert stored(path) == (stacks if durability == "always" else [b""] * partitions)
        for partition, data in enumerate(stacks):
            threads = range(partition, 192, partitions)
            own = [[script.record(step, thread) for step in range(5)] for thread in threads]
            found = split(data, [each for records in own for each in records])
            assert len(found) == 5 * len(threads)
            assert all(sorted(records, key=found.index) == records for records in own)


@pytest.mark.parametrize("durability", DURABILITIES)
def test_each_record_is_popped_once_or_left(ring_dev, path, durability):
    rng = np.random.default_rng(0)
    calls = rng.choice([Call.APPEND, Call.APPEND, Call.POP, Call.PEEK, Call.COMMIT], (12, 128))
    options = {"capacity": 400, "kind": "shared", "durability": durability, "overwrite": True}
    for dev in seeded(ring_dev):
        with ws.Log.create(path, partitions=2, device=dev, **options) as log:
            script = Script(calls, 7, rng.integers(2, size=calls.shape))
            results = script.start(log).results()
            left = b"".join(contents(log))
        appended, popped, peeked = (
            Counter(script.record(*at) for at in np.argwhere((calls == call) & (results == 1)))
            for call in (Call.APPEND, Call.POP, Call.PEEK)
        )
        assert popped + Counter(split(left, appended)) == appended
        assert peeked.keys() <= appended.keys()
        assert 0 < popped.total() < appended.total() < (calls == Call.APPEND).sum()
        assert b"".join(stored(path)) == left


def test_an_append_that_fails_makes_no_other_fail(dev, path):
    nbytes = np.where(np.arange(256) % 2, 8, 1100)
    for each in seeded(dev):
        options = {"kind": "shared", "durability": "on_commit", "overwrite": True, "device": each}
        with ws.Log.create(path, partitions=1, capacity=128 * 8 + 1100, **options) as log:
            results = Script(Call.APPEND, nbytes).start(log).results()[0]
            assert (results[1::2].sum(), results[::2].sum()) == (128, 1)


@pytest.mark.parametrize("durability", DURABILITIES)
@pytest.mark.parametrize("partitions", [1, 1000])
def test_more_threads_than_are_resident_fill_the_log(dev, path, durability, partitions):
    threads = full_grid(dev)
    fitting, appended = threads // partitions * 3 // 4, dev.zeros(threads, "uint32")
    options = {"kind": "shared", "durability": durability, "device": dev}
    with ws.Log.create(path, partitions=partitions, capacity=12 * fitting + 11, **options) as log:
        dev.compile(FLOOD, "flood").launch(threads // 256, 256, log, appended)
    records = np.frombuffer(b"".join(stored(path)), "uint32").reshape(partitions, fitting, 3)
    assert np.array_equal(np.sort(records[..., 0], axis=None), appended.numpy().nonzero()[0])
    assert (records[..., 0] % partitions == np.c_[:partitions]).all()
    assert (records == np.stack([records[..., 0], ~records[..., 0], records[..., 0]], -1)).all()
