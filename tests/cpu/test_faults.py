"""A kernel's mistakes become errors that say what and where, and the device goes on working."""

import signal
import threading

import numpy as np
import pytest

import warpstore as ws
from warpstore.errors import UnsupportedInstructionError

HEADER = ".version 8.0\n.target sm_90\n.address_size 64\n"


@pytest.fixture(autouse=True)
def still_works(cpu):
    yield
    out = cpu.zeros(1, "int32")
    source = 'extern "C" __global__ void count(int* n) { __syncthreads(); atomicAdd(n, 1); }'
    cpu.compile(source, "count").launch(3, 64, out)
    assert out.numpy()[0] == 192


def kernel(cpu, body, before=""):
    """`before` is on line 1 and `body` on line 2. They see `x`, `n` and `t`."""
    heading = 'extern "C" __global__ void k(int* x, int n) { int t = threadIdx.x;'
    return cpu.compile(f"{before}\n{heading} {body} }}", "k")


def failure(cpu, body, before="", *, n=0, grid=1, block=1, shared=0):
    with pytest.raises(ws.KernelError) as caught:
        kernel(cpu, body, before).launch(grid, block, cpu.zeros(10, "int32"), n, shared=shared)
    return str(caught.value)


def test_an_error_names_the_block_the_thread_and_the_lines(cpu):
    helper = "__device__ void put(int* x, int i) { x[i] = 1; }"
    message = failure(
        cpu, "put(x, (blockIdx.y == 2 && t == 5) * 10);", helper, grid=(1, 3), block=8
    )
    assert "out-of-bounds global store of 4 bytes" in message
    assert "offset 40 in an allocation, which has 40 bytes" in message
    assert "block (0, 2, 0), thread (5, 0, 0) at k.cu:2, in k.cu:1" in message


def test_an_error_inside_a_call_names_the_line_of_the_call(cpu):
    helper = "__device__ __noinline__ int get(int* x, int i) { return x[i]; }"
    assert "at k.cu:2, in k.cu:1" in failure(cpu, "*x = get(x, n);", helper, n=10)


@pytest.mark.parametrize("options", [[], ["-G"]])
def test_an_error_in_a_header_leads_with_the_line_that_uses_it(cpu, options, tmp_path):
    (tmp_path / "poke.cuh").write_text("__device__ __forceinline__ void poke(int* p) { *p = 1; }")
    source = '#include "poke.cuh"\nextern "C" __global__ void k(int* x) {\n  poke(x + 1);\n}'
    poke = cpu.compile(source, "k", include_dirs=[tmp_path], options=options)
    with pytest.raises(ws.KernelError, match=r"at \S*k\.cu:3, in \S*poke\.cuh:1"):
        poke.launch(1, 1, cpu.zeros(1, "int32"))


# What to declare, an access at byte `n`, the number of valid bytes, and the space.
BOUNDED = {
    "global": ("", "*x = ((char*)x)[n];", 40, "global"),
    "variable": ("__device__ char a[7], b[7];", "b[t] = 1; *x = a[n];", 7, "global"),
    "constant": ("__constant__ char a[7], b[7];", "*x = a[n] + b[t];", 7, "const"),
    "shared": (
        "__shared__ char a[7], b[7];",
        "b[t] = a[t] = 1; *x = a[n] + b[n / 9];",
        7,
        "shared",
    ),
    "dynamic": ("extern __shared__ char a[];", "a[n] = 1;", 13, "shared"),
    "local": ("", "volatile char a[16]; a[t] = 1; *x = a[n];", 16, "local"),
    "generic": (
        "__shared__ char a[7]; __device__ __noinline__ char get(char* p) { return *p; }",
        "*x = get((char*)x) + get(a + n);",
        7,
        "shared",
    ),
}


@pytest.mark.parametrize("name", BOUNDED)
def test_bounds_are_exact_to_the_byte(cpu, name):
    before, body, size, space = BOUNDED[name]
    access, x = kernel(cpu, body, before), cpu.zeros(10, "int32")
    for inside in (0, size - 1):
        access.launch(1, 1, x, inside, shared=13)
    for outside in (-1, size):
        with pytest.raises(ws.KernelError, match="out-of-bounds") as caught:
            access.launch(1, 1, x, outside, shared=13)
        assert space in str(caught.value)


@pytest.mark.parametrize(
    ("body", "n", "cause"),
    [
        ("for (int i = 0; i < n; i++) ((volatile int*)x)[i] = i;", 11, "offset 40"),
        ("((int4*)x)[n] = make_int4(1, 2, 3, 4);", 2, "store of 16 bytes"),
        ("*x = *(int*)(size_t)n;", 0, "near no allocation"),
        ("atomicAdd(x + n, 1);", -1, "atomic of 4 bytes"),
        ("for (int i = 0; i < n; i++) *x += *(volatile int*)((char*)x + i);", 2, "misaligned"),
        ("assert(n > 5);", 0, "assertion `n > 5` failed at k.cu:2"),
        ("if (n) __trap();", 1, "trap"),
        ("*x = __ballot_sync(n, 1);", 2, "lane 0 is not in its own mask 0x00000002"),
        ('asm volatile("bar.sync %0;" :: "r"(n));', 16, "there are 16 barriers"),
        ("((void (*)())(size_t)n)();", 8, "leads to no function"),
        ('printf("%s", (char*)(size_t)n);', 8, "out-of-bounds read of a string"),
        ("free(x + n);", 0, "which malloc has not given out"),
        ("volatile int* p = (int*)malloc(4); *p = 1; free((int*)p); *x = *p;", 0, "out-of-bounds"),
    ],
)
def test_causes(cpu, body, n, cause):
    message = failure(cpu, body, n=n)
    assert cause in message
    assert "k.cu:2" in message


def test_a_buffer_that_was_freed_cannot_be_reached(cpu):
    remember = kernel(cpu, "if (n) *kept = 1; else kept = x;", "__device__ int* kept;")
    x, other = cpu.zeros(10, "int32"), cpu.zeros(10, "int32")
    remember.launch(1, 1, x, 0)
    remember.launch(1, 1, other, 1)
    cpu.synchronize()
    del x
    with pytest.raises(ws.KernelError, match="out-of-bounds"):
        remember.launch(1, 1, other, 1)


@pytest.mark.parametrize("frame", ["", "volatile int pad[3000]; pad[n % 3000] = n;"])
def test_stack_overflow(cpu, frame):
    deep = f"__device__ int deep(int n) {{ {frame} return n ? deep(n - 1) * n + 1 : 1; }}"
    assert "stack overflow" in failure(cpu, "*x = deep(n);", deep, n=10**7, block=40)


def test_an_instruction_that_is_lacking_fails_only_where_it_is_reached(cpu):
    lacking = kernel(cpu, 'if (n) asm volatile("tcgen05.fence::before_thread_sync;"); *x = 3;')
    x = cpu.zeros(1, "int32")
    lacking.launch(1, 1, x, 0)
    assert x.numpy()[0] == 3
    with pytest.raises(UnsupportedInstructionError, match=r"(?s)lacks .* tcgen05\.fence.*k\.cu:2"):
        lacking.launch(1, 1, x, 1)


@pytest.mark.parametrize(
    "body",
    [
        'if (t < 32) __syncthreads(); else asm volatile("bar.sync 1;");',
        "if (t % 2) __syncwarp(); else __syncthreads();",
        'asm volatile("bar.sync 1, 128;");',
    ],
)
def test_threads_that_wait_for_each_other(cpu, body):
    message = failure(cpu, body, block=64)
    assert "deadlock: every thread waits" in message
    assert "k.cu:2" in message


@pytest.mark.parametrize(
    "body",
    [
        "while (atomicCAS(x, 0, 1)) {}",
        "for (int ns = 8; !*(volatile int*)x; ns = min(2 * ns, 4096)) __nanosleep(ns);",
        "while (!__syncthreads_or(*(volatile int*)x)) {}",
        "if (t == 0) while (!atomicOr(x, 0)) {} __syncthreads(); *x = 1;",
    ],
)
def test_threads_that_spin_for_ever(cpu, body):
    message = failure(cpu, body, block=64)
    assert "deadlock: threads spin" in message
    assert "k.cu:2" in message


def test_a_kernel_too_large_to_optimise_has_room_for_its_frame_and_is_seen_to_spin(cpu):
    """It has few registers, but the temporaries of its atomics are more than a stack's reserve."""
    ptx = f"""{HEADER} .entry k(.param .u64 x) {{ .reg .pred p; .reg .u64 v, a;
        ld.param.u64 a, [x]; bar.sync 0; {"red.add.u64 [a], 1;" * 1200} bar.sync 0;
        spin: ld.volatile.u64 v, [a]; setp.ne.u64 p, v, 0; @p bra spin; }}"""
    x = cpu.zeros(1, "uint64")
    with pytest.raises(ws.KernelError, match="deadlock: threads spin"):
        cpu.load_ptx(ptx, "k").launch(1, 8, x)
    assert x.numpy()[0] == 8 * 1200


def test_waiting_for_a_block_that_is_not_resident(cpu):
    body = "atomicAdd(x, 1); while (*(volatile int*)x < n) {}"
    assert "68 blocks cannot start" in failure(cpu, body, n=100, grid=100)


def test_a_long_wait_that_counts_is_no_deadlock(cpu):
    x = cpu.zeros(2, "int32")
    body = "int i = 0; while (i < n && !*(volatile int*)x) i++; x[1] = i;"
    kernel(cpu, body).launch(1, 1, x, 20_000_000)
    assert x.numpy()[1] == 20_000_000


def test_ctrl_c_stops_a_kernel(cpu):
    endless = kernel(cpu, "while (true) atomicAdd(x, 1);")
    x = np.zeros(1, "int32")

    def interrupt_once_it_runs():
        while not x[0]:
            pass
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_once_it_runs, daemon=True).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            endless.launch(2, 64, x, 0)
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(
    ("statement", "problem"),
    [
        ("mov.u32 %r9, 1;", "%r9 is not declared"),
        ("bra nowhere;", "nowhere is not a label"),
        ("add.u32 %r0, %r1;", "takes 3 operands"),
        ("mov.u32 5, %r1;", "not a register"),
        ("ld.global.u32 %r0, %r1;", "expected an address"),
        ("{ .param .b32 p; st.param.b32 [p+4], %r0; }", "outside p"),
        (".local .b8 huge[1000000];", "at most 524288 local bytes"),
        (".shared .b8 huge[1000000];", "shared memory past"),
        ("again: again: ret;", "defined twice"),
    ],
)
def test_ptx_that_makes_no_sense_is_refused_with_its_line(cpu, statement, problem):
    with pytest.raises(ws.CompileError, match=f"line 5: .*{problem}"):
        cpu.load_ptx(f"{HEADER}.visible .entry k() {{ .reg .u32 %r<2>;\n{statement} }}", "k")


@pytest.mark.parametrize(
    ("launch", "problem"),
    [
        ({"grid": 1, "block": 65}, "at most 64 threads"),
        ({"grid": 1, "block": 1, "shared": 228 << 10}, "shared memory"),
        ({"grid": 33, "block": 1, "cooperative": True}, "at most 32 blocks"),
    ],
)
def test_a_launch_that_asks_too_much_is_refused(cpu, launch, problem):
    bounded = cpu.compile('extern "C" __global__ void __launch_bounds__(64) k() {}', "k")
    options = {key: launch[key] for key in launch.keys() - {"grid", "block"}}
    with pytest.raises(ValueError, match=problem):
        bounded.launch(launch["grid"], launch["block"], **options)


def test_a_special_register_that_is_lacking_is_named(cpu):
    body = 'asm("mov.u32 %0, %%total_smem_size;" : "=r"(*x));'
    with pytest.raises(UnsupportedInstructionError, match="lacks the register %total_smem_size"):
        kernel(cpu, body).launch(1, 1, cpu.zeros(1, "int32"), 0)
