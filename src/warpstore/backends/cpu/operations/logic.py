"""Boolean functions, shifts, bit fields and byte permutations."""

import operator
from collections.abc import Callable

from .bits import Bits, join, outlined
from .integer import INTEGER
from .table import Form, instruction

UNTYPED = "b16|b32|b64"
CONNECTIVES: dict[str, Callable[[Bits, Bits], Bits]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}

# Each mode of `prmt` is shorthand for four plain selectors, picked by the low two bits of its own.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@instruction("T = T T", f"and|or|xor.pred|{UNTYPED}")
def connect(form: Form, a: Bits, b: Bits) -> Bits:
    return CONNECTIVES[form.opcode](a, b)


@instruction("T = T", f"not.pred|{UNTYPED}")
def invert(form: Form, a: Bits) -> Bits:
    return ~a


@instruction("T = T", f"cnot.{UNTYPED}")
def is_zero(form: Form, a: Bits) -> Bits:
    return (a == 0).to(a.width)


@instruction("T = T T T b32", "lop3.b32")
def apply_truth_table(form: Form, a: Bits, b: Bits, c: Bits, truth_table: Bits) -> Bits:
    # A tree of multiplexers. The table is an immediate, so LLVM folds most of it away.
    rows = [bit.signed.to(32) for bit in truth_table.to(8).split(1)]
    for selector in (c, b, a):
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [low ^ (selector & (low ^ high)) for low, high in pairs]
    return rows[0]


@instruction("T pred = T T T b32 pred", "lop3.and|or.b32")
def apply_truth_table_and_test(
    form: Form, a: Bits, b: Bits, c: Bits, truth_table: Bits, other: Bits
) -> tuple[Bits, Bits]:
    result = apply_truth_table(form, a, b, c, truth_table)
    return result, CONNECTIVES[form.choice(CONNECTIVES)](result != 0, other)


@instruction("T = T u32", f"shl.{UNTYPED}", f"shr.{UNTYPED}|{INTEGER}")
def shift(form: Form, a: Bits, count: Bits) -> Bits:
    return a << count if form.opcode == "shl" else a >> count


@instruction("T = T T u32", "shf.l|r.clamp|wrap.b32")
def funnel_shift(form: Form, low: Bits, high: Bits, count: Bits) -> Bits:
    wrapped = high.call("fshl" if "l" in form else "fshr", low, count)
    return wrapped if "wrap" in form else (count < 32).select(wrapped, low if "l" in form else high)


@instruction("T = T T T", f"prmt.b32.{'|'.join(_PERMUTATIONS)}?")
def permute(form: Form, a: Bits, b: Bits, selectors: Bits) -> Bits:
    if mode := form.choice(_PERMUTATIONS):
        packed = sum(each << 16 * index for index, each in enumerate(_PERMUTATIONS[mode]))
        selectors = a.constant(packed, 64) >> (selectors & 3) * 16
    source = join([a, b])
    picked = []
    for selector in selectors.to(16).split(4):
        byte = (source >> (selector & 7).to(8) * 8).to(8)
        picked.append(selector.top_bit.select(byte.signed >> 7, byte))
    return join(picked)


@instruction("u32 = T", "popc.b32|b64")
def count_ones(form: Form, a: Bits) -> Bits:
    return a.call("ctpop").to(32)


@instruction("u32 = T", "clz.b32|b64")
def count_leading_zeros(form: Form, a: Bits) -> Bits:
    return a.leading_zeros().to(32)


@instruction("T = T", "brev.b32|b64")
def reverse(form: Form, a: Bits) -> Bits:
    return a.call("bitreverse")


@instruction("u32 = T", "bfind.shiftamt?.u32|u64|s32|s64")
def find_leading_bit(form: Form, a: Bits) -> Bits:
    if a.is_signed:
        a ^= a >> a.width - 1
    zeros = a.leading_zeros().to(32)
    return (a == 0).select(-1, zeros) if "shiftamt" in form else a.width - 1 - zeros


@instruction("T = T u32 s32", "fns.b32")
def find_nth_set(form: Form, mask: Bits, base: Bits, offset: Bits) -> Bits:
    return _find_nth_set(mask, base, offset)


@outlined
def _find_nth_set(mask: Bits, base: Bits, offset: Bits) -> Bits:
    downward = offset < 0
    ahead = downward.select(mask.call("bitreverse") >> 31 - base, mask >> base)
    ahead = (offset == 0).select(ahead & 1, ahead)
    wanted = abs(offset).max(1)
    # Bisect for the longest run from the base that holds fewer set bits than are wanted.
    distance = mask.like(0)
    for step in (16, 8, 4, 2, 1):
        too_few = (ahead & _low_mask(ahead, distance + step)).call("ctpop") < wanted
        distance = too_few.select(distance + step, distance)
    found = (base < 32) & (ahead.call("ctpop") >= wanted)
    position = found.select(downward.select(base - distance, base + distance), -1)
    # The GPU returns 0 for the one offset that cannot be negated.
    return (offset == -(1 << 31)).select(0, position)


@instruction("T = T u32 u32", "bfe.u32|u64|s32|s64")
def extract_field(form: Form, a: Bits, start: Bits, length: Bits) -> Bits:
    start, length = _field_bounds(a, start, length)
    return _extend(a >> start, length)


@instruction("T = T T u32 u32", "bfi.b32|b64")
def insert_field(form: Form, field: Bits, into: Bits, start: Bits, length: Bits) -> Bits:
    start, length = _field_bounds(into, start, length)
    mask = _low_mask(into, length) << start
    return (into & ~mask) | (field << start & mask)


@instruction("T = u32 u32", "bmsk.clamp|wrap.b32")
def field_mask(form: Form, start: Bits, length: Bits) -> Bits:
    if "wrap" in form:
        start, length = start & 31, length & 31
    return _low_mask(start, length) << start


@instruction("T = T u32", "szext.clamp|wrap.u32|s32")
def extend_field(form: Form, a: Bits, length: Bits) -> Bits:
    return _extend(a, length & 31 if "wrap" in form else length)


def _field_bounds(a: Bits, start: Bits, length: Bits) -> tuple[Bits, Bits]:
    # The manual says that only the low bytes count, but the GPU does that only for 32 bits.
    return (start & 0xFF, length & 0xFF) if a.width == 32 else (start, length)


def _low_mask(model: Bits, length: Bits) -> Bits:
    return ~(model.like(-1) << length)


def _extend(a: Bits, length: Bits) -> Bits:
    """Extend the low `length` bits of `a` over the rest."""
    spare = a.width - length.min(a.width)
    return a << spare >> spare
