"""The rule by which arrays, skip lists and stores cast host data."""

import datetime
import math
import tracemalloc
from decimal import Decimal
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from ml_dtypes import bfloat16

from warpstore.runtime import host_data
from warpstore.runtime.casting import Caster

pytestmark = pytest.mark.filterwarnings("error")

INTEGERS = ["i1", "u1", ">i2", "u2", "i4", "u4", "i8", "u8", "int4", "uint4"]
FLOATS = ["f2", "f4", ">f8", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]
EDGES = [
    sign * 2**bits + step
    for sign in (1, -1)
    for bits in (3, 7, 8, 16, 31, 32, 63, 64)
    for step in (-1, 0)
]
NUMBERS = [*EDGES, 0, 1, -1, 2, 0.5, -2.5, 1e-60, 450.0, 1e39, math.inf, -math.inf, math.nan]


def cast(given, dtype):
    return Caster("value", np.dtype(dtype)).cast(given)


def fits(number, dtype):
    """The rule in Python's own arithmetic. No number here is within a rounding of a limit."""
    if dtype == "?":
        return number in (0, 1)
    if dtype in INTEGERS:
        info = ml_dtypes.iinfo(np.dtype(dtype).type)
        return math.isfinite(number) and number % 1 == 0 and info.min <= number <= info.max
    if math.isnan(number):
        return dtype != "float4_e2m1fn"
    if math.isinf(number):
        return not dtype.endswith("fn")
    info = ml_dtypes.finfo(np.dtype(dtype).type)
    return abs(number) <= float(info.max) * (1 + float(info.eps) / 4)


def spellings(number):
    yield from (number, [number], np.array([number], object))
    for dtype in ["?", *INTEGERS, *FLOATS]:
        if fits(number, dtype):
            with np.errstate(all="ignore"):
                array = np.array([number]).astype("f8" if dtype in FLOATS else "O").astype(dtype)
            if array.item() == number or math.isnan(number):
                yield array


@pytest.mark.parametrize("dtype", ["?", *INTEGERS, *FLOATS])
def test_every_pair_of_number_types(dtype):
    for number in NUMBERS:
        if number == 7 and dtype == "float4_e2m1fn":
            continue  # half way from its greatest number to the next that it would have
        for given in spellings(number):
            if not fits(number, dtype):
                with pytest.raises((TypeError, ValueError), match="value"):
                    cast(given, dtype)
                continue
            result = cast(given, dtype)
            assert result.dtype == dtype
            if dtype in FLOATS:
                info = ml_dtypes.finfo(np.dtype(dtype).type)
                close = {"rel": float(info.eps), "abs": float(info.smallest_subnormal)}
                assert result.item() == pytest.approx(number, nan_ok=True, **close)
            else:
                assert result.item() == number


@pytest.mark.parametrize(
    ("dtype", "given", "wanted"),
    [
        ("u8", [2**63 + 1, 1, 2.0, True], [2**63 + 1, 1, 2, 1]),
        ("i8", [[2**53 + 1], np.ones(1)], [[2**53 + 1], [1]]),
        ("i8", [Decimal(2**60 + 1), Fraction(4, 2)], [2**60 + 1, 2]),
        ("f4", [Fraction(1, 2), 10**30], [0.5, np.float32(1e30)]),
        ("f4", np.array([2 + 0j]), [2]),
        ("c8", [1, 2j], [1, 2j]),
        ("i4", np.ma.array([1, 2]), [1, 2]),
        ("S3", ["abc", "d"], [b"abc", b"d"]),
        ("U2", np.array(["é"], "U9"), ["é"]),
        ("V2", [b"ab", b"c"], [b"ab", b"c\0"]),
        ("M8[D]", ["2026-01-02", "NaT", datetime.date(1970, 1, 3)], ["2026-01-02", "NaT", 2]),
        ("M8[s]", [np.datetime64("NaT", "s"), np.datetime64(1, "m"), 5], ["NaT", 60, 5]),
        ("m8[ms]", [datetime.timedelta(seconds=2), 0], [2000, 0]),
        ("u1,f4", np.array([(1, 0.5)], [("a", "i8"), ("b", "f8")]), [(1, 0.5)]),
        ("u1,f4", [np.ones(1, "u1,f4"), [(2, 3)]], [[(1, 1)], [(2, 3)]]),
        ("u1,(2,)f4", 0, (0, [0, 0])),
        ([("a", bfloat16), ("b", "u1,u1")], [(1.5, (2, 3))], [(1.5, (2, 3))]),
    ],
)
def test_what_loses_nothing_is_cast(dtype, given, wanted):
    result, wanted = cast(given, dtype), np.array(wanted, dtype)
    assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
    assert result.tobytes() == wanted.tobytes()


@pytest.mark.parametrize(
    ("dtype", "given", "error", "message"),
    [
        ("u8", [2**63, -1], ValueError, "-1 does not fit uint64"),
        ("u1", 256, OverflowError, "0 to 255"),
        ("i4", Decimal("1.5"), TypeError, "such as 1.5"),
        ("f4", [1, None], TypeError, "NoneType"),
        ("f4", "1.5", TypeError, "U3"),
        ("f4", 1 + 2j, TypeError, "complex128"),
        ("f8", 10**400, ValueError, "does not fit"),
        ("c8", complex(math.inf, 1e300), ValueError, "does not fit"),
        ("float8_e8m0fnu", 0, ValueError, "does not fit"),
        ("i8", np.timedelta64(1, "s"), TypeError, "timedelta64"),
        ("i4", [1, np.ma.masked], ValueError, "masked"),
        ("S3", "abcd", ValueError, "abcd does not fit"),
        ("U1", np.array(["ab"], "T"), ValueError, "does not fit"),
        ("S3", 7, TypeError, "int64"),
        ("V2", b"abc", ValueError, "does not fit"),
        ("V2", np.float16(1), TypeError, "void is plain bytes"),
        ("V2", np.zeros(1, "V4"), TypeError, "void is plain bytes"),
        (bfloat16, np.zeros(1, "V2"), TypeError, "void is plain bytes"),
        ("M8[D]", "2026-01-02T03", ValueError, "does not fit"),
        ("M8[D]", datetime.datetime(2026, 1, 2, 3), ValueError, "does not fit"),
        ("M8[ns]", "3000-01-01T00:00:00.000000001", ValueError, "does not fit"),
        ("M8[s]", np.timedelta64(1, "s"), TypeError, "timedelta64"),
        ("m8[s]", 1.5, TypeError, "such as 1.5"),
        ("m8[s]", 2**70, ValueError, "does not fit"),
        ("u1,f4", np.array([(256, 0)], "i8,f4"), ValueError, "256 does not fit"),
        ("u1,f4", 0.5, TypeError, "such as 0.5"),
        ("u1,f4", np.zeros(1, "u1,f4,f4"), TypeError, "values are"),
    ],
)
def test_what_would_lose_something_is_refused(dtype, given, error, message):
    with pytest.raises(error, match=message):
        cast(given, dtype)


@pytest.mark.parametrize("shape", [(1, -1), (-1, 4)], ids=["one row", "many"])
def test_a_large_array_is_checked_in_chunks(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(host_data, "_CHUNK_BYTES", 1 << 16)
    mapped = np.memmap(tmp_path / "data", "f8", "w+", shape=1 << 21).reshape(shape)[:, ::-1]
    mapped[-1, 0] = 0.5
    tracemalloc.start()
    try:
        assert np.shares_memory(Caster("value", np.dtype("f4")).check(mapped, 1000), mapped)
        with pytest.raises(TypeError, match=r"such as 0\.5"):
            Caster("value", np.dtype("i4")).check(mapped, 1000)
        assert tracemalloc.get_traced_memory()[1] < mapped.nbytes // 16
    finally:
        tracemalloc.stop()


def test_a_large_array_whose_type_always_fits_is_not_read(monkeypatch):
    monkeypatch.setattr(host_data, "chunks", None)
    given = np.ones(1000, "i4")
    assert Caster("value", np.dtype("f4")).check(given, 100) is given
    with pytest.raises(TypeError, match="values are"):
        Caster("value", np.dtype("i8,i8")).check(np.zeros(99, [("f1", "i4"), ("f0", "i4")]), 100)


def test_a_broadcast_array_is_cast_once():
    checked = Caster("value", np.dtype("u1")).check(np.broadcast_to(7.0, 2**50), 100)
    assert (checked.dtype, checked.shape, checked[-1]) == ("u1", (2**50,), 7)


def test_a_list_of_integers_never_becomes_floats():
    assert host_data.as_array([2**63 + 1, 1]).tolist() == [2**63 + 1, 1]
    assert host_data.as_array([np.ones(1, "u8"), np.array([-(2**60) - 1])])[1] == -(2**60) - 1
    assert host_data.as_array([1, 0.5]).dtype == "f8"
    with pytest.raises(ValueError, match="no integer dtype"):
        host_data.as_array([2**63, -1])
