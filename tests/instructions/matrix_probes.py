"""Runs every form of the matrix instructions on raw registers and memory, a case for each block."""

import functools
import hashlib
import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warpstore.backends.cpu.translate.matrix_forms import ELEMENT_BITS, forms

CASES = 8
# The bytes of a case: A, B, then C, and then the descriptors and the predicate of a `wgmma`.
OPERAND_BYTES, THREAD_BYTES = 20 << 10, 512
C_START = 2 * OPERAND_BYTES
EXTRAS = C_START + 128 * THREAD_BYTES
CASE_BYTES = EXTRAS + 32
FLOATS = {"e4m3": (4, 3), "e5m2": (5, 2), "f16": (5, 10), "bf16": (8, 7), "f64": (11, 52)}
FLOATS |= dict.fromkeys(["f32", "tf32"], (8, 23))

PROLOGUE = f"""\
.version 8.7
.target sm_90a
.address_size 64

.visible .entry probe(.param .u64 operands, .param .u64 answers, .param .u32 stride)
{{
.shared .align 1024 .b8 tiles[{C_START}];
.reg .pred %p;
.reg .b32 %t, %thread, %tiles, %row, %at, %a<8>, %b<8>, %c<128>, %d<8>;
.reg .f64 %wide_a<8>, %wide_b<4>, %wide_c<4>, %wide_d<4>;
.reg .b64 %case, %own, %own_c, %out, %own_out, %x, %y, %desc_a, %desc_b;
ld.param.u64 %case, [operands];
ld.param.u64 %out, [answers];
ld.param.u32 %at, [stride];
mov.u32 %t, %ctaid.x;
mov.u32 %thread, %tid.x;
mad.wide.u32 %case, %t, {CASE_BYTES}, %case;
mad.wide.u32 %out, %t, %at, %out;
mad.wide.u32 %own, %thread, 64, %case;
mad.wide.u32 %own_c, %thread, {THREAD_BYTES}, %case;
mov.u32 %tiles, tiles;
shl.b32 %at, %thread, 4;
fill:
cvt.u64.u32 %x, %at;
add.u64 %x, %x, %case;
ld.global.v2.b64 {{%x, %y}}, [%x];
add.u32 %t, %at, %tiles;
st.shared.v2.b64 [%t], {{%x, %y}};
mov.u32 %t, %ntid.x;
mad.lo.u32 %at, %t, 16, %at;
setp.lt.u32 %p, %at, {C_START};
@%p bra fill;
fence.proxy.async;
bar.sync 0;
ld.global.v2.b64 {{%desc_a, %desc_b}}, [%case+{EXTRAS}];
shr.u32 %t, %tiles, 4;
cvt.u64.u32 %x, %t;
add.u64 %desc_a, %desc_a, %x;
add.u64 %desc_b, %desc_b, %x;
ld.global.u32 %t, [%case+{EXTRAS + 16}];
setp.ne.u32 %p, %t, 0;
mul.lo.u32 %row, %thread, 11;
and.b32 %row, %row, 31;
mad.lo.u32 %row, %row, 48, %tiles;
"""


def noise(seed, rows, count):
    stream = hashlib.shake_128(seed.encode()).digest(8 * rows * count)
    return np.frombuffer(stream, "<u8").reshape(rows, count)


def floats(type_name, case, seed, count):
    """The cases: ordinary, spread, tiny, any, with infinities and NaNs, sparse, huge, all ones."""
    exponent_bits, fraction_bits = FLOATS[type_name]
    raw, spread, rare = noise(seed, 3, count)
    top, sign, fraction = (1 << exponent_bits) - 1, raw >> 63, raw % (1 << fraction_bits)
    ordinary = top // 2 - 2 + spread % 5
    exponent = [
        ordinary,
        top // 2 + 6 - spread % min(top // 2 + 6, 20),
        np.where(rare % 4 == 0, ordinary, spread % 3) if seed[0] == "b" else spread % 3,
        spread % top,
        np.where(rare % 128 == 0, top, ordinary),
        spread % min(top, 30) + max(top // 2 - 15, 0),
        top - 1 - spread % 2 if seed[0] == "c" else top // 4 * 3 + spread % 3,
        np.full(count, top // 2, np.uint64),
    ][case].astype(np.uint64)
    if case == 4:
        fraction = np.where(
            rare % 128 == 0, rare // 128 % 3 // 2 * (-1 % 2**fraction_bits), fraction
        )
    if case == 5:
        exponent, fraction = exponent * (rare % 4 == 0), fraction * (rare % 4 == 0)
    if case == 7:
        sign, fraction = sign * 0, (1 << fraction_bits) - 1 - (rare % 16 == 0).astype(np.uint64)
    return (sign << exponent_bits | exponent) << fraction_bits | fraction


@functools.cache
def operand(matrix, type_name, case, nbytes):
    seed, bits = f"{matrix} {type_name} {case}", ELEMENT_BITS[type_name]
    if type_name in FLOATS:
        return floats(type_name, case, seed, 8 * nbytes // bits).astype(f"<u{bits // 8}").tobytes()
    words = noise(seed, 1, nbytes // 8).view("<u4")
    if matrix == "c" and case % 2:  # near the limits, where a sum saturates
        words = (1 << 31) + words % (1 << 2 * case + 1) - (1 << 2 * case)
    return words.astype("<u4").tobytes()


def descriptor(start, case):
    """Each swizzle twice: in its usual layout, and with other offsets."""
    swizzle, odd = case % 4, case // 4
    leading, stride = (128, 256) if not swizzle else (1024, 512)
    start += odd * (32, 128 + 32, 384 + 32, 128)[swizzle]
    base = odd * (0, 1, 3, 0)[swizzle]
    leading, stride = leading + odd * 128, stride - odd * 128
    return start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | base << 49 | swizzle << 62


@functools.cache
def operands(a, b, c):
    def case_bytes(case):
        extras = [descriptor(0, case), descriptor(OPERAND_BYTES, (case + 3) % 8), case != 1, 0]
        return b"".join(
            [
                operand("a", a, case, OPERAND_BYTES),
                operand("b", b, case, OPERAND_BYTES),
                operand("c", c, case, EXTRAS - C_START),
                np.array(extras, "<u8").tobytes(),
            ]
        )

    return np.frombuffer(b"".join(map(case_bytes, range(CASES))), np.uint8).reshape(CASES, -1)


class Probe(NamedTuple):
    name: str
    code: str  # it writes `nbytes` at %out
    nbytes: int


def vector(names):
    return f"{{{', '.join(names)}}}"


def fragment(form, matrix):
    """The names of the registers that hold a thread's part of a matrix."""
    type_name, threads = form.type_of(matrix), 128 if form.opcode == "wgmma" else 32
    elements = {"a": form.m * form.k, "b": form.k * form.n}.get(matrix, form.m * form.n)
    if form.type_of("a") == "f16" and form.k == 4:
        threads = 8
    if form.opcode == "wmma" and type_name == "f16" and matrix in "ab" and "d" not in form.flags:
        elements = 16 * threads
    prefix, bits = ("%wide_", 64) if type_name == "f64" else ("%", 32)
    count = elements * ELEMENT_BITS[type_name] // threads // bits
    return [f"{prefix}{matrix}{index}" for index in range(count)]


def transfers(opcode, names, base, offset):
    size = 8 if "wide" in names[0] else 4
    step = 1 if size == 8 else min(len(names) & -len(names), 4)
    for index in range(0, len(names), step):
        kind, place = f"{f'v{step}.' * (step > 1)}b{8 * size}", f"[{base}+{offset + size * index}]"
        values = vector(names[index : index + step])
        yield f"{opcode}.global.{kind} " + (
            f"{values}, {place};" if opcode == "ld" else f"{place}, {values};"
        )


def inputs(names, matrix):
    places = {"a": ("%own", 0), "b": ("%own", OPERAND_BYTES), "c": ("%own_c", C_START)}
    return transfers("ld", names, *places[matrix])


def with_output(name, lines, results, threads=32):
    size = len(results) * (8 if "wide" in results[0] else 4)
    lines = [*lines, f"mad.wide.u32 %own_out, %thread, {size}, %out;"]
    return Probe(
        name, "\n".join([*lines, *transfers("st", results, "%own_out", 0)]), size * threads
    )


def product(form, spelling):
    names = {matrix: fragment(form, matrix) for matrix in "dabc"}
    lines = [line for matrix in "abc" for line in inputs(names[matrix], matrix)]
    lines.append(f"{spelling} {', '.join(map(vector, names.values()))};")
    yield with_output(spelling, lines, names["d"])


def warpgroup_product(form, spelling):
    """One variant for each width, and every variant for one width."""
    a, d = fragment(form, "a"), fragment(form, "c")
    signs = [(1, -1)] * 2 * (form.type_of("a") in FLOATS)
    transposes = [(0, 1)] * 2 * (ELEMENT_BITS[form.type_of("a")] == 16)
    variants = list(itertools.product([False, True], *signs, *transposes))
    if form.n != 24:
        variants = [variants[form.n // 8 * 7 % len(variants)]]
    for in_registers, *options in variants:
        if in_registers and transposes and options.pop(-2) and form.n == 24:
            continue
        tail = ", ".join(["%desc_b", "%p", *map(str, options)])
        lines = [
            *(inputs(a, "a") if in_registers else []),
            *inputs(d, "c"),
            "wgmma.fence.sync.aligned;",
            f"{spelling} {vector(d)}, {vector(a) if in_registers else '%desc_a'}, {tail};",
            "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;",
        ]
        name = " ".join([spelling, "registers" if in_registers else "shared", *map(str, options)])
        yield with_output(name, lines, d, 128)


def fragment_transfer(form, spelling):
    """Generic with the default stride, and in global and shared memory with a wider one."""
    matrix = next(each for each in "abcd" if each in form.flags)
    names = fragment(form, "c" if matrix == "d" else matrix)
    head, _, type_name = spelling.rpartition(".")
    wide = 384 if type_name == "b1" else 96
    for space, stride in [("", ""), (".global", f", {wide}"), (".shared", f", {wide}")]:
        instruction = f"{head}{space}.{type_name}"
        if matrix != "d":
            place = "%tiles+64" if space == ".shared" else "%case+64"
            line = f"{instruction} {vector(names)}, [{place}]{stride};"
            yield with_output(instruction, [line], names)
        elif space != ".shared":
            lines = [*inputs(names, "c"), f"{instruction} [%out], {vector(names)}{stride};"]
            yield Probe(instruction, "\n".join(lines), 32 * wide * 4)


def row_transfers():
    for count, transposed in itertools.product([1, 2, 4], ["", ".trans"]):
        names, form = [f"%c{each}" for each in range(count)], f"m8n8.x{count}{transposed}"
        generic = "cvt.u64.u32 %x, %row; cvta.shared.u64 %x, %x;"
        for space, row in [("", "%x"), (".shared", "%row"), (".shared::cta", "%row")]:
            load, store = (f"{each}matrix.sync.aligned.{form}{space}.b16" for each in ("ld", "st"))
            yield with_output(load, [generic, f"{load} {vector(names)}, [{row}+16];"], names)
            lines = [generic, "bar.sync 0;", *inputs(names, "c")]
            lines += [f"{store} [{row}+2048], {vector(names)}; bar.sync 0;"]
            lines += ["ld.shared.v4.b32 {%d0, %d1, %d2, %d3}, [%row+2048];"]
            yield with_output(store, lines, ["%d0", "%d1", "%d2", "%d3"])
    move = "movmatrix.sync.aligned.m8n8.trans.b16"
    yield with_output(move, [*inputs(["%c0"], "c"), f"{move} %d0, %c0;"], ["%d0"])


@dataclass(frozen=True)
class Kernel:
    name: str
    types: tuple[str, str, str]
    threads: int
    probes: list[Probe]

    def ptx(self):
        parts = (f"{each.code}\nadd.u64 %out, %out, {each.nbytes};\n" for each in self.probes)
        return f"{PROLOGUE}{''.join(parts)}ret;\n}}\n"

    def run(self, dev):
        """Each probe's answers by name, as bytes [case, index]."""
        ends = np.cumsum([each.nbytes for each in self.probes])
        answers = dev.zeros((CASES, int(ends[-1])), "uint8")
        given = dev.asarray(operands(*self.types))
        dev.load_ptx(self.ptx(), "probe").launch(CASES, self.threads, given, answers, int(ends[-1]))
        parts = np.split(answers.numpy(), ends[:-1], axis=1)
        return {each.name: part for each, part in zip(self.probes, parts, strict=True)}


def kernels():
    groups = defaultdict(list)
    groups["rows", "s32", "s32", "s32"] += row_transfers()
    for form, spelling in forms().items():
        types = tuple(map(form.type_of, "abc"))
        if form.opcode == "wgmma":
            family = f"wgmma{'' if form.n <= 24 else '-wide'}"
            groups[family, *types] += warpgroup_product(form, spelling)
        elif form.flags & {"load", "store"}:
            groups[f"wmma-{spelling.split('.')[2]}", *["s32"] * 3] += fragment_transfer(
                form, spelling
            )
        else:
            groups[form.opcode, *types] += product(form, spelling)
    for (family, *types), probes in groups.items():
        threads = 128 if family.startswith("wgmma") else 32
        yield Kernel("-".join([family, *types]), tuple(types), threads, probes)


KERNELS = list(kernels())
