"""`mma`, `wmma`, `ldmatrix`, `stmatrix` and `movmatrix`.

An H100 has no instruction for some forms, and ptxas builds those from others. So does this module,
in the same way, since that decides how the result is rounded.
"""

from collections.abc import Sequence

from llvmlite import ir

from warpstore.backends.cpu.operations import apply
from warpstore.backends.cpu.runtime import matrices
from warpstore.backends.cpu.runtime.records import WORD
from warpstore.backends.cpu.runtime.tensor_core import POINT
from warpstore.backends.cpu.translate.addresses import Access, address_in, locate, stated_space
from warpstore.backends.cpu.translate.emitter import Emitter, Handler
from warpstore.backends.cpu.translate.fragments import (
    AXES,
    Layout,
    Shape,
    fragment_table,
    has_quad_pairs,
    layout_of,
    product_table,
)
from warpstore.backends.cpu.translate.matrix_forms import ELEMENT_BITS, MatrixForm, forms
from warpstore.backends.cpu.translate.unit import I32, I64, POINTER, Unsupported
from warpstore.ptx import tree

Registers = list[ir.Value]

_SPACES = ("global", "shared", "shared::cta")
# Where each matrix's registers are in the frame. With `ldmatrix`, a row's address comes first.
_PLACES = {"a": 0, "b": 64, "c": 128, "d": 192}
_MATRIX_COUNTS = {"x1": 1, "x2": 2, "x4": 4}
# By whether it is transposed. The axes are the matrix, its row and its column.
_ROWS = {False: "c0 x0 x1 | c1 c2 r0 r1 r2", True: "r0 x0 x1 | r1 r2 c0 c1 c2"}
_ROW_STRIDES = {"x": 64, "r": 8, "c": 1}
_ROUNDINGS = ("rn", "rz", "rm", "rp")
_MINUS_ZERO = 1 << 31


def form_of(e: Emitter) -> MatrixForm:
    modifiers = [each for each in e.instruction.modifiers if each not in _SPACES]
    if (form := MatrixForm.parse(e.instruction.opcode, modifiers)) not in forms():
        raise Unsupported
    return form


def items_of(e: Emitter, operand: tree.Operand, count: int) -> tuple[tree.Operand, ...]:
    items = operand.items if isinstance(operand, tree.Vector) else (operand,)
    if len(items) != count:
        raise e.malformed(f"expected a vector of {count}")
    return items


def _fragment_items(
    e: Emitter, form: MatrixForm, matrix: str, operand: tree.Operand
) -> tuple[tree.Operand, ...]:
    """Return a fragment's registers. `wmma` repeats those of an f16 operand to make eight."""
    repeats = form.opcode == "wmma" and matrix in "ab" and form.type_of(matrix) == "f16"
    return items_of(e, operand, 8 if repeats else layout_of(form, matrix).registers)


def _read(e: Emitter, form: MatrixForm, matrix: str, operand: tree.Operand) -> Registers:
    kind = form.type_of(matrix) if form.type_of(matrix) in ("f32", "f64") else "b32"
    items = _fragment_items(e, form, matrix, operand)[: layout_of(form, matrix).registers]
    return [e.read(each, kind) for each in items]


def _write(e: Emitter, items: Sequence[tree.Operand], values: Registers) -> None:
    for index, item in enumerate(items):
        e.write(item, values[index % len(values)])


def _places(matrix: str, layout: Layout) -> range:
    size = max(layout.bits, 32) // 8
    return range(_PLACES[matrix], _PLACES[matrix] + size * layout.registers, size)


def _to_frame(e: Emitter, matrix: str, layout: Layout, values: Registers) -> None:
    for place, value in zip(_places(matrix, layout), values, strict=True):
        e.builder.store(value, e.offset_pointer(e.operand_frame, place))


def _from_frame(e: Emitter, matrix: str, layout: Layout) -> Registers:
    pointers = (e.offset_pointer(e.operand_frame, place) for place in _places(matrix, layout))
    return [e.builder.load(each, typ=ir.IntType(max(layout.bits, 32))) for each in pointers]


def _multiply(e: Emitter) -> None:
    form = form_of(e)
    target, *sources = e.operands(4)
    a, b, c = (_read(e, form, *each) for each in zip("abc", sources, strict=True))
    if form.type_of("a") == "f64" or has_quad_pairs(form):
        d = _chain_of_fmas(e, form, a, b, c)
    elif form.type_of("a") in ("e4m3", "e5m2"):
        d = _through_f16(e, form, a, b, c)
    elif form.type_of("c") != form.type_of("d"):
        d = _through_f32(e, form, a, b, c)
    else:
        group = 4 if (form.opcode, form.type_of("a")) == ("wmma", "tf32") else form.k
        d = _on_tensor_core(e, form, group, a, b, c)
    _write(e, _fragment_items(e, form, "d", target), d)


def _pass_operands(e: Emitter, form: MatrixForm, cell_bits: int, *values: Registers) -> ir.Value:
    """Put A, B and C in the frame, and return the `Fragments` that describe it."""
    tables = {}
    for matrix in "abcd":
        layout, strides = layout_of(form, matrix), Shape.of(form).row_major(matrix)
        tables[matrix] = fragment_table(e.unit, layout, strides, cell_bits, _places(matrix, layout))
    for matrix, registers in zip("abc", values, strict=True):
        _to_frame(e, matrix, layout_of(form, matrix), registers)
    return e.unit.record(matrices.Fragments, **tables)


def _on_tensor_core(e: Emitter, form: MatrixForm, group: int, *values: Registers) -> Registers:
    fragments = _pass_operands(e, form, 32, *values)
    product = product_table(e.unit, form, group, POINT)
    e.service(matrices.multiply_fragments, e.site(), e.operand_frame, fragments, product)
    return _from_frame(e, "d", layout_of(form, "d"))


def _through_f16(
    e: Emitter, form: MatrixForm, a: Registers, b: Registers, c: Registers
) -> Registers:
    """Multiply the low halves of the fp8 registers as f16, then the high halves, and add C."""
    result = form.type_of("d")
    half = form._replace(k=form.k // 2, types=(result, "f16", "f16", result))
    total = [I32(0)] * len(c)
    for index in range(2):
        a_half, b_half = (
            [apply(e.builder, f"cvt.rn.f16x2.{kind}x2", e.split(each, 2)[index]) for each in values]
            for kind, values in zip(form.types[1:3], (a, b), strict=True)
        )
        total = _on_tensor_core(e, half, half.k, a_half, b_half, total)
    add = "add.f32" if result == "f32" else "add.f16x2"
    return [apply(e.builder, add, *pair) for pair in zip(total, c, strict=True)]


def _through_f32(
    e: Emitter, form: MatrixForm, a: Registers, b: Registers, c: Registers
) -> Registers:
    builder = e.builder
    if form.type_of("c") == "f16":
        c = [apply(builder, "cvt.f32.f16", half) for each in c for half in e.split(each, 2)]
    d = _on_tensor_core(e, form._replace(types=("f32", "f32")), form.k, a, b, c)
    if form.type_of("d") == "f32":
        return d
    pairs = zip(d[1::2], d[::2], strict=True)
    return [apply(builder, "cvt.rn.f16x2.f32", high, low) for high, low in pairs]


def _chain_of_fmas(e: Emitter, form: MatrixForm, *values: Registers) -> Registers:
    shape = Shape.of(form)

    def element(builder: ir.IRBuilder, row: ir.Value, column: ir.Value, c: ir.Value) -> ir.Value:
        def cell(start: ir.Value, index: int) -> ir.Value:
            pointer = builder.inttoptr(builder.add(start, I64(index * WORD)), POINTER)
            return builder.load(pointer, typ=I64)

        pairs = [(cell(row, k), cell(column, k * shape.n)) for k in range(shape.k)]
        return (_f16_element if has_quad_pairs(form) else _f64_element)(builder, form, pairs, c)

    fragments, function = _pass_operands(e, form, 64, *values), e.unit.helper(form, element)
    frame = e.operand_frame
    e.service(matrices.multiply_by_element, e.site(), frame, fragments, shape.n, shape.k, function)
    return _from_frame(e, "d", layout_of(form, "d"))


def _f64_element(
    builder: ir.IRBuilder, form: MatrixForm, pairs: list[tuple[ir.Value, ir.Value]], c: ir.Value
) -> ir.Value:
    rounding = next((each for each in _ROUNDINGS if each in form.flags), "rn")
    for pair in pairs:
        c = apply(builder, f"fma.{rounding}.f64", *pair, c)
    return c


def _f16_element(
    builder: ir.IRBuilder, form: MatrixForm, pairs: list[tuple[ir.Value, ir.Value]], c: ir.Value
) -> ir.Value:
    def widen(half: ir.Value) -> ir.Value:
        return apply(builder, "cvt.f32.f16", builder.trunc(half, ir.IntType(16)))

    def add(addend: ir.Value, terms: list[tuple[ir.Value, ir.Value]], zero: int) -> ir.Value:
        total = I32(zero)
        for pair in terms:
            total = apply(builder, "fma.rn.f32", *map(widen, pair), total)
        return apply(builder, "add.f32", total, addend)

    addend = widen(c) if form.type_of("c") == "f16" else builder.trunc(c, I32)
    if form.type_of("d") == "f32":
        return add(addend, pairs, 0)
    total = add(add(addend, pairs[:2], _MINUS_ZERO), pairs[2:], _MINUS_ZERO)
    return apply(builder, "cvt.rn.f16.f32", total)


def _transfer_fragment(e: Emitter) -> None:
    form = form_of(e)
    (matrix,) = form.flags & AXES.keys()
    stores, operands = matrix == "d", e.operands(2, 3)
    address, registers = operands[:2] if stores else operands[1::-1]
    layout, shape = layout_of(form, matrix), Shape.of(form)
    outer, inner = AXES[matrix] if form.layouts == ("row",) else AXES[matrix][::-1]
    length = getattr(shape, inner)
    line_bytes = length * layout.bits // 8
    stride = I64(line_bytes)
    if len(operands) == 3:
        bits = e.builder.mul(e.word(operands[2]), I64(ELEMENT_BITS[form.types[0]]))
        stride = e.builder.lshr(bits, I64(3))
    places = _places(matrix, layout)
    fragment = fragment_table(e.unit, layout, {outer: length, inner: 1}, layout.bits, places)
    access = Access(stated_space(e), max(layout.bits // 8, 1), "store" if stores else "load")
    if stores:
        _to_frame(e, matrix, layout, _read(e, form, matrix, registers))
    place = address_in(e, address, access.space), access.word, stride
    lines = getattr(shape, outer), line_bytes
    e.service(matrices.transfer_fragment, e.site(), e.operand_frame, fragment, *place, *lines)
    if not stores:
        _write(e, _fragment_items(e, form, matrix, registers), _from_frame(e, matrix, layout))


def _row_table(e: Emitter, count: int, is_transposed: bool) -> tuple[Layout, ir.Value]:
    layout = Layout(_ROWS[is_transposed], 16, 2 * count)
    return layout, fragment_table(e.unit, layout, _ROW_STRIDES, 16, _places("d", layout))


def _transfer_rows(e: Emitter) -> None:
    e.allow(["sync", "aligned", "m8n8", "trans", "shared", "shared::cta", "b16"], _MATRIX_COUNTS)
    stores, count = e.instruction.opcode == "stmatrix", e.choice(_MATRIX_COUNTS)
    address, registers = e.operands(2)[:: 1 if stores else -1]
    items = items_of(e, registers, count)
    layout, fragment = _row_table(e, count, "trans" in e.instruction.modifiers)
    if stores:
        _to_frame(e, "d", layout, [e.read(each, "b32") for each in items])
    # Only the first lanes name rows. Reading the address first keeps its register's value cached.
    access = Access(stated_space(e), matrices.ROW_BYTES, "store" if stores else "load")
    address_in(e, address, access.space)
    with e.builder.if_then(e.builder.icmp_unsigned("<", e.constant("lane"), I64(8 * count))):
        e.builder.store(e.as_word(locate(e, address, access)), e.operand_frame)
    e.service(matrices.transfer_rows, e.site(), e.operand_frame, fragment, 8 * count, stores)
    if not stores:
        _write(e, items, _from_frame(e, "d", layout))


def _transpose(e: Emitter) -> None:
    e.allow(["sync", "aligned", "m8n8", "trans", "b16"])
    target, source = e.operands(2)
    (layout, old), (_, new) = _row_table(e, 1, False), _row_table(e, 1, True)
    _to_frame(e, "d", layout, [e.read(source, "b32")])
    e.service(matrices.rearrange, e.site(), e.operand_frame, old, new)
    _write(e, [target], _from_frame(e, "d", layout))


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(["mma", "wmma.mma"], _multiply),
    **dict.fromkeys(["wmma.load", "wmma.store"], _transfer_fragment),
    **dict.fromkeys(["ldmatrix", "stmatrix"], _transfer_rows),
    "movmatrix": _transpose,
}
