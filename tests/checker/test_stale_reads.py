"""`ld.global.nc` need not see what its own launch wrote, whatever orders the two."""

from checking import Case
from scenarios import Scenario, Scenarios

STALE = "stale-read"
LOADS = Scenarios(
    {
        "within one thread": Scenario(
            STALE,
            """data[T] = 1; // RACE
            if (fixed) USE(*(volatile int*)(data + T));
            else USE(NONCOHERENT(data + T)); // RACE""",
            "without __ldg",
        ),
        "across a barrier": Scenario(
            STALE,
            """data[T] = 1; // RACE
            __syncthreads();
            USE(NONCOHERENT(data + 64 * fixed + (T ^ 32))); // RACE""",
        ),
        "after other threads have read it": Scenario(
            STALE,
            """if (!T) data[0] = 1; // RACE
            __syncthreads(); USE(data[0]); __syncthreads();
            USE(NONCOHERENT(data + fixed)); // RACE""",
        ),
        "through a flag": Scenario(
            STALE,
            """if (!B) {
              data[T] = 1; // RACE
              release(data + 128, 1);
            } else {
              while (acquire(data + 128) < 64) {}
              USE(NONCOHERENT(data + 64 * fixed + T)); // RACE
            }""",
            grid=4,
        ),
        "of what atomics wrote": Scenario(
            STALE,
            """atomicAdd(data, 1); // RACE
            release(data + 128, 1); while (acquire(data + 128) < 128) {}
            USE(NONCOHERENT(data + fixed)); // RACE""",
            grid=2,
        ),
        "with nothing to order them": Scenario(
            "unsynchronized",
            """if (!B) data[T] = 1; // RACE
            if (B) USE(NONCOHERENT(data + 64 * fixed + T)); // RACE""",
            grid=2,
        ),
        "before its own write": Scenario("", "data[T] = NONCOHERENT(data + T) + 1;"),
        "before a barrier and a write": Scenario(
            "", "int value = NONCOHERENT(data + (T ^ 32)); __syncthreads(); data[T] = value;"
        ),
    },
    setup="""
    #define NONCOHERENT(address) \\
      [&] { int v; PTX("ld.global.nc.s32 %0, [%1];" : "=r"(v) : "l"(address)); return v; }()
    """,
)


@LOADS.parametrize
def test_a_noncoherent_load_of_what_the_launch_wrote_is_stale(hopper, name, on_host):
    LOADS.check(hopper, name, on_host)


def test_memory_that_only_one_thread_uses_can_be_stale(dev):
    body = """
    int* own = data + 64 * B + T;
    _Pragma("unroll 1") for (int round = 0; round < 2 - fixed; round++) {
      int value = __ldg(own); // RACE
      *own = value + 1; // RACE
    }"""
    Case(dev, body).races_until_fixed(2, 64, STALE)
