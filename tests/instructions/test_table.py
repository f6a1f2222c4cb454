"""What the rest of the cpu device may assume of the table, and of the code that it emits."""

import re

import pytest
from llvmlite import binding, ir

from warpstore.backends.cpu import operations


def emit_into(module, operation):
    def types(names):
        return [ir.IntType(operations.width(name)) for name in names]

    returned = ir.LiteralStructType(types(operation.results))
    signature = ir.FunctionType(returned, types(operation.sources))
    function = ir.Function(module, signature, operation.spelling)
    builder = ir.IRBuilder(function.append_basic_block())
    results = returned(ir.Undefined)
    for at, value in enumerate(operation.emit(builder, function.args)):
        results = builder.insert_value(results, value, at)
    builder.ret(results)
    return function


def look_up(spelling):
    opcode, *modifiers = spelling.split(".")
    return operations.lookup(opcode, modifiers)


@pytest.mark.parametrize(
    "spelling",
    [
        "add",
        "add.f32.f32",
        "add.rn.rz.f32",
        "add.sat.sat.s32",
        "add.sat.u32",
        "add.rn.f32x2",
        "fma.rn.oob.f16",
        "cvt.f32.s32",
        "cvt.rs.f16x2.f32",
        "ld.global.f32",
    ],
)
def test_a_form_that_is_not_implemented_is_not_found(spelling):
    assert look_up(spelling) is None


def test_only_the_order_of_types_matters():
    assert look_up("cvt.rn.satfinite.relu.f16.f32") is look_up("cvt.rn.relu.satfinite.f16.f32")
    assert look_up("cvt.u32.u16").sources == look_up("cvt.u16.u32").results == ("u16",)


@pytest.mark.parametrize(
    ("spelling", "limit"),
    [
        ("add.s32", 1),
        ("mad.lo.s32", 2),
        ("mul.wide.u32", 3),
        ("shl.b32", 3),
        ("setp.lt.f32", 4),
        ("add.f32", 7),
        ("fma.rn.f32", 8),
    ],
)
def test_common_instructions_stay_short(spelling, limit):
    operation = look_up(spelling)
    (block,) = emit_into(ir.Module(), operation).blocks
    overhead = len(operation.results) + 1
    assert sum(each.opname != "bitcast" for each in block.instructions) - overhead <= limit


@pytest.mark.parametrize("triple", ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"])
def test_the_plainest_host_needs_no_library_but_libm(triple):
    # One form of each opcode, choice of types, and kind of rounding.
    module, chosen = ir.Module(), {}
    for operation in operations.forms():
        form = operation.form
        if form.opcode != "set":
            chosen[form.opcode, form.types, "rn" in form, "approx" in form] = operation
    for operation in chosen.values():
        emit_into(module, operation)
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        target = binding.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip(f"this llvmlite cannot compile for {triple}")
    module.triple = triple
    assembly = target.create_target_machine(opt=1).emit_assembly(
        binding.parse_assembly(str(module))
    )

    # Local labels and our own functions have a dot in their names.
    calls = re.findall(r"^\t(?:callq?|jmpq?|bl?)\t(\w+)(?:@PLT)?(?:\s|$)", assembly, re.M)
    addresses = re.findall(r"\$([A-Za-z_]\w*),", assembly)
    external = {name.removesuffix("f") for name in calls + addresses}
    assert external <= {"fma", "rint", "trunc", "floor", "ceil"}
    # Baseline x86-64 has no fused multiply-add, which shows that the search finds calls.
    assert "fma" in external or triple.startswith("aarch64")
