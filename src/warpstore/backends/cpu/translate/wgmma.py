"""`wgmma`: a warpgroup's asynchronous products, and their groups."""

from llvmlite import ir

from warpstore.backends.cpu.runtime import async_queue, wgmma
from warpstore.backends.cpu.runtime.tensor_core import POINT
from warpstore.backends.cpu.translate.emitter import Emitter, Handler
from warpstore.backends.cpu.translate.fragments import (
    Shape,
    element_bits,
    fragment_table,
    layout_of,
    product_table,
)
from warpstore.backends.cpu.translate.matrices import form_of, items_of
from warpstore.backends.cpu.translate.matrix_forms import MatrixForm
from warpstore.backends.cpu.translate.registers import Register
from warpstore.ptx import tree

# Sums of fp8 products keep only this many fraction bits, even in an f32 accumulator.
_FP8_PRECISION = 13


def complete_products(e: Emitter) -> None:
    """Complete the warp's products, if this function has any that can be in flight."""
    if e.accumulators.names and e.accumulators.may_be_pending:
        e.service(async_queue.wait_group, async_queue.PRODUCTS, -1)
        e.accumulators.may_be_pending = False


def _multiply(e: Emitter) -> None:
    e.require_target("sm_90a")
    form = form_of(e)
    bits, is_float = element_bits(form.type_of("a")), form.type_of("d") != "s32"
    in_registers = any(isinstance(each, tree.Vector) for each in e.instruction.operands[1:2])
    count = 4 + 2 * is_float + (2 - in_registers) * (bits == 16)
    d, a, b, adds, *options = e.operands(count)
    signs = [e.immediate(each, (-1, 1)) for each in options[:2]]
    *_, a_is_transposed, b_is_transposed = 0, 0, *(e.immediate(x, (0, 1)) for x in options[2:])
    precision = _FP8_PRECISION if bits == 8 else POINT
    table = e.unit.record(
        wgmma.Form,
        product=product_table(e.unit, form, form.k, precision, signs.count(-1) == 1),
        bits=bits,
        a=_pass_a(e, form, a) if in_registers else 0,
        d=_fragment(e, form, "d", _accumulator_places(e, form, d)),
        a_is_transposed=a_is_transposed,
        b_is_transposed=b_is_transposed,
    )
    descriptors = 0 if in_registers else e.word(a, "u64"), e.word(b, "u64")
    frame = e.accumulators.frame
    e.service(wgmma.multiply_async, e.site(), frame, table, *descriptors, e.word(adds, "pred"))
    e.accumulators.may_be_pending = e.accumulators.is_uncommitted = True


def _fragment(e: Emitter, form: MatrixForm, matrix: str, places: list[int]) -> ir.Value:
    strides = Shape.of(form).row_major(matrix)
    return fragment_table(e.unit, layout_of(form, matrix), strides, 32, places)


def _accumulator_places(e: Emitter, form: MatrixForm, operand: tree.Operand) -> list[int]:
    places = []
    for item in items_of(e, operand, layout_of(form, "d").registers):
        register = e.find(item.name) if isinstance(item, tree.Name) else None
        if not isinstance(register, Register) or register.offset is None:
            raise e.malformed("the destination is not a register")
        places.append(register.offset)
    return places


def _pass_a(e: Emitter, form: MatrixForm, operand: tree.Operand) -> ir.Value:
    places = [0, 4, 8, 12]
    for place, item in zip(places, items_of(e, operand, len(places)), strict=True):
        e.builder.store(e.read(item, "b32"), e.offset_pointer(e.accumulators.frame, place))
    return _fragment(e, form, "a", places)


def _fence(e: Emitter) -> None:
    """Ignore the fence: a product sees every write of its accumulators that came before it."""
    e.require_target("sm_90a")


def _commit(e: Emitter) -> None:
    e.require_target("sm_90a")
    e.service(wgmma.commit_products, e.site())
    e.accumulators.is_uncommitted = False


def _wait(e: Emitter) -> None:
    e.require_target("sm_90a")
    e.service(wgmma.wait_for_products, e.site(), e.word(e.operands(1)[0]))


HANDLERS: dict[str, Handler] = {
    "wgmma.mma_async": _multiply,
    "wgmma.fence": _fence,
    "wgmma.commit_group": _commit,
    "wgmma.wait_group": _wait,
}
