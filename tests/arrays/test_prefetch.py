"""Reading early and reading together: prefetch, read-ahead, merged reads and the Tlb."""

import threading
from pathlib import Path

import numpy as np
import pytest
from scripts import WHOLE_WARP, Call, Way, play, step
from support import full_grid, same_bytes, saved

import warpstore as ws
from warpstore.service import service
from warpstore.service.layout import Geometry

PAGE_WORDS = 128
PAGES = 200
STARTS = np.arange(PAGES) * PAGE_WORDS


@pytest.fixture
def data(path):
    return saved(path, PAGES * PAGE_WORDS)


@pytest.fixture
def roomy(dev, path, data):
    with ws.Cache("256KiB", page_size=512, device=dev) as cache:
        yield cache.open(path, mode="r+")


@pytest.fixture
def tight(dev, path, data):
    with ws.Cache(8 * 512, page_size=512, device=dev) as cache:
        yield cache.open(path, mode="r+")


@pytest.fixture
def gate(dev, system, monkeypatch):
    """The host's reads wait until this is set."""
    if dev.name == "cpu":
        threaded = service.Service(dev._runtime, Geometry(1, 16, 8192), threaded=True)
        monkeypatch.setitem(service._services, dev._runtime, threaded)
    gate = threading.Event()

    def pread(real, *arguments):
        gate.wait(60)
        gate.set()
        return real(*arguments)

    system.forbid_mappings()
    system.replace("pread", pread)
    return gate


def host_reads(x, path):
    return x.stats().paths[str(path)].reads


@pytest.mark.parametrize("on_device", [False, True])
def test_rows_that_python_prefetched_are_hits(dev, roomy, data, on_device):
    indices = STARTS[::7] + 3
    roomy.prefetch(dev.asarray(indices) if on_device else indices)
    assert roomy.stats(reset=True).misses == len(indices)
    assert same_bytes(roomy[indices], data[indices])
    assert roomy.stats().misses == 0


def test_a_prefetch_of_more_than_fits_loads_the_first_pages(tight):
    tight.prefetch(slice(100, None))
    assert tight.stats().misses == 8


def test_a_prefetch_of_rows_larger_than_the_cache_starts_with_the_first(dev, path):
    data = saved(path, (6, 20 * PAGE_WORDS))
    with ws.Cache(8 * 512, page_size=512, device=dev) as cache:
        y = cache.open(path, mode="r+")
        y.prefetch(slice(3, None, 2))
        assert y.stats(reset=True).misses == 8
        assert play(y, step(Call.LOAD, 3 * data.shape[1])).numpy() == data[3, 0]
        assert y.stats().misses == 0


def test_a_prefetch_out_of_range_on_the_device_is_ignored(dev, roomy, data):
    roomy.prefetch(dev.asarray([len(data), 0]))
    play(roomy, step(Call.PREFETCH, len(data)))
    assert roomy.stats().misses == 1


def test_a_kernels_prefetch_does_not_wait_for_the_host(dev, gate, roomy, data):
    play(roomy, step(Call.PREFETCH, 0))
    dev.synchronize()
    waited = gate.is_set()
    gate.set()
    assert not waited
    assert roomy.stats().misses == 1
    assert same_bytes(roomy[:5], data[:5])


def test_a_prefetch_from_python_does_not_wait_for_the_host(dev, gate, roomy, data):
    if dev.name == "cpu":
        pytest.skip("a launch on the CPU device returns when it is done")
    roomy.prefetch(slice(0, 5))
    waited = gate.is_set()
    gate.set()
    assert not waited
    assert same_bytes(roomy[:5], data[:5])


def test_pages_that_a_kernel_prefetched_are_not_read_again(roomy, data):
    play(roomy, step(Call.PREFETCH, STARTS[:32:4]))
    assert roomy.stats(reset=True).misses == 8
    assert same_bytes(play(roomy, step(Call.LOAD, STARTS[:32:4])), data[STARTS[None, :32:4]])
    assert roomy.stats().misses == 0


@pytest.mark.parametrize("words", [1, PAGE_WORDS], ids=["part", "whole page"])
def test_prefetched_bytes_never_replace_a_later_write(dev, tight, path, data, words):
    for start in STARTS[:20]:
        play(tight, step(Call.PREFETCH, start))
        tight[start : start + words] = data[start : start + words] = 0
    # These take every channel in turn, and so finish any prefetch that is left.
    play(tight, step(Call.PREFETCH, np.tile(STARTS[20:148], (8, 1))))
    assert same_bytes(tight[:], data)
    tight.flush()
    assert np.array_equal(np.load(path), data)


@pytest.mark.parametrize("seed", range(6))
def test_a_prefetched_page_may_be_evicted_the_moment_that_it_lands(dev, path, seed):
    data = saved(path, 12 * PAGE_WORDS)
    indices = np.random.default_rng(seed).integers(0, len(data), (8, full_grid(dev) // 16))
    calls = np.array([[Call.PREFETCH], [Call.LOAD]] * 4)
    with ws.Cache(8 * 512, page_size=512, device=ws.device(dev.name, seed=seed)) as cache:
        out = play(cache.open(path, mode="r+"), step(calls, indices))
        assert np.array_equal(out.numpy()[1::2], data[indices[1::2]])


def test_a_prefetch_outlives_its_array(dev, path, tmp_path, data):
    other = saved(tmp_path / "other.npy", data.shape, seed=1)
    with ws.Cache("16KiB", page_size=512, device=dev) as cache:
        with cache.open(path, mode="r+") as x:
            play(x, step(Call.PREFETCH, STARTS[:128]))
        assert same_bytes(cache.open(tmp_path / "other.npy")[:], other)


def test_a_prefetch_is_not_landed_in_another_cache(tight, dev, tmp_path, data):
    other = saved(tmp_path / "other.npy", data.shape, seed=1)
    with ws.Cache("32KiB", device=dev) as cache:
        play(tight, step(Call.PREFETCH, STARTS[:128]))
        assert same_bytes(cache.open(tmp_path / "other.npy")[:], other)
    assert same_bytes(tight[:], data)


def test_a_page_too_large_to_stage_is_only_hinted_at(dev, path, data):
    with ws.Cache("512KiB", page_size="64KiB", device=dev) as cache:
        y = cache.open(path, mode="r+")
        out = play(y, step(Call.PREFETCH, 20_000), step(Call.LOAD, 20_000))
        assert out.numpy()[1] == data[20_000]
        assert y.stats().misses == 1


@pytest.mark.parametrize("page_size", [512, 4096])
def test_a_slice_is_read_in_long_runs(dev, path, page_size):
    data = saved(path, PAGES * page_size, "uint8")
    with ws.Cache(2 * data.nbytes, page_size=page_size, device=dev) as cache:
        x = cache.open(path)
        assert same_bytes(x[:], data)
        assert host_reads(x, path) <= PAGES // 4


def test_a_warps_read_is_merged(dev, roomy, path, data):
    memory = dev.zeros(len(data), "uint32")
    play(roomy, step(Call.READ, [0] * 32, len(data), mask=WHOLE_WARP), memory=memory)
    assert same_bytes(memory, data)
    assert host_reads(roomy, path) == -(-PAGES // 32)


def test_a_cursor_reads_ahead_of_a_run_of_pages(roomy, data):
    play(roomy, step(Call.LOAD, STARTS[:10, None], way=Way.CURSOR))
    assert roomy.stats(reset=True).misses > 10
    assert play(roomy, step(Call.LOAD, STARTS[10])).numpy() == data[STARTS[10]]
    assert roomy.stats().misses == 0


def test_a_cursor_that_jumps_does_not_read_ahead(roomy):
    play(roomy, step(Call.LOAD, STARTS[:20:2, None], way=Way.CURSOR))
    assert roomy.stats().misses == 10


def test_a_warps_cursors_make_fewer_reads_than_there_are_pages(roomy, path, data):
    indices = STARTS[:, None] + np.arange(32)
    script = np.stack([step(Call.LOAD, indices, way=Way.CURSOR), step(Call.BARRIER, indices)], 1)
    out = play(roomy, script.reshape(-1, 32))
    assert np.array_equal(out.numpy()[::2], data[indices])
    assert roomy.stats().misses == PAGES
    assert host_reads(roomy, path) <= PAGES // 2


@pytest.mark.parametrize("strides", [True, False])
def test_a_grid_stride_loop_reads_ahead(roomy, data, strides):
    indices = STARTS[:100, None] + np.arange(PAGE_WORDS)[:: 1 if strides else -1]
    assert same_bytes(play(roomy, step(Call.LOAD, indices)), data[indices])
    assert (roomy.stats().misses > 100) == strides


def test_another_caches_slow_read_does_not_keep_a_file_open(dev, gate, roomy, tmp_path):
    play(roomy, step(Call.PREFETCH, 0))
    other = tmp_path / "other.npy"
    saved(other, 8)
    with ws.Cache("32KiB", device=dev) as cache:
        cache.open(other)
    still_open = [each.resolve() for each in Path("/proc/self/fd").iterdir()]
    gate.set()
    assert other not in still_open


def test_a_block_looks_a_page_up_once_through_its_tlb(roomy, data):
    def lookups(way):
        first = step(np.where(np.arange(64), Call.NOTHING, Call.LOAD), way=way)
        out = play(roomy, first, step(Call.BARRIER), step(Call.LOAD, np.arange(64), way=way))
        assert np.array_equal(out.numpy()[2], data[:64])
        stats = roomy.stats(reset=True)
        return stats.hits + stats.misses

    assert lookups(Way.TLB) == 1 < lookups(Way.CURSOR)


def test_pages_collide_in_a_tlb_across_barriers_and_evictions(dev, tight, data):
    indices = np.random.default_rng(0).integers(0, 20 * PAGE_WORDS, (3, full_grid(dev) // 8))
    loads = step(Call.LOAD, indices, way=Way.TLB)
    out = play(tight, *(each for load in loads for each in (load, step(Call.BARRIER))))
    assert np.array_equal(out.numpy()[::2], data[indices])
