"""Copies and `wgmma` complete late: right on every seed with their waits, wrong on some without."""

import numpy as np
import pytest
from cpu.hopper import GIVEN, kernel, run

import warpstore as ws
from warpstore.backends.cpu.runtime.async_queue import MAX_OPERATIONS, STAGING_BUFFERS
from warpstore.backends.tensor_map import TensorMap
from warpstore.runtime.buffer import address

SEEDS = range(12)
ONES = 'tile[T] = 0x01010101; int d[4] = {}; DO("fence.proxy.async;"); __syncthreads();'
# Each kernel needs what is in WAIT. Then come the first values of its result.
CASES = {
    "cp.async": (
        'copy_word(tile + T, in + T); WAIT(DO("cp.async.wait_all;")); out[T] = tile[T];',
        GIVEN[:128],
    ),
    "the newest group of cp.async": (
        """copy_word(tile + T, in + T); DO("cp.async.commit_group;");
        copy_word(tile + 128 + T, in + 128 + T); DO("cp.async.commit_group;");
        DO("cp.async.wait_group 1;"); WAIT(DO("cp.async.wait_group 0;"));
        out[T] = tile[T]; out[128 + T] = tile[128 + T];""",
        GIVEN[:256],
    ),
    "an uncommitted cp.async": (
        """copy_word(tile + T, in + T); WAIT(DO("cp.async.commit_group;"));
        DO("cp.async.wait_group 0;"); out[T] = tile[T];""",
        GIVEN[:128],
    ),
    "another thread's cp.async": (
        """copy_word(tile + T, in + T); WAIT(DO("cp.async.wait_all;")); __syncthreads();
        DO("cp.async.wait_all;"); out[127 - T] = tile[127 - T];""",
        GIVEN[:128],
    ),
    "cp.async behind an mbarrier": (
        """if (!T) init(&full, 128); __syncthreads(); copy_word(tile + T, in + T);
        WAIT(PTX("cp.async.mbarrier.arrive.shared.b64 [%0];" :: "r"(at(&full))));
        expect(&full, 0); wait(&full, 0); out[127 - T] = tile[127 - T];""",
        GIVEN[:128],
    ),
    "a bulk load": (
        """if (!T) { init(&full, 1); expect(&full, 512); load_bulk(at(tile), in, 512, at(&full)); }
        __syncthreads(); WAIT(wait(&full, 0)); out[T] = tile[T]; wait(&full, 0);""",
        GIVEN[:128],
    ),
    "a bulk load over data that is in use": (
        """tile[T] = in[T]; if (!T) init(&full, 1); __syncthreads();
        out[T] = tile[T]; WAIT(DO("fence.proxy.async;"); __syncthreads());
        if (!T) { expect(&full, 512); load_bulk(at(tile), in + 512, 512, at(&full)); }
        wait(&full, 0);""",
        GIVEN[:128],
    ),
    "the source of a bulk store": (
        """tile[T] = in[T]; __syncthreads();
        if (!T) { store_bulk(out, tile, 512); WAIT(DO("cp.async.bulk.wait_group.read 0;")); }
        __syncthreads(); tile[T] = 0; DO("cp.async.bulk.wait_group 0;");""",
        GIVEN[:128],
    ),
    "the target of a bulk store": (
        """tile[T] = in[T]; __syncthreads();
        if (!T) {
          store_bulk(out + 128, tile, 512); DO("cp.async.bulk.wait_group.read 0;");
          WAIT(DO("cp.async.bulk.wait_group 0;"));
        }
        __syncthreads(); out[T] = ((volatile int*)out)[128 + T];""",
        GIVEN[:128],
    ),
    "the accumulators of wgmma": (
        f"{ONES} multiply(d, tile); WAIT(wait_for_products<0>(d)); out[T] = d[0];",
        [32] * 128,
    ),
    "the newest group of wgmma": (
        f"""{ONES} multiply(d, tile); multiply(d, tile); wait_for_products<1>(d);
        WAIT(wait_for_products<0>(d)); out[T] = d[0] + n;""",
        [64] * 128,
    ),
    "the operands of wgmma": (
        f"""{ONES} multiply(d, tile); WAIT(wait_for_products<0>(d)); __syncthreads();
        tile[T] = 0; wait_for_products<0>(d); out[T] = d[0];""",
        [32] * 128,
    ),
    "the operands of another warp's wgmma": (
        f"""{ONES} if (T >= 96) __nanosleep(500000);
        multiply(d, tile); WAIT(wait_for_products<0>(d));
        if (!T) for (int i = 0; i < 128; i++) tile[i] = 0;
        wait_for_products<0>(d); out[T] = d[0];""",
        [32] * 128,
    ),
}


def is_right(dev, case, *, waits, options=()):
    body, expected = CASES[case]
    options = [f"-DWAIT(...)={'__VA_ARGS__' * waits}", *options]
    return np.array_equal(run(dev, body, options=options)[: len(expected)], expected)


def devices(dev):
    return [ws.device("cpu", seed=seed) for seed in SEEDS] if dev.name == "cpu" else [dev]


@pytest.mark.parametrize("case", CASES)
def test_a_kernel_with_its_waits_is_right(hopper, case):
    assert all(is_right(each, case, waits=True) for each in devices(hopper))


@pytest.mark.parametrize("case", CASES)
def test_a_kernel_without_a_wait_is_wrong_on_some_seed(cpu, case):
    assert not all(is_right(each, case, waits=False) for each in devices(cpu))


# `in` is a tensor map of `out`. Each kernel copies its second 128 words over its first.
TENSOR_COPIES = {
    "load": """if (!T) {
        init(&full, 1); expect(&full, 512);
        PTX("cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes"
            " [%0], [%1, {128}], [%2];" :: "r"(at(tile)), "l"(in), "r"(at(&full)));
      }
      __syncthreads(); if (n) wait(&full, 0); out[T] = tile[T]; wait(&full, 0);""",
    "store": """tile[T] = out[128 + T]; DO("fence.proxy.async;"); __syncthreads();
      if (!T) PTX("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%0, {0}], [%1];"
                  "cp.async.bulk.commit_group;" :: "l"(in), "r"(at(tile)));
      if (n) DO("cp.async.bulk.wait_group.read 0;");
      __syncthreads(); tile[T] = 0; DO("cp.async.bulk.wait_group 0;");""",
}


@pytest.mark.parametrize("case", TENSOR_COPIES)
@pytest.mark.parametrize("waits", [True, False])
def test_a_tensor_copy_is_right_on_every_seed_only_with_its_wait(cpu, case, waits):
    def copies(dev):
        out = dev.asarray(GIVEN)
        tensor = TensorMap(3, address(out), [1024], strides=[], box=[128], element_strides=[1])
        encoded = np.frombuffer(dev._runtime.backend.encode_tensor_map(tensor), np.int32)
        kernel(dev, TENSOR_COPIES[case]).launch(1, 128, dev.asarray(encoded), out, int(waits))
        return np.array_equal(out.numpy()[:128], GIVEN[128:256])

    assert all(map(copies, devices(cpu))) == waits


@pytest.mark.parametrize("case", ["the newest group of wgmma", "the source of a bulk store"])
def test_a_debug_build_is_right(hopper, case):
    assert all(is_right(each, case, waits=True, options=["-G"]) for each in devices(hopper)[:3])


def test_a_product_starts_when_its_whole_warpgroup_has_issued_it(hopper):
    body = """tile[T] = 0; __syncthreads(); if (T / 32 == 1) __nanosleep(500000);
      tile[T] = 0x01010101; int d[4] = {}; DO("fence.proxy.async;");
      multiply(d, tile); wait_for_products<0>(d); out[T] = d[0];"""
    assert all((run(each, body)[:128] == 32).all() for each in devices(hopper))


def test_a_seed_decides_when_copies_complete(cpu):
    def seen(seed):
        return run(
            ws.device("cpu", seed=seed), CASES["cp.async"][0], options=["-DWAIT(x)="]
        ).tolist()

    assert seen(1) == seen(1) != seen(2)


@pytest.mark.parametrize("reads_first", [False, True])
def test_a_store_completes_after_its_block_has_exited(hopper, reads_first):
    body = """tile[T] = in[128 * blockIdx.x + T]; DO("fence.proxy.async;"); __syncthreads();
      if (!T) store_bulk(out + 128 * blockIdx.x, tile, 512);
      if (n) DO("cp.async.bulk.wait_group.read 0;");"""
    results = (run(each, body, grid=8, n=int(reads_first)) for each in devices(hopper))
    assert all(np.array_equal(each, GIVEN) for each in results)


@pytest.mark.parametrize("newest", [0, 1])
def test_one_thread_releases_a_stage_for_its_warpgroup(hopper, newest):
    """This is CUTLASS's pipeline in a cluster. There are enough blocks to reuse their places."""
    body = f"""__shared__ long filled[2], empty[2]; int d[4] = {{}};
      if (T < 2) init(filled + T, 1), init(empty + T, 1);
      if (T < 128) for (int i = 0; i < 8; i++) in[128 * i + T] = 0x01010101 * i;
      DO("fence.proxy.async;"); __syncthreads();
      for (int i = 0; i < 8; i++) {{
        int stage = i % 2, parity = i / 2 % 2;
        if (T == 128) {{
          wait(empty + stage, !parity); expect(filled + stage, 512);
          load_bulk(at(tile + 128 * stage), in + 128 * i, 512, at(filled + stage));
        }} else if (T < 128) {{
          wait(filled + stage, parity); multiply(d, tile + 128 * stage);
          wait_for_products<{newest}>(d);
          if (!T && i >= {newest}) expect(empty + (i - {newest}) % 2, 0);
        }}
      }}
      if (T < 128) wait_for_products<0>(d), atomicAdd(out + T, d[0]);"""
    expected = 40 * 32 * sum(i * i for i in range(8))
    assert all((run(each, body, 40, 160)[:128] == expected).all() for each in devices(hopper))


def test_copies_that_take_long_are_no_deadlock(cpu):
    body = """extern __shared__ __align__(128) int big[];
      for (int i = 0; i < n; i++)
        PTX("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.noftz.f16 [%0], [%1], 131072;"
            :: "l"(out), "r"(at(big)));"""
    out = cpu.zeros(1 << 15, "int32")
    kernel(cpu, body).launch(1, 32, out, out, 100, shared=1 << 17)
    assert (out.numpy().view(np.float16) < -1000).all()  # each term is 0xCDCD, or -23.2


def test_more_copies_than_the_device_keeps_in_flight(hopper):
    body = """for (int i = 0; i < n; i++) copy_word(tile + T, in + T);
      DO("cp.async.wait_all;"); out[T] = tile[T];"""
    assert np.array_equal(run(hopper, body, n=MAX_OPERATIONS // 32)[:128], GIVEN[:128])


def test_more_stores_than_the_device_can_stage(hopper):
    body = """for (int i = 0; i < n; i++) {
        for (int j = 0; j < 4; j++) tile[j] = in[4 * i + j];
        store_bulk(out + 4 * i, tile, 16); DO("cp.async.bulk.wait_group.read 0;");
      }"""
    count = 8 * STAGING_BUFFERS
    assert np.array_equal(run(hopper, body, block=1, n=count)[: 4 * count], GIVEN[: 4 * count])


def test_hints_and_fences_change_no_result(hopper):
    body = """DO("griddepcontrol.wait; fence.proxy.async.global; fence.proxy.alias;");
      PTX("cp.async.bulk.prefetch.L2.global [%0], 64;" :: "l"(in));
      if (T < 128) DO("setmaxnreg.dec.sync.aligned.u32 24;");
      else DO("setmaxnreg.inc.sync.aligned.u32 40;");
      out[T] = in[T]; DO("griddepcontrol.launch_dependents;");"""
    out = run(hopper, body, block=256, options=["--maxrregcount=32"])
    assert np.array_equal(out[:256], GIVEN[:256])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("load_bulk(at(tile), in, 24 + n, at(&full));", "must be a multiple of 16 bytes"),
        ("load_bulk(at(tile + 1), in, 16, at(&full));", "misaligned shared store of 16 bytes"),
        ("load_bulk(at(tile), in, 1040, at(&full));", "offset 0 in .*tile, which has 1024 bytes"),
        ("store_bulk(out + 1020, tile, 32);", "out-of-bounds global store of 32 bytes"),
        (
            'PTX("cp.async.cg.shared.global [%0], [%1], 16, 8;" :: "r"(at(tile)), "l"(in + 1));',
            "misaligned global load of 16 bytes",
        ),
        ("init(&full, 1); expect(&full, 32); wait(&full, 0);", "deadlock"),
        ("int d[4] = {}; multiply(d, tile + 224);", "out-of-bounds shared load"),
        ("int d[4] = {}; multiply(d, tile + T % 2 * 32);", "differ in an address"),
        ("int d[4] = {}; if (T < 16) multiply(d, tile);", "all 32 lanes|deadlock"),
        ("int d[4] = {}; if (T < 32) { multiply(d, tile); wait_for_products<0>(d); }", "deadlock"),
    ],
)
def test_a_misuse_is_an_error_with_its_line(cpu, body, cause):
    with pytest.raises(ws.KernelError, match=rf"(?s)({cause}).*k\.cu:4"):
        run(cpu, body, block=128 if "multiply" in body else 1)


def test_wgmma_needs_its_target(cpu):
    source = '__global__ void k() { asm volatile("wgmma.fence.sync.aligned;"); }'
    with pytest.raises(ws.CompileError, match="sm_90a"):
        cpu.compile(source, "k").launch(1, 128)
