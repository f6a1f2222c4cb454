"""Sharing a GPU, its streams and its memory with PyTorch and CuPy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from blocking import blocked

import warpstore as ws
from warpstore.runtime import dlpack

DOUBLE = "__global__ void twice(float* x) { x[blockIdx.x * 256 + threadIdx.x] *= 2; }"
SLOW_CYCLES = 200_000_000


@pytest.fixture
def torch(gpu):
    return pytest.importorskip("torch")


def test_tensors_go_in_and_out_with_no_copy(gpu, torch):
    tensor = torch.ones(256, device="cuda")
    gpu.compile(DOUBLE, "twice").launch(1, 256, tensor)
    back = torch.from_dlpack(gpu.asarray(tensor))
    assert back.data_ptr() == tensor.data_ptr()
    assert back.sum().item() == 512
    assert torch.as_tensor(gpu.asarray(tensor), device="cuda").data_ptr() == tensor.data_ptr()


def test_unfit_tensors_are_refused(gpu, torch):
    twice = gpu.compile(DOUBLE, "twice")
    with pytest.raises(ValueError, match="strided"):
        twice.launch(1, 256, torch.ones(512, device="cuda")[::2])
    with pytest.raises(TypeError, match="bfloat16"):
        twice.launch(1, 256, torch.ones(512, device="cuda", dtype=torch.bfloat16))
    with pytest.raises(TypeError, match="asarray"):
        twice.launch(1, 256, torch.ones(256))


def test_work_follows_the_current_stream(gpu, torch, tmp_path):
    data = np.arange(256_000, dtype="f4").reshape(-1, 256)
    np.save(tmp_path / "x.npy", data)
    twice = gpu.compile(DOUBLE, "twice")
    with ws.Cache("64KiB", device=gpu) as cache:
        x = cache.open(tmp_path / "x.npy")
        x[0].numpy()
        with torch.cuda.stream(torch.cuda.Stream()):
            indices = torch.zeros(100, dtype=torch.int64, device="cuda")
            torch.cuda._sleep(SLOW_CYCLES)
            indices += 7
            rows = x[indices]
            twice.launch(100, 256, rows)
        # Another stream takes the result while the first is still busy.
        assert np.array_equal(torch.from_dlpack(rows).cpu().numpy(), 2 * data[[7] * 100])


def test_memory_outlives_another_librarys_pending_work(gpu, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.from_dlpack(gpu.asarray(np.ones(1 << 20, "f4")))
        gpu.synchronize()
        torch.cuda._sleep(SLOW_CYCLES)
        total = tensor.sum()
        del tensor
    overwriters = [gpu.zeros(1 << 20, "f4") for _ in range(8)]
    gpu.synchronize()
    assert total.item() == 1 << 20
    assert not overwriters[0].numpy().any()


@pytest.mark.no_memcheck("a stream must stay busy for longer than the calls take")
def test_a_tensor_outlives_our_pending_work(gpu, torch, path):
    np.save(path, np.arange(1000))
    with ws.Cache("64KiB", device=gpu) as cache:
        x, side = cache.open(path), torch.cuda.Stream()
        x[torch.full((500,), 7, device="cuda")].numpy()
        with blocked(gpu, side):
            rows = x.take(torch.full((500,), 7, device="cuda"), stream=side)
            overwriters = [torch.full((500,), 9, device="cuda") for _ in range(8)]
        assert (rows.numpy() == 7).all()
        assert overwriters[0].sum().item() == 4500


@pytest.fixture(params=["array", "array out", "launch", "skip list", "store"])
def round_trip(request, gpu, torch, tmp_path):
    """Puts a tensor of 256 floats somewhere under a tensor of keys, and gets it back."""

    def array(keys, values):
        y[keys] = values
        return torch.from_dlpack(y[keys])

    def array_out(keys, values):
        y[keys] = values
        y.take(keys, out=(out := torch.empty_like(values)))
        return out

    def launch(keys, values):
        twice.launch(1, 256, halves := values / 2)
        return halves

    def skip_list(keys, values):
        index.assign(keys, values)
        return torch.from_dlpack(index.find(keys)[0])

    def store(keys, values):
        table.put(keys, values)
        return torch.from_dlpack(table.get(keys)[0])

    twice, index = gpu.compile(DOUBLE, "twice"), ws.SkipList(value="float32", device=gpu)
    with (
        ws.Cache("64KiB", device=gpu) as cache,
        ws.Store.create(tmp_path / "store", dtype="float32", cache="1MiB", device=gpu) as table,
    ):
        y = cache.create(tmp_path / "y.npy", 256, "float32")
        calls = array, array_out, launch, skip_list, store
        call = {each.__name__: each for each in calls}[request.param.replace(" ", "_")]
        for _ in range(3):  # loading a kernel may wait for the whole device
            assert call(*operands(torch, 0)).sum().item() == sum(range(256))
        yield call


def operands(torch, first):
    keys = torch.arange(256, device="cuda")
    return keys, (keys + first).float()


def test_calls_keep_their_place_in_a_busy_stream(torch, round_trip):
    with torch.cuda.stream(torch.cuda.Stream()):
        keys, values = (each.zero_() for each in operands(torch, 0))
        late = operands(torch, 5)
        torch.cuda._sleep(SLOW_CYCLES)
        keys.copy_(late[0]), values.copy_(late[1])
        back = round_trip(keys, values)
        keys.zero_(), values.zero_()
        assert back.tolist() == list(range(5, 261))


@pytest.mark.parametrize("busy_default", [False, True])
@pytest.mark.no_memcheck("a stream must stay busy for longer than the calls take")
def test_no_call_waits_for_another_stream(gpu, torch, round_trip, busy_default):
    own = torch.cuda.Stream()
    with torch.cuda.stream(own):
        round_trip(*operands(torch, 0)).tolist()
        with blocked(gpu, torch.cuda.default_stream() if busy_default else torch.cuda.Stream()):
            for first in range(3):
                assert round_trip(*operands(torch, first)).tolist() == [*range(first, first + 256)]


def test_a_tensor_whose_memory_is_not_its_whole_meaning_is_refused(dev, cache, path):
    torch = pytest.importorskip("torch")
    y, twice = cache.create(path, 256, "float32"), dev.compile(DOUBLE, "twice")
    weights = torch.nn.Parameter(torch.ones(256, device=dev.name))
    for call in (
        lambda: twice.launch(1, 256, weights),
        lambda: y.take(slice(None), out=weights),
        lambda: y.add_at(slice(None), weights),
        lambda: y[weights],
    ):
        with pytest.raises(TypeError, match=r"Parameter cannot be shared.*detach"):
            call()
    with pytest.raises(TypeError, match="resolve_neg"):
        y[:] = torch.full((256,), 1j, device=dev.name).conj().imag
    twice.launch(1, 256, weights.detach())
    assert weights.sum().item() == 512


def test_cupy_arrays_and_streams(gpu):
    cupy = pytest.importorskip("cupy")
    stream, buffer = cupy.cuda.Stream(non_blocking=True), gpu.asarray(np.ones(256, "f4"))
    twice = gpu.compile(DOUBLE, "twice")
    twice.launch(1, 256, buffer, stream=stream)
    array = cupy.from_dlpack(buffer)
    twice.launch(1, 256, array, stream=stream)
    stream.synchronize()
    assert cupy.asarray(buffer).data.ptr == array.data.ptr
    assert float(array.sum()) == 1024


class Managed:
    """An array that says it is in managed memory, whatever its own library's settings are."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = lambda: (dlpack.CUDA_MANAGED, array.__dlpack_device__()[1])


def test_managed_memory_counts_as_its_gpus():
    assert dlpack.device_of(Managed(np.ones(1))) == (dlpack.CUDA, 0)


@pytest.mark.parametrize("wrap", [Managed, lambda array: array], ids=["declared", "as it comes"])
def test_managed_arrays_go_wherever_a_gpus_do(gpu, path, wrap):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
        keys, values, out = cupy.arange(256), cupy.ones(256, "f4"), cupy.zeros(256, "f4")
    gpu.compile(DOUBLE, "twice").launch(1, 256, wrap(values))
    assert gpu.asarray(wrap(values))._memory.address == values.data.ptr
    with ws.Cache("64KiB", device=gpu) as cache:
        y = cache.create(path, 256, "float32")
        y[wrap(keys)] = wrap(values)
        y.take(wrap(keys), out=wrap(out))
    assert float(out.sum()) == 512
    index = ws.SkipList(value="float32", device=gpu)
    index.assign(wrap(keys), wrap(values))
    assert index.find(wrap(keys))[0].numpy().sum() == 512


LATE_TABLES = pytest.mark.no_memcheck("a kernel evicts pages of arrays opened since its launch")


@pytest.mark.parametrize("opens_first", [True, pytest.param(False, marks=LATE_TABLES)])
def test_streams_share_a_small_cache(gpu, torch, tmp_path, opens_first):
    def open_table(seed):
        width = (100, 172, 1024, 3000)[seed % 4]
        data = np.random.default_rng(seed).random((2000, width), "f4")
        np.save(tmp_path / f"{seed}.npy", data)
        return data, cache.open(tmp_path / f"{seed}.npy")

    def work(seed):
        data, x = opened.pop(seed, None) or open_table(seed)
        with torch.cuda.stream(torch.cuda.Stream()), x:
            table = torch.from_numpy(data).cuda()
            batches = [torch.randint(2000, (3000,), device="cuda") for _ in range(30)]
            return all(torch.equal(torch.from_dlpack(x[at]), table[at]) for at in batches)

    with ws.Cache("256KiB", device=gpu) as cache, ThreadPoolExecutor(4) as pool:
        opened = {seed: open_table(seed) for seed in range(12) if opens_first}
        assert all(pool.map(work, range(12)))
