"""The calls from Python, and what they refuse."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
from cuda_graphs import overwrite
from stores import as_dict, create, fill, items, noise, reopen, stored

import warpstore as ws
from warpstore.primitives import unique
from warpstore.runtime.launch import PreparedLaunch
from warpstore.service import layout, service
from warpstore.store import inputs


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("float32", ()),
        ("uint8", (5,)),
        ("bfloat16", (3, 2)),
        ([("id", "i8"), ("weight", "f4", 3)], ()),
        ("uint8", (4097,)),
        ("float64", (8192,)),
    ],
)
@pytest.mark.slow
def test_rows_of_any_type_come_back(dev, path, small_segments, monkeypatch, dtype, shape):
    with create(path, dev, shape, dtype) as store:
        wanted = fill(store, [0, 2**64 - 1, 2**32 - 1]) | fill(store, range(1, 70), seed=1)
        monkeypatch.setattr("warpstore.store.inputs.SMALL_BYTES", 0)
        wanted |= fill(store, range(60, 80), seed=2)
        assert items(store) == wanted
    with reopen(path, dev, mode="r") as store:
        assert (store.dtype, store.shape, items(store)) == (np.dtype(dtype), shape, wanted)
    assert stored(path)[0] == wanted


@pytest.mark.parametrize("on_host", [0, 1000], ids=["sorted on the device", "on the host"])
@pytest.mark.parametrize("part_bytes", [1 << 30, 64 * 70])
def test_equal_keys(store, dev, monkeypatch, on_host, part_bytes):
    monkeypatch.setattr(unique, "MOST_ON_HOST", on_host)
    monkeypatch.setattr(inputs, "PART_BYTES", part_bytes)
    numbers = np.random.default_rng(0).integers(0, 50, 200)
    keys, rows = numbers.astype("uint64") << np.uint64(58), noise(store, 200)
    store.put(dev.asarray(keys), dev.asarray(rows))
    assert items(store) == as_dict(keys, rows)
    store.erase(keys)
    store.add_at(keys, rows)
    np.add.at(sums := np.zeros((50, 16), "uint32"), numbers, rows)
    assert items(store) == as_dict(keys, sums[numbers])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "complex64", "int64"])
def test_add_at_rounds_as_numpy_does(dev, path, dtype):
    rng = np.random.default_rng(0)
    keys, rows = rng.integers(0, 3, 60), (rng.normal(size=(60, 2)) * 99).astype(np.dtype(dtype))
    sums = np.zeros((3, 2), dtype)
    for key, row in zip(keys, rows, strict=True):
        sums[key] += row
    with create(path, dev, (2,), dtype) as store:
        store.add_at(keys[:9], rows[:9])
        store.add_at(keys[9:], rows[9:])
        assert items(store) == as_dict(range(3), sums)


def test_keys_have_any_shape_and_integer_type(store, dev):
    rows = noise(store, 6).reshape(2, 3, 16)
    store.put(dev.asarray(np.arange(6, dtype="int16").reshape(2, 3)), rows)
    store.put(7, rows[0, 0])
    store.put([], [])
    found = store.get(dev.asarray(np.array([[7], [6], [5]], "int64")))
    assert found[1].numpy().tolist() == [[True], [False], [True]]
    assert np.array_equal(found[0].numpy()[:, 0], [rows[0, 0], 0 * rows[0, 0], rows[1, 2]])
    assert [each.shape for each in (*store.get(7), *store.get([]))] == [(16,), (), (0, 16), (0,)]


@pytest.mark.parametrize("most_fused", [0, 1000], ids=["three kernels", "one"])
def test_get_takes_any_integer_keys_and_an_out(dev, path, monkeypatch, most_fused):
    monkeypatch.setattr("warpstore.store.reader.MOST_FUSED", most_fused)
    with create(path, dev, (1001,), "uint8") as store:
        wanted = fill(store, range(0, 120, 2))
        for dtype in ("int8", "uint16", "int32", "uint64"):
            out = dev.asarray(noise(store, 140, seed=1))
            rows, found = store.get(dev.asarray(np.arange(140, dtype=dtype) % 125), out=out)
            keys = (np.arange(140, dtype=dtype) % 125).tolist()
            assert rows is out
            assert out.numpy().tobytes() == b"".join(wanted.get(key, bytes(1001)) for key in keys)
            assert found.numpy().tolist() == [key in wanted for key in keys]
        for keys, given, error, message in (
            (dev.asarray(np.array([2, -5], "int16")), None, ValueError, "key -5 does not fit"),
            (dev.zeros(1, "float32"), None, TypeError, "keys are uint64"),
            ([1], out, ValueError, "out has the shape"),
            ([1], dev.zeros((1, 1001), "int8"), TypeError, "out holds int8"),
            ([1], np.zeros(3).tolist(), TypeError, "out must be a Buffer"),
        ):
            with pytest.raises(error, match=message):
                store.get(keys, out=given)


@pytest.mark.parametrize("is_in_a_batch", [False, True])
def test_small_puts_from_the_device(dev, path, small_segments, is_in_a_batch):
    """Their rows start anywhere in a page, and some batches cross segments or repeat keys."""
    rng, wanted = np.random.default_rng(0), {}
    with create(path, dev, (301,), "uint8") as store:
        with store.batch() if is_in_a_batch else contextlib.nullcontext():
            for seed, count in enumerate((20, 1, 20, 9, 64, 30, 5, 5)):
                keys, rows = rng.choice(90, count, replace=seed == 5), noise(store, count, seed)
                store.put(given := dev.asarray(keys), dev.asarray(rows))
                wanted |= as_dict(keys, rows)
                overwrite(given, -1)
                with pytest.raises(ValueError, match="the key -1 does not fit"):
                    store.put(given, dev.asarray(rows))
        assert items(store) == wanted
    assert stored(path)[0] == wanted


def test_repeated_gets_follow_the_store(dev, path, small_segments, monkeypatch):
    """Only a GPU repeats launches without their checks, so the CPU device poses as one."""
    if dev.name == "cpu":
        threaded = service.Service(dev._runtime, layout.Geometry(2, 16, 8192), threaded=True)
        monkeypatch.setitem(service._services, dev._runtime, threaded)
        monkeypatch.setattr(dev._runtime.backend, "is_emulated", False)
    monkeypatch.setattr("warpstore.arrays.append_file.LEAST_REACH", 8192)
    monkeypatch.setattr("warpstore.arrays.page_cache._ADMITTED_SECONDS", 1000)
    in_full, real = [], PreparedLaunch.launch
    monkeypatch.setattr(PreparedLaunch, "launch", lambda *args: in_full.append(1) or real(*args))
    keys, wanted = dev.asarray(np.array([1, 2, 3000])), {}
    with create(path, dev) as store:
        for seed, added in enumerate((range(3), range(3), range(3001), [2], range(1, 600))):
            store.put(dev.asarray(np.array(added)), dev.asarray(noise(store, len(added), seed)))
            wanted |= as_dict(added, noise(store, len(added), seed))
            for _ in range(3):
                in_full.clear()
                rows = store.get(keys)[0].numpy().tobytes()
                assert rows == b"".join(wanted.get(key, bytes(64)) for key in (1, 2, 3000))
            assert not in_full


def test_rows_on_the_host_are_cast(dev, path):
    with create(path, dev, (2,), "bfloat16") as store:
        store.put([1, 2], np.arange(8.0).reshape(2, 4)[:, ::2])
        store.put([3], [[1, 2.5]])
        store.put([4], np.ones((1, 2), ">f4"))
        wanted = np.array([[0, 2], [4, 6], [1, 2.5], [1, 1]], ml_dtypes.bfloat16)
        assert items(store) == as_dict([1, 2, 3, 4], wanted)


@pytest.mark.parametrize(
    ("dtype", "value"), [("float16", 1e5), ("float8_e4m3fn", 1e3), ("int4", 9), ("uint4", -1)]
)
def test_a_value_that_a_narrow_type_cannot_hold_is_refused(dev, path, dtype, value):
    with create(path, dev, (4,), dtype) as store:
        for rows in ([[value] * 4], np.full((1, 4), value)):
            with pytest.raises(ValueError, match=f"does not fit {dtype}"):
                store.put([1], rows)


def test_a_bad_value_in_a_late_part_spoils_no_batch(store, monkeypatch):
    monkeypatch.setattr(inputs, "PART_BYTES", 64 * 4)
    rows = np.ones((9, 16), "int64")
    with store.batch():
        store.put(range(9), rows)
        rows[:] = np.arange(7, -2, -1)[:, None]
        with pytest.raises(ValueError, match="-1 does not fit"):
            store.put(range(9), rows)
    assert items(store) == as_dict(range(9), np.ones((9, 16), "uint32"))


ROW = np.ones((1, 16), "uint32")


@pytest.mark.parametrize(
    ("keys", "rows", "error", "message"),
    [
        ([-1], ROW, ValueError, "the key -1 does not fit"),
        (lambda dev: dev.asarray(np.array([-5])), ROW, ValueError, "the key -5 does not fit"),
        ([2**64], ROW, ValueError, "does not fit uint64"),
        ([1.0], ROW, TypeError, "keys are uint64"),
        ([1], ROW[:, 1:], ValueError, r"shape \(1, 15\).* has \(16,\)"),
        ([1, 2], ROW, ValueError, r"need \(2, 16\)"),
        ([1], 0, ValueError, "shape"),
        ([1], ROW * 0.5, TypeError, "uint32.*float64"),
        ([1], -ROW.astype("int64"), ValueError, "-1 does not fit"),
        ([1], lambda dev: dev.zeros((1, 16), "int32"), TypeError, "hold int32"),
    ],
)
def test_a_bad_argument_is_named_and_spoils_no_batch(store, dev, keys, rows, error, message):
    keys, rows = (each(dev) if callable(each) else each for each in (keys, rows))
    with store.batch():
        wanted = fill(store, [9])
        for call in (store.put, store.add_at):
            with pytest.raises(error, match=message):
                call(keys, rows)
    assert items(store) == wanted


def test_tags(store, path, dev):
    assert store.tag is None
    for tag in (0, -129, 2**70, "", "é\ud800", b"", b"\0" * 4096):
        store.commit(tag=tag)
        fill(store, [1])
        assert (store.tag, type(store.tag)) == (tag, type(tag))
    for tag, error in ((1.5, TypeError), (True, TypeError), ("x" * 4097, ValueError)):
        with pytest.raises(error, match="a tag"):
            store.batch(tag=tag)
    store.commit(tag=np.int64(12))
    store.close()
    with reopen(path, dev) as again:
        assert again.tag == 12


@pytest.mark.parametrize("call", ["batch", "compact", "close"])
def test_what_a_batch_cannot_hold(store, call):
    with store.batch(), pytest.raises(ValueError, match="inside a batch"), getattr(store, call)():
        pass


def test_a_chunk_has_a_key(store):
    with pytest.raises(ValueError, match="at least one key"):
        store.range(chunk=0)
    with pytest.raises(TypeError, match="keys are uint64"):
        store.range("a", chunk=5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": "uint8", "shape": 3}, ValueError, "from 4 B to 64 KiB"),
        ({"dtype": "uint8", "shape": 65537}, ValueError, "65,537 B"),
        ({"shape": (-2, -2)}, ValueError, "negative"),
        ({"shape": (1,) * 64}, ValueError, "at most 63 axes"),
        ({"dtype": object}, TypeError, "Python pointers"),
        ({"cache": 5}, ValueError, "a cache holds"),
        ({"staging": 5}, ValueError, "too small for one write"),
    ],
)
def test_a_create_that_raises_creates_nothing(dev, path, options, error, message):
    with pytest.raises(error, match=message):
        create(path, dev, **options)
    assert not path.exists()


def test_more_keys_than_a_store_holds(store, monkeypatch):
    monkeypatch.setattr("warpstore.store.write_batch.MOST_KEYS", 5)
    wanted = fill(store, range(5))
    with pytest.raises(ws.CapacityError, match="at most 5 keys"):
        fill(store, [4, 5], seed=1)
    assert items(store) == wanted


def test_more_rows_than_there_are_slots(store, monkeypatch):
    monkeypatch.setattr("warpstore.store.format.Geometry.most_segments", 2)
    wanted = fill(store, range(300))
    with pytest.raises(ws.CapacityError, match="no slot left"):
        fill(store, range(300), seed=1)
    assert items(store) == wanted
