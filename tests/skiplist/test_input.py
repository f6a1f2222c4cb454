"""Keys, values and types as people give them."""

import numpy as np
import pytest
from lists import PLAYER, Call, assert_valid, bits, items, play, script, start

import warpstore as ws
from warpstore.runtime.kernel import own_kernel

UNLIKE_TIMES = [np.datetime64("3000-01-01"), np.datetime64(1, "ns")]
APART = [[time] for time in UNLIKE_TIMES]
BAD_KEYS = [
    ("uint64", [-1], ValueError, "key -1 does not fit uint64"),
    ("uint64", [2**64], ValueError, "does not fit"),
    ("uint64", [2**63, -1], ValueError, "key -1"),
    ("int64", [2**63], ValueError, "does not fit"),
    ("uint32", np.array([1, 2**32]), ValueError, "key 4294967296 does not fit uint32"),
    ("int32", np.array([2**31], "uint32"), ValueError, "does not fit"),
    ("int32", np.array([-(2**31) - 1]), ValueError, "does not fit"),
    ("uint32", np.array([-1], "int8"), ValueError, "key -1"),
    ("uint64", np.array([3, -1], "int64"), ValueError, "key -1"),
    ("int64", np.array([1.0]), TypeError, "these are float64"),
    ("int64", np.array([True]), TypeError, "these are bool"),
    ("int64", ["1"], TypeError, "keys are int64"),
    ("int64", [1, None], TypeError, "keys are int64"),
    ("int64", np.ma.array([1, 2], mask=[0, 1]).view(np.ma.MaskedArray), ValueError, "masked"),
    ("float32", np.array([1, np.nan], "float32"), ValueError, "NaN"),
    ("float64", -np.array([np.nan]), ValueError, "NaN"),
    ("float32", np.array([1e300]), ValueError, "does not fit float32"),
    ("float32", np.array([2**24 + 1]), ValueError, "does not fit"),
    ("float64", np.array([2**63 - 1]), ValueError, "does not fit"),
    ("float64", [2**70 + 1], ValueError, "does not fit"),
    ("float64", [2**53 + 1, 0.5], ValueError, "key 9007199254740993 does not fit"),
    ("float32", [0.5, 2**24 + 1], ValueError, "does not fit"),
    ("uint64", [2**63, 0.5], TypeError, "keys are uint64"),
    ("uint64", [np.timedelta64(5, "ns"), 2**63], TypeError, "keys are uint64"),
    ("float64", [np.array(2**53 + 1), 0.5], ValueError, "does not fit"),
    ("float64", [[np.array(2**63 + 1, "u8"), np.array(1)]], ValueError, "does not fit"),
    ("int64", [np.ma.array([1, 2], mask=[0, 1])], ValueError, "masked"),
    ("float64", [10**400], ValueError, "does not fit"),
]


@pytest.mark.parametrize(("dtype", "keys", "error", "message"), BAD_KEYS)
def test_a_key_that_does_not_fit_is_refused(dev, dtype, keys, error, message):
    index = ws.SkipList(key=dtype, device=dev)
    for given in [keys, dev.asarray(keys)] if type(keys) is np.ndarray else [keys]:
        for call in (index.find, index.erase, lambda keys: index.insert(keys, 1)):
            with pytest.raises(error, match=message):
                call(given)
    assert len(index) == 0


@pytest.mark.parametrize("given", ["int8", "uint8", "int16", "uint32", "int64", "uint64", ">i4"])
@pytest.mark.parametrize("dtype", ["int32", "uint64", "float32"])
@pytest.mark.slow
def test_keys_and_values_come_in_any_integer_dtype(dev, dtype, given):
    signed = np.dtype(given).kind == "i" and dtype != "uint64"
    numbers = np.array([[127, 0], [-128 if signed else 1, 5]], given)
    for keys in (numbers, dev.asarray(numbers), numbers.tolist()):
        index = ws.SkipList(key=dtype, value=dtype, device=dev)
        assert index.insert(keys, keys).shape == (2, 2)
        assert np.array_equal(index.find(keys)[0], numbers)
        assert items(index) == [(n, n) for n in sorted(numbers.ravel().tolist())]


def test_integers_that_share_no_dtype_stay_exact(dev):
    index = ws.SkipList(value=None, device=dev)
    index.insert([np.int64(1), 2**64 - 2, np.uint64(2**63 + 1)])
    index.insert([np.array([2]), np.array([2**63 + 3], "uint64")])
    assert index.range()[0].numpy().tolist() == [1, 2, 2**63 + 1, 2**63 + 3, 2**64 - 2]


def test_one_key_and_no_keys(dev):
    index = ws.SkipList(device=dev)
    assert index.insert(7, 8).numpy()[()]
    assert (7 in index, 8 in index, index.find(7)[0].numpy()[()]) == (True, False, 8)
    index.assign([], [])
    results = (
        index.insert([], []),
        index.erase([]),
        *index.lower_bound([]),
        *index.apply([], [], []),
    )
    assert [each.shape for each in results] == [(0,)] * 7
    with pytest.raises(TypeError, match="one key"):
        assert [7, 8] in index


@pytest.mark.parametrize("count", [2, 2000], ids=["linked", "merged"])
def test_both_zeros_are_one_key(dev, count):
    index = ws.SkipList(key="float32", value="int32", capacity=9, device=dev)
    assert index.insert([-0.0, 0.0] * (count // 2), range(count)).numpy().sum() == 1
    assert not play(index, Call.INSERT, bits([-0.0, 0.0], "float32"))["ok"].any()
    assert (items(index, 0.0), items(index, None, 0.0), items(index, -0.0)[0]) == (
        [(0, 0)],
        [],
        (0, 0),
    )


@pytest.mark.parametrize("call", list(Call)[1:])
def test_nan_in_a_kernel_is_an_error(dev, call):
    index = ws.SkipList(key="float32", value="int32", capacity=9, device=dev)
    with pytest.raises(ws.KernelError, match="NaN for a key"):
        play(index, call, bits(np.nan, "float32"))
    assert_valid(index)
    assert len(index) == 0


def test_the_ends_of_a_range_may_lie_beyond_the_keys(dev):
    index, largest = ws.SkipList(key="uint32", value=None, device=dev), 2**32 - 1
    index.insert([0, largest])
    ends = [
        (-5, 2**32),
        (None, largest),
        (2**32, None),
        (2**40, 2**41),
        (None, -1),
        (largest, None),
    ]
    found = [index.range(*each)[0].numpy().tolist() for each in ends]
    assert found == [[0, largest], [0], [], [], [], [largest]]
    for end in (1.5, [1, 2], "1", np.datetime64(2, "ns")):
        with pytest.raises(TypeError):
            index.range(2**70, end)


def test_the_ends_of_a_range_of_floats_need_not_be_floats(dev):
    index, keys = ws.SkipList(key="float32", value=None, device=dev), [-np.inf, 0.1, 2**24, np.inf]
    index.insert([*keys, 2**70])
    ends = [(0.1, 2**24), (0.2, 2**24 + 1), (2**24 + 1, 1e300), (10**400, None), (None, -1e300)]
    found = [index.range(*each)[0].numpy().tolist() for each in ends]
    assert found == [[np.float32(0.1)], [2**24], [2**70], [np.inf], [-np.inf]]
    with pytest.raises(ValueError, match="NaN"):
        index.range(np.nan)


def test_records_are_given_as_tuples(dev):
    index = ws.SkipList(value=[("id", "u4"), ("at", "i2", 2)], device=dev)
    index.insert([1, 2], [(7, [-1, 2]), (8, [3, 4])])
    index.insert([3, 4], (9, [5, 6]))
    values = index.range()[1].numpy()
    assert values["id"].tolist() == [7, 8, 9, 9]
    assert values["at"].tolist() == [[-1, 2], [3, 4], [5, 6], [5, 6]]


@pytest.mark.parametrize(
    "values",
    [
        np.array([1 + 2j, np.nan], "complex64"),
        np.array(["2026-01-01", "NaT"], "M8[s]"),
        np.array([(1, 2.5), (3, -0.0)], [("id", "u2"), ("weight", "f2")]),
        np.array([b"abcdefgh", b""], "S8"),
        np.array([np.nan, -0.0], "float32"),
    ],
    ids=lambda values: values.dtype.kind,
)
def test_values_are_any_four_or_eight_bytes(dev, tmp_path, values):
    index = ws.SkipList(value=values.dtype, device=dev)
    index.insert([1, 2], values)
    index.save(tmp_path / "list")
    for found in index.find([1, 2])[0], ws.SkipList.load(tmp_path / "list", device=dev).range()[1]:
        assert (found.dtype, found.numpy().tobytes()) == (values.dtype, values.tobytes())


@pytest.mark.parametrize(
    ("value", "call", "error", "message"),
    [
        ("uint32", lambda x: x.insert([1]), TypeError, "need values"),
        ("uint32", lambda x: x.insert([1, 2], [1, 2, 3]), ValueError, r"shape \(3,\)"),
        ("uint32", lambda x: x.assign([1], [-1]), ValueError, "value -1 does not fit"),
        ("uint32", lambda x: x.assign([1], [1.5]), TypeError, "values are uint32"),
        ("float32", lambda x: x.assign([1], [1j]), TypeError, "values are float32"),
        ("S4", lambda x: x.assign([1], [b"longer"]), ValueError, "does not fit"),
        ("S8", lambda x: x.assign([1], np.uint8(1)), TypeError, "values are"),
        ("V8", lambda x: x.assign([1], np.float32(1)), TypeError, "values are"),
        ("complex64", lambda x: x.assign([1], [1e300]), ValueError, "does not fit"),
        ("M8[ns]", lambda x: x.assign([1], np.datetime64("3000-01-01")), ValueError, "not fit"),
        ("M8[ns]", lambda x: x.assign([1, 2], UNLIKE_TIMES), ValueError, "not fit"),
        ("M8[ns]", lambda x: x.assign([[1], [2]], APART), ValueError, "not fit"),
        ("u4,2i2", lambda x: x.assign([1, 2], [(7, 10), (8, 20)]), ValueError, r"'f1'.*\(2,\)"),
        ("i4,u4", lambda x: x.assign([1], np.ma.masked_all(1, "i4,u4")), ValueError, "masked"),
        ("i4,u4", lambda x: x.assign([1, 2], [7, 8]), TypeError, "not tuples"),
        ("i4,u4", lambda x: x.assign([1], [(1.9, 2)]), TypeError, "values are int32"),
        ("i4,u4", lambda x: x.assign([1], [(2**40, 2)]), ValueError, "does not fit"),
        (
            "i4,u4",
            lambda x: x.assign([1], np.zeros(1, [("f1", "i4"), ("f0", "u4")])),
            TypeError,
            "values are",
        ),
        ("uint32", lambda x: x.apply([3], [1], [1]), ValueError, "no operation 3"),
        (
            "uint32",
            lambda x: x.apply(x._device.asarray([-1]), [1], [1]),
            ValueError,
            "no operation",
        ),
        ("uint32", lambda x: x.apply(["insert"], [1], [1]), TypeError, "ws.Op"),
        ("uint32", lambda x: x.reserve(-1), ValueError, "capacity is between"),
        ("uint32", lambda x: x.reserve(2**31), ValueError, "2,000,000,000"),
        ("uint32", lambda x: x.reserve(1e6), TypeError, "whole number"),
        ("uint32", lambda x: x.find(np.broadcast_to(1, 2**31)), ValueError, "a batch has at most"),
        (None, lambda x: x.insert([1], [1]), TypeError, "no values"),
        (None, lambda x: x.assign([1], None), TypeError, "no values"),
    ],
)
def test_a_mistake_changes_nothing(dev, value, call, error, message):
    index = ws.SkipList(value=value, device=dev)
    with pytest.raises(error, match=message):
        call(index)
    assert (len(index), index.capacity) == (0, 0)


@pytest.mark.parametrize(
    "dtypes",
    [{"key": "int16"}, {"key": None}, {"key": "S8"}, {"value": "int16"}, {"value": object}],
)
def test_types_that_a_list_cannot_hold(dev, dtypes):
    with pytest.raises(TypeError):
        ws.SkipList(device=dev, **dtypes)


@pytest.mark.parametrize(
    ("key", "value"),
    [("int64", "uint64"), ("uint32", "uint64"), ("uint64", "float64"), ("uint64", None)],
)
def test_a_kernel_for_other_types_is_refused(dev, key, value):
    kernel, index = own_kernel(dev, PLAYER, "play<u64, u64>"), ws.SkipList
    with pytest.raises(TypeError, match=f"uint64 keys and uint64 values, but the list has {key}"):
        start(index(key=key, value=value, device=dev), script(Call.FIND, 1), kernel=kernel)


def test_a_kernel_may_see_values_as_a_struct_of_their_size(dev):
    source = """#include <warpstore.cuh>
    struct Pair { float x, y; };
    extern "C" __global__ void k(ws::SkipList<long, Pair> index) { index.insert(-1, {1, 2}); }"""
    kernel = dev.compile(source, "k")
    index = ws.SkipList(key="int64", value="complex64", capacity=1, device=dev)
    kernel.launch(1, 1, index)
    assert items(index) == [(-1, 1 + 2j)]
    with pytest.raises(TypeError, match="8-byte struct values"):
        kernel.launch(1, 1, ws.SkipList(key="int64", value="float32", device=dev))
