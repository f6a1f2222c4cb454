"""A probe is a few lines of PTX around one instruction form. `PROBES` holds them all."""

from typing import NamedTuple

from warpstore.backends.cpu import operations
from warpstore.backends.cpu.operations import width
from warpstore.backends.cpu.operations.table import expand


class Probe(NamedTuple):
    """`code` reads $a, $b, $c and $d, and writes $x and $y."""

    name: str
    code: str
    results: tuple[str, ...]
    sources: tuple[str, ...]
    family: str = "pure"


TRUTH_TABLES = [0x00, 0xFF, 0x96, 0xE8, 0xCA, 0x1A, *(1 << row for row in range(8))]


def spellings(*patterns):
    for pattern in patterns:
        for parts in expand(pattern.split(".")):
            yield ".".join(parts), parts


def pure_probes(operation):
    name, results, sources = operation.spelling, operation.results, operation.sources
    if operation.form.opcode == "lop3":
        written, other = ("$x|$y", ", $d") if len(results) == 2 else ("$x", "")
        for table in TRUTH_TABLES:
            code = f"{name} {written}, $a, $b, $c, {table}{other};"
            yield Probe(f"{name} {table:#04x}", code, results, sources[:3] + sources[4:])
        return
    if name in ("cvt.rzi.s8.bf16", "cvt.rzi.u8.bf16"):  # these assemble only into a byte
        code = f"{{ .reg .b8 byte; {name} byte, $a; mov.b16 $x, {{byte, 0}}; }}"
        yield Probe(name, code, results, sources)
        return
    read = [f"${letter}" for letter in "abcd"[: len(sources)]]
    before = after = ""
    if sources[-1] == "cc":
        before = f"selp.u32 %t, 1, 0, {read.pop()}; add.cc.u32 %t, %t, 0xffffffff; "
    if results[-1] == "cc":
        after = " addc.u32 %t, 0, 0; setp.ne.u32 $y, %t, 0;"
    if operation.form.type in ("f16", "bf16"):
        results = results[:1]  # setp takes no second destination for these
    written = "$x|$y" if results == ("pred", "pred") else "$x"
    yield Probe(name, f"{before}{name} {written}, {', '.join(read)};{after}", results, sources)


def carry_chains():
    for first, second in [("add.cc", "addc"), ("sub.cc", "subc")]:
        code = f"{first}.u32 $x, $a, $b; {second}.u32 $y, $c, $d;"
        yield Probe(f"{first} then {second}", code, ("u32", "u32"), ("u32",) * 4)


def atomics():
    patterns = [
        "and|or|xor|exch.b32|b64",
        "cas.b16|b32|b64",
        "add.u32|s32|u64|f32|f64",
        "add.noftz.f16|f16x2|bf16|bf16x2",
        "inc|dec.u32",
        "min|max.u32|s32|u64|s64",
    ]
    cells = {".global": "%global", ".shared": "%shared", "": "%generic"}
    for suffix, (action, *_, type_name) in spellings(*patterns):
        sources = (type_name,) * (3 if action == "cas" else 2)
        values = "$b, $c" if action == "cas" else "$b"
        for space, cell in cells.items():
            store = f"st{space}.b{width(type_name)} [{cell}], $a;"
            load = f"ld{space}.b{width(type_name)} $x, [{cell}];"
            name = f"atom{space}.{suffix}"
            code = f"{store} {name} $y, [{cell}], {values}; {load}"
            yield Probe(name, code, (type_name, type_name), sources, "atom")
            if action not in ("cas", "exch"):
                name = f"red{space}.{suffix}"
                code = f"{store} {name} [{cell}], $b; {load}"
                yield Probe(name, code, (type_name,), sources, "atom")


def wide_atomics():
    store, load = (
        "st.global.v2.b{0} [%global], {{$a, $b}};",
        "ld.global.v2.b{0} {{$x, $y}}, [%global];",
    )
    patterns = ["add.v2.f32", "add|min|max.noftz.v2.f16|bf16|f16x2|bf16x2"]
    for suffix, (*_, type_name) in spellings(*patterns):
        bits, name = width(type_name), f"red.global.{suffix}"
        code = f"{store.format(bits)} {name} [%global], {{$b, $b}}; {load.format(bits)}"
        yield Probe(name, code, (type_name,) * 2, (type_name,) * 2, "vector-atom")
    for action, values in [("exch", "new"), ("cas", "old, new")]:
        name = f"atom.global.{action}.b128"
        code = (
            f"{{ .reg .b128 old, new; mov.b128 old, {{$a, $c}}; mov.b128 new, {{$c, $a}}; "
            f"{store.format(64)} {name} old, [%global], {values}; {load.format(64)} }}"
        )
        yield Probe(name, code, ("b64",) * 2, ("b64",) * 3, "vector-atom")


def warp_collectives():
    for name, _ in spellings("shfl.sync.up|down|bfly|idx.b32"):
        code = f"{name} $x|$y, $a, $b, $c, -1;"
        yield Probe(name, code, ("b32", "pred"), ("b32",) * 3, "warp")
    # Among the edge cases $a is the same across a warp and $b differs in every lane.
    for members, mask in [("warp", "-1"), ("alternate lanes", "%alternate")]:
        for value in ("$a", "$b"):
            where = f"of {value[1]} over {members}"
            for name, parts in spellings("vote.sync.all|any|uni.pred", "vote.sync.ballot.b32"):
                for negation in ("", "!"):
                    code = f"setp.lt.s32 %q, {value}, 0; {name} $x, {negation}%q, {mask};"
                    yield Probe(
                        f"{name} {negation}{where}", code, (parts[-1],), ("b32",) * 2, "warp"
                    )
            for bits in ("b32", "b64"):
                name = f"match.any.sync.{bits}"
                code = f"{name} $x, {value}, {mask};"
                yield Probe(f"{name} {where}", code, ("b32",), (bits,) * 2, "warp")
                name = f"match.all.sync.{bits}"
                code = f"{name} $x|$y, {value}, {mask};"
                yield Probe(f"{name} {where}", code, ("b32", "pred"), (bits,) * 2, "warp")
            for name, _ in spellings("redux.sync.add|min|max.u32|s32", "redux.sync.and|or|xor.b32"):
                code = f"{name} $x, {value}, {mask};"
                yield Probe(f"{name} {where}", code, ("b32",), ("b32",) * 2, "warp")


def moves():
    for whole, half in [("b32", "b16"), ("b64", "b32")]:
        yield Probe(
            f"mov.{whole} pack", f"mov.{whole} $x, {{$a, $b}};", (whole,), (half,) * 2, "mov"
        )
        yield Probe(
            f"mov.{whole} unpack", f"mov.{whole} {{$x, $y}}, $a;", (half,) * 2, (whole,), "mov"
        )
    yield Probe("mov.b64 pack four", "mov.b64 $x, {$a, $b, $c, $d};", ("b64",), ("b16",) * 4, "mov")
    yield Probe("mov.b64 unpack four", "mov.b64 {_, $x, _, $y}, $a;", ("b16",) * 2, ("b64",), "mov")


PROBES = [
    *(probe for operation in operations.forms() for probe in pure_probes(operation)),
    *carry_chains(),
    *atomics(),
    *wide_atomics(),
    *warp_collectives(),
    *moves(),
]
