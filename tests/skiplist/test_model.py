"""Any sequence of calls, from Python and from kernels, against a sorted dict."""

import bisect

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from lists import Call, assert_valid, bits, items, play

import warpstore as ws
from warpstore.skiplist import state

SETTINGS = settings(
    max_examples=12,
    stateful_step_count=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def keys_of(dtype):
    if dtype.startswith("float"):
        info = np.finfo(dtype)
        edges = [0.0, -0.0, np.inf, -np.inf, info.max, info.min, -info.smallest_subnormal]
        return st.sampled_from([float(each) for each in edges]) | st.integers(-9, 9).map(float)
    info = np.iinfo(dtype)
    edges = st.sampled_from([info.min, info.max, info.max - 1, info.max // 2, info.max // 2 + 1])
    return edges | st.integers(max(info.min, -9), 20) | st.integers(info.min, info.max)


def machine(dev, key, value, path):
    one, several = keys_of(key), st.lists(keys_of(key), max_size=14)
    nothing = None if value is None else 0

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.index, self.model = ws.SkipList(key=key, value=value, device=dev), {}
            self.last_value = 0

        def values(self, keys):
            self.last_value += len(keys)
            fresh = list(range(self.last_value - len(keys), self.last_value))
            return (None, [None] * len(keys)) if value is None else (fresh, fresh)

        def listed(self, buffer, keys):
            return [None] * len(keys) if buffer is None else buffer.numpy().tolist()

        def first_from(self, lowest):
            pairs = sorted(self.model.items())
            at = bisect.bisect_left(pairs, lowest, key=lambda pair: pair[0])
            return (*pairs[at], True) if at < len(pairs) else (0, nothing, False)

        def one_at_a_time(self, call, k, v):
            """Return what the call does, and the value that it finds."""
            had, old = k in self.model, self.model.get(k, nothing)
            if call == Call.ASSIGN or (call == Call.INSERT and not had):
                self.model[k] = v
                return True, nothing
            if call == Call.ERASE:
                self.model.pop(k, None)
            return had and call != Call.INSERT, old if call == Call.FIND else nothing

        @rule(keys=several)
        def insert(self, keys):
            given, values = self.values(keys)
            pairs = zip(keys, values, strict=True)
            expected = [self.one_at_a_time(Call.INSERT, *pair)[0] for pair in pairs]
            assert self.index.insert(keys, given).numpy().tolist() == expected

        @rule(keys=several)
        def assign(self, keys):
            if value is not None:
                given, values = self.values(keys)
                self.index.assign(keys, given)
                self.model.update(zip(keys, values, strict=True))

        @rule(keys=several)
        def erase(self, keys):
            erased = np.array(keys, key)[self.index.erase(keys).numpy()]
            assert sorted(erased.tolist()) == sorted(self.model.keys() & keys)
            self.model = {k: v for k, v in self.model.items() if k not in keys}

        @rule(keys=several)
        def look_up(self, keys):
            values, found = self.index.find(keys)
            assert self.listed(values, keys) == [self.model.get(k, nothing) for k in keys]
            for flags in (found, self.index.contains(keys)):
                assert flags.numpy().tolist() == [k in self.model for k in keys]
            firsts = zip(*(self.listed(b, keys) for b in self.index.lower_bound(keys)), strict=True)
            assert list(firsts) == [self.first_from(k) for k in keys]

        @rule(lo=st.none() | one, hi=st.none() | one)
        def between(self, lo, hi):
            inside = [k for k in self.model if (lo is None or lo <= k) and (hi is None or k < hi)]
            assert items(self.index, lo, hi) == [(k, self.model[k]) for k in sorted(inside)]

        @rule(ops=st.dictionaries(one, st.sampled_from(ws.Op), max_size=14))
        def apply(self, ops):
            given, values = self.values(ops)
            found, ok = self.index.apply(list(ops.values()), list(ops), given)
            steps = zip((Call[op.name] for op in ops.values()), ops, values, strict=True)
            got = zip(ok.numpy().tolist(), self.listed(found, ops), strict=True)
            assert list(got) == [self.one_at_a_time(*step) for step in steps]

        @rule(steps=st.lists(st.tuples(st.sampled_from(list(Call)[1:]), one), min_size=1))
        def in_a_kernel(self, steps):
            (calls, keys), (given, values) = zip(*steps, strict=True), self.values(steps)
            self.index.reserve(len(self.model) + len(steps))
            words = bits(given, value) if value else 0
            (played,) = play(self.index, [calls], [bits(keys, key)], [np.atleast_1d(words)])
            for call, k, v, got in zip(calls, keys, values, played, strict=True):
                if call == Call.LOWER_BOUND:
                    first, found, ok = self.first_from(k)
                    assert not ok or got["key"] == bits(first + 0, key)
                else:
                    ok, found = self.one_at_a_time(call, k, v)
                assert got["ok"] == ok
                if ok and value and call in (Call.FIND, Call.LOWER_BOUND):
                    assert got["value"] == bits(found, value)

        @rule()
        def save_and_load(self):
            self.index.save(path)
            self.index = ws.SkipList.load(path, device=dev)

        @invariant()
        def agrees(self):
            assert_valid(self.index)
            assert len(self.index) == len(self.model)

        def teardown(self):
            assert items(self.index) == sorted(self.model.items())

    return Machine


@pytest.mark.parametrize(
    ("key", "value"),
    [("uint64", "uint64"), ("int32", "float64"), ("float32", "int32"), ("float64", None)],
)
def test_any_calls_match_a_sorted_dict(dev, folder_in_memory, monkeypatch, key, value):
    # So that batches of a few keys go both ways, and the list compacts often.
    monkeypatch.setattr(state, "_FEWEST_CHANGES", 6)
    path = folder_in_memory / "list.npz"
    run_state_machine_as_test(machine(dev, key, value, path), settings=SETTINGS)
