"""Grids, barriers and locks: what holds on every device."""

import numpy as np
import pytest

IDENTITY = """
extern "C" __global__ void identity(unsigned* out) {
  unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  unsigned lane, below;
  asm("mov.u32 %0, %%laneid; mov.u32 %1, %%lanemask_lt;" : "=r"(lane), "=r"(below));
  unsigned i = block * blockDim.x * blockDim.y * blockDim.z + thread;
  out[i] += i + (lane != thread % 32) + (below != (1u << lane) - 1);
}
"""


@pytest.mark.parametrize(
    ("grid", "block"), [((1, 1, 1), (1, 1, 1)), ((5, 4, 3), (7, 3, 2)), ((40, 1, 1), (16, 8, 8))]
)
def test_every_thread_runs_once_and_knows_its_place(dev, grid, block):
    count = int(np.prod(grid) * np.prod(block))
    out = dev.zeros(count, "uint32")
    dev.compile(IDENTITY, "identity").launch(grid, block, out)
    np.testing.assert_array_equal(out.numpy(), np.arange(count))


def test_reduction_in_dynamic_shared_memory(dev):
    source = """
    extern "C" __global__ void total(const int* x, int* out) {
      extern __shared__ int partial[];
      partial[threadIdx.x] = x[blockIdx.x * blockDim.x + threadIdx.x];
      for (int step = blockDim.x / 2; step; step /= 2) {
        __syncthreads();
        if (threadIdx.x < step) partial[threadIdx.x] += partial[threadIdx.x + step];
      }
      if (threadIdx.x == 0) out[blockIdx.x] = partial[0];
    }"""
    x = np.random.default_rng(0).integers(-1000, 1000, (100, 256), dtype="int32")
    out = dev.zeros(100, "int32")
    dev.compile(source, "total").launch(100, 256, dev.asarray(x), out, shared=1024)
    np.testing.assert_array_equal(out.numpy(), x.sum(axis=1))


def test_barrier_reductions_leave_out_warps_that_exited(dev):
    source = """
    extern "C" __global__ void tally(int* out) {
      int t = threadIdx.x;
      if (t >= 64) return;
      int count = __syncthreads_count(t % 3 == 0), all = __syncthreads_and(t != 63);
      int any = __syncthreads_or(t == 40), none = __syncthreads_or(0);
      out[t] = count * 1000 + !!all * 100 + !!any * 10 + !!none;
    }"""
    out = dev.zeros(64, "int32")
    dev.compile(source, "tally").launch(3, 128, out)
    assert set(out.numpy()) == {22010}


def test_named_barriers_pass_data_from_producer_to_consumer(dev):
    source = """
    extern "C" __global__ void relay(int* out) {
      __shared__ int slot[32];
      int lane = threadIdx.x % 32, warp = threadIdx.x / 32, sum = 0;
      for (int round = 0; round < 20 && warp < 2; round++) {
        if (warp == 0) {
          slot[lane] = round * lane;
          asm volatile("bar.arrive 1, 64; bar.sync 2, 64;" ::: "memory");
        } else {
          asm volatile("bar.sync 1, 64;" ::: "memory");
          sum += slot[31 - lane];
          asm volatile("bar.arrive 2, 64;" ::: "memory");
        }
      }
      if (warp == 1) out[lane] = sum;
    }"""
    out = dev.zeros(32, "int32")
    dev.compile(source, "relay").launch(1, 96, out)
    np.testing.assert_array_equal(out.numpy(), 190 * np.arange(32)[::-1])


def test_spin_lock_among_all_lanes(dev):
    source = """
    extern "C" __global__ void count(int* lock, volatile int* counter) {
      while (atomicCAS(lock, 0, 1)) {}
      __threadfence();
      *counter = *counter + 1;
      __threadfence();
      atomicExch(lock, 0);
    }"""
    counter = dev.zeros(1, "int32")
    dev.compile(source, "count").launch(8, 96, dev.zeros(1, "int32"), counter)
    assert counter.numpy()[0] == 8 * 96


def test_chain_of_sleeping_blocks_longer_than_what_is_resident(dev):
    source = """
    extern "C" __global__ void chain(unsigned* state, unsigned* order) {
      if (threadIdx.x) return;
      unsigned ticket = atomicAdd(state, 1), turn;
      while (true) {
        asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(turn) : "l"(state + 1) : "memory");
        if (turn == ticket) break;
        __nanosleep(100);
      }
      order[ticket + 1] = order[ticket] + 1;
      asm volatile("st.release.gpu.u32 [%0], %1;" ::"l"(state + 1), "r"(turn + 1) : "memory");
    }"""
    order = dev.zeros(301, "uint32")
    dev.compile(source, "chain").launch(300, 32, dev.zeros(2, "uint32"), order)
    np.testing.assert_array_equal(order.numpy(), np.arange(301))


def test_grid_sync(dev):
    source = """
    #include <cooperative_groups.h>
    extern "C" __global__ void rotate(int* x) {
      auto grid = cooperative_groups::this_grid();
      for (int round = 0; round < 5; round++) {
        int next = x[(grid.thread_rank() + 100) % grid.size()];
        grid.sync();
        x[grid.thread_rank()] = next;
        grid.sync();
      }
    }"""
    x = dev.asarray(np.arange(768, dtype="int32"))
    dev.compile(source, "rotate").launch(6, 128, x, cooperative=True)
    np.testing.assert_array_equal(x.numpy(), np.roll(np.arange(768), -500))


def test_cub_block_reduce_and_scan(dev):
    source = """
    #include <cub/block/block_reduce.cuh>
    #include <cub/block/block_scan.cuh>
    extern "C" __global__ void scan(const int* x, int* sums, int* prefixes) {
      using Reduce = cub::BlockReduce<int, 160>;
      using Scan = cub::BlockScan<int, 160>;
      __shared__ Reduce::TempStorage for_reduce;
      __shared__ Scan::TempStorage for_scan;
      int first = (blockIdx.x * 160 + threadIdx.x) * 2, items[2] = {x[first], x[first + 1]};
      int sum = Reduce(for_reduce).Sum(items);
      if (threadIdx.x == 0) sums[blockIdx.x] = sum;
      Scan(for_scan).InclusiveSum(items, items);
      prefixes[first] = items[0];
      prefixes[first + 1] = items[1];
    }"""
    x = np.random.default_rng(1).integers(-99, 99, (7, 320), dtype="int32")
    sums, prefixes = dev.zeros(7, "int32"), dev.zeros(x.shape, "int32")
    dev.compile(source, "scan").launch(7, 160, dev.asarray(x), sums, prefixes)
    np.testing.assert_array_equal(sums.numpy(), x.sum(axis=1))
    np.testing.assert_array_equal(prefixes.numpy(), x.cumsum(axis=1))


def test_clocks_advance(dev):
    source = """
    extern "C" __global__ void wait(long long* out) {
      long long cycles = clock64(), start, now;
      asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
      do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
      while (now - start < 100000);
      out[0] = now - start;
      out[1] = clock64() - cycles;
    }"""
    out = dev.zeros(2, "int64")
    dev.compile(source, "wait").launch(1, 1, out)
    nanoseconds, cycles = out.numpy()
    assert nanoseconds >= 100000
    assert cycles > 0


def test_barrier_in_shared_memory_with_a_warp_that_drops_out(dev):
    source = """
    #include <cuda/barrier>
    #pragma nv_diag_suppress static_var_with_dynamic_init
    extern "C" __global__ void rotate(int* x) {
      __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
      __shared__ int tile[64];
      int t = threadIdx.x;
      if (t == 0) init(&barrier, 96);
      __syncthreads();
      if (t >= 64) return barrier.arrive_and_drop();
      for (int round = 0; round < 3; round++) {
        cuda::memcpy_async(tile + t, x + t, cuda::aligned_size_t<4>(4), barrier);
        barrier.arrive_and_wait();
        x[t] = tile[(t + 7) % 64];
        barrier.wait(barrier.arrive());
      }
    }"""
    x = dev.asarray(np.arange(64, dtype="int32"))
    dev.compile(source, "rotate").launch(1, 96, x)
    np.testing.assert_array_equal(x.numpy(), np.roll(np.arange(64), -21))


def test_a_warp_that_arrives_and_exits_counts_once(dev):
    source = """
    extern "C" __global__ void meet(int* out) {
      __shared__ int slots[3];
      int warp = threadIdx.x / 32;
      if (warp == 2) __nanosleep(1000);
      if (threadIdx.x % 32 == 0) slots[warp] = 1 << warp;
      if (warp == 0) asm volatile("bar.arrive 1, 96; exit;" ::: "memory");
      asm volatile("bar.sync 1, 96;" ::: "memory");
      if (threadIdx.x == 32) out[blockIdx.x] = slots[0] + slots[1] + slots[2];
    }"""
    out = dev.zeros(20, "int32")
    dev.compile(source, "meet").launch(20, 96, out)
    assert set(out.numpy()) == {7}


def test_tiles_of_cooperative_groups(dev):
    source = """
    #include <cooperative_groups.h>
    #include <cooperative_groups/reduce.h>
    namespace cg = cooperative_groups;
    extern "C" __global__ void tiles(int* out) {
      auto block = cg::this_thread_block();
      int t = threadIdx.x;
      out[t] = cg::reduce(cg::tiled_partition<8>(block), t, cg::plus<int>());
      out[256 + t] = cg::reduce(cg::tiled_partition<128>(block), t, cg::plus<int>());
    }"""
    out = dev.zeros((2, 256), "int32")
    dev.compile(source, "tiles").launch(1, 256, out)
    expected = [np.arange(256).reshape(-1, size).sum(axis=1).repeat(size) for size in (8, 128)]
    np.testing.assert_array_equal(out.numpy(), expected)
