"""What is particular to Triton on the cpu device: its driver, its autotuner and its errors."""

import contextvars
import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
from checking import assert_clean
from foreign import assert_races_at, marked, with_this_package

import warpstore as ws

pytest.importorskip("triton")
import torch
import triton
import triton.language as tl
from torch._subclasses import FakeTensorMode
from triton.backends.nvidia.driver import CudaLauncher
from triton.runtime import OutOfResources, driver
from triton.testing import do_bench as imported_do_bench
from triton.tools.tensor_descriptor import TensorDescriptor

from warpstore.checker.adapters import gpu
from warpstore.checker.options import Options
from warpstore.checker.supervision import Supervisor


@pytest.fixture(autouse=True)
def on_cpu(cpu, monkeypatch):
    monkeypatch.setenv("WARPSTORE_DEVICE", "cpu")


@triton.jit
def add(x, y, step, BLOCK: tl.constexpr):
    at = tl.program_id(0) * step + tl.arange(0, BLOCK)
    addend = tl.load(x + at)  # READS
    tl.store(y + at, tl.load(y + at) + addend)  # RACE


def line_of(kernel, mark):
    """The place of the line that ends in a mark, as an error gives it."""
    index = next(i for i, line in enumerate(kernel.raw_src) if line.rstrip().endswith(mark))
    return f"{__file__}:{kernel.starting_line_number + index}"


def error_of(launch, **options):
    with pytest.raises(ws.KernelError) as raised, ws.check(**options):
        launch()
    return str(raised.value)


def test_the_driver_describes_an_h100_whose_tensors_are_on_the_cpu():
    with ws.check(raises=False):
        active = driver.active
        assert active.get_active_torch_device() == torch.device("cpu")
        assert (active.get_current_target().backend, active.get_current_target().arch) == (
            "cuda",
            90,
        )
        properties = active.utils.get_device_properties(active.get_current_device())
        assert (properties["max_shared_mem"], properties["warpSize"]) == (232_448, 32)
        assert ".target sm_90a" in add.warmup(*[torch.float32] * 2, 128, 128, grid=(1,)).asm["ptx"]


def test_nothing_of_the_driver_outlives_the_check():
    before = dict(vars(driver))
    with ws.check():
        compiled = add[(1,)](x := torch.ones(128), torch.ones(128), 128, 128)
    assert vars(driver) == before
    assert (compiled.module, compiled._run) == (None, None)
    assert all(
        compiled not in add.device_caches[n][0].values() for n in add.device_caches if n >= 0
    )
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="0 active drivers"):
            add[(1,)](x, x, 128, 128)


def test_a_launch_keeps_no_tensor_alive_or_reachable():
    x, y = torch.ones(128), torch.ones(100)
    regions = len(ws.device()._runtime.backend.space.regions())
    with pytest.raises(ws.KernelError) as raised, ws.check(kernels="none"):
        add[(1,)](x, y, 128, 128)
    assert len(ws.device()._runtime.backend.space.regions()) <= regions
    alive = weakref.ref(x)
    del x, raised
    gc.collect()
    assert alive() is None


def overrun_of(launch):
    """The one finding of a checked launch, and the error of an unchecked one."""
    with ws.check(raises=False) as report:
        launch()
    (found,) = report.findings
    assert (found.kind, report.complete) == ("out-of-bounds", True)
    return found, error_of(launch, kernels="none")


@pytest.mark.parametrize(("beside", "severity"), [(128, "warning"), (4, "error")])
def test_an_access_past_a_view_names_its_line_and_its_argument(beside, severity):
    memory = torch.zeros(1024)
    x, y = memory[:4], memory[beside : beside + 128]
    with ws.check(raises=False) as report:
        add[(1,)](x, y, 128, 128)
    (found,) = (each for each in report.findings if each.kind == "out-of-bounds")
    assert (found.buffer, found.severity, found.count) == ("x", severity, 124)
    assert f"{found.accesses[0].file}:{found.accesses[0].line}".endswith(line_of(add, "READS"))


def test_an_unchecked_access_past_a_view_is_an_error():
    memory = torch.zeros(1024)
    # The first faulty access is likely to be nearer to the other argument.
    x, y = memory[:4], memory[128:256]
    message = error_of(lambda: add[(1,)](x, y, 128, 128), kernels="none")
    assert "out-of-bounds global load" in message
    assert "in x, which has 16 bytes" in message
    assert line_of(add, "READS") + "\n" in message


def test_the_line_is_right_for_a_vector_access():
    found, message = overrun_of(lambda: add[(1,)](torch.zeros(512), torch.zeros(1024), 1024, 1024))
    assert "load of 16 bytes" in message
    assert line_of(add, "READS") + "\n" in message
    assert (found.severity, found.accesses[0].source[-5:]) == ("error", "READS")


def test_a_strided_view_extends_from_its_first_element_to_its_last():
    x, memory = torch.ones(256), torch.zeros(4, 128)
    with ws.check(strict=True):
        add[(1,)](x, memory[1:3, ::127], 256, 256)
    assert memory.sum(1).tolist() == [0, 128, 128, 0]
    with ws.check(raises=False) as report:
        add[(1,)](x, memory[1:3, :64], 256, 256)
    assert {(each.buffer, each.offset >= 768) for each in report.findings} == {("y", True)}


def test_an_empty_tensor_has_no_element_to_access():
    found, message = overrun_of(lambda: add[(1,)](torch.zeros(0), torch.zeros(128), 128, 128))
    assert "in x, which has 0 bytes" in message
    assert (found.buffer, found.count) == ("x", 128)


@pytest.mark.parametrize("nbytes", [0, 256])
def test_a_tensor_ends_with_a_storage_that_has_shrunk(nbytes):
    x = torch.zeros(128)
    x.untyped_storage().resize_(nbytes)  # as FSDP frees a parameter
    found, message = overrun_of(lambda: add[(1,)](x, torch.zeros(128), 128, 128))
    assert f"in x, which has {nbytes} bytes" in message
    assert (found.buffer, found.count) == ("x", 128 - nbytes // 4)


@triton.jit
def load_tile(tiles, out):
    at = tl.arange(0, 16)
    tl.store(out + at[:, None] * 16 + at[None, :], tiles.load([16, 0]))  # READS


def test_a_descriptor_that_is_larger_than_its_tensor_is_an_error():
    tiles = TensorDescriptor(torch.zeros(32, 16)[:16], [32, 16], [16, 1], [16, 16])
    message = error_of(lambda: load_tile[(1,)](tiles, torch.zeros(16, 16)))
    assert "in tiles, which has 1024 bytes" in message
    assert line_of(load_tile, "READS") in message


@triton.jit
def describe_and_load(x, out):
    load_tile(tl.make_tensor_descriptor(x, [32, 16], [16, 1], [16, 16]), out)


def launch_with_scratch(scratch):
    x, out = torch.randn(32, 16), torch.zeros(16, 16)

    def launch():
        triton.set_allocator(lambda *_: scratch)
        describe_and_load[(1,)](x, out)

    with ws.check(raises=False):
        contextvars.copy_context().run(launch)
    assert torch.equal(out, x[16:])


@pytest.mark.parametrize("remainder", [0, 64])
def test_scratch_memory_is_aligned_as_a_gpus_allocation_is(remainder):
    memory = np.zeros(512, np.int8)
    scratch = torch.from_numpy(memory[(remainder - memory.ctypes.data) % 128 :][:128])
    launch_with_scratch(scratch)
    assert scratch.any()


def test_scratch_memory_that_would_fault_on_a_gpu_is_an_error():
    with pytest.raises(ws.KernelError, match="misaligned"):
        launch_with_scratch(torch.zeros(256, dtype=torch.int8)[16:])
    with pytest.raises(ws.KernelError, match="Triton's allocator, which has 64 bytes"):
        launch_with_scratch(torch.zeros(64, dtype=torch.int8))


@pytest.mark.slow
@pytest.mark.skipif(triton.__version__.startswith("3.6"), reason="it has neither of these")
def test_a_sanitizer_gets_scratch_memory_or_is_refused_by_name():
    tiles, out = TensorDescriptor.from_tensor(torch.ones(32, 16), [16, 16]), torch.zeros(16, 16)
    with ws.check(raises=False), triton.knobs.compilation.scope():
        triton.knobs.compilation.instrumentation_mode = "consan"
        assert load_tile[(1,)](tiles, out).metadata.profile_scratch_size
        triton.knobs.compilation.instrumentation_mode = "gsan"
        with pytest.raises(ws.DeviceError, match="GSan needs a GPU"):
            add[(1,)](out, out, 128, 128)
    assert out.all()


@triton.jit
def fill_through(table, DEPTH: tl.constexpr):
    for _ in tl.static_range(DEPTH):
        table = tl.load(table.to(tl.pointer_type(tl.int64)))
    tl.store(table.to(tl.pointer_type(tl.float32)) + tl.arange(0, 128), 1)


@triton.jit
def fill_at(address: tl.int64):  # or else a low address would be passed in 32 bits
    fill_through(address, 0)


def test_addresses_are_followed_from_integers_and_through_tables_of_tables():
    x, y = torch.zeros(128), torch.zeros(128)
    inner = torch.tensor([y.data_ptr()])
    with ws.check():
        fill_at[(1,)](x.data_ptr())
        fill_through[(1,)](torch.tensor([inner.data_ptr()]), 2)
    assert (x.sum().item(), y.sum().item()) == (128, 128)


def test_a_tensor_that_a_table_leads_to_has_bounds_too():
    short = torch.zeros(127)
    message = error_of(lambda: fill_through[(1,)](torch.tensor([short.data_ptr()]), 1))
    assert "offset 508 in *table[0], which has 508 bytes" in message


def test_live_tensors_with_no_memory_are_passed_over():
    x = torch.zeros(128)
    with FakeTensorMode():
        others = [torch.zeros(128)]
    others += [torch.nn.UninitializedParameter(), x.to_sparse(), x.to("meta")]
    with ws.check():
        fill_through[(1,)](torch.tensor([x.data_ptr()]), 1)
    assert x.sum() == 128
    assert "near no allocation" in error_of(lambda: fill_through[(1,)](torch.tensor([0]), 1))


@triton.jit(debug=True)
def inspect_values(x):
    value = tl.load(x + tl.arange(0, 32))
    tl.device_assert(value >= 0, "a value is negative")  # ASSERTS
    tl.device_print("value", value)


def test_a_kernel_prints_and_asserts(capsys):
    with ws.check():
        inspect_values[(1,)](torch.arange(32, dtype=torch.int32) + 100, num_warps=1)
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == [f"pid (0, 0, 0) idx ({i:2}) value: {100 + i}" for i in range(32)]
    x = torch.arange(32, dtype=torch.int32) - 1
    message = error_of(lambda: inspect_values[(1,)](x, num_warps=1))
    assert f"`a value is negative` failed at {line_of(inspect_values, 'ASSERTS')}" in message


@triton.jit
def take(lock):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass


@pytest.mark.parametrize("warps", [1, 4])
def test_a_lock_that_is_never_released_is_a_deadlock(warps):
    lock = torch.zeros(1, dtype=torch.int32)
    assert "deadlock" in error_of(lambda: take[(2,)](lock, num_warps=warps), timeout=60)


@triton.jit
def count(counter):
    while tl.atomic_add(counter, 1) >= 0:
        pass


@pytest.mark.parametrize("blocks", [1, 2], ids=["block", "cluster"])
def test_the_timeout_stops_a_kernel(blocks):
    counter = torch.zeros(1, dtype=torch.int64)
    assert "timed out" in error_of(lambda: count[(1,)](counter, num_ctas=blocks), timeout=0.1)


@triton.jit
def queue_up(counter, order):
    tl.store(order + tl.atomic_add(counter, 1), tl.program_id(0))


@pytest.mark.parametrize("kernels", ["*", "none"], ids=["checked", "unchecked"])
def test_the_seed_picks_the_schedule(kernels):
    orders = []

    def program():
        counter, order = torch.zeros(1, dtype=torch.int32), torch.zeros(32, dtype=torch.int32)
        queue_up[(32,)](counter, order)
        orders.append(order.tolist())
        return 0

    Supervisor(Options(kernels=(kernels,)), print, print).run(lambda: program, [1, 2, 1])
    assert orders[0] == orders[2] != orders[1]


def test_bad_launches_are_refused():
    x = torch.zeros(128)
    with ws.check(raises=False):
        with pytest.raises(ValueError, match=r"y is on meta, .* pass a CPU tensor"):
            add[(1,)](x, x.to("meta"), 128, 128)
        with pytest.raises(ValueError, match="a grid must be between"):
            add[1, 70_000](x, x, 128, 128)
        with pytest.raises(TypeError, match="add takes 4 arguments, not 1"):
            add[(0,)](x, x, 128, 128)[1, 1, 1](x)
        with pytest.raises(ValueError, match="a cooperative launch has at most 32 blocks"):
            add[(33,)](x, x, 0, 128, launch_cooperative_grid=True)
    assert not x.any()


def test_tuning_runs_each_candidate_once_with_its_hooks_and_the_first_wins(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    hooked = []
    configs = [triton.Config({"BLOCK": 128}, num_warps=warps) for warps in (8, 2, 4)]
    options = {
        "prune_configs_by": {"early_config_prune": lambda configs, *_, **__: configs[1:]},
        "do_bench": lambda *_, **__: pytest.fail("the user's timing loop ran"),
    }
    cached = triton.autotune(configs, ["step"], reset_to_zero=["y"], cache_results=True, **options)
    tuned, x, y = cached(add), torch.ones(128), torch.ones(128)
    with ws.check() as report:
        tuned[(1,)](x, y, 128)
        assert (report.launches, tuned.best_config.num_warps, y.mean().item()) == (3, 2, 1)
        for config in configs:
            config.pre_hook = lambda arguments: hooked.append(arguments["num_warps"])
        tuned[(1,)](x, y, 128)
        tuned[(1,)](x, y, 256)
    assert_clean(report)
    assert hooked == [2, 2, 4, 2]
    assert (tuned.cache, tuned.cache_results, list(tmp_path.rglob("*.autotune.json"))) == (
        {},
        True,
        [],
    )


def test_a_race_in_a_candidate_that_loses_is_found():
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 256)], [])(add)
    with ws.check(raises=False) as report:
        tuned[(2,)](torch.ones(512), torch.ones(512), 128)
    assert tuned.best_config.kwargs == {"BLOCK": 128}
    assert_races_at(report, marked(add.fn))


@triton.jit
def sum_of_products(x, out, steps, DEPTH: tl.constexpr):
    rows, inner, total = tl.arange(0, 64), tl.arange(0, DEPTH), tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        tile = tl.load(x + step * 64 * DEPTH + rows[:, None] * DEPTH + inner[None, :])
        total = tl.dot(tile, tile.T, total)
    tl.store(out + rows[:, None] * 64 + rows[None, :], total)


def test_a_candidate_with_too_much_shared_memory_is_left_out():
    x, out = torch.ones(2, 64, 128).half(), torch.zeros(64, 64)
    configs = [triton.Config({"DEPTH": 128}, num_stages=stages) for stages in (16, 1)]
    tuned = triton.autotune(configs, [])(sum_of_products)
    with ws.check() as report:
        with pytest.raises(OutOfResources, match=r"shared memory.*232448"):
            sum_of_products[(1,)](x, out, 2, 128, num_stages=16)
        tuned[(1,)](x, out, 2)
    assert (report.launches, tuned.best_config.num_stages, out.mean().item()) == (2, 1, 256)


def test_a_benchmark_times_one_call():
    x, y = torch.ones(128), torch.zeros(128)

    def launch():
        add[(1,)](x, y, 128, 128)

    with ws.check() as report:
        assert triton.testing.do_bench(launch) > 0
        assert len(triton.testing.do_bench_cudagraph(launch, quantiles=[0.5, 0.2, 0.8])) == 3
        assert report.launches == 2
        assert imported_do_bench(launch, warmup=0, rep=0) > 0
    assert triton.testing.do_bench is imported_do_bench


def test_launch_hooks_are_called():
    names, hooks = [], triton.knobs.runtime.launch_enter_hook
    hooks.add(hook := lambda metadata: names.append(metadata.get()["name"]))
    try:
        with ws.check():
            add[(1,)](torch.ones(128), torch.ones(128), 128, 128)
    finally:
        hooks.remove(hook)
    assert names == ["add"]


def test_a_call_of_this_tritons_gpu_launcher_is_understood(cpu, monkeypatch):
    """The GPU's path, with the cpu device standing in, for the versions that meet no GPU."""
    monkeypatch.setattr(gpu, "device_for", lambda ordinal, stream: cpu)
    monkeypatch.setattr(gpu, "device_pointer", lambda device, address: address)
    x, y = (torch.from_dlpack(cpu.zeros(512, "float32")) for _ in range(2))
    with ws.check(raises=False) as report:
        compiled = add.warmup(x, y, 128, 256, grid=(1,), maxnreg=40)
        stand_in = driver.active
        monkeypatch.setattr(driver, "_active", stand_in)
        monkeypatch.setattr(compiled, "_run", object.__new__(CudaLauncher))
        monkeypatch.setenv("WARPSTORE_DEVICE", "cuda")
        monkeypatch.setattr(compiled, "_init_handles", lambda: None)
        compiled[2, 1, 1](x, y, 128, 256)
    assert_races_at(report, marked(add.fn))


SUITE = """
import pytest, torch, triton, triton.language as tl

DEVICE = triton.runtime.driver.active.get_active_torch_device()

@triton.jit
def fill(x, step):
    tl.store(x + tl.program_id(0) * step + tl.arange(0, 128), tl.program_id(0))

@pytest.mark.parametrize("step", [128, 64])
def test_fill(step):
    fill[(2,)](x := torch.zeros(256, device=DEVICE), step)
    assert x[128] == 1
"""


@pytest.mark.slow
def test_the_pytest_option_runs_and_checks_a_suite(tmp_path):
    (tmp_path / "test_user.py").write_text(SUITE)
    plugin = ["-p", "pytest_warpstore", "--warpstore-check"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *plugin],
        cwd=tmp_path,
        env=with_this_package(),
        capture_output=True,
        text=True,
    )
    assert "FAILED test_user.py::test_fill[64]" in done.stdout, done.stdout + done.stderr
    assert "1 failed, 1 passed" in done.stdout
    assert "test_user.py:8" in done.stdout
