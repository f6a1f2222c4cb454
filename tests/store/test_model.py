"""Any sequence of calls, from Python and from kernels, with reopening, against a dict."""

import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from stores import ERASE, GET, PUT, as_dict, create, items, noise, play, reopen, stored

from warpstore.store import tags

SETTINGS = settings(
    max_examples=6,
    stateful_step_count=25,
    derandomize=True,
    database=None,
    phases=[Phase.generate],  # shrinking a run of disk writes takes many minutes
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
KEY = (
    st.sampled_from([2**64 - 1, 2**63, 2**32 - 1]) | st.integers(0, 40) | st.integers(0, 2**64 - 1)
)
KEYS = st.lists(KEY, max_size=12) | st.builds(
    lambda a, n: [*range(a, a + n)], *[st.integers(0, 90)] * 2
)
SEED = st.integers(0, 999)
WRITE = st.tuples(st.sampled_from(["put", "add_at", "erase"]), KEYS, SEED)
TAG = st.none() | st.integers() | st.text(max_size=3) | st.binary(max_size=3)


class AbandonError(Exception):
    pass


def machine(dev, paths, dtype, shape):
    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.path, self.model, self.tag = next(paths), {}, None
            self.store = create(self.path, dev, shape, dtype)
            self.zeros = np.zeros(shape, dtype).tobytes()

        def teardown(self):
            self.store.close()

        def apply(self, call, keys, seed):
            rows = noise(self.store, len(keys), seed)
            getattr(self.store, call)(keys, *[rows] * (call != "erase"))
            for key, row in zip(keys, rows, strict=True):
                if call == "erase":
                    self.model.pop(key, None)
                else:
                    old = self.model.get(key, self.zeros) if call == "add_at" else self.zeros
                    self.model[key] = (np.frombuffer(old, dtype) + row.ravel()).tobytes()

        @rule(write=WRITE)
        def write(self, write):
            self.apply(*write)

        @rule(writes=st.lists(WRITE, max_size=4), tag=TAG, fails=st.booleans(), lo=KEY)
        def batch(self, writes, tag, fails, lo):
            before = self.model.copy(), self.tag
            try:
                with self.store.batch(tag=tag):
                    self.tag = self.tag if tag is None else tag
                    for write in writes:
                        self.apply(*write)
                        self.get(write[1])
                    self.agrees()
                    self.chunks(lo, None, 30)
                    if fails:
                        raise AbandonError
            except AbandonError:
                self.model, self.tag = before

        @rule(
            script=st.lists(st.tuples(st.sampled_from([GET, PUT, ERASE]), KEY), min_size=1), tag=TAG
        )
        def kernel(self, script, tag):
            calls, keys = zip(*script, strict=True)
            given, before = noise(self.store, len(keys), len(keys)), self.model.copy()
            rows, results = (each.numpy() for each in play(self.store, [calls], [keys], given))
            for call, key, row, result in zip(calls, keys, rows, results[0], strict=True):
                assert result == (call != GET or key in before)
                if call == GET:
                    assert row.tobytes() == before.get(key, self.zeros)
                elif call == PUT:
                    self.model[key] = row.tobytes()
                else:
                    self.model.pop(key, None)
            self.store.commit(tag=tag)
            self.tag = self.tag if tag is None else tag

        @rule(keys=KEYS)
        def get(self, keys):
            rows, found = (each.numpy() for each in self.store.get(keys))
            assert found.tolist() == [key in self.model for key in keys]
            assert rows.tobytes() == b"".join(self.model.get(key, self.zeros) for key in keys)

        @rule(lo=KEY, hi=st.none() | KEY, size=st.integers(20, 99))
        def chunks(self, lo, hi, size):
            chunks = [
                as_dict(k.numpy(), r.numpy()) for k, r in self.store.range(lo, hi, chunk=size)
            ]
            wanted = sorted(
                each for each in self.model.items() if lo <= each[0] < (2**64 if hi is None else hi)
            )
            assert [item for chunk in chunks for item in chunk.items()] == wanted
            assert all(len(chunk) == size for chunk in chunks[:-1])

        @rule()
        def compact(self):
            self.store.compact()

        @rule()
        def reopen(self):
            self.store.close()
            assert stored(self.path) == (self.model, tags.encode(self.tag))
            self.store = reopen(self.path, dev)

        @invariant()
        def agrees(self):
            assert (items(self.store), self.store.tag) == (self.model, self.tag)

    return Machine


@pytest.mark.parametrize(("dtype", "shape"), [("uint32", (4, 16)), ("uint8", (301,))])
def test_it_is_a_dict(dev, tmp_path, small_segments, dtype, shape):
    paths = (tmp_path / str(number) for number in itertools.count())
    run_state_machine_as_test(machine(dev, paths, dtype, shape), settings=SETTINGS)
