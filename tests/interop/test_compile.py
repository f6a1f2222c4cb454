"""warpstore inside torch.compile."""

import gc
import inspect
import weakref

import numpy as np
import pytest
from support import run_script

import warpstore as ws

torch = pytest.importorskip("torch")

from torch._dynamo import convert_frame  # noqa: E402
from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from warpstore.interop.dynamo import HAS_OPERATORS  # noqa: E402

FRAMES = 1 if HAS_OPERATORS else 2  # that one compilation of a function may take

DATA = np.arange(50 * 8, dtype="float32").reshape(50, 8)
FILL = 'extern "C" __global__ void fill(float* out, float v) { out[threadIdx.x] = v; }'


@pytest.fixture(autouse=True)
def no_frame_of_warpstore_is_compiled(monkeypatch):
    """Fail if Dynamo compiles a frame of the package, or one that the package has called."""
    package, compiled, real = ws.__path__[0], [], convert_frame._compile

    def record(code, *args, **kwargs):
        frame, files = inspect.currentframe(), [code.co_filename]
        while (frame := frame.f_back) and frame.f_code.co_filename != __file__:
            files.append(frame.f_code.co_filename)
        compiled.extend([code] * any(name.startswith(package) for name in files))
        return real(code, *args, **kwargs)

    monkeypatch.setattr(convert_frame, "_compile", record)
    yield
    torch._dynamo.reset()
    assert not compiled


@pytest.fixture
def new_array(dev, tmp_path):
    with ws.Cache("256KiB", device=dev) as cache:

        def new_array(data):
            np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", data)
            return cache.open(path, mode="r+")

        yield new_array


@pytest.fixture
def x(new_array):
    return new_array(DATA)


@pytest.fixture
def store(dev, tmp_path):
    sizes = {"cache": "1MiB", "staging": "1MiB"}
    with ws.Store.create(tmp_path / "s", dtype="float32", shape=8, device=dev, **sizes) as store:
        store.put(np.arange(50), DATA)
        yield store


@pytest.fixture
def tensor(dev):
    return lambda values: torch.as_tensor(values, device=dev.name)


def whole(function, backend="aot_eager", **options):
    """Compile with no graph break, where this PyTorch has the operators."""
    return torch.compile(function, backend=backend, fullgraph=HAS_OPERATORS, **options)


def with_breaks(function):
    return torch.compile(function, backend="aot_eager")


def same(result, expected):
    got = result.detach().cpu().numpy() if isinstance(result, torch.Tensor) else result.numpy()
    return got.shape == np.shape(expected) and np.array_equal(got, expected)


class Model(torch.nn.Module):
    def __init__(self, table, device):
        super().__init__()
        self.table, self.w = table, torch.nn.Parameter(torch.ones(8, 2, device=device))

    def forward(self, k):
        return torch.from_dlpack(self.table[k]) @ self.w


def test_a_gather_with_changing_batch_sizes(x, tensor):
    def project(k, w):
        return torch.from_dlpack(x[k]) @ w

    compiled = whole(project, counter := CompileCounterWithBackend("aot_eager"))
    w = tensor(np.eye(8, dtype="float32"))
    for size in (3, 4, 9, 17, 30):
        k = tensor(np.arange(size)[::-1] - 2)
        assert same(compiled(k, w), DATA[k.tolist()])
        assert same(project(k, w), DATA[k.tolist()])
    assert counter.frame_count <= 2 * FRAMES


def test_a_module_trains_and_sees_writes(dev, x, tensor):
    model, k = whole(Model(x, dev.name)), tensor([4, 1, 4])
    assert same(model(k), DATA[[4, 1, 4]] @ np.ones((8, 2)))
    x[[1, 4]] = np.full((2, 8), 2, "float32")
    loss = model(k).sum()
    x[[1, 4]] = np.full((2, 8), 100, "float32")  # which the gradient must not see
    loss.backward()
    assert loss.item() == 3 * 8 * 2 * 2
    assert same(model.w.grad, np.full((8, 2), 6))


def test_one_graph_serves_every_array_with_such_rows_and_keeps_none(dev, new_array, tensor):
    counter = CompileCounterWithBackend("aot_eager")
    for n in range(1, 5):
        array = new_array(data := DATA[: 10 * n] * n)
        result = whole(Model(array, dev.name), counter)(tensor([-1, 2]))
        assert same(result, data[[-1, 2]] @ np.ones((8, 2)))
        alive = weakref.ref(array)
        del array
        dev.synchronize()
        gc.collect()
        assert alive() is None
    assert counter.frame_count == 1


@pytest.mark.parametrize("dtype", ["uint16", "bool", "float64"])
def test_other_rows_get_their_own_graph(x, new_array, tensor, dtype):
    rows, data = whole(lambda a, k: torch.from_dlpack(a[k])), DATA[:, 0].astype(dtype)
    assert same(rows(x, tensor([1, 2])), DATA[1:3])
    result = rows(new_array(data), tensor([1, 0]))
    assert same(result, data[[1, 0]])
    assert result.dtype == getattr(torch, dtype)


@pytest.mark.parametrize("k", [7, [[1, 2], [3, 4]], np.zeros(0, "int64"), np.int32([5, 1])])
@pytest.mark.parametrize("on_host", [False, True])
def test_indices_of_any_shape(x, tensor, k, on_host):
    rows = whole(lambda k: torch.from_dlpack(x.take(k)) + 1)
    assert same(rows(torch.as_tensor(k) if on_host else tensor(k)), DATA[np.array(k)] + 1)


@pytest.mark.parametrize(
    "key",
    [
        "k, :3",
        "k, -1",
        "k, j",
        "k[:, None], j",
        "k, ..., 1",
        "k, None, 5:1:-2",
        "k, ::-1, j",
        "k, 9:, -9:9",
        "k, ...",
    ],
)
def test_further_axes(new_array, tensor, key):
    x, k, j = new_array(data := DATA.reshape(20, 4, 5)), np.array([7, 0, 7]), np.array([3, 1, 0])
    rows = whole(eval(f"lambda x, k, j: torch.from_dlpack(x[{key}]) + 1"))
    assert same(rows(x, tensor(k), tensor(j)), eval(f"data[{key}]", locals() | {"data": data}) + 1)


def test_a_changing_slice_is_compiled_a_bounded_number_of_times(x, tensor):
    counter = CompileCounterWithBackend("aot_eager")
    rows = whole(lambda k, n: torch.from_dlpack(x[k, :n]) + 1, counter)
    for n in range(2, 8):
        assert same(rows(tensor([3, 1]), n), DATA[[3, 1], :n] + 1)
    assert counter.frame_count <= 2 * FRAMES


def test_out(x, store, tensor):
    def fill(k, a, b):
        x.take(k, out=a)
        _, found = store.get(k + 1, out=b)
        return a + b, torch.from_dlpack(found)

    a, b = (tensor(np.ones((2, 8), "float32")) for _ in range(2))
    total, found = whole(fill)(tensor([3, 49]), a, b)
    assert same(a, DATA[[3, 49]])
    assert same(b, [DATA[4], np.zeros(8)])
    assert same(total, [DATA[3] + DATA[4], DATA[49]])
    assert found.tolist() == [True, False]


def test_a_store_with_changing_batch_sizes_and_writes(store, tensor):
    def lookup(k):
        rows, found = store.get(k)
        return torch.where(torch.from_dlpack(found)[:, None], torch.from_dlpack(rows), -1)

    compiled = whole(lookup, counter := CompileCounterWithBackend("aot_eager"))
    for size in (2, 3, 5, 8):
        k = tensor([100 + size, *range(size)])
        assert same(compiled(k), [[-1] * 8, *DATA[:size]])
        store.put([100 + size], DATA[:1])
        assert same(compiled(k), DATA[[0, *range(size)]])
    assert counter.frame_count <= 2 * FRAMES


def test_shapes_and_chained_gathers_need_no_break(x, new_array, store, tensor):
    def chain(ids, k):
        rows = x[ids[k % len(ids)]]
        sizes = rows.shape[1] + len(rows) + x.shape[1] + store.shape[0] + x.ndim + x.size + x.nbytes
        return torch.from_dlpack(rows) + sizes, rows.dtype == x.dtype == store.dtype

    result, agree = whole(chain)(new_array(np.array([9, 8, 7])), tensor([4, 0]))
    assert same(result, DATA[[8, 9]] + (8 + 2 + 8 + 8 + 2 + 400 + 1600))
    assert agree


def test_a_result_that_leaves_the_graph_is_a_buffer(dev, x, store, tensor):
    rows, (_, found) = whole(lambda k: (x[k], store.get(k)))(tensor([5, 2]))
    assert isinstance(rows, ws.Buffer)
    assert (rows.shape, rows.dtype, len(rows)) == ((2, 8), np.float32, 2)
    x[[0, 1]] = rows
    assert same(x[[0, 1]], DATA[[5, 2]])
    assert repr(found) == f"Buffer(shape=(2,), dtype=bool, device={dev.name!r})"
    assert same(torch.from_dlpack(found), [True, True])
    with pytest.raises(TypeError, match="a Buffer does no arithmetic"):
        with_breaks(lambda k: x[k] + 1)(tensor([5, 2]))


def test_reads_and_writes_keep_their_order(x, store, tensor):
    def step(k):
        before, old = torch.from_dlpack(x[k]), torch.from_dlpack(store.get(k)[0])
        x[k] = before + 1
        between = torch.from_dlpack(x[k])
        x.add_at(k, between)
        store.put(k, between)
        return before, between, torch.from_dlpack(x[k]), old, torch.from_dlpack(store.get(k)[0])

    compiled, rows, stored = with_breaks(step), DATA[[6, 2]], DATA[[6, 2]]
    for _ in range(2):
        expected = rows, rows + 1, 2 * rows + 2, stored, rows + 1
        assert all(map(same, compiled(tensor([6, 2])), expected))
        rows, stored = 2 * rows + 2, rows + 1


def test_errors_reach_python_even_from_an_unused_gather(dev, x, tensor):
    def unused(k):
        x[k]
        return k + 1

    compiled = whole(unused)
    assert compiled(tensor([1, 2])).tolist() == [2, 3]
    with pytest.raises(IndexError, match="50"):
        compiled(tensor([1, 50])), dev.synchronize()
    assert compiled(tensor([1, 2])).tolist() == [2, 3]
    x.close()
    with pytest.raises(ValueError, match="closed"):
        compiled(tensor([1, 2]))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, k: x[k.float()],
        lambda x, k: x[k, 0, 0],
        lambda x, k: x[k, ::0],
        lambda x, k: x[k, k[:2]],
        lambda x, k: x[k, 8],
        lambda x, k: x.take(k, out=k),
        lambda x, k: x.take(k, out=k.new_zeros(3, 9, dtype=torch.float32)),
        lambda x, k: x.take(k, out=k.new_zeros(8, 3, dtype=torch.float32).T),
        lambda x, k: k if x else None,
    ],
)
def test_a_wrong_call_raises_as_it_does_eagerly(x, tensor, call):
    with pytest.raises((IndexError, TypeError, ValueError)) as eager:
        call(x, tensor([1, 2, 3]))
    with pytest.raises(eager.type) as compiled:
        with_breaks(call)(x, tensor([1, 2, 3]))
    assert str(compiled.value) == str(eager.value)


def test_a_memory_budget_never_repeats_a_gather(x, tensor):
    w = tensor([1.0] * 8).requires_grad_()
    with torch._functorch.config.patch(activation_memory_budget=0.3):
        loss = with_breaks(lambda k: (torch.from_dlpack(x[k]).abs() * w).square().sum())(
            tensor([1, 2])
        )
    x[1:3] = np.zeros((2, 8), "float32")
    loss.backward()
    assert same(w.grad, 2 * (DATA[1:3] ** 2).sum(0))


def test_inside_activation_checkpointing(dev, x, tensor):
    model = Model(x, dev.name)
    with_breaks(lambda k: checkpoint(model, k, use_reentrant=False).sum())(
        tensor([1, 2])
    ).backward()
    assert same(model.w.grad, DATA[1:3].T @ np.ones((2, 2)))


@pytest.mark.parametrize("writes", [False, True])
def test_inside_an_autograd_function(x, tensor, writes):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, scale, k):
            context.save_for_backward(k)
            return torch.from_dlpack(x[k]) * scale

        @staticmethod
        def backward(context, gradient):
            (k,) = context.saved_tensors
            total = (torch.from_dlpack(x[k]) * gradient).sum()
            if writes:
                x.add_at(k, gradient.contiguous())
            return total, None

    scale = tensor(2.0).requires_grad_()
    (with_breaks if writes else whole)(lambda k: Scale.apply(scale, k).sum())(
        tensor([1, 2])
    ).backward()
    assert scale.grad.item() == DATA[1:3].sum()
    assert same(x[1:3], DATA[1:3] + writes)


def test_inside_a_condition(x, tensor):
    def branch(sign):
        return lambda k: torch.from_dlpack(x[k]) * sign

    if not HAS_OPERATORS:
        pytest.skip("a branch cannot have a graph break")
    either = whole(lambda k: torch.cond(k[0] > 1, branch(1), branch(-1), (k,)))
    assert same(either(tensor([1, 2])), -DATA[1:3])


def test_under_inference_mode(new_array, tensor):
    rows = whole(lambda a, k: torch.from_dlpack(a[k]) * 2)
    with torch.inference_mode():
        assert same(rows(x := new_array(DATA), tensor([1, 2])), DATA[1:3] * 2)
    assert same(rows(x, tensor([1, 2])), DATA[1:3] * 2)


def test_other_exporters_still_reach_from_dlpack():
    assert same(with_breaks(lambda t: torch.from_dlpack(t + 1) * 2)(torch.ones(2)), [4, 4])


CALLS = [
    "x[3], x[2:5], x[[4, 1]], x[k.cpu().numpy()], x[:, 0], x[torch.arange(50) < 2]",
    "x.take(k, stream=0), x.take(k, out=dev.empty((3, 8), 'float32'))",
    "x.prefetch(k), x.flush(), x.stats().bytes_written, repr(x), x == x, x in {x}, x is None",
    "x[k].numpy(), np.asarray(x[k]), x[k].nbytes, x[k].device, float(x[k[0], 1]), bool(x[1, 1])",
    "cache.capacity, cache.flush(), cache.open(x_path)[k], cache.concatenate([x, x])[k + 49]",
    "store.put(k, x[k]), store.erase(k[:1]), store.commit(tag=3), store.tag, len(store)",
    "store.get([1, 99]), store.range(3, 6), [keys for keys, _ in store.range(0, 4, chunk=2)]",
    "index.assign(k, k), index.find(k), len(index), 2 in index, index.range(), index.capacity",
    "log.sizes(), log.read(0), log.commit(), log.clear(), log.partitions",
    "dev.zeros(2, 'int32'), dev.asarray(k), dev.synchronize(), dev == ws.device(dev.name)",
    "fill[1, 3](t, 2.0), t.clone(), fill.launch(1, 2, t, 3.0), configured(t, 4.0), t + 1",
    "len(ws.SkipList(device=dev)), ws.Cache('64KiB', device=dev).open(x_path)[k]",
]


def plain(value):
    if isinstance(value, tuple | list):
        return [plain(each) for each in value]
    value = value.numpy() if isinstance(value, ws.Buffer) else value
    return value.tolist() if hasattr(value, "tolist") else value


@pytest.mark.parametrize("calls", CALLS)
def test_every_other_call_gives_its_eager_result(dev, cache, tmp_path, tensor, request, calls):
    np.save(x_path := tmp_path / "x.npy", DATA)
    names = {"np": np, "torch": torch, "ws": ws, "dev": dev, "cache": cache, "x_path": x_path}
    names |= {"x": cache.open(x_path), "index": ws.SkipList(device=dev)}
    if "store" in calls:
        names["store"] = request.getfixturevalue("store")
    if "fill" in calls:
        names["fill"] = dev.compile(FILL, "fill")
        names["configured"] = names["fill"][1, 1]
    with ws.Log.create(tmp_path / "log", partitions=2, device=dev) as names["log"]:
        function = eval(f"lambda k, t: (k + 1, {calls}, k * 2)", names)
        results = [
            plain(each(tensor([2, 0, 7]), tensor([0.0] * 3)))
            for each in (with_breaks(function), function)
        ]
    assert results[0] == results[1]


def test_with_blocks(x, store, tensor):
    def step(k):
        with store.batch(tag=7):
            store.put(k, torch.from_dlpack(x[k]) + 1)
            seen = torch.from_dlpack(store.get(k)[0]) * 2
        with x.view() as view:
            return seen, len(view)

    seen, views = with_breaks(step)(tensor([3, 4]))
    assert same(seen, DATA[3:5] * 2 + 2)
    assert (store.tag, views) == (7, 1)


def test_a_python_kernel_and_a_loader(x, tensor):
    pytest.importorskip("numba_cuda")

    @ws.jit
    def first(table, out):
        out[0] += table[1, 0]

    def epoch(loader, total):
        for batch in loader:
            total = total + batch.sum()
        first[1, 1](x, total)
        return total * 2

    total = with_breaks(epoch)(ws.interop.Loader(x, 20), tensor([0.0]))
    assert total.item() == 2 * (DATA.sum() + 8)


def test_an_array_that_only_the_graph_uses_lives_through_the_call(cache, path, tensor):
    np.save(path, DATA)
    rows = with_breaks(lambda k: torch.from_dlpack(cache.open(path)[k + 1]) * 2)
    assert same(rows(tensor([1, 2])), DATA[2:4] * 2)


def test_signatures_and_docstrings_are_unchanged():
    assert str(inspect.signature(ws.Array.take)).startswith("(self, indices")
    assert "page_cache" in inspect.signature(ws.Array).parameters
    assert ws.Array.take.__name__ == "take"
    assert ws.Array.take.__doc__ in inspect.getsource(ws.Array)


SETUP = {
    "warpstore": "import warpstore as ws\nx = ws.Cache('64KiB').open(sys.argv[1])\ntake = x.take",
    "torch": "import torch._dynamo",
}


@pytest.mark.parametrize(
    "order", [("warpstore", "torch"), pytest.param(("torch", "warpstore"), marks=pytest.mark.slow)]
)
def test_either_may_be_imported_first(dev, path, order):
    np.save(path, DATA)
    script = f"""
import sys
{SETUP[order[0]]}
assert {order[1]!r} not in sys.modules
{SETUP[order[1]]}
f = torch.compile(lambda k: torch.from_dlpack(x[k]), backend="eager", fullgraph={HAS_OPERATORS})
bound_before = torch.compile(lambda k: torch.from_dlpack(take(k)), backend="eager")
print((f(torch.tensor([1])) + bound_before(torch.tensor([1])))[0, 0].item())"""
    done = run_script(script, dev, path)
    assert done.stdout.split() == ["16.0"], done.stderr


def train(dev, x, other, store, tensor, **options):
    """Check several steps of a compiled model, with writes and another array between them."""

    def step(table, k, w):
        table[k + 20]  # unused, but its errors count
        table.take(k, out=(out := w.new_empty(len(k), 8)))
        rows, found = store.get(k)
        both = torch.from_dlpack(table[k]) + torch.from_dlpack(rows) * 2
        extra = torch.from_dlpack(table[k, :3]).sum() + torch.from_dlpack(found).sum()
        return (both @ w).relu().sum() + extra, out + 1

    compiled = whole(step, "inductor", **options)
    for n, table in enumerate([x, x, x, other, x, other]):
        k, results = tensor([n, 9, 20 + n, 3][: 3 + n // 4]), []
        table.add_at(k, np.ones((len(k), 8), "float32"))
        for function in (compiled, step):
            w = tensor(np.ones((8, 2), "float32")).requires_grad_()
            loss, out = function(table, k, w)
            loss.backward()
            results.append(plain([loss, w.grad, out]))
        assert results[0] == results[1]
    with pytest.raises(IndexError, match="50"):
        compiled(x, k * 0 + 30, w), dev.synchronize()


@pytest.mark.slow
def test_inductor(dev, x, new_array, store, tensor):
    from torch._inductor import config, ir, utils

    kept_out_of_cuda_graphs = []

    def look(nodes):
        calls = [e.node for e in nodes if isinstance(e.node, ir.FallbackKernel | ir.MultiOutput)]
        kept_out_of_cuda_graphs.extend(map(utils.is_cudagraph_unsafe_op, calls))
        return nodes

    options = {"_pre_fusion_custom_pass": look, "force_disable_caches": True}
    with config.patch(options if HAS_OPERATORS else {}):
        train(dev, x, new_array(DATA + 7), store, tensor)
    assert set(kept_out_of_cuda_graphs) == ({True} if HAS_OPERATORS else set())


def test_inductor_with_cuda_graphs(dev, x, new_array, store, tensor):
    if dev.name == "cpu":
        pytest.skip("it needs a GPU")
    train(dev, x, new_array(DATA + 7), store, tensor, mode="reduce-overhead")
