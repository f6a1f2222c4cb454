"""The PTX that keeps up the taint bits of uses.py, and reports where a tainted value is used."""

from warpstore.checker.analysis.dataflow import results
from warpstore.checker.analysis.sites import type_of
from warpstore.checker.instrument.snippets import render_operand
from warpstore.checker.memory.plan import GuardPlan
from warpstore.ptx import tree

_CLEAN = "%wg_clean"


class Taint:
    def __init__(self, plan: GuardPlan) -> None:
        self._uses, self._dataflow = plan.uses, plan.accesses.dataflow
        self._code = plan.accesses.program.flow.code
        self._bits = {each: f"%wg_taint{n}" for n, each in enumerate(sorted(plan.uses.tainted))}

    def declarations(self) -> str:
        bits = [_CLEAN, *self._bits.values()] if self._bits else []
        return "".join(f".reg .pred {each}; setp.ne.u32 {each}, 0, 0;" for each in bits)

    def bit(self, node: int, operand: tree.Operand) -> str | None:
        name = operand.name if isinstance(operand, tree.Name) else ""
        return self._bits.get(self._dataflow.register(node, name))

    def is_used(self, node: int, names: list[str]) -> str:
        """Set %wg_test to whether any of these registers is tainted."""
        return self._any([self.bit(node, tree.Name(name)) for name in names], "%wg_test")

    def update(self, node: int) -> str:
        """Set the bits of an instruction's results. It goes before the instruction."""
        instruction = self._code[node]
        written = [bit for name in results(instruction) if (bit := self.bit(node, tree.Name(name)))]
        if not written:
            return ""
        operands = instruction.operands[1:]
        bits = [
            self.bit(node, each)
            if isinstance(each, tree.Name) and self._uses.carries(node, each.name)
            else None
            for each in operands
        ]
        text = ""
        if any(bits[:2]) and (
            text := self._of_first_two(instruction, *(b or _CLEAN for b in [*bits, None][:2]))
        ):
            bits[:2] = ["%wg_other"]
        text += self._any(bits, "%wg_test")
        return text + "".join(f"mov.pred {each}, %wg_test;" for each in written)

    def _of_first_two(self, instruction: tree.Instruction, first: str, second: str) -> str:
        """Set %wg_other to the taint of two operands, if one can make the other irrelevant."""
        opcode, kind, operands = instruction.opcode, type_of(instruction), instruction.operands
        if opcode == "selp":
            choice = render_operand(operands[3])
            return f"mov.pred %wg_other, {second}; @{choice} mov.pred %wg_other, {first};"
        is_integer = kind[:1] in ("s", "u") or kind in ("b16", "b32", "b64", "pred")
        if opcode not in ("and", "or", "mul", "mad") or not is_integer:
            return ""
        text = f"and.pred %wg_other, {first}, {second};"
        for bit, other in ((first, operands[2]), (second, operands[1])):
            if bit == _CLEAN:
                continue
            if kind == "pred":
                text += (
                    f"{'not' if opcode == 'or' else 'mov'}.pred %wg_test, {render_operand(other)};"
                )
            else:
                text += f"setp.ne.{kind} %wg_test, {render_operand(other)}, 0;"
            text += f"and.pred %wg_test, %wg_test, {bit}; or.pred %wg_other, %wg_other, %wg_test;"
        return text

    def _any(self, bits: list[str | None], target: str) -> str:
        first, *others = [each for each in bits if each] or [_CLEAN]
        joined = "".join(f"or.pred {target}, {target}, {each};" for each in others)
        return f"mov.pred {target}, {first}; {joined}"
