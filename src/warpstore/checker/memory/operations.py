"""The PTX that depends on what an access does: its size, and what replaces it if it is skipped."""

from warpstore.checker.analysis.classifier import sites_of
from warpstore.checker.analysis.dataflow import results
from warpstore.checker.analysis.sites import Role, Shape, Site, type_of
from warpstore.checker.analysis.transfers import (
    coordinates_of,
    matrix_rows,
    multicast_mask,
    source_size,
    tensor_operand,
)
from warpstore.checker.instrument.snippets import render_operand
from warpstore.checker.layout import Queue
from warpstore.checker.memory.accesses import Access, Accesses
from warpstore.ptx import tree

_VECTORS = ("v2", "v4", "v8")
_MAX_CLUSTER = 16


def measure(access: Access, accesses: Accesses, nothing: str) -> str:
    """Put a located access's size in %wg_bytes, and branch to `nothing` if it accesses nothing.

    The global side of a tensor copy is reduced to its last byte.
    """
    site, instruction = access.site, access.site.instruction
    if access.is_through_map:
        listed = ", ".join(map(render_operand, coordinates_of(instruction)))
        return f"""
            {_map(instruction)} call (%wg_address), __ws_guard_box_end, (%wg_wide, {listed});
            setp.eq.u64 %wg_test, %wg_address, 0; @%wg_test bra {nothing}; mov.u32 %wg_bytes, 1;
        """
    text = _size(site)
    if site.queue is Queue.COPIES and site.reads and (size := source_size(instruction)):
        if accesses.is_predicate(access.node, size):
            return f"{text} @{render_operand(size)} bra {nothing};"
        text += f"min.u32 %wg_bytes, %wg_bytes, {render_operand(size)};"
    elif site.shape is not Shape.BULK:
        return text
    return f"{text} setp.eq.u32 %wg_test, %wg_bytes, 0; @%wg_test bra {nothing};"


def stand_in(instruction: tree.Instruction) -> str:
    """Do what the kernel needs of a skipped access: give zeros, or complete at an mbarrier."""
    if barrier := mbarrier_of(instruction):
        return _size(next(sites_of(instruction))) + _complete(instruction, barrier)
    if instruction.opcode == "wmma":
        bits = 64 if "f64" in instruction.modifiers else 32
        return "".join(f"mov.b{bits} {name}, 0;" for name in results(instruction))
    if not results(instruction):
        return ""
    vector = "".join(f".{each}" for each in instruction.modifiers if each in _VECTORS)
    bits, target = tree.TYPE_BITS[type_of(instruction)], instruction.operands[0]
    return f"ld.global{vector}.b{bits} {render_operand(target)}, [%wg_area];"


def mbarrier_of(instruction: tree.Instruction) -> tree.Address | None:
    """Return the address of the mbarrier at which an asynchronous access completes, if any."""
    return next((s.address for s in sites_of(instruction) if s.role is Role.SIGNAL), None)


def _size(site: Site) -> str:
    operands = site.instruction.operands
    if site.shape is Shape.BULK:
        return f"mov.u32 %wg_bytes, {render_operand(operands[2])};"
    if site.shape is Shape.BOX:
        return f"{_map(site.instruction)} call (%wg_bytes), __ws_guard_box_bytes, (%wg_wide);"
    if site.shape is Shape.FIXED:
        return f"mov.u32 %wg_bytes, {site.nbytes};"
    rows, elements, bits = matrix_rows(site)
    stride = render_operand(operands[2]) if len(operands) > 2 else elements
    return f"""
        mov.u32 %wg_bytes, {stride};
        mad.lo.u32 %wg_bytes, %wg_bytes, {(rows - 1) * bits}, {elements * bits};
        shr.u32 %wg_bytes, %wg_bytes, 3;
    """


def _map(instruction: tree.Instruction) -> str:
    """Put the generic address of a tensor copy's map in %wg_wide."""
    address = tensor_operand(instruction)
    return f"add.s64 %wg_wide, {address.base}, {address.offset};"


def _complete(instruction: tree.Instruction, barrier: tree.Address) -> str:
    """Count %wg_bytes as arrived at an mbarrier, in each block that a copy was meant for."""
    complete = "mbarrier.complete_tx.relaxed.cluster"
    if not (mask := multicast_mask(instruction)):
        return f"{complete}.shared::cluster.b64 {render_operand(barrier)}, %wg_bytes;"
    return f"""
        cvt.u32.u16 %wg_word, {render_operand(mask)}; mov.u32 %wg_offset, 0;
        cvt.u32.u32 %wg_shared, {barrier.base}; add.s32 %wg_shared, %wg_shared, {barrier.offset};
        $wg_next_block:
        bfe.u32 %wg_variable, %wg_word, %wg_offset, 1; setp.ne.u32 %wg_test, %wg_variable, 0;
        @%wg_test mapa.shared::cluster.u32 %wg_variable, %wg_shared, %wg_offset;
        @%wg_test {complete}.shared::cluster.b64 [%wg_variable], %wg_bytes;
        add.u32 %wg_offset, %wg_offset, 1; setp.lt.u32 %wg_test, %wg_offset, {_MAX_CLUSTER};
        @%wg_test bra $wg_next_block;
    """
