from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from warpstore.backends.protocol import DEFAULT_STREAM
from warpstore.runtime.kernel import loaded
from warpstore.runtime.launch import PreparedLaunch
from warpstore.runtime.queue import queue_for

ECHO = """
#ifdef HALF
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#endif
struct Pair { char tag; double weight; };
enum class Mode : short {};
template <class T> __global__ void echo(void* out, T value) { *static_cast<T*>(out) = value; }
"""
ADD = "__global__ void add(const float* x, float* y, int n) { if (n) y[0] += x ? x[0] : 1; }"
PAIR = np.dtype([("tag", "i1"), ("weight", "f8")], align=True)


def echo(dev, kind, value, dtype):
    out = dev.zeros(1, dtype)
    defines = {"HALF": None} if kind.startswith("__") else {}
    dev.compile(ECHO, f"echo<{kind}>", defines=defines).launch(1, 1, out, value)
    return out.numpy()[0]


@pytest.mark.parametrize(
    ("kind", "dtype", "good", "too_large"),
    [
        ("signed char", "i1", [-128, 127], [128, -129]),
        ("unsigned", "u4", [0, 2**32 - 1, np.int8(3), True], [-1, 2**32]),
        ("long long", "i8", [-(2**63), np.uint64(5)], [2**63]),
        ("bool", "?", [True, 0, np.True_], [2]),
        ("Mode", "i2", [-7], [2**15]),
        (
            "float",
            "f4",
            [1.5, 3, np.float64(0.25), float("inf")],
            [1e39, 10**400, np.float64(1e39)],
        ),
        ("double", "f8", [1e300], []),
        ("__half", "f2", [0.5], [1e5]),
    ],
)
def test_scalars_arrive_or_are_refused(dev, kind, dtype, good, too_large):
    assert [echo(dev, kind, value, dtype) for value in good] == good
    for value in too_large:
        with pytest.raises(ValueError, match=r"argument 2 .* does not fit"):
            echo(dev, kind, value, dtype)


def test_a_bfloat16_is_rounded(dev):
    assert echo(dev, "__nv_bfloat16", 1 + 3 / 256, "u2") == 0x3F82


def test_a_bfloat16_neither_overflows_nor_loses_nan(dev):
    with pytest.raises(ValueError, match="does not fit bfloat16"):
        echo(dev, "__nv_bfloat16", 3.4e38, "u2")
    nan_of_all_ones = np.uint32(0x7FFFFFFF).view("f4")
    assert np.isnan(echo(dev, "__nv_bfloat16", nan_of_all_ones, "bfloat16"))


def test_a_duration_is_no_integer(dev):
    with pytest.raises(TypeError, match="timedelta64"):
        echo(dev, "long long", np.timedelta64(5, "ns"), "i8")


def test_a_struct_comes_as_a_record(dev):
    record = np.array((3, 2.5), PAIR)[()]
    assert echo(dev, "Pair", record, PAIR) == record
    with pytest.raises(TypeError, match="16-byte struct"):
        echo(dev, "Pair", b"short", PAIR)


def test_wrong_arguments_are_refused_before_the_launch(dev):
    add, x, y = dev.compile(ADD, "add"), dev.asarray(np.ones(1, "f4")), dev.zeros(1, "f4")
    for arguments, message in [
        ((x, y), "takes 3 arguments, not 2"),
        ((dev.zeros(1, "f8"), y, 1), "argument 1 .* pointer to float32.* holds float64"),
        ((dev.zeros(1, "i4"), y, 1), "holds int32"),
        ((x, y, 1.0), "argument 3 .* int32, not 1.0"),
        ((x, y, x), "argument 3"),
        ((4096, y, 1), "pointer to float32, not a value of type int"),
        (([1.0], y, 1), "type list"),
    ]:
        with pytest.raises(TypeError, match=message):
            add.launch(1, 1, *arguments)
    assert y.numpy()[0] == 0
    add.launch(1, 1, None, y, 1)
    assert y.numpy()[0] == 1


def test_a_numpy_array_is_an_argument_on_the_cpu_alone(dev):
    add, x, y = dev.compile(ADD, "add"), np.full(4, 2, "f4"), np.zeros(1, "f4")
    if dev.name != "cpu":
        with pytest.raises(TypeError, match="asarray"):
            add.launch(1, 1, x, y, 1)
        return
    x.flags.writeable = False
    add.launch(1, 1, x, y, 1)
    assert y[0] == 2
    with pytest.raises(ValueError, match="strided"):
        add.launch(1, 1, x[::2], y, 1)
    with pytest.raises(ValueError, match="read-only"):
        add.launch(1, 1, y, x, 1)


@pytest.mark.parametrize(
    ("grid", "block", "options"),
    [
        (0, 1, {}),
        (2**31, 1, {}),
        ((1, 65536), 1, {}),
        ((1, 1, 1, 1), 1, {}),
        (1.5, 1, {}),
        (1, 1025, {}),
        (1, (32, 32, 2), {}),
        (1, 1, {"shared": -1}),
        (1, 1, {"shared": 1 << 20}),
        (1, 1, {"stream": "default"}),
        (1 << 20, 256, {"cooperative": True}),
    ],
)
def test_an_impossible_launch(dev, grid, block, options):
    with pytest.raises((TypeError, ValueError), match=r"grid|block|shared|stream"):
        dev.compile(ADD, "add").launch(grid, block, None, None, 0, **options)


def test_three_dimensions_and_large_dynamic_shared_memory(dev):
    source = """__global__ void k(int* out) {
      extern __shared__ int scratch[];
      int t = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
      int b = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
      scratch[15000 + t] = b * 30 + t;
      __syncthreads();
      out[b * 30 + t] = scratch[15000 + 29 - t];
    }"""
    out = dev.zeros((24, 30), "int32")
    dev.compile(source, "k").launch((2, 3, 4), (5, 3, 2), out, shared=62_000)
    assert np.array_equal(out.numpy(), np.arange(720).reshape(24, 30)[:, ::-1])


def test_threads_share_a_device(dev):
    add = dev.compile(ADD, "add")

    def count(step):
        total = dev.zeros(1, "f4")
        for _ in range(50):
            add.launch(1, 1, dev.asarray(np.float32([step])), total, 1)
        return total.numpy()[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(8))) == [50 * step for step in range(8)]


def test_a_prepared_launch_has_clusters(dev):
    if dev._runtime.backend.architecture < 90:
        pytest.skip("needs clusters")
    source = "__global__ void rank(int* out) { out[blockIdx.x] = __clusterRelativeBlockRank(); }"
    kernel, queue = loaded(dev.compile(source, "rank")), queue_for(dev, DEFAULT_STREAM)
    launch = PreparedLaunch(queue, kernel, 6, 1, cluster=3)
    for _ in range(2):
        launch([out := dev.zeros(6, "int32")])
        assert out.numpy().tolist() == [0, 1, 2] * 2
    with pytest.raises(ValueError, match="not a multiple of the cluster"):
        PreparedLaunch(queue, kernel, 6, 1, cluster=4)


@pytest.mark.parametrize("alignment", [16, 128, 1024])
def test_dynamic_shared_memory_has_its_alignment_after_static(dev, alignment):
    source = f"""__global__ void place(unsigned* out) {{
        __shared__ int first; extern __shared__ __align__({alignment}) int rest[];
        out[0] = __cvta_generic_to_shared(&first); out[1] = __cvta_generic_to_shared(rest);
    }}"""
    dev.compile(source, "place").launch(1, 1, out := dev.zeros(2, "uint32"), shared=64)
    first, rest = out.numpy()
    assert first < rest
    assert rest % alignment == 0
