"""Dtypes beyond integers and floats: in gathers, in kernels and in new .npy headers."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from support import run_script, same_bytes, saved

import warpstore as ws
from warpstore.arrays.formats import npy

PACKED = np.dtype("u1,f8,i2")
ALIGNED = np.dtype("u1,f8,i2", align=True)
NESTED = np.dtype([("id", "u2"), ("inner", PACKED, 2), ("grid", "f4", (2, 3))])
PAST_A_PAGE = np.dtype([("flag", "?"), ("text", "u1", 700)])
MIXED = np.dtype(
    [(("title", "a"), bfloat16, 3), ("b", "V2"), ("c", [("d", float8_e5m2), ("e", "f8")])],
    align=True,
)
ROWS = np.random.default_rng(0).integers(0, 300, 64)

# One kernel for all, since each compilation takes seconds.
SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <warpstore.cuh>
struct Aligned { unsigned char a; double b; short c; };
#pragma pack(1)
struct Packed { unsigned char a; double b; short c; };
struct Nested { unsigned short id; Packed inner[2]; float grid[2][3]; };
struct Long { bool flag; unsigned char text[700]; };
#pragma pack()
template <class T> using In = ws::Array<const T>;
__global__ void fields(In<__nv_bfloat16> brain, In<__half> half, In<bool> flag, In<float2> c8,
                       In<double2> c16, In<Packed> packed, In<Aligned> aligned, In<Nested> nested,
                       In<Long> wide, const long long* rows, double* out) {
  long long i = rows[threadIdx.x];
  out += 9 * threadIdx.x;
  out[0] = float(brain[i]), out[1] = float(half[i]), out[2] = flag[i];
  out[3] = c8[i].y, out[4] = c16[i].y, out[5] = packed[i].b, out[6] = aligned[i].c;
  out[7] = nested[i].inner[1].b, out[8] = wide[i].text[699];
}"""
FIELDS = [
    (bfloat16, lambda data: data),
    ("f2", lambda data: data),
    ("?", lambda data: data),
    ("c8", lambda data: data.imag),
    ("c16", lambda data: data.imag),
    (PACKED, lambda data: data["f1"]),
    (ALIGNED, lambda data: data["f2"]),
    (NESTED, lambda data: data["inner"]["f1"][:, 1]),
    (PAST_A_PAGE, lambda data: data["text"][:, 699]),
]


def create(path, data):
    header = npy.header(data.shape, data.dtype)
    path.write_bytes(header + data.tobytes())
    return header


@pytest.mark.parametrize("dtype", [dtype for dtype, _ in FIELDS])
def test_gathers(cache, path, dtype):
    data = saved(path, (300, 3), dtype)
    x = cache.open(path, dtype=dtype)
    stored = np.load(path, mmap_mode="r").view(f"V{data.itemsize}")  # with any padding
    for index in (slice(7, 290), ROWS):
        rows = x[index].numpy()
        assert (rows.dtype, rows.tobytes()) == (data.dtype, stored[index].tobytes())


def test_kernel_reads(dev, cache, tmp_path):
    arrays, expected = [], []
    for seed, (dtype, field) in enumerate(FIELDS):
        data = np.zeros(300, dtype)
        field(data)[:] = np.random.default_rng(seed).integers(0, 2 if dtype == "?" else 200, 300)
        create(tmp_path / str(seed), data)
        arrays.append(cache.open(tmp_path / str(seed)))
        expected.append(field(data)[ROWS].astype("f8"))
    kernel, rows, out = dev.compile(SOURCE, "fields"), dev.asarray(ROWS), dev.zeros((64, 9), "f8")
    kernel.launch(1, 64, *arrays, rows, out)
    assert np.array_equal(out.numpy().T, expected)
    brain, half, *others = arrays
    with pytest.raises(TypeError, match=r"of bfloat16, but .* holds float16"):
        kernel.launch(1, 64, half, half, *others, rows, out)
    with pytest.raises(TypeError, match=r"of float16, but .* holds bfloat16"):
        kernel.launch(1, 64, brain, brain, *others, rows, out)


def test_ml_dtypes_is_imported_only_on_use(dev):
    script = """
import sys, warpstore as ws
ws.device().zeros(1, "f2")
print("ml_dtypes" in sys.modules, ws.device().zeros(1, "bfloat16").numpy().dtype)"""
    assert run_script(script, dev).stdout.split() == ["False", "bfloat16"]


def test_bfloat16_in_raw_files_and_as_numpy_saves_it(cache, path, tmp_path):
    data = saved(path, (5, 3), bfloat16)
    data.tofile(tmp_path / "raw")
    assert same_bytes(cache.open(tmp_path / "raw", dtype="bfloat16")[:], data.ravel())
    assert same_bytes(cache.open(path, dtype="bfloat16")[:], data)
    assert cache.open(path).dtype == "V2"
    for wrong in ("float16", "float8_e4m3fn"):
        with pytest.raises(ValueError, match="offset=128"):
            cache.open(path, dtype=wrong)
    saved(path, 5, "f2")
    with pytest.raises(ValueError, match="float16"):
        cache.open(path, dtype="bfloat16")


@pytest.mark.parametrize("shape", [(), (0, 2), (4, 3)])
@pytest.mark.parametrize("dtype", ["?", "c16", "V2", "M8[s]", ALIGNED, NESTED, [("é温", "f2")]])
def test_a_new_header_is_read_by_numpy_and_by_us(cache, path, shape, dtype):
    data = np.zeros(shape, dtype)
    assert len(create(path, data)) == 4096
    for reopened in (np.load(path), cache.open(path)):
        assert (reopened.shape, reopened.dtype) == (shape, data.dtype)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [bfloat16, float8_e4m3fn, float8_e5m2, MIXED])
def test_a_new_header_keeps_a_type_that_numpy_sees_as_void(cache, path, dtype):
    data = np.frombuffer(bytes(range(96)), dtype)
    create(path, data)
    loaded = np.load(path, mmap_mode="r")
    assert (loaded.dtype.type, loaded.shape) == (np.void, data.shape)
    assert loaded.tobytes() == data.tobytes()
    assert cache.open(path).dtype == dtype


@pytest.mark.parametrize("name", [b"bfloat99", b"float64 ", b"int4    "])
def test_a_header_that_names_a_wrong_type(cache, path, name):
    create(path, np.zeros(2, bfloat16))
    path.write_bytes(path.read_bytes().replace(b"bfloat16", name))
    with pytest.raises(ws.FormatError, match="not an ml_dtypes type"):
        cache.open(path)


@pytest.mark.parametrize(
    ("field", "version", "alignment"),
    [("é", 1, 4096), ("温", 3, 4096), ("a" * 9800, 1, 64), ("a" * 70_000, 2, 4096)],
    ids=["latin", "not latin", "near NumPy's limit", "long"],
)
def test_a_new_header_has_the_oldest_version_that_serves(cache, path, field, version, alignment):
    data = np.ones(3, [(field, "i4")])
    header = create(path, data)
    assert (header[6], len(header) % alignment) == (version, 0)
    assert same_bytes(cache.open(path)[:], data)
    options = {"max_header_size": 1 << 20} if version == 2 else {}
    assert np.array_equal(np.load(path, **options), data)


def test_a_dtype_that_no_header_can_hold():
    with pytest.raises(ValueError, match="past the limit"):
        npy.header((1,), np.dtype([("a" * npy.MAX_HEADER_BYTES, "u1")]))
    with pytest.raises(ValueError, match="out of order"):
        npy.header((1,), PACKED[["f1", "f0"]])
