"""What Numba's users write gives the same results on the CPU device as on a GPU."""

import numpy as np
import pytest
from checking import assert_clean

import warpstore as ws
from warpstore.compiler import numba_cuda

pytest.importorskip("numba_cuda")
cuda = numba_cuda.load()
pytestmark = [
    pytest.mark.usefixtures("numba_device"),
    pytest.mark.filterwarnings("ignore:.*(Grid size|Host array)"),
]


@cuda.jit
def double(target, source):
    i = cuda.grid(1)
    if i < len(target):
        target[i] = 2 * source[i]


def test_host_arrays_are_copied_in_and_out():
    source, target = np.arange(4.0), np.zeros(4)
    double[1, 4](cuda.args.In(target), source)
    assert not target.any()
    double[1, 4](cuda.args.Out(target), cuda.args.In(source))
    assert list(target) == [0, 2, 4, 6]
    double[1, 4](np.zeros(0), np.zeros(0))
    with pytest.warns(cuda.core.errors.NumbaPerformanceWarning, match="Host array"):
        double[1, 4](source, target)
    assert list(source) == [0, 4, 8, 12]


@pytest.mark.slow
def test_host_arrays_may_be_in_any_order_but_not_have_gaps():
    @cuda.jit
    def add(target, source):
        target[cuda.grid(2)] += source[cuda.grid(2)]

    source = np.frombuffer(np.arange(6.0).tobytes()).reshape(2, 3)
    add[1, (2, 3)](target := np.ones((3, 2)).T, source)
    assert np.array_equal(target, source + 1)
    for strided in np.zeros(8)[::2], np.zeros(4)[::-1]:
        with pytest.raises(ValueError):  # noqa: PT011  (the messages differ)
            double[1, 4](strided, np.zeros(4))


def test_device_arrays_are_copied_sliced_and_indexed():
    host = np.arange(12.0).reshape(3, 4)
    x = cuda.to_device(host)
    y = cuda.device_array_like(x)
    y.copy_to_device(x)
    row = y[1]
    del y
    double[1, 4](row, x[2])
    assert (list(row.copy_to_host()), x[2, 3]) == ([16, 18, 20, 22], 11)
    assert np.array_equal(cuda.as_cuda_array(x).reshape(12).copy_to_host(), host.ravel())
    assert cuda.device_array((0, 3)).copy_to_host().shape == (0, 3)


@pytest.mark.parametrize("kind", ["pinned", "mapped", "managed"])
def test_memory_that_the_host_shares(kind):
    x = getattr(cuda, f"{kind}_array")(4)
    double[1, 4](x, np.arange(1.0, 5.0))
    cuda.synchronize()
    assert list(x) == [2, 4, 6, 8]


def test_a_host_array_can_be_mapped():
    with cuda.mapped(host := np.arange(4.0)) as x:
        double[1, 4](x, x)
        cuda.synchronize()
    assert list(host) == [0, 2, 4, 6]


def test_streams_and_events():
    stream, start, end = cuda.stream(), cuda.event(), cuda.event()
    with stream.auto_synchronize():
        start.record(stream)
        x = cuda.to_device(np.arange(4.0), stream=stream)
        double.forall(4, stream=stream)(x, x)
        end.record(stream)
        end.wait(cuda.default_stream())
        host = x.copy_to_host(stream=stream)
    assert (list(host), end.query()) == ([0, 2, 4, 6], True)
    assert cuda.event_elapsed_time(start, end) == start.elapsed_time(end)


def test_the_device_describes_itself(dev, capsys):
    assert cuda.is_available()
    assert cuda.detect()
    assert "SUPPORTED" in capsys.readouterr().out
    with cuda.gpus[0]:
        gpu, (free, total) = cuda.get_current_device(), cuda.current_context().get_memory_info()
    assert gpu.compute_capability == divmod(dev._runtime.backend.architecture, 10)
    assert (gpu.id, gpu.WARP_SIZE, gpu.MAX_THREADS_PER_BLOCK) == (0, 32, 1024)
    assert 0 < free <= total


@pytest.mark.slow
def test_every_state_space_with_atomics_and_shuffles():
    table = np.array([1, 10, 100, 1000], "int32")

    @cuda.jit("void(int32[:])", launch_bounds=64)
    def total(out):
        thread, own = cuda.threadIdx.x, cuda.local.array(4, np.int32)
        static, dynamic = cuda.shared.array(64, np.int32), cuda.shared.array(0, np.int32)
        for i in range(4):
            own[i] = cuda.const.array_like(table)[(i + thread) % 4]
        static[thread] = own[out[1]]
        cuda.syncthreads()
        dynamic[thread] = static[63 - thread]
        cuda.syncthreads()
        value = dynamic[63 - thread]
        for step in 16, 8, 4, 2, 1:
            value += cuda.shfl_down_sync(0xFFFFFFFF, value, step)
        if cuda.laneid == 0:
            cuda.atomic.add(out, 0, value)

    with ws.check() as report:
        total.forall(64, sharedmem=256)(out := np.zeros(2, "int32"))
    assert_clean(report)
    assert (out[0], total.get_max_threads_per_block()) == (16 * 1111, 64)


def test_a_kernel_reads_a_global_device_array_beside_a_view_of_it():
    table = cuda.to_device(np.arange(8.0))

    @cuda.jit
    def last(out):
        out[0] = table[7]

    last[1, 1](table[:1])
    assert table[0] == 7


@pytest.mark.slow
def test_a_cooperative_grid_of_the_largest_size_runs():
    @cuda.jit("void(int32[::1])")
    def count(x):
        cuda.atomic.add(x, 0, 1)
        cuda.cg.this_grid().sync()
        cuda.atomic.min(x, 1, cuda.atomic.add(x, 0, 0))

    (compiled,) = count.overloads.values()
    blocks = compiled.max_cooperative_grid_blocks(512)
    count[blocks, 512](x := np.array([0, 2**30], "int32"))
    assert list(x) == [blocks * 512] * 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Could not find source")
def test_an_assertion_fails_in_a_debug_kernel():
    scope = {"cuda": cuda}  # pytest would rewrite an assertion in this file
    exec("def positive(x): assert x[cuda.grid(1)] > 0, 'not positive'", scope)
    positive = cuda.jit(debug=True, opt=False)(scope["positive"])
    with pytest.raises(AssertionError, match=r"tid=\[0, 0, 1\].*not positive"):
        positive[1, 2](np.array([1, 0]))
    positive[1, 2](np.array([1, 1]))


@pytest.mark.slow
def test_random_numbers_are_those_of_the_host():
    from numba.cuda import random

    @cuda.jit
    def draw(states, out):
        out[cuda.grid(1)] = random.xoroshiro128p_uniform_float32(states, cuda.grid(1))

    states = random.create_xoroshiro128p_states(32, seed=1)
    on_host = states.copy_to_host()
    with ws.check() as report:
        draw[1, 32](states, out := np.zeros(32, "float32"))
    assert_clean(report)
    assert list(out) == [random.xoroshiro128p_uniform_float32(on_host, i) for i in range(32)]


@pytest.mark.slow
def test_reductions_and_universal_functions():
    import numba

    @numba.vectorize(["float32(float32, float32)"], target="cuda")
    def add(a, b):
        return a + b

    x = np.arange(1000, dtype="float32")
    assert cuda.reduce(lambda a, b: a + b)(x) == x.sum()
    with ws.check() as report:
        assert np.array_equal(add(x, cuda.to_device(x)).copy_to_host(), 2 * x)
    assert_clean(report)
