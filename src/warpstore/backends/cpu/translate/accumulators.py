"""The registers that `wgmma` accumulates in, which live in the frame so that it can write late.

A read between the instruction and its completion gets the old value. But a compiler may itself
copy or spill an accumulator there, and Triton adds up partial sums of fp8 before it commits their
products. ptxas makes those uses wait, so here they complete the warp's products first.
"""

from llvmlite import ir

from warpstore.backends.cpu.translate.registers import Register
from warpstore.backends.cpu.translate.unit import I8, I64, POINTER
from warpstore.ptx import tree

# The frame starts with room for the registers of A.
_FIRST_OFFSET = 16


class Accumulators:
    def __init__(self, source: tree.Function, prologue: ir.IRBuilder) -> None:
        self.names = {
            name
            for each in tree.walk(source.body or tree.Scope(()))
            if isinstance(each, tree.Instruction) and each.opcode == "wgmma"
            for name in tree.names(each.operands[:1])
        }
        # Whether a product can be in flight at the instruction that is being translated.
        self.may_be_pending = True
        # Whether that instruction is between a product and its `wgmma.commit_group`.
        self.is_uncommitted = False
        self._prologue, self._nbytes = prologue, _FIRST_OFFSET
        if self.names:
            self.frame = prologue.alloca(I64)
            self.frame.type = POINTER

    def pin(self, register: Register) -> None:
        if register.offset is None:
            register.offset = self._nbytes
            register.slot = self._prologue.gep(self.frame, [I64(self._nbytes)], source_etype=I8)
            self._prologue.store(ir.IntType(register.width)(0), register.slot)
            self._nbytes += max(register.width // 8, 4)

    def are_awaited_by(self, instruction: tree.Instruction) -> bool:
        """Say whether the instruction is a compiler's use of an accumulator, which must wait."""
        if not self.names or instruction.opcode == "wgmma":
            return False
        is_result = any(each.startswith(("global", "shared")) for each in instruction.modifiers)
        is_move = instruction.opcode in ("mov", "selp", "st", "call") and not is_result
        is_used = not self.names.isdisjoint(tree.names(instruction.operands))
        return is_used and (is_move or self.is_uncommitted)

    def finish(self) -> int:
        """Give the frame its size, and return that."""
        if self.names:
            self.frame.allocated_type = ir.ArrayType(I64, -(-self._nbytes // 8))
        return self._nbytes
