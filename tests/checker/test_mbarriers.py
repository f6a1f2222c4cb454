"""What an mbarrier's phases order, and its misuses."""

import pytest
from scenarios import Scenario, Scenarios

import warpstore as ws

NO_WAIT = "missing-async-wait"
TOO_MANY = "a phase gets too many arrivals"
PHASES = Scenarios(
    {
        "one lane arrives for its warp": Scenario(
            "unsynchronized",
            """if (!T) INIT(bars, 1);
            __syncthreads();
            if (T < 32) tile[T] = 1; // RACE
            if (fixed) __syncwarp();
            if (!T) ARRIVE(bars);
            AWAIT(bars, 0);
            if (T >= 32) USE(tile[T - 32]); // RACE""",
        ),
        "one lane releases what its warp read": Scenario(
            "unsynchronized",
            """if (!T) INIT(bars, 1);
            __syncthreads();
            if (T < 32) USE(tile[0]); // RACE
            if (fixed) __syncwarp();
            if (!T) ARRIVE(bars);
            AWAIT(bars, 0);
            if (T == 32) tile[0] = 1; // RACE""",
        ),
        "a write follows the arrival": Scenario(
            "unsynchronized",
            """if (!T) INIT(bars, 64);
            __syncthreads(); if (!fixed) ARRIVE(bars);
            tile[T] = 1; // RACE
            if (fixed) ARRIVE(bars);
            AWAIT(bars, 0);
            USE(tile[T ^ 32]); // RACE""",
        ),
        "the second round waits with the first one's parity": Scenario(
            "unsynchronized",
            """if (!T) INIT(bars, 32);
            __syncthreads(); if (T < 32) ARRIVE(bars);
            AWAIT(bars, 0); __syncthreads();
            if (T < 32) tile[T] = 1; // RACE
            if (T >= 32) AWAIT(bars, fixed);
            if (T >= 32) USE(tile[T - 32]); // RACE
            if (!fixed) __syncthreads();
            if (T < 32) ARRIVE(bars);""",
        ),
        TOO_MANY: Scenario(
            "unsynchronized",
            """if (!T) INIT(bars, 2 + fixed);
            __syncthreads();
            if (T % 32 == 0) ARRIVE(bars); // RACE
            AWAIT(bars, 0);""",
            "a count of all its arrivals",
            block=96,
        ),
        "a thread's second arrival is one too many": Scenario(
            "unsynchronized",
            """if (!T) INIT(bars, 2 + fixed);
            __syncthreads(); if (T % 32) return;
            _Pragma("unroll 1") for (int i = 0; i <= T / 32; i++) ARRIVE(bars); // RACE""",
            "a count of all its arrivals",
        ),
        "it is initialised again while in use": Scenario(
            "missing-warp-sync",
            """if (!T) INIT(bars, 2);
            __syncthreads();
            if (!T) ARRIVE(bars); // RACE
            USE(__shfl_sync(~0u, T, 0)); if (fixed) __syncwarp();
            if (T == 1) { INVALIDATE(bars); INIT(bars, 1); } // RACE""",
            "initialisation",
            block=32,
        ),
        "its initialisation is not visible": Scenario(
            "missing-warp-sync",
            """if (!T) INIT(bars, 1); // RACE
            USE(__shfl_sync(~0u, T, 0)); if (fixed) __syncwarp();
            if (T == 1) ARRIVE(bars); // RACE""",
            "initialisation",
            block=32,
        ),
        "a second initialisation is not visible": Scenario(
            "missing-warp-sync",
            """if (!T) INIT(bars, 32);
            __syncthreads(); ARRIVE(bars); AWAIT(bars, 0); __syncthreads();
            if (!T) INVALIDATE(bars);
            if (!T) INIT(bars, 1); // RACE
            USE(__shfl_sync(~0u, T, 0)); if (fixed) __syncwarp();
            if (T == 1) ARRIVE(bars); // RACE""",
            "initialisation",
            block=32,
        ),
        "a second initialisation restarts the parity": Scenario(
            "unsynchronized",
            """_Pragma("unroll 1") for (int round = 0; round < 3; round++) {
              if (!T) INIT(bars, 32);
              __syncthreads();
              if (T < 32) tile[T] = round; // RACE
              bool skips = round == 2 && !fixed;
              if (T < 32 && !skips) ARRIVE(bars);
              AWAIT(bars, skips);
              if (T >= 32) USE(tile[T - 32]); // RACE
              __syncthreads(); if (!T) INVALIDATE(bars);
            }""",
        ),
        "a warp drops out": Scenario(
            "",
            """if (!T) INIT(bars, 96);
            __syncthreads(); tile[T] = 1;
            if (T >= 64) { ARRIVE(bars, "_drop"); return; }
            _Pragma("unroll 1") for (int phase = 0; phase < 4; phase++) {
              ARRIVE(bars); AWAIT(bars, phase % 2);
              if (phase % 2) tile[T] = 2; else USE(tile[T + 32]);
            }""",
            block=96,
        ),
        "an arrival does not wait for its copies": Scenario(
            NO_WAIT,
            """if (!T) INIT(bars, 64);
            __syncthreads();
            COPY(tile + T, data + T); // RACE
            if (fixed) PTX("cp.async.mbarrier.arrive.shared.b64 [%0];" :: AT(bars));
            ARRIVE(bars); AWAIT(bars, 0);
            USE(tile[T ^ 32]); // RACE
            WAIT_ALL;""",
        ),
        "a copy follows the arrival of the others": Scenario(
            NO_WAIT,
            """if (!T) INIT(bars, 64);
            __syncthreads(); COPY(tile + T, data + T);
            if (!fixed) PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: AT(bars));
            COPY(tile + 64 + T, data + T); // RACE
            if (fixed) PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: AT(bars));
            AWAIT(bars, 0); __syncthreads();
            USE(tile[T ^ 32] + tile[64 + T]); // RACE
            WAIT_ALL;""",
        ),
        "a flag is set before the copies' phase": Scenario(
            NO_WAIT,
            """if (!T) INIT(bars, 32);
            __syncthreads();
            if (B) {
              while (acquire(data + 64) < 32) {}
              data[T] = 1; // RACE
              return;
            }
            COPY(tile + T, data + T); // RACE
            PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: AT(bars));
            if (fixed) AWAIT(bars, 0);
            release(data + 64, 1); AWAIT(bars, 0);""",
            grid=2,
            block=32,
        ),
    }
)
LIBRARY = Scenarios(
    {
        "cuda::barrier": Scenario(
            "unsynchronized",
            """if (!T) init(&barrier, 64);
            __syncthreads();
            _Pragma("unroll 1") for (int round = 0; round < 3; round++) {
              tile[T] = round; // RACE
              barrier.arrive_and_wait();
              USE(tile[T ^ 32]); // RACE
              if (fixed) barrier.arrive_and_wait();
            }""",
        ),
        "cuda::memcpy_async with a barrier": Scenario(
            NO_WAIT,
            """if (!T) init(&barrier, 64);
            __syncthreads();
            cuda::memcpy_async(tile + T, data + T, word, barrier); // RACE
            auto token = barrier.arrive(); if (fixed) barrier.wait(std::move(token));
            USE(tile[T]); // RACE
            if (!fixed) barrier.wait(std::move(token));""",
        ),
        "a thread's cuda::pipeline": Scenario(
            NO_WAIT,
            """auto pipeline = cuda::make_pipeline();
            _Pragma("unroll 1") for (int stage = 0; stage < 2; stage++) {
              pipeline.producer_acquire();
              cuda::memcpy_async(tile + 64 * stage + T, data + T, word, pipeline); // RACE
              pipeline.producer_commit();
            }
            cuda::pipeline_consumer_wait_prior<1>(pipeline);
            USE(tile[64 * !fixed + T]); // RACE
            WAIT_ALL;""",
        ),
        "a block's cuda::pipeline": Scenario(
            "unsynchronized",
            """__shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
            auto pipeline = cuda::make_pipeline(cooperative_groups::this_thread_block(), &state);
            _Pragma("unroll 1") for (int round = 0; round < 6; round++) {
              int* stage = tile + round % 2 * 64;
              pipeline.producer_acquire();
              cuda::memcpy_async(stage + T, data + T, word, pipeline); // RACE
              pipeline.producer_commit(); pipeline.consumer_wait();
              if (fixed) USE(stage[T ^ 32]);
              pipeline.consumer_release();
              if (!fixed && round == 3) USE(tile[T ^ 32]); // RACE
            }""",
        ),
    },
    setup="""__shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    cuda::aligned_size_t<4> word(4); __syncthreads();""",
    headers=["cooperative_groups.h", "cuda/barrier", "cuda/pipeline"],
)


@PHASES.parametrize
def test_a_phase_orders_what_precedes_its_arrivals(hopper, name, on_host):
    PHASES.check(hopper, name, on_host)


@pytest.mark.parametrize("name", [TOO_MANY, "a thread's second arrival is one too many"])
def test_too_many_arrivals_are_reported_on_any_schedule(cpu, name):
    for seed in range(1, 60):
        PHASES.check(ws.device("cpu", seed=seed), name, on_host=seed % 2)


@pytest.mark.slow
@LIBRARY.parametrize
def test_the_barriers_and_pipelines_of_libcudacxx(hopper, name, on_host):
    LIBRARY.check(hopper, name, on_host)
