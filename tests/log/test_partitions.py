"""What a kernel's calls do to a partition that it has to itself."""

import contextlib

import numpy as np
import pytest
from logs import DURABILITIES, KINDS, Call, Script, append, contents, stored

import warpstore as ws
from warpstore.service import pinned

INCLUDE = '#include <warpstore.cuh>\nextern "C" __global__ void '


def follows_the_model(log, script, *shape):
    before = contents(log)
    expected = [list(script.expect(n, before[n], log.capacity)) for n in range(script.threads)]
    results = script.start(log, *shape).results()
    for thread, calls in enumerate(expected):
        got = [(results[step, thread], script.record(step, thread)) for step in range(script.steps)]
        assert got == [each[:2] for each in calls]
    stacks = [calls[-1][2] for calls in expected]
    assert contents(log) == stacks
    assert log.sizes().tolist() == [len(each) for each in stacks]
    return stacks


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("durability", DURABILITIES)
def test_random_calls_match_the_model_across_reopening(ring_dev, path, kind, durability):
    options = {"kind": kind, "durability": durability, "device": ring_dev}
    ws.Log.create(path, partitions=50, capacity=101, **options).close()
    for seed in range(3):
        with ws.Log.open(path, device=ring_dev) as log:
            stacks = follows_the_model(log, Script.random(seed, 40, 50))
            if durability == "always":
                assert stored(path) == stacks
        assert stored(path) == stacks


@pytest.mark.parametrize(
    ("grid", "block"), [(1, 1), (1, 3), (3, 33), ((2, 3, 2), (3, 2, 5)), ((1, 1, 4), (7, 1, 1))]
)
def test_a_threads_own_partition_is_its_linear_index(dev, path, grid, block):
    threads = int(np.prod(grid) * np.prod(block))
    with ws.Log.create(path, partitions=threads, capacity=64, device=dev) as log:
        follows_the_model(log, Script.random(1, 8, threads), grid, block)


@pytest.mark.parametrize("kind", KINDS)
def test_a_record_fits_whole_or_changes_nothing(dev, path, kind):
    calls = [Call.APPEND] * 5 + [Call.PEEK, Call.POP, Call.DROP, Call.POP, Call.POP]
    nbytes = [11, 9, 2, 2**63 - 1, 1, 11, 11, 2**63 - 1, 10, 1]
    script = Script(np.c_[calls], np.c_[nbytes])
    with ws.Log.create(path, partitions=1, capacity=10, kind=kind, device=dev) as log:
        follows_the_model(log, script)
    assert script.results().ravel().tolist() == [0, 1, 0, 0, 1, 0, 0, 0, 1, 0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("by_kernel", [False, True])
def test_records_longer_than_any_frame_or_queue(ring_dev, path, kind, by_kernel):
    sizes = [5_000_001, 0, 300_000, 4097]
    options = {"kind": kind, "durability": "on_commit", "device": ring_dev}
    with ws.Log.create(path, partitions=4, capacity="5MiB", **options) as log:
        first = append(log, 3, commit=True)
        rest = append(log, sizes, commit=by_kernel, seed=1)
        whole = [a + b for a, b in zip(first, rest, strict=True)]
        assert stored(path) == (whole if by_kernel else first)
    with ws.Log.open(path, device=ring_dev) as log:
        assert contents(log) == whole


def test_a_warps_words_are_interleaved(dev, path):
    with ws.Log.create(path, partitions=64, capacity=8, device=dev) as log:
        records = np.frombuffer(b"".join(append(log, 8)), "uint32").reshape(2, 32, 2)
        words = log._state.partitions._words.numpy()
    assert np.array_equal(words, records.transpose(0, 2, 1).ravel())


def test_a_million_partitions_and_more_than_4_gib(dev, path):
    source = """k(ws::Log log, unsigned stride) {
      unsigned long long index = log.partitions() - 1 - threadIdx.x * 1ull * stride;
      for (int n = 0; n < 600; ++n) if (!log.partition(index).append(index + n)) return;
    }"""
    count, stride = (1 << 20) + 1, 1 << 14
    options = {"capacity": 4800, "durability": "on_commit", "device": dev}
    with ws.Log.create(path, partitions=count, **options) as log:
        dev.compile(INCLUDE + source, "k").launch(1, 65, log, stride)
    with ws.Log.open(path, device=dev) as log:
        assert np.array_equal(log.sizes().nonzero()[0], np.arange(0, count, stride))
        for partition in range(0, count, stride):
            assert np.array_equal(log.read(partition, "uint64"), partition + np.arange(600))


def test_records_of_any_type_and_memory(dev, path):
    source = """k(ws::Log log, double* out) {
      struct Entry { char tag; double value; } entry{'a', 2.5};
      __shared__ short block[3];
      block[0] = 1, block[1] = 2, block[2] = 3;
      short local[3];
      float4 wide;
      char one;
      bool good = log.append('x') && log.append(entry) && log.append(block, 6) &&
                  log.append(make_float4(1, 2, 3, 4)) && log.append(block);
      entry = {};
      good = good && log.pop(local) && log.pop(wide) && log.drop(2) && log.pop(local, 4) &&
             log.pop(entry) && log.peek(one);
      out[0] = good, out[1] = local[1] + 10 * local[2], out[2] = wide.w, out[3] = entry.value;
      out[4] = one;
    }"""
    out = dev.zeros(5, "float64")
    with ws.Log.create(path, partitions=1, device=dev) as log:
        dev.compile(INCLUDE + source, "k").launch(1, 1, log, out)
        assert out.numpy().tolist() == [1, 32, 4, 2.5, ord("x")]
        assert contents(log) == [b"x"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("partition", [4, -1, 1 << 40])
@pytest.mark.parametrize("call", list(Call)[1:])
def test_a_partition_that_does_not_exist(dev, path, kind, partition, call):
    with ws.Log.create(path, partitions=4, kind=kind, device=dev) as log:
        script = Script(call, 8, partition).start(log)
        with pytest.raises(IndexError, match=f"partition {partition} is out of range for the 4 "):
            log.commit()
        assert not script.results().any()
        assert append(log, 4) == stored(path)


def test_more_threads_than_a_thread_log_has_partitions(dev, path):
    with ws.Log.create(path, partitions=4, device=dev) as log:
        assert Script([Call.APPEND] * 4 + [Call.NOTHING], 8).start(log).results().sum() == 4
        Script([Call.APPEND] * 5, 8).start(log)
        with pytest.raises(ws.KernelError, match=r"partition 4 .* thread \(4, 0, 0\)"):
            dev.synchronize()


@pytest.mark.parametrize("durability", DURABILITIES)
def test_after_an_error_nothing_changes_and_no_commit_is_acknowledged(dev, path, durability):
    calls = [Call.APPEND, Call.SIZE, Call.APPEND, Call.POP, Call.CLEAR, Call.COMMIT, Call.SIZE]
    script = Script(np.c_[calls], 8, np.c_[[0, 9, 0, 0, 0, 0, 0]])
    with ws.Log.create(path, partitions=1, durability=durability, device=dev) as log:
        script.start(log)
        with pytest.raises(IndexError):
            log.sizes()
        assert script.results().ravel().tolist() == [1, 0, 0, 0, 0, 0, 0]
        assert contents(log) == [script.record(0, 0)]


@pytest.mark.parametrize("options", [[], ["-G"]])
def test_lanes_of_one_warp_commit_to_two_logs(dev, tmp_path, options):
    source = """k(ws::Log even, ws::Log odd) {
      ws::Log log = threadIdx.x % 2 ? odd : even;
      for (unsigned n = 0; n <= threadIdx.x % 3; ++n) if (!log.append(threadIdx.x)) return;
    }"""
    with (
        ws.Log.create(tmp_path / "even", partitions=40, device=dev) as even,
        ws.Log.create(tmp_path / "odd", partitions=1, kind="shared", device=dev) as odd,
    ):
        dev.compile(INCLUDE + source, "k", options=options).launch(1, 40, even, odd)
        dev.synchronize()
        for first, name in enumerate(("even", "odd")):
            found = np.frombuffer(b"".join(stored(tmp_path / name)), "uint32")
            threads = np.arange(first, 40, 2)
            assert np.array_equal(np.sort(found), np.repeat(threads, threads % 3 + 1))


def test_a_kernels_commit_covers_its_partition_and_the_hosts_covers_all(dev, path):
    with ws.Log.create(path, partitions=3, durability="on_commit", device=dev) as log:
        records = append(log, 6)
        Script([Call.NOTHING, Call.COMMIT]).start(log).results()
        assert stored(path) == [b"", records[1], b""]
        log.commit()
        assert stored(path) == records


def test_logs_of_many_partitions_share_their_pinned_memory_and_nothing_else(
    dev, tmp_path, monkeypatch
):
    taken, take = [], pinned.take
    monkeypatch.setattr(pinned, "take", lambda *given: taken.append(take(*given)) or taken[-1])
    source = "k(ws::Log log, unsigned at) { if (!log.partition(at).append(at)) __trap(); }"
    kernel, options = dev.compile(INCLUDE + source, "k"), {"durability": "on_commit", "device": dev}
    counts = {"larger": 1 << 17, "smaller": (1 << 16) + 1}
    with contextlib.ExitStack() as stack:
        logs = [
            stack.enter_context(ws.Log.create(tmp_path / name, partitions=n, capacity=8, **options))
            for name, n in counts.items()
        ]
        for log in logs * 2:
            kernel.launch(1, 1, log, log.partitions - 1)
            log.commit()
    for_sizes = [each.address for each in taken if each.nbytes == 2 << 20]
    assert (len(for_sizes), len(set(for_sizes))) == (4, 1)
    for name, count in counts.items():
        with ws.Log.open(tmp_path / name, device=dev) as log:
            assert log.sizes().nonzero()[0].tolist() == [count - 1]
            assert log.read(count - 1, "uint32").tolist() == [count - 1] * 2
