"""Kernels that are rewritten to read their parameters from global memory."""

import numpy as np
import pytest

import warpstore as ws
from warpstore.compiler import linker
from warpstore.compiler.cuda_cpp import compile_source
from warpstore.ptx import tree
from warpstore.ptx.indirect import with_indirect_parameters
from warpstore.ptx.parser import parse
from warpstore.ptx.printer import render

HEADER = ".version 8.3\n.target sm_90\n.address_size 64\n"
BUILDS = pytest.mark.parametrize("options", [[], ["-G"]], ids=["optimised", "debug"])
TABLE = np.dtype([("values", "int32", 12)])


def compiled(source, options=()):
    return compile_source(source, "k", 90, [], {}, options).ptx


def rewritten(dev, ptx):
    module, offsets = with_indirect_parameters(parse(ptx), "k")
    text = render(module)
    assert linker.assemble(text, ["-arch=sm_90"])
    assert [each.type for each in module.definitions["k"].parameters] == ["u64"]
    return dev.load_ptx(text, "k"), offsets


def address(buffer):
    source = 'extern "C" __global__ void address(void* p, void** out) { *out = p; }'
    out = buffer.device.zeros(1, "uint64")
    buffer.device.compile(source, "address").launch(1, 1, buffer, out)
    return out.numpy()[0]


def packed(offsets, arguments):
    block = np.full(offsets[-1] + arguments[-1].nbytes, 0xEE, "uint8")
    for offset, argument in zip(offsets, arguments, strict=True):
        block[offset : offset + argument.nbytes] = np.frombuffer(argument.tobytes(), "uint8")
    return block


def run_both(dev, ptx, *arguments, threads=1, words=1):
    """Return what the kernel writes through its first parameter, which both forms must agree on."""
    assert linker.assemble(ptx, ["-arch=sm_90"])  # which the CPU device would not ask of it
    expected, out = dev.zeros(words, "int32"), dev.zeros(words, "int32")
    dev.load_ptx(ptx, "k").launch(1, threads, expected, *arguments)
    kernel, offsets = rewritten(dev, ptx)
    kernel.launch(1, threads, dev.asarray(packed(offsets, [address(out), *arguments])))
    assert out.numpy().tolist() == expected.numpy().tolist()
    return out.numpy().tolist()


def table(first):
    return np.arange(first, first + 12, dtype="int32").view(TABLE)[0]


def handwritten(body, parameters=".param .align 4 .b8 t[48]", before=""):
    return f"""{HEADER}{before}
    .visible .entry k(.param .u64 out, {parameters}) {{
      .reg .b32 %r<8>;
      .reg .b64 %rd<8>;
      .reg .pred %p;
      ld.param.u64 %rd0, [out];
      {body}
      st.u32 [%rd0], %r0;
      ret;
    }}"""


@BUILDS
def test_scalars_of_every_width(dev, options):
    source = """
    extern "C" __global__ void k(int* out, signed char a, double b, short c, float d, long long e) {
      out[0] = a, out[1] = b, out[2] = c, out[3] = d, out[4] = e >> 32;
    }"""
    arguments = np.int8(-3), np.float64(7), np.int16(-300), np.float32(9), np.int64(5 << 32)
    assert run_both(dev, compiled(source, options), *arguments, words=5) == [-3, 7, -300, 9, 5]


@BUILDS
@pytest.mark.parametrize("qualifier", ["", "const __grid_constant__"])
def test_a_struct_indexed_at_run_time(dev, options, qualifier):
    source = f"""
    struct alignas(16) Table {{ int values[12]; }};
    extern "C" __global__ void k(int* out, char shift, {qualifier} Table t) {{
      out[threadIdx.x] = t.values[threadIdx.x + shift] + ((const int4*)t.values)[1].w;
    }}"""
    found = run_both(dev, compiled(source, options), np.int8(2), table(10), threads=4, words=4)
    assert found == [29, 30, 31, 32]


@BUILDS
def test_functions_take_parameters_by_address_and_by_value(dev, options):
    source = """
    struct Table { int values[12]; };
    __device__ __noinline__ int by_address(const Table& t, int i) { return t.values[i]; }
    __device__ __noinline__ Table by_value(Table t, int i) { t.values[i] += 100; return t; }
    __device__ __noinline__ int element(Table t, int i) { return t.values[i]; }
    extern "C" __global__ void k(int* out, const __grid_constant__ Table t, int i) {
      out[0] = by_address(t, i);
      out[1] = by_value(t, i).values[i];
      out[2] = element(t, i + 1);
    }"""
    found = run_both(dev, compiled(source, options), table(10), np.int32(3), words=3)
    assert found == [13, 113, 14]


@pytest.mark.parametrize(
    "body",
    [
        "ld.param::entry.u32 %r0, [t+12];",
        "mov.u64 %rd1, t+8; ld.param.u32 %r0, [%rd1+4];",
        "cvta.param.u64 %rd1, t+8; ld.u32 %r0, [%rd1+4];",
        "mov.b64 %rd1, t; cvta.param.u64 %rd2, %rd1; ld.u32 %r0, [%rd2+12];",
        "cvta.param.u64 %rd1, t; cvta.to.param.u64 %rd2, %rd1; ld.param.u32 %r0, [%rd2+12];",
        "setp.eq.u64 %p, %rd0, 0; cvta.param.u64 %rd1, t+12; @%p cvta.param.u64 %rd1, t;"
        " ld.u32 %r0, [%rd1]; @%p ld.param.u32 %r0, [t];",
        "{ .reg .b64 t; mov.u64 t, 13; mov.u64 %rd1, t; cvt.u32.u64 %r0, %rd1; }",
        "{ .reg .b32 t<2>; ld.param.u32 t1, [t+12]; mov.u32 %r0, t1; }",
    ],
)
def test_ways_to_reach_a_parameter(dev, body):
    assert run_both(dev, handwritten(body), table(10)) == [13]


def test_the_parameters_of_a_call_and_of_its_callee_are_left_alone(dev):
    double = """.func (.param .b32 out) double(.param .b32 t) {
      .reg .b32 %r;
      ld.param.u32 %r, [t]; add.u32 %r, %r, %r; st.param.u32 [out], %r; ret;
    }"""
    body = """ld.param.u32 %r1, [t+4];
    {
      .param .b32 given;
      .param .b32 out;
      st.param.u32 [given], %r1;
      call (out), double, (given);
      ld.param.u32 %r1, [out];
    }
    ld.param.u32 %r2, [t+8];
    add.u32 %r0, %r1, %r2;"""
    assert run_both(dev, handwritten(body, before=double), table(10)) == [2 * 11 + 12]


def test_offsets_suit_declared_alignments_and_vector_loads():
    parameters = ".param .u8 a, .param .align 4 .b8 t[24], .param .u16 b, .param .align 64 .b8 c[2]"
    module = parse(handwritten("ld.param.v4.u32 {%r0, %r1, %r2, %r3}, [t];", parameters))
    assert with_indirect_parameters(module, "k")[1] == [0, 8, 16, 40, 64]


def test_a_launch_reads_the_block_as_it_is_then(dev):
    kernel, offsets = rewritten(dev, handwritten("ld.param.u32 %r0, [n];", ".param .u32 n"))
    out, block = dev.zeros(1, "int32"), dev.zeros(12, "uint8")
    source = 'extern "C" __global__ void copy(char* to, char* from) { memcpy(to, from, 12); }'
    for n in (5, 6):
        arguments = dev.asarray(packed(offsets, [address(out), np.int32(n)]))
        dev.compile(source, "copy").launch(1, 1, block, arguments)
        kernel.launch(1, 1, block)
        assert out.numpy().tolist() == [n]


def test_only_the_kernel_and_its_declarations_change():
    before = """.visible .entry k(.param .u64 out, .param .u32 n);
    .visible .entry other(.param .u32 n) { .reg .b32 %r; ld.param.u32 %r, [n]; ret; }"""
    original = parse(handwritten("ld.param.u32 %r0, [n];", ".param .u32 n", before))
    module, _ = with_indirect_parameters(original, "k")
    assert linker.assemble(render(module), ["-arch=sm_90"])
    assert module.definitions["other"] == original.definitions["other"]
    functions = [each for each in module.items if isinstance(each, tree.Function)]
    assert [len(each.parameters) for each in functions] == [1, 1, 1]


def test_a_kernel_without_parameters_gets_one(dev):
    kernel, offsets = rewritten(dev, HEADER + ".visible .entry k() { ret; }")
    kernel.launch(1, 1, dev.zeros(1, "uint8"))
    assert offsets == []


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("st.param.u32 [t], %r0;", "st.param.u32 has no equivalent"),
        ("mov.u32 %r1, t;", "mov.u32 has no equivalent"),
        ("ld.param.u32 %r0, [%r1];", "ld.param.u32 has no equivalent"),
        ("ld.param.u32 %r0, [8];", "ld.param.u32 has no equivalent"),
        ("ld.u32 %r0, [t];", "ld.u32 has no equivalent"),
        ("isspacep.param %p, %rd0;", "isspacep.param has no equivalent"),
        ("call f, (out);", "call has no equivalent"),
        ("{ .param .b32 p; mov.u64 %rd1, p; }", "mov.u64 has no equivalent"),
        ("ld.param.u32 %r0, [t+48];", "outside t"),
        ("ld.param.v2.u32 {%r0, %r1}, [t+4];", "misaligned"),
        ("mov.u64 %rd1, k;", "takes the address of the kernel"),
        ("mov.u64 %rd1, t; call f, (%rd1);", "in the function f may refer"),
        (
            "cvta.param.u64 %rd1, t; cp.async.bulk.prefetch.tensor.1d.L2.global [%rd1, {%r0}];",
            "tensor.1d.L2.global has no equivalent",
        ),
    ],
)
def test_what_cannot_be_translated_is_refused(body, problem):
    function = ".func f(.reg .b64 %a) { .reg .b32 %r; ld.param::entry.u32 %r, [%a]; ret; }"
    with pytest.raises(ws.CompileError, match=rf"PTX line \d+: .* parameters of k .*{problem}"):
        with_indirect_parameters(parse(handwritten(body, before=function)), "k")


@pytest.mark.parametrize(
    ("ptx", "problem"),
    [
        (handwritten("", ".param .texref t"), "t is a .texref"),
        (handwritten("", ".param .align 512 .b8 t[4]"), "more than 256 bytes"),
        (handwritten("").replace("address_size 64", "address_size 32"), "address_size 64"),
        (HEADER + ".func k() { ret; }", "no kernel named 'k'"),
    ],
    ids=["opaque", "alignment", "32-bit", "no-kernel"],
)
def test_unsuitable_kernels_are_refused(ptx, problem):
    with pytest.raises(ws.CompileError, match=problem):
        with_indirect_parameters(parse(ptx), "k")
