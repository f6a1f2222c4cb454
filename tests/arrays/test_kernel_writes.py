"""Writing from kernels."""

import ctypes

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scripts import WHOLE_WARP, WRITERS, Call, Way, play, player, step
from support import full_grid, same_bytes, saved

import warpstore as ws
from warpstore.io import file_table
from warpstore.runtime.kernel import loaded

PAGE_WORDS = 128
WORDS = 40 * PAGE_WORDS + 7
CHANGES = [Call.STORE, Call.ADD, Call.MIN, Call.MAX, Call.EXCHANGE, Call.REPLACE]
EVERY_WAY = pytest.mark.parametrize("way", Way, ids=lambda way: way.name)


@pytest.fixture
def data(path):
    return saved(path, WORDS)


@pytest.fixture
def y(cache, path, data):
    return cache.open(path, mode="r+")


@pytest.fixture
def synced(path):
    """What the file held at each fdatasync."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
    original, seen = file_table.get(file_table.FDATASYNC), []

    @signature
    def fdatasync(descriptor):
        seen.append(np.load(path))
        return signature(original)(descriptor)

    file_table.put(file_table.FDATASYNC, ctypes.cast(fdatasync, ctypes.c_void_p).value)
    yield seen
    file_table.put(file_table.FDATASYNC, original)


def flushed(y, path):
    y.flush()
    return np.load(path)


@EVERY_WAY
@pytest.mark.parametrize("call", CHANGES, ids=lambda call: call.name)
def test_each_change_gives_the_old_value_and_reaches_the_file(y, path, data, call, way):
    rng = np.random.default_rng(1)
    indices, new = rng.permutation(WORDS)[:64], rng.integers(2**32, size=64, dtype="u4")
    old, matches = data[indices], np.arange(64) % 2 == 0
    data[indices] = {
        Call.ADD: old + new,
        Call.MIN: np.minimum(old, new),
        Call.MAX: np.maximum(old, new),
        Call.REPLACE: np.where(matches, new, old),
    }.get(call, new)
    change = step(call, indices, new, way=way, other=np.where(matches, old, ~old))
    given, after = play(y, change, step(Call.LOAD, indices, way=way)).numpy()
    assert call is Call.STORE or np.array_equal(given, old)
    assert np.array_equal(after, data[indices])
    assert np.array_equal(flushed(y, path), data)


@EVERY_WAY
def test_a_grid_takes_tickets_from_more_pages_than_fit(dev, cache, path, way):
    y, threads = cache.create(path, WORDS, "uint32"), full_grid(dev) // 8
    indices = np.random.default_rng(2).integers(0, 20, (2, threads)) * 250
    tickets = play(y, step(Call.ADD, indices, 1, way=way)).numpy()
    assert np.array_equal(flushed(y, path), np.bincount(indices.ravel(), minlength=WORDS))
    for index in np.unique(indices):
        drawn = np.sort(tickets[indices == index])
        assert np.array_equal(drawn, np.arange(len(drawn)))


def test_one_compare_and_swap_of_a_grid_wins(dev, cache, path):
    y, threads = cache.create(path, WORDS, "uint32"), np.arange(full_grid(dev) // 8)
    indices = threads % 20 * 250
    [old] = play(y, step(Call.REPLACE, indices, threads + 1)).numpy()
    winners = threads[old == 0]
    assert sorted(indices[winners]) == sorted(set(indices))
    assert np.array_equal(flushed(y, path)[indices[winners]], winners + 1)


@pytest.mark.slow
def test_elements_of_other_types(dev, cache, tmp_path):
    t = np.arange(1024)
    shares = np.bincount(t % 301)
    expected = [
        t % 3 == 0,
        t - 1j,
        (t[:, None] + [0, 1, 2]).astype("u4").view("u4,u4,u4").ravel(),
        (shares * 200).astype("u1"),
        (shares * 0.5).astype("f2"),
        (shares * -2.0).astype(bfloat16),
        (100 - t[-256:]).astype("f4"),
        (t[-256:] - 100) << 32,
    ]
    arrays = [
        cache.create(tmp_path / f"{n}.npy", len(each), each.dtype)
        for n, each in enumerate(expected)
    ]
    dev.compile(WRITERS.read_text(), "typed", defines={"TYPED": 1}).launch(4, 256, *arrays)
    cache.flush()
    for n, each in enumerate(expected):
        assert np.load(tmp_path / f"{n}.npy").tobytes() == each.tobytes(), each.dtype


@pytest.mark.parametrize("mask", [WHOLE_WARP, 0x80000000, 0x0F0F00A0])
@pytest.mark.parametrize(
    ("index", "count", "pages_read"),
    [(9, 0, 0), (127, 2, 2), (128, 128, 0), (3, 5000, 2), (256, WORDS - 256, 0)],
)
def test_any_lanes_write_a_run_and_read_only_the_pages_that_it_cuts(
    dev, y, path, data, mask, index, count, pages_read
):
    source = np.arange(WORDS, dtype="uint32")
    calls = np.where(mask >> np.arange(32) & 1, Call.WRITE, Call.NOTHING)
    play(y, step(calls, index, count, other=1, mask=mask), memory=dev.asarray(source))
    data[index : index + count] = source[1 : 1 + count]
    assert np.array_equal(flushed(y, path), data)
    assert y.stats().bytes_read == pages_read * 512


def test_every_thread_of_a_grid_overwrites_a_page_alone(dev, cache, path):
    threads = np.arange(full_grid(dev) // 16)
    source = np.arange(len(threads) * PAGE_WORDS, dtype="uint32")
    starts, lanes = threads * PAGE_WORDS, 1 << threads % 32
    y = cache.create(path, source.shape, "uint32")
    write = step(Call.WRITE, starts, PAGE_WORDS, other=starts, mask=lanes)
    out = play(y, write, step(Call.LOAD, starts + 1), memory=dev.asarray(source))
    assert np.array_equal(out.numpy()[1], starts + 1)
    assert np.array_equal(flushed(y, path), source)


@EVERY_WAY
def test_a_call_that_changes_nothing_leaves_its_page_clean(y, way):
    indices = np.arange(0, WORDS, 81)
    calls = [(Call.LOAD, 0), (Call.MAX, 0), (Call.MIN, 2**32 - 1), (Call.REPLACE, 5)]
    play(y, *(step(call, indices, value, way=way) for call, value in calls))
    y.flush()
    assert y.stats().evictions > 30
    assert y.stats().bytes_written == 0


def test_a_kernel_flushes_its_range_and_no_other(dev, synced, y, data):
    stores = [step(Call.STORE, page * PAGE_WORDS, 0) for page in range(5)]
    play(y, *stores, step(Call.FLUSH, PAGE_WORDS + 5, 2 * PAGE_WORDS))
    dev.synchronize()
    data[PAGE_WORDS : 4 * PAGE_WORDS : PAGE_WORDS] = 0
    assert np.array_equal(synced, [data])


def test_a_flush_from_python_syncs_after_it_writes(synced, y, data):
    play(y, step(Call.STORE, [0, WORDS - 1], 0))
    y.flush()
    data[[0, -1]] = 0
    assert np.array_equal(synced, [data])


@pytest.mark.parametrize("pages", [1, 30])
def test_every_thread_flushes_what_it_wrote_among_other_writers(dev, y, path, data, pages):
    indices = np.random.default_rng(3).permutation(pages * PAGE_WORDS)
    indices = indices[: 128 if dev.name == "cpu" else 2048]
    play(y, step(Call.ADD, indices, 1), step(Call.FLUSH, indices, 1))
    dev.synchronize()
    data[indices] += 1
    assert np.array_equal(np.load(path), data)


def test_a_pinned_page_can_be_flushed_and_written_again(dev, y, path):
    play(y, step(Call.STORE, 7, 1, way=Way.PIN, other=2, mask=1))
    dev.synchronize()
    assert np.load(path)[7] == 1
    assert flushed(y, path)[7] == 2


def test_a_kernel_that_can_write_does_not_take_a_read_only_array(cache, path, data):
    with pytest.raises(ValueError, match=r"read-only.*make the kernel's elements const"):
        play(cache.open(path), step(Call.STORE))


def test_ptx_cannot_write_a_read_only_array_even_if_it_is_also_open_for_writing(
    dev, cache, y, path, data
):
    x, untyped = cache.open(path), dev.load_ptx(loaded(player(dev)).compiled.ptx, "play")
    memory = dev.zeros(PAGE_WORDS, "uint32")
    assert play(x, step(Call.LOAD, 3), kernel=untyped).numpy() == data[3]
    writes = [step(call, 3, way=way) for call in (Call.STORE, Call.EXCHANGE) for way in Way]
    for write in [*writes, step(Call.WRITE, 0, PAGE_WORDS, mask=1)]:
        play(x, write, memory=memory, kernel=untyped)
        with pytest.raises(ws.KernelError, match=r"wrote to .*x\.npy.*read-only"):
            dev.synchronize()
    assert same_bytes(x[:], data)
    play(y, step(Call.STORE, 3, 0), kernel=untyped)
    assert flushed(y, path)[3] == 0


@pytest.mark.parametrize("mistake", [Call.LOAD, Call.STORE, Call.ADD, Call.WRITE, Call.FLUSH])
def test_writes_do_nothing_from_an_error_until_it_is_raised(dev, y, path, data, mistake):
    later = [step(call, 300, 9, way=way, other=data[300]) for call in CHANGES for way in Way]
    play(
        y,
        *(step(Call.STORE, 1, 0), step(mistake, WORDS, 1, mask=1), *later),
        step(Call.WRITE, 0, 1000, mask=1),
        memory=dev.zeros(1000, "uint32"),
    )
    with pytest.raises(IndexError, match=f"index {WORDS} is out of range"):
        dev.synchronize()
    play(y, step(Call.STORE, 2, 0))
    data[1:3] = 0
    with pytest.raises(ws.StorageError, match="writes were lost"):
        y.close()
    assert np.array_equal(np.load(path), data)


@pytest.mark.parametrize("seed", range(4))
def test_finished_writes_survive_a_kernel_that_dies_among_evictions(cpu, path, data, seed):
    with ws.Cache(8 * 512, page_size=512, device=ws.device("cpu", seed=seed)) as cache:
        y, threads = cache.open(path, mode="r+"), np.arange(128)
        y[::2] = data[::2] = 0
        odd = threads * 40 + 1
        script = np.vstack([step(Call.STORE, odd + 2 * k, 0) for k in range(4)])
        script[1, ::3] = step(Call.FLUSH, odd, 300 - threads * 2)[::3]
        script[2, 77] = step(Call.READ, 0, 1, mask=1 << 77 % 32)[0]  # to a null pointer
        with pytest.raises(ws.KernelError, match="out-of-bounds"):
            play(y, script)
        found = y[:].numpy()
    assert found[odd[77]] == found[odd[77] + 2] == 0
    assert ((found == data) | (found == 0) & np.isin(np.arange(WORDS), script["index"])).all()
    assert np.array_equal(np.load(path), found)
