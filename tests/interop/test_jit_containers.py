"""Arrays, logs, skip lists and stores in Python kernels."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from support import saved

import warpstore as ws
from warpstore.compiler import numba_cuda

cuda = numba_cuda.load()


@ws.jit
def pick(x, at, out):
    i = cuda.grid(1)
    out[i, 0] = x[at[i, 0], at[i, 1]]
    out[i, 1] = x.flat[at[i, 2]]


def picked(dev, x, at):
    out = dev.zeros((len(at), 2), x.dtype)
    pick[1, len(at)](x, dev.asarray(np.array(at)), out)
    return out.numpy()


def test_indices_are_numpys_and_the_calls_are_inlined(cache, path, dev):
    data = saved(path, (300, 70))
    at = np.random.default_rng(0).integers(-70, 70, (96, 3)) * (4, 1, 299)
    got = picked(dev, cache.open(path), at)
    assert ([data[at[:, 0], at[:, 1]], data.flat[at[:, 2]]] == got.T).all()
    for form in pick._forms.values():
        functions = re.findall(r"\.func\s+(?:\(.*?\)\s*)?(\w+)", form.launches.kernel.compiled.ptx)
        assert functions
        assert all(each.startswith(("_ZN2ws6detail", "_ZNK2ws6detail")) for each in functions)


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ((0, 70, 0), "index 70 is out of range for axis 1 of .*x.npy.*, whose length is 70"),
        ((-301, 0, 0), "index -301 is out of range for axis 0 .* 300"),
        ((0, 0, 21000), "index 21000 is out of range for 21000 elements"),
    ],
)
def test_each_axis_is_checked(cache, path, dev, at, message):
    saved(path, (300, 70))
    with pytest.raises(IndexError, match=message):
        picked(dev, cache.open(path), [at])


def test_writes_atomics_copies_and_cursors(cache, tmp_path, dev):
    @ws.jit
    def work(x, y, counts, facts):
        i, lane = cuda.grid(1), cuda.laneid
        row, tile = i // 32, cuda.shared.array((2, 200), np.int32)
        x.prefetch(row * 200)
        x.read(row * x.shape[1], tile[row])
        y.write(row * 200, tile[row], 0xFFFFFFFF)
        cursor, total = x.cursor(), 0
        for k in range(lane, 200, 32):
            total += cursor[2 + row, k] - cursor.flat[k]
        y[2, i] = total
        y.flush(400 + i, 1)
        counts.atomic_add(0, 1)
        counts.atomic_min(1, -i)
        counts.flat.atomic_max(2, i)
        if i == 0:
            facts[0], facts[1], facts[2] = len(x), x.size, x.ndim
            facts[3] = counts.atomic_exchange(3, 5) + counts.atomic_cas(-1, 5, x.dtype.type(9))

    data = np.random.default_rng(0).integers(0, 1000, (4, 200), dtype="int32")
    np.save(tmp_path / "x.npy", data)
    y, facts = cache.create(tmp_path / "y.npy", (3, 200), "int32"), dev.zeros(4, "int64")
    counts = cache.create(tmp_path / "counts.npy", 4, "int16")
    work[1, 64](cache.open(tmp_path / "x.npy"), y, counts, facts)
    sums = [(data[2 + i // 32] - data[0])[i % 32 :: 32].sum() for i in range(64)]
    assert (y[:2].numpy() == data[:2]).all()
    assert y[2].numpy()[:64].tolist() == sums
    assert counts[:].numpy().tolist() == [64, -63, 63, 9]
    assert facts.numpy().tolist() == [4, 800, 2, 5]


def test_cursors_from_one_line_keep_their_own_arrays(cache, tmp_path, dev):
    @ws.jit
    def alternate(x, y, out):
        first = second = x.cursor()
        for each in (x, y):
            first, second = second, each.cursor()
        for i in range(4):
            out[i, 0], out[i, 1] = first[i], second[i]

    data = [saved(tmp_path / f"{n}.npy", 4, seed=n) for n in range(2)]
    out = dev.zeros((4, 2), "uint32")
    alternate[1, 1](*(cache.open(tmp_path / f"{n}.npy") for n in range(2)), out)
    assert (data == out.numpy().T).all()


def test_a_log_takes_numbers_tuples_records_and_arrays(dev, tmp_path):
    pair = np.dtype([("tag", "i1"), ("weight", "f8")], align=True)

    @ws.jit
    def push(log, records, ok):
        i = cuda.grid(1)
        ok[i] = log.append(np.int32(i)) and log.append((np.int8(-i), i / 2))
        ok[i] &= log.append(records[i]) and log.append(records[:2]) and log.commit()

    @ws.jit
    def pop(log, records, out):
        i = cuda.grid(1)
        other = log.partition(log.partitions - 1 - i)
        out[i, 0] = other.size()
        other.drop(16)
        other.peek(records[i, :1])
        other.drop(16)
        other.pop(records[i, 1])
        _, (tag, weight) = other.pop((np.int8, np.float64))
        _, number = other.peek(np.int32)
        enough, nothing = other.pop(np.int64)
        out[i, 1], out[i, 2], out[i, 3], out[i, 4] = tag, weight, number, enough + nothing
        out[i, 5] = (not other.empty()) and other.clear() and other.empty()

    records, ok = np.zeros(8, pair), dev.zeros(8, "bool")
    records["tag"], records["weight"] = -np.arange(8), np.arange(8) / 2
    with ws.Log.create(tmp_path / "log", partitions=8, durability="on_commit", device=dev) as log:
        push[1, 8](log, dev.asarray(records), ok)
    assert ok.numpy().all()
    with ws.Log.open(tmp_path / "log", device=dev) as log:
        each = records[5:6].tobytes()
        assert log.read(5).tobytes() == b"\5\0\0\0" + 2 * each + records[:2].tobytes()
        taken, out = dev.zeros((8, 2), pair), dev.zeros((8, 6), "float64")
        pop[1, 8](log, taken, out)
        assert out.numpy().tolist() == [[68, -i, i / 2, i, 0, 1] for i in range(8)[::-1]]
    assert taken.numpy().tolist() == [[(0, 0), each] for each in records[::-1].tolist()]


def test_a_map_and_a_set(dev):
    @ws.jit
    def change(index, seen, out):
        key = 10 * cuda.grid(1)
        out[key // 10, 0] = index.insert(key, key / 4) + 2 * index.insert(key, 0)
        index.assign(key + 1, -1)
        out[key // 10, 1] = index.erase(key + 1) + 2 * index.contains(key + 1) + 4 * (key in index)
        seen.insert(-key / 8)

    @ws.jit
    def look(index, seen, out):
        i = cuda.grid(1)
        found, value = index.find(5 * i)
        above, key, its = index.lower_bound(20 * i + 1)
        least = seen.lower_bound(-np.inf)[1]
        out[i, 0], out[i, 1], out[i, 2], out[i, 3], out[i, 4] = found, value, above, key, its
        out[i, 5] = least

    index = ws.SkipList(key="int32", value="float32", capacity=200, device=dev)
    seen = ws.SkipList(key="float64", value=None, capacity=64, device=dev)
    out = dev.zeros((64, 6), "float64")
    change[2, 32](index, seen, out)
    assert (out.numpy()[:, :2] == (1, 5)).all()
    assert len(index) == len(seen) == 64
    look[2, 32](index, seen, out)
    for i, row in enumerate(out.numpy().tolist()):
        above = [1, 20 * i + 10, 5 * i + 2.5] if i < 32 else [0, 0, 0]
        assert row == [*([0, 0] if i % 2 else [1, 5 * i / 4]), *above, -630 / 8]


def test_walks_go_through_rising_keys(dev):
    @ws.jit
    def walk(index, seen, out):
        n = 0
        for key, value in index.walk(3):
            out[n], n = 10 * key + value, n + 1
            seen.insert(-key)
        for key in seen.walk(-5):
            if key == -3:
                break
            out[n], n = key, n + 1

    index, out = ws.SkipList(value="int32", device=dev), dev.zeros(8, "int64")
    index.insert([1, 3, 4, 5, 9], [1, 2, 3, 4, 5])
    walk[1, 1](index, ws.SkipList(key="int32", value=None, capacity=8, device=dev), out)
    assert out.numpy().tolist() == [32, 43, 54, 95, -5, -4, 0, 0]


def test_a_walk_is_a_value_like_a_range(dev):
    @ws.jit
    def above(index, lowest):
        return index.walk(lowest)

    @ws.jit
    def walk(index, out):
        first, second = above(index, 1), above(index, 3)
        for n, each in enumerate((first, second, first)):
            for key in each:
                out[n] = 10 * out[n] + key

    index, out = ws.SkipList(key="int32", value=None, device=dev), dev.zeros(3, "int64")
    index.insert([1, 2, 3, 4])
    walk[1, 1](index, out)
    assert out.numpy().tolist() == [1234, 34, 1234]


def test_an_unsigned_index_that_has_wrapped_is_reported_as_unsigned(cache, path, dev):
    saved(path, (300, 70))
    x, out = cache.open(path), dev.zeros((1, 2), "uint32")
    for at in [(2**64 - 1, 0, 0), (0, 0, 2**64 - 1)]:
        pick[1, 1](x, dev.asarray(np.array([at], "uint64")), out)
        with pytest.raises(IndexError, match=f"index {2**64 - 1} is out .* (300|21000) "):
            dev.synchronize()


def test_the_example(dev, monkeypatch):
    monkeypatch.setenv("WARPSTORE_DEVICE", dev.name)
    assert (
        runpy.run_path(str(Path(__file__).parents[2] / "examples/python_kernels.py"))["main"]() == 0
    )


def test_a_store_of_rows_and_one_of_numbers(dev, tmp_path):
    @ws.jit
    def update(rows, numbers, scratch):
        key = cuda.grid(1)
        row = scratch[key]
        found, step = numbers.get(key)
        if rows.get(key, row):
            for k in range(rows.shape[0]):
                row[k] += step
            rows.put(key, row)
        numbers.erase(key) if found else numbers.put(key, 7)

    def create(name, shape):
        sizes = {"cache": "1MiB", "staging": "1MiB"}
        return ws.Store.create(tmp_path / name, dtype="float32", shape=shape, device=dev, **sizes)

    with create("rows", (3,)) as rows, create("numbers", ()) as numbers:
        rows.put([0, 1], np.ones((2, 3), "float32"))
        numbers.put([1], [0.5])
        update[1, 3](rows, numbers, dev.zeros((3, 3), "float32"))
        rows.commit()
        numbers.commit()
        assert rows.get([0, 1, 2])[0].numpy()[:, 2].tolist() == [1, 1.5, 0]
        assert numbers.get([0, 1, 2])[0].numpy().tolist() == [7, 0, 7]
        update[1, 3](rows, numbers, dev.zeros((3, 2), "float32"))
        with pytest.raises(
            ws.KernelError, match=r"get takes an array of 3 elements.*containers\.py:"
        ):
            dev.synchronize()


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("x[0]", "one index an axis, here 2 and not 1"),
        ("x[0, 1.0]", "an index of an Array is an integer, not float64"),
        ("x[0, :]", "an index of an Array is an integer, not slice"),
        ("x[0, 0] = 1", "read-only; open it with mode='r\\+'"),
        ("x.read(0, out)", "must hold uint32, not float32"),
        ("x.read(0, out[::2])", "is a contiguous array"),
        ("x.read(0)", "read: missing a required argument"),
        ("y[0] = 1j", "is float32, not complex128"),
        ("y.atomic_cas(0, 1)", "atomic_cas takes 3 arguments, not 2"),
        ("index.insert(1)", "insert takes a key and a value"),
        ("index.find(0.5)", "a key of this list is an integer"),
        ("index.find(key=1)", "positional"),
        ("log.append('text')", "a log takes a number"),
        ("log.pop(4)", "pop takes a type such as np.int32"),
    ],
)
def test_a_misuse_is_named(cache, path, dev, statement, reason):
    saved(path, (2, 2))
    source = path.with_name("kernel.py")
    source.write_text(f"def misuse(x, y, index, log, out):\n    {statement}\n")
    exec(compile(source.read_text(), source, "exec"), names := {})
    x, y = cache.open(path), cache.create(path.with_name("y.npy"), 2, "float32")
    with ws.Log.create(path.with_name("log"), partitions=1, device=dev) as log:
        arguments = x, y, ws.SkipList(device=dev), log, dev.zeros(2, "float32")
        with pytest.raises(ws.CompileError, match=reason) as caught:
            ws.jit(names["misuse"])[1, 1](*arguments)
    assert statement in str(caught.value)
    assert len(str(caught.value).splitlines()) < 8
