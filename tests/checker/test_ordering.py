"""Ways to order accesses that the corpus and the random programs do not have."""

import pytest
from checking import Case, assert_clean

from warpstore.checker.verdicts import loops


@pytest.fixture(params=["interpreted", "compiled"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(loops, "INTERPRETED_STEPS", 0 if request.param == "compiled" else 2**62)


def test_grid_barriers_in_a_loop(dev, either_way):
    body = """
    auto grid = cooperative_groups::this_grid();
    int n = grid.size(), me = grid.thread_rank(), value = 0;
    for (int round = 0; round < 3; ++round) {
      atomicAdd(data, 1);
      grid.sync();
      data[8 + me] = value + data[0];  // RACE
      if (fixed) grid.sync();
      value = data[8 + (me + 64) % n];  // RACE
      grid.sync();
    }"""
    case = Case(dev, body, headers=["cooperative_groups.h"])
    case.races_until_fixed(4, 64, "unsynchronized", cooperative=True)


def test_tiles_wider_than_a_warp(dev):
    # Tiles share one barrier word, which can order any pair of warps, but never all of the pairs.
    body = """
    __shared__ int cells[128];
    auto tile = cg::tiled_partition<64>(cg::this_thread_block());
    cells[T] = T;  // RACE
    tile.sync();
    int value = cells[T ^ (fixed ? 32 : 64)] + cells[T ^ (fixed ? 0 : 96)];  // RACE
    data[T] = cg::reduce(tile, value, cg::plus<int>());"""
    headers = ["cooperative_groups.h", "cooperative_groups/reduce.h"]
    case = Case(dev, body, before="namespace cg = cooperative_groups;", headers=headers)
    case.races_until_fixed(1, 128, "unsynchronized")


def test_an_mbarrier(dev):
    body = """
    __shared__ long long barrier;
    __shared__ int cells[64];
    unsigned at = __cvta_generic_to_shared(&barrier), done;
    if (T == 0) asm volatile("mbarrier.init.shared.b64 [%0], 64;" :: "r"(at) : "memory");
    __syncthreads();
    long long token;
    cells[T] = T;  // RACE
    asm volatile("mbarrier.arrive.shared.b64 %0, [%1];" : "=l"(token) : "r"(at) : "memory");
    if (fixed) do {
      asm volatile("{ .reg .pred p; mbarrier.test_wait.shared.b64 p, [%1], %2;"
                   "selp.u32 %0, 1, 0, p; }" : "=r"(done) : "r"(at), "l"(token) : "memory");
    } while (!done);
    data[T] = cells[T ^ 32];  // RACE
    """
    Case(dev, body).races_until_fixed(1, 64, "unsynchronized")


def test_an_asynchronous_copy_lasts_until_its_wait(dev):
    body = """
    __shared__ int cells[2][64];
    for (int stage = 0; stage < 2; ++stage) {
      unsigned at = __cvta_generic_to_shared(&cells[stage][T]);
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(at), "l"(data));  // RACE
      asm volatile("cp.async.commit_group;" ::: "memory");
    }
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    __syncthreads();
    data[1 + T] = cells[!fixed][T ^ 32];  // RACE
    asm volatile("cp.async.wait_all;" ::: "memory");"""
    Case(dev, body).races_until_fixed(1, 64, "missing-async-wait")


def test_memory_that_is_freed_and_allocated_again(dev):
    body = """
    int* own = static_cast<int*>(malloc(64));
    own[fixed] = T; KEEP;
    data[B * 32 + T] = own[fixed];
    free(own);"""
    assert_clean(Case(dev, body).run(8, 32))


def test_the_last_ticket_may_reset_the_counter_with_no_fence(dev):
    body = """
    int ticket = atomicAdd(data, 1);  // RACE
    if (ticket == gridDim.x * blockDim.x - 2 + fixed) *data = 0;  // RACE
    """
    Case(dev, body).races_until_fixed(32, 1, "unsynchronized")


def test_votes_and_shuffles_order_nothing(dev):
    body = """
    __shared__ int cells[32];
    cells[T] = T; KEEP;  // RACE
    int lane = __shfl_xor_sync(~0u, T, 1) + !__ballot_sync(~0u, 1);
    if (fixed) __syncwarp();
    data[T] = cells[lane];  // RACE
    """
    case = Case(dev, body)
    case.races_until_fixed(1, 32, "missing-warp-sync")
    assert_clean(case.run(1, 32, warps=False))


def test_a_poll_after_the_last_fence_is_not_released(dev):
    body = """
    if (B == 0) {
    #pragma unroll 1
      for (int turn = 0; turn < 2 + data[9]; ++turn) {
        data[8] += *(volatile int*)data;  // RACE
        if (fixed || !turn) __threadfence();
      }
      atomicExch(data + 1, 1);
    } else {
      while (!acquire(data + 1)) {}
      *data = 5;  // RACE
    }"""
    Case(dev, body).races_until_fixed(2, 1, "missing-release")


def test_a_thread_that_exits_is_at_no_barrier(dev):
    body = """
    __shared__ int cells[64];
    if (T >= 48) {
      cells[T] = T;  // RACE
      if (!fixed) return;
    }
    __syncthreads();
    if (T < 16) data[T] = cells[48 + T];  // RACE
    """
    case = Case(dev, body)
    found = {each.kind: each for each in case.run(1, 64).findings}
    assert {each.line for each in found.pop("unsynchronized").accesses} == case.marked
    assert [each.op for each in found.pop("divergent-barrier").accesses] == ["barrier", "exit"]
    assert not found
    assert_clean(case.run(1, 64, 1))


def test_a_barrier_that_some_threads_go_round(dev):
    body = """
    __shared__ int cells[64];
    if (T >= 56) { data[64 + T] = 1; return; }
    if (T < 16 || fixed) {
      cells[T] = 1;
      __syncthreads();  // RACE
    }
    atomicAdd(data + 200, 1);
    data[T] = T < 16 ? cells[15 - T] : 0;"""
    Case(dev, body).races_until_fixed(1, 64, "divergent-barrier")


def test_many_atomics_of_too_narrow_a_scope(dev):
    body = """
    __threadfence();
    if (fixed) data[1 + B * 64 + T] = atomicAdd(data, 1);
    else data[1 + B * 64 + T] = atomicAdd_block(data, 1);  // RACE
    """
    Case(dev, body).races_until_fixed(16, 64, "narrow-scope")


def test_only_a_lane_that_stays_vouches_for_one_that_it_met(dev):
    body = """
    __shared__ int cells[64];
    if (T == 40) cells[fixed] = 1;  // RACE
    __syncwarp();
    if (T >= 32 + fixed) return;
    __syncthreads();
    if (T < 32) data[T] = cells[fixed];  // RACE
    """
    case = Case(dev, body)
    races = [each for each in case.run(1, 64).findings if each.kind == "unsynchronized"]
    assert [{access.line for access in each.accesses} for each in races] == [case.marked]
    assert_clean(case.run(1, 64, 1))


def test_readers_stand_for_no_later_one_after_a_thread_has_exited(dev):
    body = """
    __shared__ int cell;
    if (T == 0) cell = 0;
    __syncthreads();
    if (T >= 96) { data[T] = 0; return; }
    int sum = cell;
    __syncthreads();
    if (T == 70) sum += cell;  // RACE
    if (fixed) __syncthreads();
    if (T == 5) cell = 1;  // RACE
    data[T] = sum;"""
    Case(dev, body).races_until_fixed(1, 128, "unsynchronized")


@pytest.mark.parametrize("readers", [3, 300])
def test_one_reader_is_not_hidden_by_those_that_are_ordered(dev, readers, either_way):
    body = """
    if (B + 1 == gridDim.x) {
      while (acquire(data + 1) < gridDim.x - 2 + fixed) {}
      *data = 1;  // RACE
    } else {
      data[8 + B] = *data;  // RACE
      if (B != 1 || fixed) release(data + 1, 1);
    }"""
    Case(dev, body).races_until_fixed(readers + 1, 1, "unsynchronized")


def test_volatile_data_earns_a_warning_though_fences_follow(dev):
    body = """
    __shared__ int cells[64];
    volatile int* sums = cells;
    for (int round = 0; round < 2; ++round) {
      cells[T] = 1;
      __syncthreads();
      if (T < 32) for (int step = 32; step; step /= 2) {
        int sum = sums[T] + sums[T + step];  // RACE
        if (fixed) __syncwarp();
        sums[T] = sum;  // RACE
        if (fixed) __syncwarp();
      }
      __threadfence();
      if (T == 0) atomicAdd(data, 1);
      __syncthreads();
    }"""
    Case(dev, body).races_until_fixed(1, 64, "missing-warp-sync", "warning")


def test_a_volatile_flag_earns_none_if_it_is_fenced(dev):
    body = """
    volatile int* flag = data;
    if (B == 0) {
      if (fixed) __threadfence();
      *flag = 1;  // RACE
    } else {
      while (!*flag) {}  // RACE
      if (fixed) __threadfence();
    }"""
    Case(dev, body).races_until_fixed(2, 1, "unsynchronized", "warning")
