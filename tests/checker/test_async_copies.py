"""A `cp.async` reads and writes from its issue until a wait covers its group."""

from checking import Case
from scenarios import HEADER, OPTIONS, Scenario, Scenarios

NO_WAIT, ADVICE = "missing-async-wait", "cp.async.wait_group"
COPIES = Scenarios(
    {
        "its own target is read": Scenario(
            NO_WAIT,
            """COPY(tile + T, data + T); // RACE
            COMMIT; if (fixed) WAIT(0);
            USE(tile[T]); // RACE
            WAIT_ALL;""",
            ADVICE,
        ),
        "it is not committed": Scenario(
            NO_WAIT,
            """COPY(tile + T, data + T); // RACE
            if (fixed) COMMIT;
            WAIT(0); __syncthreads();
            USE(tile[T ^ 32]); // RACE
            WAIT_ALL;""",
            ADVICE,
        ),
        "the wait follows the barrier": Scenario(
            NO_WAIT,
            """COPY(tile + T, data + T); // RACE
            __syncthreads(); WAIT_ALL; if (fixed) __syncthreads();
            USE(tile[T ^ 32]); // RACE""",
            "then a barrier",
        ),
        "its source is overwritten": Scenario(
            NO_WAIT,
            """COPY(tile + T, data + T); // RACE
            if (fixed) WAIT_ALL;
            __syncthreads();
            data[T ^ 32] = 1; // RACE
            WAIT_ALL;""",
            ADVICE,
        ),
        "a source is read only up to its size": Scenario(
            NO_WAIT,
            """int* from = data + 4 * T;
            PTX("cp.async.cg.shared.global [%0], [%1], 16, %2;" // RACE
                :: AT(tile + 4 * T), "l"(from), "r"(fixed ? 8 : 12));
            from[2] = 1; // RACE
            WAIT_ALL;""",
        ),
        "two copies have one target": Scenario(
            NO_WAIT,
            """COPY(tile + T, data + T); // RACE
            COMMIT; if (fixed) WAIT(0);
            COPY(tile + T, data + 64 + T); // RACE
            WAIT_ALL;""",
        ),
        "its thread exits": Scenario(
            NO_WAIT,
            """if (T >= 32) {
              COPY(tile + T, data + T); // RACE
              if (fixed) WAIT_ALL;
            }
            __syncthreads();
            if (T >= 32) return;
            WAIT_ALL; __syncthreads(); __syncthreads();
            USE(tile[T + 32]); // RACE""",
        ),
        "a wait leaves the newest of many groups": Scenario(
            NO_WAIT,
            """_Pragma("unroll 1") for (int i = 0; i < 24; i++) {
              COPY(tile + 32 * i + T, data + T); // RACE
              COMMIT;
            }
            WAIT(3);
            USE(tile[T] + tile[32 * (21 - fixed) + T]); // RACE
            WAIT_ALL;""",
            block=32,
        ),
        "a wait leaves more groups than the device remembers": Scenario(
            NO_WAIT,
            """_Pragma("unroll 1") for (int i = 0; i < 24; i++) {
              COPY(tile + 32 * i + T, data + T); // RACE
              COMMIT;
            }
            WAIT(20); __syncthreads();
            USE(tile[32 * (4 - fixed) + (T ^ 1)]); // RACE
            WAIT_ALL;""",
            block=32,
        ),
        "another block writes the source after a flag": Scenario(
            NO_WAIT,
            """if (!B) {
              COPY(tile, data); // RACE
              if (fixed) WAIT_ALL;
              release(data + 64, 1); WAIT_ALL;
            } else {
              while (!acquire(data + 64)) {}
              data[0] = 1; // RACE
            }""",
            ADVICE,
            grid=2,
            block=1,
        ),
    }
)


@COPIES.parametrize
def test_a_copy_races_until_it_is_waited_for(hopper, name, on_host):
    COPIES.check(hopper, name, on_host)


def test_a_copy_races_in_memory_that_only_its_thread_uses(hopper):
    body = """
    __shared__ int tile[64];
    COPY(tile + T, data + 64 * B + T); // RACE
    if (fixed) WAIT_ALL;
    data[64 * B + T] = 1; // RACE
    WAIT_ALL;"""
    Case(hopper, body, headers=[HEADER], options=OPTIONS).races_until_fixed(2, 64, NO_WAIT)
