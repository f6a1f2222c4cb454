import numpy as np
import pytest
from support import KERNELS, full_grid, kernel, pick, same_bytes, saved

import warpstore as ws
from warpstore.arrays import paged_file

PAGE_WORDS = 128
WORDS = 100 * PAGE_WORDS + 7
TRIPLE = np.dtype("u4,u4,u4")


@pytest.fixture
def data(path):
    return saved(path, WORDS)


def random_indices(count, below, seed=1):
    return np.random.default_rng(seed).integers(0, below, count)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("unsigned char", "u1"),
        ("short", "i2"),
        ("double", "f8"),
        ("uint4", "V16"),
        ("Triple", TRIPLE),
    ],
)
@pytest.mark.slow
def test_elements_of_any_size(cache, path, kind, dtype):
    data = saved(path, 5000, dtype)
    indices = np.concatenate(
        [random_indices(500, 5000), np.arange(4500, 5000), np.arange(4500, 5000)]
    )
    assert same_bytes(pick(cache.open(path), indices, kind, dtype), data[indices])


@pytest.mark.slow
def test_eight_pages_serve_a_full_grid_with_two_cursors_and_a_barrier(dev, cache, tmp_path):
    x, y = (saved(tmp_path / f"{seed}.npy", WORDS, seed=seed) for seed in (1, 2))
    threads, steps = full_grid(dev), 3
    indices = random_indices(threads, WORDS - steps)
    out = dev.zeros(threads, "uint32")
    arrays = cache.open(tmp_path / "1.npy"), cache.open(tmp_path / "2.npy")
    kernel(dev, "two_cursors").launch(
        threads // 256, 256, *arrays, dev.asarray(indices), steps, out
    )
    assert same_bytes(out, sum(x[indices + k] + 3 * y[indices + k] for k in range(steps)))


@pytest.mark.parametrize("page_size", [512, 65536])
@pytest.mark.slow
def test_a_cursor_never_reads_a_slot_that_was_reused(dev, path, page_size):
    page_words = page_size // 4
    np.save(path, np.arange(61 * page_words, dtype="uint32"))
    blocks, visits = (8, 2) if dev.name == "cpu" else (256, 100)
    wrong = dev.zeros(1, "uint32")
    with ws.Cache(8 * page_size, page_size=page_size, device=dev) as cache:
        kernel(dev, "dwell").launch(blocks, 128, cache.open(path), page_words, visits, wrong)
        assert cache.stats().evictions > 30
    assert wrong.numpy()[0] == 0


def test_a_block_of_1024_threads_fits(dev, cache, tmp_path):
    x, y = (saved(tmp_path / f"{seed}.npy", WORDS, seed=seed) for seed in (1, 2))
    arrays = cache.open(tmp_path / "1.npy"), cache.open(tmp_path / "2.npy")
    out = dev.zeros(1024, "uint32")
    kernel(dev, "two_cursors").launch(1, 1024, *arrays, dev.asarray(np.arange(1024)), 1, out)
    assert same_bytes(out, x[:1024] + 3 * y[:1024])


@pytest.mark.parametrize("seed", range(4))
def test_lanes_that_part_ways_across_two_caches(dev, cache, tmp_path, seed):
    x, y = (saved(tmp_path / f"{n}.npy", WORDS, seed=n) for n in (1, 2))
    seeded = ws.device(dev.name, seed=seed)
    indices, t = random_indices(700, WORDS - 5, seed), np.arange(700)
    out = dev.zeros(700, "uint32")
    with ws.Cache("32KiB", device=dev) as other:
        arrays = cache.open(tmp_path / "1.npy"), other.open(tmp_path / "2.npy")
        kernel(seeded, "diverge").launch(10, 70, *arrays, dev.asarray(indices), out)
    terms = [np.where(t % 3, x[indices + k], y[indices + k]) * (k < t % 5) for k in range(4)]
    assert same_bytes(out, sum(terms))


@pytest.mark.parametrize("mask", [0xFFFFFFFF, 0x1, 0x80000000, 0x0F0F00A0])
@pytest.mark.parametrize("length", [0, 1, 700, 20_000])
def test_any_lanes_read_a_run(dev, cache, path, mask, length):
    data = saved(path, 30_001, "uint8")
    starts = np.array([0, 512, 1004, 4099, len(data) - length, 16])
    out, last = dev.zeros((6, length), "uint8"), dev.zeros(6, "uint8")
    read = kernel(dev, "read_runs<unsigned char>")
    read.launch(3, 64, cache.open(path), dev.asarray(starts), length, mask, out, last)
    assert same_bytes(out, data[starts[:, None] + np.arange(length)])
    assert same_bytes(last, data[starts + length - 1] * bool(length))


def test_a_partial_warp_reads_with_the_default_mask(dev, cache, path):
    data = saved(path, 30_001, "uint8")
    out, last = dev.zeros((2, 900), "uint8"), dev.zeros(2, "uint8")
    read = kernel(dev, "read_runs<unsigned char>")
    read.launch(1, 37, cache.open(path), dev.asarray([5, 2000]), 900, 0xFFFFFFFF, out, last)
    assert same_bytes(out, np.stack([data[5:905], data[2000:2900]]))


def test_a_read_into_shared_and_local_memory(dev, cache, path, data):
    out, t = dev.zeros(32, "uint32"), np.arange(32)
    kernel(dev, "read_to_shared_and_local").launch(1, 32, cache.open(path), 77, out)
    assert same_bytes(out, data[77 + 299 - t] + data[77 + 300 + 5 * t + 4])


def test_lanes_of_one_read_may_disagree(dev, cache, path, data):
    out = dev.zeros(77 + 32, "uint32")
    kernel(dev, "read_apart").launch(1, 32, cache.open(path), out)
    runs = data[np.arange(11)[:, None] * 500 + np.arange(7)]
    sums = [data[t % 2 * 1000 :][:40].sum(dtype="uint32") for t in range(32)]
    assert same_bytes(out, np.append(runs, sums))


@pytest.mark.parametrize("options", [[], ["-G"]], ids=["optimised", "debug"])
def test_every_way_to_read_at_once(dev, cache, path, data, options):
    x, t = cache.open(path), np.arange(128)
    for seed in range(3):
        out, seeded = dev.zeros(128, "uint32"), ws.device(dev.name, seed=seed)
        seeded.compile(KERNELS.read_text(), "every_way", options=options).launch(2, 64, x, out)
        assert same_bytes(out, data[t * 99] + data[t * 50] + data[t * 70 + 1] + data[t * 20])


def test_every_thread_of_a_grid_pins_a_page_in_turn(dev, cache, path, data):
    threads = full_grid(dev) // 8
    indices = np.append(random_indices(threads - 1, WORDS), WORDS - 1)
    spans, out = dev.zeros((threads, 2), "uint64"), dev.zeros(threads, "uint32")
    pin = kernel(dev, "pin_one")
    pin.launch(threads // 256, 256, cache.open(path), dev.asarray(indices), spans, out)
    firsts = indices // PAGE_WORDS * PAGE_WORDS
    assert same_bytes(out, data[indices])
    assert np.array_equal(spans.numpy().T, [firsts, np.minimum(WORDS - firsts, PAGE_WORDS)])


def test_a_pinned_page_is_never_evicted(dev, cache, path, data):
    held, total = dev.zeros(PAGE_WORDS, "uint32"), dev.zeros(1, "uint32")
    kernel(dev, "pin_while_others_read").launch(4, PAGE_WORDS, cache.open(path), held, total)
    assert same_bytes(held, data[:PAGE_WORDS])
    assert total.numpy()[0] == data.sum(dtype="uint32")
    assert cache.stats().evictions >= 93


@pytest.mark.no_memcheck("it gives kernels a time limit of under a second")
def test_every_page_can_be_pinned_but_no_more(dev, cache, path, data, monkeypatch):
    monkeypatch.setattr(paged_file, "PIN_PATIENCE_SECONDS", 0.2)
    x, out, pin_all = cache.open(path), dev.zeros(9, "uint32"), kernel(dev, "pin_all")
    pin_all.launch(1, 9, x, PAGE_WORDS, out)
    with pytest.raises(ws.CapacityError, match="all 8 pages of the cache are pinned"):
        dev.synchronize()
    pin_all.launch(1, 8, x, PAGE_WORDS, out)
    assert np.array_equal(out.numpy()[:8], data[::PAGE_WORDS][:8])


def test_size_and_shape(dev, cache, path):
    saved(path, (3, 4, 5))
    x, out = cache.open(path), dev.zeros(6, "uint64")
    kernel(dev, "describe").launch(1, 1, x, 4, out)
    with pytest.raises(ws.KernelError, match="axis 3 is out of range for 3 axes"):
        dev.synchronize()
    assert out.numpy().tolist() == [60, 3, 3, 4, 5, 0]


@pytest.mark.parametrize("index", [WORDS, -1, 2**62])
def test_an_index_out_of_range_gives_zero_and_an_error(dev, cache, path, data, index):
    out = pick(cache.open(path), [5, index, 900])
    message = rf"index {index} is out of range for {WORDS} elements of .*x\.npy.*thread \(1, 0, 0\)"
    with pytest.raises(ws.KernelError, match=message):
        dev.synchronize()
    assert out.numpy().tolist() == [data[5], 0, data[900]]


def test_reads_and_pins_out_of_range(dev, cache, path, data):
    x, out, spans = cache.open(path), dev.zeros(10, "uint32"), dev.zeros(2, "uint64")
    for name, arguments in [
        ("read_runs<unsigned>", (dev.asarray([WORDS - 9]), 10, 1, out, out)),
        ("read_runs<unsigned>", (dev.asarray([-1]), 10, 1, out, out)),
        ("pin_one", (dev.asarray([WORDS]), spans, out)),
        ("past_the_pin", (out,)),
    ]:
        kernel(dev, name).launch(1, 1, x, *arguments)
        with pytest.raises(IndexError, match="out of range"):
            dev.synchronize()
    assert not out.numpy().any()


def test_the_element_type_is_checked(dev, cache, path):
    saved(path, 10, "float32")
    x = cache.open(path)
    with pytest.raises(TypeError, match=r"ws::Array of uint32.*holds float32"):
        pick(x, [0])
    with pytest.raises(TypeError, match="whole number of 12-byte"):
        pick(x, [0], "Triple", TRIPLE)
    with pytest.raises(TypeError, match="ws::Array of uint32, not a value of type Buffer"):
        kernel(dev, "past_the_pin").launch(1, 1, dev.zeros(1, "uint32"), None)


def test_a_seed_repeats_a_run_through_the_cache(cpu, path, data):
    def run(seed):
        with ws.Cache(8 * 512, page_size=512, device=ws.device("cpu", seed=seed)) as cache:
            pick(cache.open(path), random_indices(2000, WORDS))
            return cache.stats()

    first = run(1)
    assert run(2) != first
    assert run(1) == first
