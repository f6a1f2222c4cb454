"""Comparisons, classification and selection."""

import operator
from collections.abc import Callable
from dataclasses import replace

from .bits import Bits, join
from .convert import operands
from .formats import F32, FORMATS, Float
from .integer import INTEGER, SIGNED
from .logic import CONNECTIVES, UNTYPED
from .table import Form, instruction, width

_ON_INTEGERS: dict[str, Callable[[Bits, Bits], Bits]] = {
    "eq": operator.eq,
    "ne": operator.ne,
    **dict.fromkeys(["lt", "lo"], operator.lt),
    **dict.fromkeys(["le", "ls"], operator.le),
    **dict.fromkeys(["gt", "hi"], operator.gt),
    **dict.fromkeys(["ge", "hs"], operator.ge),
}

# LLVM's name for each relation, and whether it holds when an operand is NaN.
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ON_FLOATS = {
    **{name: (symbol, False) for name, symbol in _RELATIONS.items()},
    **{f"{name}u": (symbol, True) for name, symbol in _RELATIONS.items()},
    "num": ("ord", False),
    "nan": ("uno", True),
}

_CLASSES: dict[str, Callable[[Float], Bits]] = {
    "finite": lambda a: a.is_finite,
    "infinite": lambda a: a.magnitude == a.format.infinity,
    "number": lambda a: ~a.is_nan,
    "notanumber": lambda a: a.is_nan,
    # PTX counts zero as normal.
    "normal": lambda a: a.is_finite & (a.bits == a.flushed().bits),
    "subnormal": lambda a: a.bits != a.flushed().bits,
}

_FLOAT = "|".join(_ON_FLOATS)
_INTEGER_TESTS = [
    ("eq|ne", UNTYPED),
    ("|".join(_RELATIONS), SIGNED),
    ("|".join(_ON_INTEGERS), "u16|u32|u64"),
]
_SETP = [
    *(f"setp.{relations}.{types}" for relations, types in _INTEGER_TESTS),
    f"setp.{_FLOAT}.ftz?.f32|f16|f16x2",
    f"setp.{_FLOAT}.f64|bf16|bf16x2",
]
_SET = [
    *(f"set.{relations}.u32|s32|f32|f16|bf16.{types}" for relations, types in _INTEGER_TESTS),
    f"set.{_FLOAT}.ftz?.u32|s32|f32|f16.f32",
    f"set.{_FLOAT}.ftz?.u16|s16|u32|s32|f16.f16",
    f"set.{_FLOAT}.ftz?.u32|s32|f16x2.f16x2",
    f"set.{_FLOAT}.u32|s32|f32|f16.f64",
    f"set.{_FLOAT}.bf16.f16|f32|f64",
    f"set.{_FLOAT}.u16|s16|u32|s32|bf16.bf16",
    f"set.{_FLOAT}.u32|s32|bf16x2.bf16x2",
]
_SELECTABLE = f"{UNTYPED}|{INTEGER}|f32|f64"


def _with_connective(patterns: list[str]) -> list[str]:
    splits = (pattern.split(".", 2) for pattern in patterns)
    return [f"{opcode}.{relation}.and|or|xor.{rest}" for opcode, relation, rest in splits]


@instruction("pred pred = T T", *_SETP)
@instruction("pred pred = T T pred", *_with_connective(_SETP))
def set_predicates(form: Form, a: Bits, b: Bits, other: Bits | None = None) -> tuple[Bits, ...]:
    """Compute `setp`. The second result is for a pair's upper half, or else the negated test."""
    outcomes = _compare(form, a, b)
    if len(outcomes) == 1:
        outcomes.append(~outcomes[0])
    return tuple(_connect(form, outcome, other) for outcome in outcomes)


@instruction("D = T T", *_SET)
@instruction("D = T T pred", *_with_connective(_SET))
def set_value(form: Form, a: Bits, b: Bits, other: Bits | None = None) -> Bits:
    outcomes = _compare(form, a, b)
    format = FORMATS.get(form.types[0].removesuffix("x2"))
    true = a.constant(format.one if format else -1, width(form.types[0]) // len(outcomes))
    return join([_connect(form, outcome, other).select(true, 0) for outcome in outcomes])


@instruction("pred = T", f"testp.{'|'.join(_CLASSES)}.f32|f64")
def classify(form: Form, source: Bits) -> Bits:
    return _CLASSES[form.choice(_CLASSES)](*operands(form, source))


@instruction("T = T T pred", f"selp.{_SELECTABLE}")
def select(form: Form, a: Bits, b: Bits, condition: Bits) -> Bits:
    return condition.select(a, b)


@instruction("D = D D T", f"slct.{_SELECTABLE}.s32", f"slct.ftz?.{_SELECTABLE}.f32")
def select_by_sign(form: Form, a: Bits, b: Bits, c: Bits) -> Bits:
    if form.type == F32.name:
        return operands(form, c)[0].real().compare(">=", 0).select(a, b)
    return (c >= 0).select(a, b)


def _compare(form: Form, a: Bits, b: Bits) -> list[Bits]:
    """Return one comparison result for each number that is packed in the operands."""
    if form.type.endswith("x2"):
        scalar = replace(form, types=(form.type.removesuffix("x2"),))
        return [_compare(scalar, x, y)[0] for x, y in zip(a.split(16), b.split(16), strict=True)]
    if form.type not in FORMATS:
        return [_ON_INTEGERS[form.choice(_ON_INTEGERS)](a, b)]
    relation, if_nan = _ON_FLOATS[form.choice(_ON_FLOATS)]
    x, y = operands(form, a, b)
    return [x.real().compare(relation, y.real(), if_nan=if_nan)]


def _connect(form: Form, outcome: Bits, other: Bits | None) -> Bits:
    return outcome if other is None else CONNECTIVES[form.choice(CONNECTIVES)](outcome, other)
