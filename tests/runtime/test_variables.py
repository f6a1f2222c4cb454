"""A rewritten form of a kernel shares the variables of the original."""

import contextlib
import functools
import time

import pytest
from support import observing

import warpstore as ws
from warpstore.backends.cuda import assembler
from warpstore.ptx import names, parser, printer, relocation, tree
from warpstore.runtime.kernel import loaded

PLAIN = """
namespace tally { __device__ int total = 100; }
__device__ __managed__ int calls;
__constant__ int steps[2] = {1, 10};
__global__ void k(int* out) {
  asm volatile("{ .reg .b32 calls; mov.b32 calls, 0; }");
  tally::total += steps[++calls % 2];
  printf("");
  *out = tally::total;
}"""

POINTING = """
__device__ int cells[2] = {0, 100};
__constant__ int steps[2] = {1, 10};
__constant__ int* total = &cells[1];
__device__ const int* step = steps;
struct Counter { __device__ virtual int next() { return 0; } };
struct Stepper : Counter {
  __device__ int next() override { return *total += step[++*cells % 2]; }
};
__device__ Counter* counter;
__global__ void k(int* out) {
  if (!counter) counter = new Stepper;
  *out = counter->next();
}"""


def hooked(replacement):
    return observing(intercept=lambda request: contextlib.nullcontext(replacement(request)))


def variant_of(kernel):
    """With one more function, ahead of the others, so that nothing stays where it was."""
    items = parser.parse(loaded(kernel).compiled.ptx).items
    extra = tree.Function("func", "__ws_extra", body=tree.Scope((tree.Instruction("ret"),)))
    return loaded(kernel).variant(tree.Module((*items[:3], extra, *items[3:])))


@pytest.mark.parametrize("options", [[], ["-G"]], ids=["optimised", "debug"])
@pytest.mark.parametrize("source", [PLAIN, POINTING], ids=["plain", "pointing"])
def test_launches_of_both_forms_interleave(dev, source, options):
    kernel, out = dev.compile(source, "k", options=options), dev.zeros(1, "int32")
    variant, seen = variant_of(kernel), []
    for _ in range(2):
        kernel.launch(1, 1, out)
        seen.append(out.numpy()[0])
        with hooked(lambda request: functools.partial(variant.launch, request.launch)):
            kernel.launch(1, 1, out)
        seen.append(out.numpy()[0])
    assert seen == [110, 111, 121, 122]


def test_variables_are_listed_where_the_kernel_finds_them(dev):
    source = """
    namespace tally { __device__ int total[3]; }
    __constant__ int zero;
    __global__ void k(unsigned long long* out) { *out = (size_t)(tally::total + zero); }"""
    kernel, out = dev.compile(source, "k"), dev.zeros(1, "uint64")
    kernel.launch(1, 1, out)
    assert loaded(kernel).variables.spans["_ZN5tally5totalE"] == (
        out.numpy()[0],
        12,
        "tally::total",
    )
    assert "zero" not in loaded(kernel).variables.spans
    assert loaded(kernel).variables.spans is loaded(kernel).variables.spans


def test_a_module_with_no_variables_is_not_parsed(dev, monkeypatch):
    kernel = dev.compile("__global__ void k(int* out) { *out = 1; }", "k")
    monkeypatch.delattr(parser, "parse")
    assert loaded(kernel).variables.spans == {}


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("saxpy", "saxpy"),
        ("_Z1fIfLi3EEvPT_PFvvE", "f<float, 3>"),
        ("_ZN12_GLOBAL__N_11kEv", "(anonymous namespace)::k"),
        ("__nv_static_18__ce998e3f_4_a_cu_m__Z1kPi", "k"),
        ("_Znonsense", "_Znonsense"),
    ],
)
def test_readable_names(symbol, name):
    assert names.readable(symbol) == name


def test_the_cpu_device_stops_a_kernel_at_its_deadline(cpu):
    kernel = cpu.compile("__global__ void k(volatile int* n) {\n  for (;;) *n += 1;\n}", "k")

    def soon(request):
        launch = request.launch._replace(deadline=time.monotonic() + 0.05)
        return functools.partial(loaded(kernel).function.launch, launch)

    with hooked(soon), pytest.raises(ws.KernelError, match=r"timed out\n.* running.*k\.cu:2"):
        kernel.launch(1, 2, cpu.zeros(1, "int32"))


def test_a_prefetch_of_a_relocated_tensor_map_assembles():
    module = parser.parse("""
        .version 8.0 .target sm_90 .address_size 64
        .const .align 64 .b8 map[128];
        .visible .entry k() { prefetch.const.tensormap [map]; ret; }""")
    relocated, wanted = relocation.relocate(module, ["map"], [])
    assert wanted == ["map"]
    assert assembler.assemble(printer.render(relocated), 90)
