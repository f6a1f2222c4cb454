"""A seed repeats its run, and another seed gives another."""

import numpy as np
import pytest

import warpstore as ws

pytestmark = pytest.mark.usefixtures("cpu")


def run(body, seed, grid=4, block=64):
    device = ws.device("cpu", seed=seed)
    source = f"""
    extern "C" __global__ void k(unsigned* counter, unsigned* out) {{
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      {body}
    }}"""
    out = device.zeros(grid * block, "uint32")
    device.compile(source, "k").launch(grid, block, device.zeros(1, "uint32"), out)
    return tuple(out.numpy().tolist())


@pytest.mark.parametrize(
    "body", ["out[i] = atomicAdd(counter, 1);", "out[i] = __activemask();", "out[i] = clock();"]
)
def test_the_seed_alone_decides(body):
    first = [run(body, seed) for seed in range(4)]
    assert len(set(first)) == 4
    assert [run(body, seed) for seed in range(4)] == first


def test_a_run_that_returns_to_python_many_times_repeats():
    body = "for (int n = 0; n < 20000; n++) out[i] = out[i] * 31 + atomicAdd(counter, 1);"
    assert run(body, 5) == run(body, 5)


def test_lanes_are_grouped_in_many_ways_and_agree_on_their_group():
    masks = np.array(run("out[i] = __activemask();", 1, grid=32)).reshape(-1, 32)
    for warp in masks:
        for mask in warp:
            members = [lane for lane in range(32) if mask >> lane & 1]
            np.testing.assert_array_equal(np.flatnonzero(warp == mask), members)
    assert (masks == 2**32 - 1).any()
    assert len(np.unique(masks)) > 10


def test_an_update_without_a_lock_gets_lost():
    body = "volatile unsigned* c = counter; *c = *c + 1; __syncthreads(); out[i] = *c;"
    assert max(run(body, 0, grid=1)) < 64


def test_lanes_are_not_in_lockstep():
    body = "out[i] = 1; out[i] += ((volatile unsigned*)out)[i ^ 1];"
    assert 1 in run(body, 0)


def test_a_loop_of_plain_loads_lets_others_run():
    body = """
      if (i == 255) *counter = 7;
      do asm volatile("ld.global.u32 %0, [%1];" : "=r"(out[i]) : "l"(counter));
      while (!out[i]);"""
    assert set(run(body, 0)) == {7}
