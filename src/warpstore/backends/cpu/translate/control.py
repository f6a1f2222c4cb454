"""Branches, returns, `exit` and `trap`."""

from llvmlite import ir

from warpstore.backends.cpu.runtime import fibers, services
from warpstore.backends.cpu.translate.emitter import Emitter, Handler
from warpstore.backends.cpu.translate.scopes import Label
from warpstore.backends.cpu.translate.unit import I32, I64, POINTER
from warpstore.ptx import tree


def burn_fuel(e: Emitter) -> None:
    """Emit a preemption check. Every loop and recursion has one, so no thread starves the rest."""
    builder = e.builder
    fuel = builder.sub(e.state("fuel"), I64(1))
    e.set_state("fuel", fuel)
    with e.if_unlikely(builder.icmp_signed("<=", fuel, I64(0))):
        # The call preserves no register, so the livelock detector sees all the state on the stack.
        refuel = e.unit.service_wrapper(services.refuel, "preserve_nonecc")
        builder.call(refuel, [e.thread, e.site(), stack_pointer(e)])


def stack_pointer(e: Emitter) -> ir.Value:
    save = e.unit.module.declare_intrinsic("llvm.stacksave.p0", (), ir.FunctionType(POINTER, []))
    return e.builder.ptrtoint(e.builder.call(save, []), I64)


def jump(e: Emitter, block: ir.Block) -> None:
    """Emit an unconditional branch. The code up to the next label is unreachable."""
    e.registers.leave_block()
    e.builder.branch(block)
    e.builder.position_at_end(e.function.append_basic_block())


def _label(e: Emitter, name: str) -> Label:
    label = e.names.find(name)
    if not isinstance(label, Label):
        raise e.malformed(f"{name} is not a label")
    return label


def _name(e: Emitter, operand: tree.Operand) -> str:
    if not isinstance(operand, tree.Name):
        raise e.malformed("expected a label")
    return operand.name


def forward_target(e: Emitter) -> ir.Block | None:
    """Return the target block if the instruction is a plain forward branch, and otherwise None."""
    if e.instruction.opcode != "bra":
        return None
    label = _label(e, _name(e, e.operands(1)[0]))
    return None if label.placed else label.block


def _branch(e: Emitter) -> None:
    label = _label(e, _name(e, e.operands(1)[0]))
    if label.placed:
        burn_fuel(e)
    jump(e, label.block)


def _branch_indexed(e: Emitter) -> None:
    index, name = e.operands(2)
    table = e.names.find(_name(e, name))
    if not isinstance(table, tree.Targets):
        raise e.malformed("expected a list of branch targets")
    labels = [_label(e, target) for target in table.targets]
    if any(label.placed for label in labels):
        burn_fuel(e)
    chosen, outside = e.read(index, "u32"), e.function.append_basic_block()
    e.registers.leave_block()
    switch = e.builder.switch(chosen, outside)
    for number, label in enumerate(labels):
        switch.add_case(I32(number), label.block)
    e.builder.position_at_end(outside)
    e.stop("the index of a branch is outside its table")


def _return(e: Emitter) -> None:
    jump(e, e.exit)


def _exit(e: Emitter) -> None:
    if e.source.kind == "func":
        e.service(fibers.exit_thread)
    jump(e, e.exit)


def _trap(e: Emitter) -> None:
    e.stop("the kernel executed a trap")


HANDLERS: dict[str, Handler] = {
    "bra": _branch,
    "brx": _branch_indexed,
    "ret": _return,
    "exit": _exit,
    "trap": _trap,
    "brkpt": _trap,
}
