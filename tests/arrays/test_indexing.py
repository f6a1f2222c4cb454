"""Keys on several axes, against NumPy."""

import numpy as np
import pytest
from support import same_bytes, saved

S = np.s_
ROWS, COLUMNS = np.array([7, -1, 0, 7]), np.array([2, 0, -5, 2])
KEYS = [
    S[3, 4], S[3, -1, 2], S[ROWS, :3], S[ROWS, COLUMNS], S[:, ::-2], S[..., 0], S[ROWS, None, 1:],
    S[ROWS[:, None], COLUMNS], S[ROWS, :, 1], S[1, :, [0, 2]], S[:, COLUMNS, ..., [1]], (), None,
    True, S[False, 2], np.arange(100).reshape(20, 5) % 7 == 0, S[::-3, np.eye(5, 3, dtype=bool)],
    S[[], 1], S[5:2, [1]], S[np.array(2), :, np.array([[1], [0]], "u1")],
]  # fmt: skip


def random_key(rng, shape):
    """A key that NumPy may refuse, as when its arrays do not broadcast."""
    items, axis, common = [], 0, tuple(rng.integers(1, 4, rng.integers(3)))
    skipped = rng.integers(len(shape) + 1)
    while axis < len(shape) and rng.random() < 0.92:
        if axis == skipped:
            items.append(...)
            axis, skipped = axis + rng.integers(len(shape) - axis + 1), None
            continue
        length, kind = shape[axis], rng.choice(6, p=[0.15, 0.1, 0.3, 0.27, 0.08, 0.1])
        if kind == 0:
            items.append(int(rng.integers(-length, length + 1)))
        elif kind == 1:
            items.append(slice(None))
        elif kind == 2:
            ends = [rng.choice([None, None, int(rng.integers(-9, 9))]) for _ in range(2)]
            items.append(slice(*ends, rng.choice([1, 1, 2, -1, -3])))
        elif kind == 3:
            own = [each if rng.random() < 0.7 else 1 for each in common][rng.integers(2) :]
            items.append(rng.integers(-length, length, own).astype(rng.choice(["i1", "i4", "i8"])))
        elif kind == 4:
            items.append(rng.random(shape[axis : axis + rng.integers(3)]) < 0.6)
            axis += np.ndim(items[-1]) - 1
        else:
            items.append(None)
            axis -= 1
        axis += 1
    return tuple(items)


def as_key(key):
    """`add_at` takes integers alone for an element only if they end with an ellipsis."""
    is_integers = isinstance(key, tuple) and all(isinstance(e, int | np.integer) for e in key)
    return (*key, ...) if is_integers else key


def on_device(dev, key, wanted=lambda: True):
    def moved(item):
        return dev.asarray(item) if isinstance(item, np.ndarray) and wanted() else item

    return tuple(map(moved, key)) if isinstance(key, tuple) else moved(key)


def test_sizes(cache, path):
    data = saved(path, (6, 5, 4), "int16")
    x = cache.open(path)
    assert (x.ndim, x.size, x.nbytes) == (data.ndim, data.size, data.nbytes)


def test_a_slice_takes_a_bound_from_the_device_on_any_axis(dev, cache, path):
    data, two = saved(path, (6, 5)), dev.asarray(np.array(2))
    assert same_bytes(cache.open(path)[:two, two:], data[:2, 2:])


def test_the_usual_keys(dev, cache, path):
    data = saved(path, (20, 5, 3), "int32").copy()
    y = cache.open(path, mode="r+")
    for number, key in enumerate(KEYS):
        assert same_bytes(y[key], data[key]), key
        assert same_bytes(y[on_device(dev, key)], data[key]), key
        y[key] = data[key] = number
        y.prefetch(on_device(dev, key))
        assert same_bytes(y[:], data), key


@pytest.mark.parametrize(
    ("shape", "dtype"), [((9, 7, 5, 6), "int32"), ((40, 1, 130), "uint8"), ((5, 3, 50), "int64")]
)
def test_random_keys_read_write_and_add_as_in_numpy(dev, cache, path, shape, dtype):
    rng = np.random.default_rng(len(dtype) + shape[0])
    data = saved(path, shape, dtype).copy()
    y = cache.open(path, mode="r+")
    for _ in range(120):
        key = random_key(rng, shape)
        ours = on_device(dev, key, lambda: rng.random() < 0.5)
        try:
            expected = data[key]
        except IndexError:
            with pytest.raises(IndexError):
                y[ours].numpy()
            continue
        assert same_bytes(y[ours], expected), key
        lengths = [n if rng.random() < 0.8 else 1 for n in expected.shape][rng.integers(2) :]
        values = rng.integers(100, size=lengths).astype(dtype)
        given = dev.asarray(values) if rng.random() < 0.5 else values
        if rng.random() < 0.5:
            y[ours], data[key] = given, values
        else:
            y.add_at(as_key(ours), given)
            numbers = np.arange(data.size).reshape(shape)[key]
            np.add.at(
                data.reshape(-1), numbers.ravel(), np.broadcast_to(values, numbers.shape).flat
            )
        assert same_bytes(y[:], data), key


def test_an_array_with_no_axes(cache, path):
    y = cache.create(path, (), "float64")
    y[...] = 2
    y.add_at((), 0.5)
    assert (y.ndim, y.size, y[()].numpy(), y[None].shape) == (0, 1, 2.5, (1,))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (S[20, 0], "index 20 .*axis 0"),
        (S[0, 5], "index 5 .*axis 1"),
        (S[..., -4], "index -4 .*axis 2"),
        (S[np.array([1, 20]), :2], "index 20 .*axis 0"),
        (S[np.array([1, 20]), ::2], "index 20 .*axis 0"),
        (S[np.array([1, 2]), np.array([4, -6])], "index -6 .*axis 1"),
        (S[:, 1:, np.array([0, 2**64 - 1], "u8")], f"index {2**64 - 1} .*axis 2"),
        (S[:, np.ones(4, bool)], "mask for axis 1"),
        (S[np.array([1, 2]), np.array([1, 2, 3])], "do not broadcast"),
        (S[0, 0, 0, 0], "too many indices"),
        (S[0, np.array([0.5])], "an index is"),
    ],
)
def test_a_bad_key_names_its_axis_and_writes_nothing(dev, cache, path, key, message):
    data = saved(path, (20, 5, 3))
    y = cache.open(path, mode="r+")
    for given in (key, on_device(dev, key)):
        for call in (
            y.__getitem__,
            lambda key: y.__setitem__(key, 1),
            lambda key: y.add_at(as_key(key), 1),
        ):
            with pytest.raises(IndexError, match=message):
                call(given), dev.synchronize()
    y.flush()
    assert np.array_equal(np.load(path), data)


def test_a_part_of_huge_rows_costs_only_its_elements(dev, cache, path):
    y = cache.create(path, (8, 2**30), "uint8")
    rows = dev.asarray(np.array([6, 1]))
    y[rows, :3] = [1, 2, 3]
    y[rows, -1 :: -(2**29)] = 9
    assert y[rows, :4].numpy().tolist() == [[1, 2, 3, 0]] * 2
    assert y[:2, [2, 2**29 - 1, -1]].numpy().tolist() == [[0, 0, 0], [3, 9, 9]]
    assert y.stats().bytes_read < 20 * 512


def test_values_from_the_host_go_in_batches(cache, path, monkeypatch):
    monkeypatch.setattr("warpstore.arrays.values.BATCH_BYTES", 40)
    data = saved(path, (20, 5, 3)).copy()
    y = cache.open(path, mode="r+")
    for key in (S[::-1, 1:3], S[[3, 9, 3], 1:], S[:, ::2, 1], S[:, [4, 0, 4]]):
        y[key] = data[key] = np.arange(data[key].size).reshape(data[key].shape)
        assert same_bytes(y[:], data), key


def test_keys_past_the_limits_are_refused(cache, path):
    data = saved(path, (3,) * 9, "uint8")
    x = cache.open(path)
    for item, message in (([0, 2], "at most 8 arrays"), (S[::2], "at most 8 axes")):
        assert same_bytes(x[(item,) * 8], data[(item,) * 8])
        with pytest.raises(IndexError, match=message):
            x[(item,) * 9]
    with pytest.raises(IndexError, match="at most 64 axes"):
        x[(None,) * 56]


def test_take_fills_out_and_a_closed_array_refuses(dev, cache, path):
    data = saved(path, (20, 5))
    x, out = cache.open(path), dev.zeros((20, 3), "uint32")
    assert same_bytes(x.take(S[:, ::-2], out=out), data[:, ::-2])
    x.close()
    with pytest.raises(ValueError, match="closed"):
        x[:, ::-2]


def test_a_tuple_of_integers_is_rows_for_take_and_is_refused_by_add_at(cache, path):
    y, data = cache.create(path, (3, 4), "int32"), np.arange(12).reshape(3, 4)
    y[:] = data
    assert y.take((2, 1)).numpy().tolist() == data[[2, 1]].tolist()
    with pytest.raises(IndexError, match="rows or one element"):
        y.add_at((2, 1), 100)
    y.add_at((2, 1, ...), 100)
    assert y[2, 1].numpy() == 109
