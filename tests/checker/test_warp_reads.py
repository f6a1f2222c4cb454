"""Lanes that read the same words of shared memory between two syncs of their warp."""

import itertools

import numpy as np
from checking import Case, assert_clean

import warpstore as ws

THREADS, STEPS, WORDS = 64, 8, 4
READ, WRITE = 1, 2
GO_ON, MEET_WARP, MEET_BLOCK = range(3)

PLAYER = f"""
    __shared__ int words[{WORDS}];
    if (T < {WORDS}) words[T] = 0;
    __syncthreads();
    int sum = 0;
    #pragma unroll 1
    for (int step = 0; step < {STEPS}; ++step) {{
      int action = actions[step * {THREADS} + T], word = places[step * {THREADS} + T];
      if (action == {READ}) sum += words[word];
      if (action == {WRITE}) words[word] = step;
      KEEP;
      if (meetings[step] == {MEET_WARP}) __syncwarp();
      if (meetings[step] == {MEET_BLOCK}) __syncthreads();
    }}
    __syncthreads();
    sums[T] = sum;"""
PARAMETERS = "const int* actions, const int* places, const int* meetings, int* sums"


def script(random):
    """Each warp reads its own two words, but for a stray. One or two threads write."""
    own = np.arange(THREADS) // 32 * 2
    places = own + random.integers(2, size=(STEPS, THREADS))
    actions = READ * (random.random((STEPS, THREADS)) < random.choice([0.03, 0.1, 0.9], (STEPS, 1)))
    meetings = random.choice([GO_ON, MEET_WARP, MEET_BLOCK], STEPS, p=[0.15, 0.75, 0.1])
    for step in random.integers(STEPS, size=random.integers(1, 3)):
        readers = np.flatnonzero(actions[step - 1])
        actions[step] = 0
        writer = random.choice([*readers[:3], random.integers(THREADS)])
        actions[step, writer] = WRITE
        if step + 1 < STEPS and random.random() < 0.3:  # one neighbour reads it next
            actions[step + 1], meetings[step] = 0, random.choice([GO_ON, MEET_WARP])
            actions[step + 1, writer ^ 1], places[step + 1] = READ, places[step, writer]
    if random.random() < 0.4:
        step, thread = random.integers(STEPS), random.integers(THREADS)
        actions[step, thread], places[step, thread] = READ, random.integers(WORDS)
    return actions, places, meetings


def races(actions, places, meetings):
    accesses = [(*at, places[at]) for at in zip(*np.nonzero(actions), strict=True)]
    writes = [each for each in accesses if actions[each[:2]] == WRITE]
    for (step, thread, word), (other_step, other, other_word) in itertools.product(
        writes, accesses
    ):
        enough = MEET_WARP if thread // 32 == other // 32 else MEET_BLOCK
        between = meetings[min(step, other_step) : max(step, other_step)]
        if word == other_word and thread != other and not (between >= enough).any():
            return True
    return False


def test_random_scripts_race_when_the_reference_says_so(dev):
    kernel, sums = Case(dev, PLAYER, parameters=PARAMETERS).kernel, dev.zeros(THREADS, "int32")
    racy = 0
    for seed in range(200):
        given = script(np.random.default_rng(seed))
        device_arrays = [dev.asarray(each.astype("int32")) for each in given]
        with ws.check(raises=False) as report:
            kernel.launch(1, THREADS, *device_arrays, sums)
        assert (bool(report.findings), report.gaps) == (races(*given), []), f"{seed}: {report}"
        racy += bool(report.findings)
    assert 50 < racy < 150


def test_shared_memory_of_any_size(dev):
    body = """
    extern __shared__ int words[];
    if (T == 0) words[fixed] = 1;
    __syncwarp();
    data[T] = words[fixed];"""
    case = Case(dev, body)
    for count in range(1, 5):
        assert_clean(case.run(1, 32, count - 1, shared=4 * count))
