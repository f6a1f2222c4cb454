"""PTX text to a tree and back."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpstore import CompileError
from warpstore.compiler.cuda_cpp import compile_source
from warpstore.ptx import tree
from warpstore.ptx.parser import parse
from warpstore.ptx.printer import render

HEADER = ".version 8.0\n.target sm_90\n.address_size 64\n"

SOURCE = """
struct __attribute__((packed)) Packed { char tag; int* pointer; };
__device__ int table[4] = {1, 2, 3};
__device__ Packed packed = {1, table};
__managed__ float scale = 1.5f;
__device__ __noinline__ int twice(int x) { return 2 * x; }
__device__ int (*function)(int) = twice;
__device__ int inner(int* p) { return atomicAdd(p, 1); }
__device__ int outer(int* p) { return inner(p) + 1; }
extern "C" __global__ void __launch_bounds__(64, 2) k(int* out, float4* v) {
  extern __shared__ int staged[];
  out[0] = outer(out) + function(*packed.pointer) + __shfl_up_sync(~0u, staged[1], 1);
  v[0] = make_float4(scale, 2.0f, 3.0f, __syncthreads_count(out[1]));
  printf("%f", 0.25);
}
"""

SAMPLER = f"""{HEADER}
.extern .func (.param .b32 r) outside(.param .b64 p);
.global .align 8 .u64 pointers[] = {{generic(pointers)+8, 0xFF00(pointers), -1}};
.const .v2 .f32 grid[2][1] = {{{{{{1.5, 0f3F800000}}}}}};
.visible .entry k(.param .u64 .ptr .global .align 16 p) .maxntid 32, 1, 1 {{
  .reg .b32 %r<4>, extra; /* a comment
  of two lines */
  .pragma "nounroll";
  .loc 1 2 3
  again: @!%p1 tex.1d.v4.s32.s32 {{%r0, %r1, _, _}}|%p2, [texture, {{%r3}}];
  ld.global.L1::evict_last.u32 %r0, [%rd1+-4];
  table: .branchtargets again, again;
  shape: .callprototype (.param .b32 _) _ (.param .b8 _[4]) .noreturn;
  {{ call (result), %rd1, (argument, 2), shape; }}
}}
.file 1 "a \\"b\\".cu", 12, 34
.section .debug_str {{ name: .b8 1, 2 }}
"""


def compiled(*options):
    return compile_source(SOURCE, "k", 90, (), {}, options).ptx


def statements(text):
    return parse(f"{HEADER}.entry k() {{\n{text} }}").definitions["k"].body.statements


@pytest.mark.parametrize("options", [(), ("-G",)])
def test_compiler_output_survives_a_round_trip(options):
    module = parse(compiled(*options))
    assert parse(render(module)) == module
    assert any(isinstance(item, tree.Section) for item in module.items)


def test_rare_syntax_survives_a_round_trip():
    module = parse(SAMPLER)
    assert parse(render(module)) == module
    sizes = {item.name: item.nbytes for item in module.items if isinstance(item, tree.Variable)}
    assert sizes == {"pointers": 24, "grid": 16}


def test_printed_text_runs(dev):
    source = 'extern "C" __global__ void k(double* x) { x[threadIdx.x] = sqrt(threadIdx.x * 4.); }'
    text = render(parse(compile_source(source, "k", 90, (), {}, ["-G"]).ptx))
    x = dev.zeros(5, "float64")
    dev.load_ptx(text, "k").launch(1, 5, x)
    assert x.numpy()[[0, 1, 4]].tolist() == [0, 2, 4]


def test_an_instruction_knows_the_calls_that_it_was_inlined_through():
    module = parse(compiled())
    body = tree.walk(module.definitions["k"].body)
    (atomic,) = (s for s in body if isinstance(s, tree.Instruction) and s.opcode == "atom")
    chain = [(module.files[at.file], at.line) for at in atomic.location.chain()]
    assert [line for file, line in chain if file.endswith("k.cu")] == [8, 9, 12]


def test_a_line_keeps_its_callers_across_code_that_has_no_line():
    locations = ".loc 1 5 1\n.loc 2 7 1, function_name f, inlined_at 1 5 1\n.loc 2 0 1\n.loc 2 7 1"
    *_, instruction = statements(f"{locations}\nret;")
    assert [at.line for at in instruction.location.chain()] == [7, 5]


def test_the_parts_of_an_instruction():
    (instruction,) = statements("@!p setp.lt .and.s32 a|_, b, -7, !c;")
    assert instruction == tree.Instruction(
        "setp",
        ("lt", "and", "s32"),
        (
            tree.Pair(tree.Name("a"), tree.Name("_")),
            tree.Name("b"),
            tree.Integer(-7),
            tree.Name("c", negated=True),
        ),
        guard=tree.Name("p", negated=True),
    )
    assert instruction.line == 5


@pytest.mark.parametrize(
    ("text", "operand"),
    [
        ("0x1FU", tree.Integer(31)),
        ("017", tree.Integer(15)),
        ("0b101", tree.Integer(5)),
        ("1 + 2 * 3 - (1 << 4) | WARP_SZ", tree.Integer(-9)),
        ("-7 / 2", tree.Integer(-3)),
        ("-0f3F800000", tree.Float(0xBF800000, 32)),
        ("1e0", tree.Float(0x3FF << 52, 64)),
        ("[a - 4 + 1]", tree.Address("a", -3)),
        ("[64]", tree.Address(None, 64)),
        ("table+8", tree.Name("table", 8)),
        ("%tid.x", tree.Name("%tid.x")),
    ],
)
def test_operands(text, operand):
    assert statements(f"mov.b32 x, {text};")[0].operands[1] == operand


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("add.u32 a, b c;", "expected ';', found 'c'"),
        ("add.u32 a, , c;", "expected an operand"),
        ("ld.u32 a, [b;", "expected ']'"),
        (".reg .q32 a;", ".q32 is not a type"),
        (".local .align 3 .b8 a;", "not a power of two"),
        ("mov.u32 a, 1 / 0;", "divided by zero"),
        ("mov.u64 a, 18446744073709551616;", "not a 64-bit integer"),
        ("mov.u32 a, 09;", "not a 64-bit integer"),
        ("# 1", "expected an instruction"),
        ("{", "the end of the text"),
        pytest.param("{" * 1000, "nested more than 100", id="deep scopes"),
        pytest.param("mov.u32 a, " + "(-" * 1000, "nested more than 100", id="deep constant"),
    ],
)
def test_malformed_text_is_refused_with_its_line(text, problem):
    with pytest.raises(CompileError, match=f"PTX line 5: .*{problem}"):
        statements(text)


@settings(max_examples=300, deadline=None, database=None, derandomize=True)
@given(
    st.integers(0, len(SAMPLER)), st.integers(0, 12), st.text('{}[](),;:.@!|-+0a%" ', max_size=3)
)
def test_damaged_text_is_refused_or_survives_a_round_trip(start, length, replacement):
    try:
        module = parse(SAMPLER[:start] + replacement + SAMPLER[start + length :])
    except CompileError:
        return
    assert parse(render(module)) == module
