"""Numbers that Python kernels give to containers: each fits, or is refused by name."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16

import warpstore as ws
from warpstore.compiler import numba_cuda
from warpstore.runtime.casting import Caster

cuda = numba_cuda.load()

EDGES = [0, 1, -1, 2, 255, 256, -128, -129, 65519, 65520, 2**31, 2**63 - 1, -(2**63), 2**64 - 1]
REALS = [0.5, -0.0, 1e-60, 3.39e38, 3.4e38, 1e39, 2.0**63, 2.0**64, np.inf, -np.inf, np.nan]
TARGETS = ["bool", "int8", "uint8", "int64", "uint64", "float16", bfloat16, "float32", "complex64"]


def refuses(dev, message):
    with pytest.raises(ws.KernelError, match=message):
        dev.synchronize()


@ws.jit
def store_into(which, values, at, a, b, c, d, e, f, g, h, i):
    """One kernel for all the targets, since each compilation takes seconds."""
    value = values[at]
    if which == 0:
        a[0] = value
    elif which == 1:
        b[0] = value
    elif which == 2:
        c[0] = value
    elif which == 3:
        d[0] = value
    elif which == 4:
        e[0] = value
    elif which == 5:
        f[0] = value
    elif which == 6:
        g[0] = value
    elif which == 7:
        h[0] = value
    else:
        i[0] = value


def samples(dtype):
    caster = Caster("value", np.dtype(dtype))
    for each in EDGES + REALS:
        try:
            yield caster.cast(each)
        except (TypeError, ValueError):
            continue


@pytest.mark.slow
@pytest.mark.parametrize("source", ["i8", "u8", "f8", "f4", "i2", "f2", bfloat16, "?"])
def test_a_kernel_follows_the_rule_of_the_host(dev, tmp_path, source):
    values = np.array(list(samples(source)))
    with ws.Cache("1MiB", device=dev) as cache:
        arrays = [cache.create(tmp_path / f"{n}.npy", 1, each) for n, each in enumerate(TARGETS)]
        on_device = dev.asarray(values)
        for which, y in enumerate(arrays):
            for at, value in enumerate(values):
                wanted = y[0].numpy()
                store_into[1, 1](which, on_device, at, *arrays)
                try:
                    wanted = Caster("value", y.dtype).cast(value)
                except (TypeError, ValueError):
                    refuses(dev, re.escape(f"value {value.item()} does not fit {y.dtype}"))
                np.testing.assert_equal(y[0].numpy().item(), wanted.item())


def test_a_store_that_does_not_fit_changes_nothing_and_names_its_line(dev, cache, path):
    @ws.jit
    def add(y, a, b):
        y[1] = np.int32(a * b)
        y[0] = a + b

    y = cache.create(path, 2, "int32")
    add[1, 1](y, 2**20, 2**12 + 1)
    assert y[:].numpy().tolist() == [2**20 + 2**12 + 1, 2**20]
    add[1, 1](y, 2**31 - 1, 1)
    place = re.escape(f"{__file__}:{add.__wrapped__.__code__.co_firstlineno + 3}")
    refuses(dev, rf"the value 2147483648 does not fit int32, at {place} \(block")
    assert y[0].numpy() == 2**20 + 2**12 + 1


def test_a_difference_of_unsigned_numbers_may_be_negative(dev, cache, path):
    @ws.jit
    def subtract(y, a, b, huge):
        delta = a - b
        if a:
            y[1], y[0] = -np.uint64(a), a - b + a
            y[2] = delta
        if huge:
            y[3] = huge + a

    y, a, b = cache.create(path, 4, "int32"), np.uint32(2), np.uint32(7)
    subtract[1, 1](y, a, b, np.uint64(0))
    assert y[:].numpy().tolist() == [-3, -2, -5, 0]
    subtract[1, 1](y, a, b, np.uint64(2**64 - 5))
    refuses(dev, f"the value {2**64 - 3} does not fit int32")
    subtract[1, 1](y, a, np.uint32(2**31 + 3), np.uint64(0))
    refuses(dev, f"the value {-(2**31) - 1} does not fit int32")


def test_atomics_and_masks(dev, cache, path):
    @ws.jit
    def change(y, call, number, real):
        if call == 0:
            y.atomic_add(0, number)
        elif call == 1:
            y.atomic_add(0, real)
        elif call == 2:
            y.cursor().atomic_min(0, number)
        elif call == 3:
            y.atomic_cas(0, number, 1)
        else:
            y.read(0, cuda.local.array(1, np.uint8), number)

    y = cache.create(path, 1, "uint8")
    for call, number in (0, 200), (0, -150), (1, -43), (4, -1):
        change[1, 1](y, call, number, float(number))
    for call, number in (0, 256), (0, -257), (1, 0.5), (2, -1), (2, 256), (3, 263), (4, 2**32 + 1):
        change[1, 1](y, call, int(number), float(number))
        refuses(dev, f"the (value|mask) {number} does not fit uint")
    assert y[0].numpy() == 7


def test_complex_numbers_are_checked_part_by_part(dev, cache, path):
    @ws.jit
    def put(y, z):
        y[0] = z

    y = cache.create(path, 1, "complex64")
    put[1, 1](y, 1 + 2j)
    for z in (1e300 + 1j, 1 + 1e300j):
        put[1, 1](y, z)
        refuses(dev, r"1e\+300 does not fit complex64")
    assert y[0].numpy() == 1 + 2j


@ws.jit
def use(index, call, key, value, out):
    if call == 0:
        out[0] = index.find(key)[1]
    elif call == 1:
        out[0] = index.erase(key)
    elif call == 2:
        out[0] = index.lower_bound(key)[0]
    elif call == 3:
        for _, its in index.walk(key):
            out[0] = its
    else:
        index.assign(key, value)


@pytest.mark.parametrize(
    ("dtype", "key", "impostors"),
    [
        ("int32", 5, [2**32 + 5, 5 - 2**32]),
        pytest.param("float32", 2**24, [2**24 + 1, 2**63 - 1], marks=pytest.mark.slow),
        pytest.param("float32", np.inf, [1e300], marks=pytest.mark.slow),
    ],
)
def test_a_key_that_does_not_fit_matches_no_other(dev, dtype, key, impostors):
    index, out = ws.SkipList(key=dtype, value="int32", capacity=9, device=dev), dev.zeros(1, "i4")
    index.insert([key], [55])
    for impostor in impostors:
        for call in range(5):
            use[1, 1](index, call, impostor, 1, out)
            refuses(dev, re.escape(f"the key {impostor} does not fit {dtype}"))
            assert not out
    use[1, 1](index, 4, key, 2**31, out)
    refuses(dev, "the value 2147483648 does not fit int32")
    use[1, 1](index, 0, key, 0, out)
    assert (len(index), out.numpy()[0]) == (1, 55)


def test_a_refused_write_discards_the_stores_batch(dev, tmp_path):
    @ws.jit
    def put(store, key, value):
        store.put(1, 1)
        if not store.get(key)[0]:
            store.put(key, value)

    sizes = {"cache": "1MiB", "staging": "1MiB"}
    with ws.Store.create(tmp_path / "s", dtype="int32", device=dev, **sizes) as store:
        for key, value, message in (-1, 2, "key -1 .* uint64"), (2, 2**31, "value 2147483648"):
            put[1, 1](store, key, value)
            with pytest.raises(ws.KernelError, match=message):
                store.commit()
            assert len(store) == 0
        put[1, 1](store, 2, -3)
        store.commit()
        assert store.range()[1].numpy().tolist() == [1, -3]


def test_a_log_drops_no_negative_count(dev, tmp_path):
    @ws.jit
    def drop(log, nbytes):
        log.drop(nbytes)

    with ws.Log.create(tmp_path / "log", partitions=1, device=dev) as log:
        drop[1, 1](log, -4)
        refuses(dev, "the count -4 does not fit")


def test_a_cast_that_is_safe_by_type_has_no_check(dev, cache, path, monkeypatch):
    @ws.jit
    def widen(y, small, flag):
        y[0] = small
        y.atomic_add(0, flag)

    monkeypatch.setattr("warpstore.runtime.cast_checks._checks", checks := {})
    y = cache.create(path, 1, "int64")
    widen[1, 1](y, np.uint32(2**32 - 1), True)
    assert (y[0].numpy(), checks) == (2**32, {})
