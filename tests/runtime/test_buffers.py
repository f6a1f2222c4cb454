import gc
import operator

import numpy as np
import pytest
from ml_dtypes import bfloat16

import warpstore as ws
from warpstore.runtime import dlpack

DTYPES = ["bool", "int8", "uint16", "int64", "float16", "float32", "complex128", "i4,f8", "S3"]
EXTENSIONS = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]


@pytest.mark.parametrize("dtype", DTYPES + EXTENSIONS)
def test_data_comes_back_as_it_went(dev, dtype):
    data = np.arange(24).reshape(2, 3, 4).astype(dtype)
    buffer = dev.asarray(data)
    assert (buffer.shape, buffer.dtype, buffer.device) == (data.shape, data.dtype, dev)
    assert (len(buffer), buffer.nbytes) == (2, data.nbytes)
    assert np.array_equal(buffer.numpy(), data)


@pytest.mark.parametrize("shape", [0, (), (3, 0), 5, (2, 3), np.int64(4)])
def test_zeros(dev, shape):
    assert np.array_equal(dev.zeros(shape, "float32").numpy(), np.zeros(shape, "float32"))
    assert dev.empty(shape, "int8").shape == np.empty(shape).shape


def test_any_host_layout_is_copied_by_value(dev):
    data = np.arange(12, dtype=">i4").reshape(3, 4)
    for given in (data, data.T, data[::-1, ::2], data.tolist(), 7):
        assert np.array_equal(dev.asarray(given).numpy(), given)


def test_numpy_arrays_never_alias_a_buffer(dev):
    data = np.ones(4)
    buffer = dev.asarray(data)
    data[0] = buffer.numpy()[1] = np.asarray(buffer)[2] = 9
    assert buffer.numpy().tolist() == [1, 1, 1, 1]


def test_a_buffer_moves_between_devices(dev):
    cpu = ws.device("cpu")
    buffer = dev.asarray([1, 2, 3])
    assert dev.asarray(buffer) is buffer
    assert dev.asarray(cpu.asarray(buffer)).numpy().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("shape", "dtype", "error", "message"),
    [
        (-1, "f4", ValueError, "negative"),
        (2.5, "f4", TypeError, "shape"),
        (4, object, TypeError, "object"),
        (4, ">f4", TypeError, "big-endian"),
        ((1,) * 65, "f4", ValueError, "64 axes"),
        (2**47, "u1", ws.CapacityError, "room|allocate"),
        ((2**40, 2**40), "f4", ws.CapacityError, "room"),
    ],
)
def test_a_bad_request_is_refused(dev, shape, dtype, error, message):
    with pytest.raises(error, match=message):
        dev.zeros(shape, dtype)


@pytest.mark.parametrize("use", [operator.add, operator.mul, operator.eq, operator.getitem])
def test_arithmetic_points_to_other_libraries(dev, use):
    with pytest.raises(TypeError, match=r"torch\.from_dlpack"):
        use(dev.zeros(2, "f4"), 1)


def test_numpy_does_no_arithmetic_on_a_buffer_either(dev):
    with pytest.raises(TypeError, match="no arithmetic"):
        np.ones(2) + dev.zeros(2, "f4")


def outcome(convert, given):
    try:
        return repr(convert(given))
    except (TypeError, ValueError) as error:
        return type(error)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("convert", [bool, int, float, complex, operator.index])
def test_conversions_to_a_number_are_numpys(dev, convert):
    numbers = False, True, 0, -3, np.uint64(2**64 - 1), 0.0, 2.5, np.nan, 1j, bfloat16(2)
    for number in numbers:
        for shape in (), (1,), (1, 1), (2,):
            data = np.full(shape, number)
            assert outcome(convert, dev.asarray(data)) == outcome(convert, data)
    assert outcome(convert, dev.zeros(0, "i4")) is (ValueError if convert is bool else TypeError)


def test_a_missing_key_is_not_found(dev):
    index = ws.SkipList(device=dev)
    index.insert([1], [2])
    assert index.contains([1])
    assert not index.contains([7])
    assert not index.find(7)[1]


@pytest.mark.parametrize("shape", [0, (), 1, 2])
@pytest.mark.parametrize(
    "use", [any, all, list, operator.invert, lambda x: x != 0, lambda x: 0 in x, lambda x: x in [0]]
)
def test_nothing_falls_back_on_identity_or_length(dev, use, shape):
    with pytest.raises(TypeError, match=r"buffer\.numpy\(\)"):
        use(dev.zeros(shape, bool))


def test_dlpack_shares_memory_and_keeps_it_alive(cpu):
    buffer = cpu.asarray(np.arange(100_000))
    shared = np.from_dlpack(buffer)
    shared[0] = 7
    assert buffer.numpy()[0] == 7
    del buffer
    cpu.synchronize()
    gc.collect()
    assert shared[-1] == 99_999


def test_dlpack_copies_to_the_host_on_request(dev):
    buffer = dev.asarray([1, 2])
    copy = np.from_dlpack(buffer, device="cpu", copy=True)
    copy[0] = 5
    assert (copy.tolist(), buffer.numpy().tolist()) == ([5, 2], [1, 2])


class OldExporter:
    """Knows no max_version, as before DLPack 1.0."""

    def __init__(self, buffer):
        self.__dlpack_device__ = buffer.__dlpack_device__
        self._buffer = buffer

    def __dlpack__(self, stream=None):
        return self._buffer.__dlpack__(stream=stream)


def test_an_exporter_on_the_device_is_shared(dev):
    original = dev.zeros((2, 2), "int32")
    shared = dev.asarray(OldExporter(original))
    dev.compile("__global__ void set(int* x) { x[3] = 5; }", "set").launch(1, 1, shared)
    assert shared.shape == (2, 2)
    assert original.numpy()[1, 1] == 5


@pytest.mark.parametrize("dtype", ["bool", "float16", "complex64", *EXTENSIONS])
def test_dlpack_keeps_the_dtype(dev, dtype):
    data = np.arange(6).astype(dtype)
    back = dev.asarray(OldExporter(dev.asarray(data))).numpy()
    assert (back.dtype, back.tobytes()) == (data.dtype, data.tobytes())


def test_bfloat16_has_dlpacks_own_code(dev):
    capsule = dev.zeros(2, "bfloat16").__dlpack__(dl_device=(dlpack.CPU, 0), copy=True)
    tensor, _ = dlpack._open(capsule)
    assert (tensor.code, tensor.bits, tensor.lanes) == (4, 16, 1)


def test_a_host_tensor_of_bfloat16_is_read_in_any_layout():
    data = np.arange(12).astype(bfloat16).reshape(3, 4)
    for given in (data, data.T, data[::-1, 1::2], data[:0], data[1, 1, ...]):
        viewed = dlpack.view_on_host(given)
        assert viewed.dtype == bfloat16
        assert np.array_equal(viewed, given)


@pytest.mark.parametrize("dtype", ["i4,f8", "S3", "V2", "M8[s]", "int4"])
def test_a_dtype_that_dlpack_lacks_is_named(dev, dtype):
    with pytest.raises(BufferError, match=r"DLPack has no type for .*numpy\(\)"):
        dev.zeros(2, dtype).__dlpack__()


def test_a_pytorch_dtype_is_taken_by_its_name(dev):
    like_torch = type("dtype", (), {"__module__": "torch", "__str__": lambda _: "torch.bfloat16"})
    assert dev.zeros(2, like_torch()).dtype == bfloat16


def test_kernels_tell_bfloat16_from_float16(dev):
    source = """
    #include <cuda_bf16.h>
    #include <cuda_fp16.h>
    __global__ void put(__nv_bfloat16* x, __nv_bfloat16 value, __half*) { *x = value; }"""
    put, brain, half = dev.compile(source, "put"), dev.zeros(1, "bfloat16"), dev.zeros(1, "f2")
    put.launch(1, 1, OldExporter(brain), bfloat16(1e30), half)
    assert brain.numpy()[0] == bfloat16(1e30)
    with pytest.raises(TypeError, match="to float16, but the array holds bfloat16"):
        put.launch(1, 1, brain, 1, brain)
    for other in ("float16", "complex64", "float8_e5m2"):
        with pytest.raises(TypeError, match=f"to bfloat16, but the array holds {other}"):
            put.launch(1, 1, dev.zeros(1, other), 1, half)


def test_asarray_changes_no_value(dev):
    assert dev.asarray([2**63 + 1, 1]).numpy().tolist() == [2**63 + 1, 1]
    with pytest.raises(ValueError, match="masked"):
        dev.asarray(np.ma.array([1, 2], mask=[0, 1]))
