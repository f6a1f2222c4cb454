"""Random work through a cache of eight pages, against NumPy."""

import numpy as np
import pytest
from scripts import STEP, WHOLE_WARP, Call, Way, play
from support import same_bytes, saved

import warpstore as ws
from warpstore import scratch

STEPS, RUNS_A_THREAD = 6, 3
CHANGES = {
    Call.LOAD: lambda old, value, expected: old,
    Call.STORE: lambda old, value, expected: value,
    Call.ADD: lambda old, value, expected: (old + value) % 2**32,
    Call.MIN: lambda old, value, expected: min(old, value),
    Call.MAX: lambda old, value, expected: max(old, value),
    Call.EXCHANGE: lambda old, value, expected: value,
    Call.REPLACE: lambda old, value, expected: value if old == expected else old,
}
CALLS = [*CHANGES, Call.READ, Call.WRITE, Call.PREFETCH, Call.PREFETCH, Call.NOTHING]


class Launch:
    """A random script, which is done to `words` as it is made.

    Each run of words belongs to one thread, or is one that all only add to. So the outcome does not
    depend on the order of threads, though they share pages.
    """

    def __init__(self, rng, words, page_words, threads):
        self.rng, self.words = rng, words
        self.script = np.zeros((STEPS + 1, threads), STEP)
        self.results, self.known = (np.zeros(self.script.shape, kind) for kind in ("u4", bool))
        self.before, self.after, self.copied = [np.zeros(1, "u4")], [np.zeros(1, "u4")], 1
        self.flushed = np.zeros(len(words), bool)

        # Half of the pages have no cut in them, so that some writes cover whole pages.
        places = np.arange(1, len(words))
        places = places[rng.permutation(places[-1] // page_words + 1)[places // page_words] % 2 > 0]
        cuts = np.sort(rng.choice(places, (threads + 1) * RUNS_A_THREAD - 1, replace=False))
        runs = rng.permutation(np.stack([[0, *cuts], [*cuts, len(words)]], axis=1))
        *self.runs, self.common = runs.reshape(-1, RUNS_A_THREAD, 2).tolist()
        for row in range(STEPS):
            for thread in range(threads):
                if thread % 32 == 0:
                    busy = self.team_call(row, thread) if rng.random() < 0.5 else 0
                if not busy >> thread % 32 & 1:
                    self.lone_call(row, thread)
        for thread in rng.choice(threads, 12):
            begin, end = self.any_of(self.runs[thread])
            if not self.script[STEPS, thread]["call"]:
                self.script[STEPS, thread] = Call.FLUSH, 0, begin, end - begin, 0, 0
                self.flushed[begin:end] = True

    def any_of(self, choices):
        return choices[self.rng.integers(len(choices))]

    def copy(self, call, begin, end, mask):
        before = self.rng.integers(2**32, size=end - begin, dtype="u4")
        if call == Call.WRITE:
            self.words[begin:end] = before
        self.before.append(before)
        self.after.append(self.words[begin:end].copy())
        self.copied += end - begin
        return call, 0, begin, end - begin, self.copied - (end - begin), mask

    def team_call(self, row, first):
        """Some lanes of a warp copy the longest run that one of them has."""
        mask = self.any_of([WHOLE_WARP, int(self.rng.integers(1, 2**32))])
        threads = [first + lane for lane in range(32) if mask >> lane & 1]
        run = max((run for t in threads for run in self.runs[t]), key=lambda run: run[1] - run[0])
        self.script[row, threads] = self.copy(self.any_of([Call.READ, Call.WRITE]), *run, mask)
        return mask

    def lone_call(self, row, thread):
        rng, call, way = self.rng, self.any_of(CALLS), self.any_of(list(Way))
        common = call == Call.ADD and rng.random() < 0.5
        begin, end = self.any_of(self.common if common else self.runs[thread])
        index, value = int(rng.integers(begin, end)), int(rng.integers(2**32))
        if call in (Call.READ, Call.WRITE):
            self.script[row, thread] = self.copy(call, begin, end, 1 << thread % 32)
        elif call == Call.PREFETCH:
            self.script[row, thread] = call, 0, rng.integers(len(self.words)), 0, 0, 0
        elif call in CHANGES:
            old = int(self.words[index])
            expected = old ^ int(rng.integers(2))
            self.script[row, thread] = call, way, index, value, expected, 0
            self.words[index] = CHANGES[call](old, value, expected)
            self.results[row, thread] = old
            self.known[row, thread] = call != Call.STORE and not common


class Model:
    def __init__(self, rng, cache, path, shape, page_words, threads):
        self.rng, self.path, self.page_words, self.threads = rng, path, page_words, threads
        self.data = saved(path, shape, seed=rng.integers(1000))
        self.array = cache.open(path, mode="r+")
        self.dev = self.array._page_cache.device

    def pick_rows(self):
        """As NumPy takes them, and as the Array is given them."""
        rng, count = self.rng, len(self.data)
        low, high = sorted(rng.integers(count + 1, size=2).tolist())
        some = rng.integers(-count, count, (2, min(count, self.threads)))
        choices = [
            int(some[0, 0]),
            slice(low, high),
            slice(high, low, -max(count // 50, 2)),
            rng.random(count) < 20 / count,
            some,
            some[0] % 9 * (count // 9),
        ]
        index = choices[rng.integers(len(choices))]
        on_device = isinstance(index, np.ndarray) and rng.random() < 0.5
        return index, self.dev.asarray(index) if on_device else index

    def pick_values(self, index):
        shapes = [self.data[index].shape] * 2 + [self.data.shape[1:], ()]
        return self.rng.integers(2**32, size=shapes[self.rng.integers(4)], dtype="u4")

    def assign(self):
        index, given = self.pick_rows()
        self.array[given] = self.data[index] = self.pick_values(index)

    def add(self):
        index, given = self.pick_rows()
        values = self.pick_values(index)
        self.array.add_at(given, values)
        np.add.at(self.data, index, np.broadcast_to(values, self.data[index].shape))

    def gather(self):
        index, given = self.pick_rows()
        assert same_bytes(self.array[given], self.data[index])

    def prefetch(self):
        self.array.prefetch(self.pick_rows()[1])

    def flush(self):
        self.array.flush()
        assert np.array_equal(np.load(self.path), self.data)

    def launch(self):
        words = self.data.reshape(-1)
        made = Launch(self.rng, words, self.page_words, self.threads)
        memory = self.dev.asarray(np.concatenate(made.before))
        out = play(self.array, made.script, memory=memory).numpy()
        assert np.array_equal(out[made.known], made.results[made.known])
        assert same_bytes(memory, np.concatenate(made.after))
        assert np.array_equal(np.load(self.path).ravel()[made.flushed], words[made.flushed])


@pytest.mark.parametrize(
    ("page_size", "seed"), [(512, 0), (512, 1), (512, 2), (4096, 3), (4096, 4), (65536, 5)]
)
def test_random_work_on_two_arrays_matches_numpy(dev, miss_path, tmp_path, page_size, seed):
    rng, page_words = np.random.default_rng(seed), page_size // 4
    threads = 128 if dev.name == "cpu" else 2048
    words = max(19 * page_words, 32 * threads) + 77
    widths = rng.choice([1, 7]), rng.choice([page_words, page_words * 3 // 2 + 1])
    seeded = ws.device(dev.name, seed=seed)
    with ws.Cache(8 * page_size, page_size=page_size, device=seeded) as cache:
        models = [
            Model(rng, cache, tmp_path / f"{n}.npy", (words // n, n), page_words, threads)
            for n in map(int, widths)
        ]
        moves = ["assign", "add", "gather", "launch"] * 2 + ["prefetch", "flush"]
        for move in rng.permutation([getattr(model, name) for model in models for name in moves]):
            move()
        stats = cache.stats()
        assert stats.evictions > 50
        if miss_path == "service" or scratch.file_system(tmp_path) in ("ext4", "tmpfs"):
            assert stats.bytes_zero_copy == stats.bytes_read * (miss_path == "zero_copy")
    for model in models:
        assert np.array_equal(np.load(model.path), model.data)
