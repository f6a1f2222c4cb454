"""Integer arithmetic."""

from .bits import Bits
from .table import Form, instruction, lanewise

SIGNED = "s16|s32|s64"
INTEGER = f"u16|u32|u64|{SIGNED}"
_PACKED = "u16x2|s16x2"
_CARRYING = "u32|u64|s32|s64"


@instruction("T = T T", f"add.{INTEGER}|{_PACKED}", "add.sat.s32")
@lanewise
def add(form: Form, a: Bits, b: Bits) -> Bits:
    return a.call("sadd.sat", b) if "sat" in form else a + b


@instruction("T = T T", f"sub.{INTEGER}", "sub.sat.s32")
def subtract(form: Form, a: Bits, b: Bits) -> Bits:
    return a.call("ssub.sat", b) if "sat" in form else a - b


@instruction("T = T T", f"mul.lo|hi.{INTEGER}", "mul24.lo|hi.u32|s32")
@instruction("W = T T", "mul.wide.u16|u32|s16|s32")
def multiply(form: Form, a: Bits, b: Bits) -> Bits:
    width = a.width
    if form.opcode.endswith("24"):
        return (a.to(24).to(48) * b.to(24).to(48)).field(16 if "hi" in form else 0, width)
    if "lo" in form:
        return a * b
    product = a.to(2 * width) * b.to(2 * width)
    return product if "wide" in form else product.field(width, width)


@instruction("T = T T T", f"mad.lo|hi.{INTEGER}", "mad24.lo|hi.u32|s32", "mad|mad24.hi.sat.s32")
@instruction("W = T T W", "mad.wide.u16|u32|s16|s32")
def multiply_add(form: Form, a: Bits, b: Bits, c: Bits) -> Bits:
    return add(form, multiply(form, a, b), c)


@instruction("T = T T T", f"sad.{INTEGER}")
def add_absolute_difference(form: Form, a: Bits, b: Bits, c: Bits) -> Bits:
    return c + (a.max(b) - a.min(b))


@instruction("T = T T", f"div|rem.{INTEGER}")
def divide(form: Form, a: Bits, b: Bits) -> Bits:
    builder = a.builder
    # The host traps on a zero divisor and on MIN / -1. Dividing by one instead gives the GPU's
    # wrapped result for the latter.
    traps = b == 0
    if a.is_signed:
        traps |= (a == -(1 << a.width - 1)) & (b == -1)
    instructions = {"div": (builder.udiv, builder.sdiv), "rem": (builder.urem, builder.srem)}
    result = instructions[form.opcode][a.is_signed](a.value, traps.select(1, b).value)
    return (b == 0).select(-1, Bits(builder, result))


@instruction("T = T", f"abs.{SIGNED}")
def absolute(form: Form, a: Bits) -> Bits:
    return abs(a)


@instruction("T = T", f"neg.{SIGNED}")
def negate(form: Form, a: Bits) -> Bits:
    return -a


@instruction("T = T T", f"min|max.{INTEGER}|{_PACKED}", "min|max.relu.s32|s16x2")
@lanewise
def extremum(form: Form, a: Bits, b: Bits) -> Bits:
    result = a.min(b) if form.opcode == "min" else a.max(b)
    return result.max(0) if "relu" in form else result


@instruction("b32 = D T b32", "dp4a.u32|s32.u32|s32", "dp2a.lo|hi.u32|s32.u32|s32")
def dot_product(form: Form, a: Bits, b: Bits, total: Bits) -> Bits:
    left = a.split(8 if form.opcode == "dp4a" else 16)
    right = b.split(8)[2 if "hi" in form else 0 :]
    for x, y in zip(left, right, strict=False):
        total += x.to(32) * y.to(32)
    return total


@instruction("T cc = T T", f"add|sub.cc.{_CARRYING}")
@instruction("T cc = T T cc", f"addc|subc.cc.{_CARRYING}")
@instruction("T = T T cc", f"addc|subc.{_CARRYING}")
def add_with_carry(form: Form, a: Bits, b: Bits, carry: Bits | None = None) -> tuple[Bits, ...]:
    # Subtraction adds the complement, so after it the flag is set when there was no borrow.
    subtracts = form.opcode.startswith("sub")
    if carry is None:
        carry = a.constant(subtracts, 1)
    wide = a.width + 1
    total = a.unsigned.to(wide) + (~b if subtracts else b).unsigned.to(wide) + carry.to(wide)
    return (total.to(a.width), total.top_bit) if "cc" in form else (total.to(a.width),)


@instruction("T cc = T T T", f"mad.lo|hi.cc.{_CARRYING}")
@instruction("T cc = T T T cc", f"madc.lo|hi.cc.{_CARRYING}")
@instruction("T = T T T cc", f"madc.lo|hi.{_CARRYING}")
def multiply_add_with_carry(
    form: Form, a: Bits, b: Bits, c: Bits, carry: Bits | None = None
) -> tuple[Bits, ...]:
    return add_with_carry(form, multiply(form, a, b), c, carry)
