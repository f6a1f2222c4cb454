"""Triton's kernels under a check, on each device."""

import subprocess
import sys

import pytest
from checking import assert_clean
from foreign import assert_races_at, assert_unchecked, marked, with_this_package

import warpstore as ws

pytest.importorskip("triton")
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia import hopper as hopper_descriptors
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

pytestmark = pytest.mark.usefixtures("triton_device")


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


def unchecked():
    """Triton needs an open check to run on the cpu device, and this one selects no kernel."""
    return ws.check(kernels="none", raises=False)


@triton.jit
def bump(x, step, BLOCK: tl.constexpr):
    at = tl.program_id(0) * step + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at) + 1)  # RACE


@triton.jit
def normalize(x, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(x + at)
    tl.store(x + at, row / tl.sum(row))


@pytest.mark.parametrize("block", [1, 8, 64, 1024])
def test_threads_that_hold_the_same_element_do_not_race(block):
    x = zeros(4, block)
    with ws.check(strict=True) as report:
        bump[(4,)](x, block, block)
        normalize[(4,)](x, block)
    assert_clean(report)
    assert (x == 1 / block).all()


@triton.jit
def center(x, sums):
    tile = x + tl.arange(0, 4)[:, None] * 4 + tl.arange(0, 4)[None, :]
    rows = tl.load(tile)
    tl.store(tile, rows - tl.sum(rows, 1)[:, None] / 4)
    tl.store(sums + tl.arange(0, 4), tl.load(sums + tl.arange(0, 4)) + tl.sum(rows, 1))


def test_nor_do_lanes_that_exchange_what_they_have_loaded():
    x, sums = zeros(4, 4) + 1, zeros(4)
    with ws.check() as report:
        center[(1,)](x, sums)
    assert_clean(report)
    assert (x.any().item(), sums.tolist()) == (False, [4] * 4)


@triton.jit
def take_ticket(counter, out, WAITS: tl.constexpr):
    ticket = tl.load(counter)  # RACE
    if WAITS:
        tl.debug_barrier()
    tl.store(counter, ticket + 1)  # RACE
    tl.store(out + tl.arange(0, 128), ticket)


def test_they_race_if_they_use_what_they_read():
    counter, out = zeros(1), zeros(128)
    with ws.check() as report:
        take_ticket[(1,)](counter, out, True)
    assert_clean(report)
    with ws.check(raises=False) as report:
        take_ticket[(1,)](counter, out, False)
    assert_races_at(report, marked(take_ticket.fn))
    assert report.findings[0].buffer == "counter"


def test_a_kernel_that_was_compiled_before_the_check():
    with unchecked():
        launch = bump[(2,)](x := zeros(512), 256, 256)[2, 1, 1]
    with ws.check(raises=False) as report:
        launch(x, 128, 256)
        bump[(0,)](x, 256, 256)
    assert_races_at(report, marked(bump.fn))
    assert report.launches == 1


def test_each_candidate_of_an_autotuner_is_checked_once():
    configs = [triton.Config({}, num_warps=warps) for warps in (1, 2, 4)]
    sized = triton.heuristics({"BLOCK": lambda arguments: arguments["step"]})(bump)
    tuned = triton.autotune(configs, key=[], restore_value=["x"])(sized)
    with ws.check() as report:
        tuned[(2,)](x := zeros(512), 256)
    assert_clean(report)
    assert report.launches == len(configs) + 1
    assert (x == 1).all()


@triton.jit
def gather(out, pair, none, flag, large, single, half: tl.float16, double: tl.float64, one):
    tl.store(out, tl.load(pair[0]) + pair[1])
    tl.store(out + 1, flag)
    tl.store(out + 2, large)
    tl.store(out + 3, single)
    tl.store(out + 4, half)
    tl.store(out + 5, double)
    tl.store(out + 6, one)


def test_every_kind_of_argument_arrives():
    out, x = zeros(7, dtype=torch.float64), torch.arange(8.0)
    with ws.check() as report:
        gather[(1,)](out, (x[5:], -7), None, True, 2**40, 1.5, 0.25, 0.1, 1, maxnreg=32)
    assert_clean(report)
    assert out.tolist() == [-2, 1, 2**40, 1.5, 0.25, 0.1, 1]


@triton.jit
def multiply(a, b, c, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, columns, total = tl.arange(0, M), tl.arange(0, N), tl.zeros((M, N), tl.float32)
    for step in range(k // K):
        inner = step * K + tl.arange(0, K)
        left = tl.load(a + rows[:, None] * k + inner[None, :])
        total = tl.dot(left, tl.load(b + inner[:, None] * N + columns[None, :]), total)
    tl.store(c + rows[:, None] * N + columns[None, :], total.to(tl.float16))


@pytest.mark.parametrize(("m", "n", "warps", "stages"), [(16, 16, 1, 2), (128, 256, 8, 4)])
def test_a_checked_product_is_the_same_to_the_bit(m, n, warps, stages):
    a, b = torch.randn(m, 512).half(), torch.randn(512, n).half()
    plain, checked = zeros(2, m, n, dtype=torch.float16)
    with unchecked():
        multiply[(1,)](a, b, plain, 512, m, n, 64, num_warps=warps, num_stages=stages)
    with ws.check() as report:
        multiply[(1,)](a, b, checked, 512, m, n, 64, num_warps=warps, num_stages=stages)
    assert_clean(report)
    assert plain.any()
    assert torch.equal(plain, checked)


def test_a_launch_that_a_gpu_refuses_is_a_gap(gpu):
    launcher = (compiled := bump[(1,)](zeros(256), 256, 256)).run
    with ws.check(raises=False) as report, pytest.raises(ValueError, match="cpu tensor"):
        bump[(1,)](zeros(256).cpu(), 256, 256)
    assert_unchecked(report, "a launch of bump could not be checked")
    assert compiled.run is launcher


def test_a_kernel_that_is_not_selected_still_runs():
    x, y = zeros(256), zeros(64) + 1
    with ws.check(kernels="normalize") as report:
        bump[(1,)](x, 256, 256)
        normalize[(1,)](y, 64)
    assert_clean(report)
    assert (report.launches, x.sum().item(), y.sum().item()) == (1, 256, 1)


def test_a_kernel_that_is_warmed_up_tells_its_resources_and_runs():
    x = zeros(512)
    with ws.check() as report:
        compiled = bump.warmup(torch.float32, 256, 256, grid=(1,))
        compiled._init_handles()
        assert (report.launches, compiled.n_spills, compiled.n_max_threads % 32) == (0, 0, 0)
        assert 0 < compiled.n_regs < 64
        compiled[2, 1, 1](x, 256, 256)
    assert_clean(report)
    assert (x == 1).all()


@pytest.mark.usefixtures("hopper")
def test_clusters_whose_tiles_overlap_race():
    x = zeros(3, 1024) + 1
    with ws.check() as report:
        bump[(3,)](x, 1024, 1024, num_ctas=2)
    assert_clean(report)
    assert (x == 2).all()
    with ws.check(raises=False) as report:
        bump[(3,)](x, 512, 1024, num_ctas=2)
    assert_races_at(report, marked(bump.fn))


@triton.jit
def read_back(x, out, SHIFT: tl.constexpr):
    at = tl.arange(0, 1024)
    tl.store(x + at, at)  # RACE
    tl.store(out + at, tl.load(x + at + SHIFT))  # RACE


@pytest.mark.usefixtures("hopper")
def test_a_block_that_reads_its_peers_half_of_a_program_races():
    x, out = zeros(1536), zeros(1024)
    with ws.check() as report:
        read_back[(1,)](x, out, 0, num_ctas=2)
    assert_clean(report)
    assert out.tolist() == list(range(1024))
    with ws.check(raises=False) as report:
        read_back[(1,)](x, out, 512, num_ctas=2)
    assert_races_at(report, marked(read_back.fn))
    assert {each.block[0] for each in report.findings[0].accesses} == {0, 1}


@triton.jit
def copy_tiles(source, target, rows, columns, TILE: tl.constexpr):
    tiles = tl.make_tensor_descriptor(target, [rows, columns], [columns, 1], [TILE, TILE])
    corner = [tl.program_id(0) * TILE, tl.program_id(1) * TILE]
    tiles.store(corner, source.load(corner) + 1)


@pytest.mark.usefixtures("hopper")
def test_descriptors_of_the_host_and_of_the_kernel_are_checked():
    source, target = torch.randn(20, 24), zeros(28, 32)
    with ws.check() as report:
        copy_tiles[2, 2](TensorDescriptor.from_tensor(source, [16, 16]), target, 28, 32, 16)
    assert_clean(report)
    assert torch.equal(target, torch.nn.functional.pad(source, (0, 8, 0, 8)) + 1)


@triton.jit
def fill_tile(tiles, step):
    tiles.store([tl.program_id(0) * step, 0], tl.full([16, 16], 1, tl.float32))  # RACE


@triton.jit
def describe_and_fill(x, step):
    fill_tile(tl.make_tensor_descriptor(x, [32, 16], [16, 1], [16, 16]), step)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("described_by", ["host", "kernel"])
def test_descriptor_stores_that_overlap_race(described_by):
    x = zeros(32, 16)
    kernel, target = describe_and_fill, x
    if described_by == "host":
        kernel, target = fill_tile, TensorDescriptor.from_tensor(x, [16, 16])
    with ws.check() as report:
        kernel[(2,)](target, 16)
    assert_clean(report)
    assert (x == 1).all()
    with ws.check(raises=False) as report:
        kernel[(2,)](target, 8)
    assert_races_at(report, marked(fill_tile.fn))
    assert report.findings[0].buffer == ("tiles" if described_by == "host" else "x")


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("kernels", ["*", "none"], ids=["checked", "unchecked"])
def test_scratch_memory_is_allocated_once_for_all_the_programs(kernels):
    sizes = []

    def allocate(size, alignment, stream):
        sizes.append(size)
        return torch.empty(size, dtype=torch.int8)

    triton.set_allocator(allocate)
    with ws.check(kernels=kernels, raises=False):
        compiled = describe_and_fill[(2,)](zeros(32, 16), 16)
    assert sizes == [2 * compiled.metadata.global_scratch_size]


@triton.jit
def chained(x):
    tl.extra.cuda.gdc_wait()
    tl.store(x + tl.arange(0, 128), 2 * tl.load(x + tl.arange(0, 128)))
    tl.extra.cuda.gdc_launch_dependents()


@pytest.mark.usefixtures("hopper")
def test_dependent_launches_run_in_order():
    x = zeros(128) + 1
    with ws.check() as report:
        for _ in range(3):
            chained[(1,)](x, launch_pdl=True)
    assert_clean(report)
    assert (x == 8).all()


@triton.jit
def rotate(x, out, arrived):
    this, programs, at = tl.program_id(0), tl.num_programs(0), tl.arange(0, 128)
    tl.store(x + this * 128 + at, this)
    tl.debug_barrier()
    tl.atomic_add(arrived, 1)
    while tl.atomic_add(arrived, 0) < programs:
        pass
    tl.store(out + this * 128 + at, tl.load(x + (this + 1) % programs * 128 + at))


def test_the_programs_of_a_cooperative_grid_wait_for_each_other():
    out = zeros(4, 128)
    with ws.check() as report:
        rotate[(4,)](zeros(4, 128), out, zeros(1, dtype=torch.int32), launch_cooperative_grid=True)
    assert_clean(report)
    assert out.mean(1).tolist() == [1, 2, 3, 0]


@gluon.jit
def transpose(x, out):
    by_rows: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
    rows = gl.arange(0, 32, gl.SliceLayout(1, by_rows))
    at = rows[:, None] * 32 + gl.arange(0, 32, gl.SliceLayout(0, by_rows))[None, :]
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    tile = gl.allocate_shared_memory(gl.float32, [32, 32], layout, gl.load(x + at))
    gl.store(out + at, tile.permute((1, 0)).load(by_rows))  # RACE


def test_a_gluon_kernel_is_checked():
    x, out = torch.randn(32, 32), zeros(32, 32)
    with ws.check() as report:
        transpose[(1,)](x, out)
    assert_clean(report)
    assert torch.equal(out, x.T)
    with ws.check(raises=False) as report:
        transpose[(2,)](x, out)
    assert_races_at(report, marked(transpose.fn))


@gluon.jit
def load_pixels(image, out):
    tile = gl.allocate_shared_memory(gl.float32, [16, 32], image.layout)
    arrived = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(arrived, count=1)
    mbarrier.expect(arrived, 16 * 32 * 4)
    tma.async_load_im2col(image, [0, -1, 0, 0], [0, 0], arrived, tile)
    mbarrier.wait(arrived, 0)
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
    rows = gl.arange(0, 16, gl.SliceLayout(1, layout))
    at = rows[:, None] * 32 + gl.arange(0, 32, gl.SliceLayout(0, layout))[None, :]
    gl.store(out + at, tile.load(layout))


@pytest.mark.skipif(not hasattr(tma, "async_load_im2col"), reason="this Triton has no im2col")
@pytest.mark.usefixtures("hopper")
def test_an_im2col_descriptor_pads_an_image():
    image, out = torch.randn(1, 3, 4, 32), zeros(4, 4, 32)
    layout = gl.NVMMASharedLayout.get_default_for([16, 32], gl.float32)
    box = {"pixel_box_lower_corner": [-1, 0], "pixel_box_upper_corner": [0, 0]}
    described = hopper_descriptors.TensorDescriptorIm2Col.from_tensor(
        image, [16, 32], layout, **box
    )
    with ws.check() as report:
        load_pixels[(1,)](described, out)
    assert_clean(report)
    assert torch.equal(out, torch.cat([zeros(1, 4, 32), image[0]]))


@triton.jit
def convert(x, out):
    at = tl.arange(0, 128)
    tl.store(out + at, (2 * tl.load(x + at).to(tl.float32)).to(out.dtype.element_ty))


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_narrow_floats_round_as_in_pytorch(dtype):
    x, narrow, out = torch.randn(128), zeros(128).to(dtype), zeros(128)
    with ws.check() as report:
        convert[(1,)](x, narrow)
        convert[(1,)](narrow, out)
    assert_clean(report)
    assert torch.equal(out, 2 * (2 * x).to(dtype).float())


def test_a_reinterpreted_tensor_has_its_name_in_a_report():
    x = zeros(512, dtype=torch.int32)
    with ws.check(raises=False) as report:
        bump[(2,)](triton.reinterpret(x, tl.float32), 128, 256)
    assert_races_at(report, marked(bump.fn))
    assert report.findings[0].buffer == "x"
    assert (x.view(torch.float32)[:128] == 1).all()


@triton.jit
def special(x, out):
    at = tl.arange(0, 128)
    value = tl.load(x + at)
    tl.store(out + at, libdevice.asin(value) + libdevice.erf(value) + libdevice.tan(1e6 * value))


def test_libdevice_matches_pytorch():
    x, out = torch.linspace(-1, 1, 128), zeros(128)
    with ws.check() as report:
        special[(1,)](x, out)
    assert_clean(report)
    torch.testing.assert_close(out, x.asin() + x.erf() + (1e6 * x).tan())


@triton.jit
def bump_each(table):
    x = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(x + tl.arange(0, 128), tl.load(x + tl.arange(0, 128)) + 1)  # RACE


def test_a_table_of_pointers_leads_to_other_tensors():
    first, second = zeros(128), zeros(2, 128)
    table = torch.tensor([each.data_ptr() for each in (first, second[1], first)])
    with ws.check() as report:
        bump_each[(2,)](table)
    assert_clean(report)
    assert (first.mean().item(), second.mean(1).tolist()) == (1, [0, 1])
    with ws.check(raises=False) as report:
        bump_each[(3,)](table)
    assert_races_at(report, marked(bump_each.fn))


class Shifted(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        bump[(2,)](gradient := gradient.clone(), 128, 256)
        return gradient


def test_a_race_in_a_backward_pass_is_found():
    with ws.check(raises=False) as report:
        Shifted.apply(zeros(512).requires_grad_()).backward(zeros(512))
    assert_races_at(report, marked(bump.fn))


def test_a_launch_in_the_interpreter_is_a_gap(tmp_path):
    (tmp_path / "user.py").write_text("import triton\n@triton.jit\ndef k(): pass\nk[(1,)]()")
    command = [sys.executable, "-m", "warpstore", "check", tmp_path / "user.py"]
    environment = with_this_package() | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "a launch of k could not be checked: it ran in Triton's interpreter" in done.stderr
