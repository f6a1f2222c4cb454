"""Parsing of operands, constant expressions and initialisers."""

import operator
import struct
from collections.abc import Callable

from warpstore.ptx import tree
from warpstore.ptx.tokens import Tokens, malformed


def _quotient(dividend: int, divisor: int) -> int:
    magnitude = abs(dividend) // abs(divisor)
    return magnitude if (dividend < 0) == (divisor < 0) else -magnitude


_UNARY: dict[str, Callable[[int], int]] = {
    "+": operator.pos,
    "-": operator.neg,
    "~": operator.invert,
    "!": lambda value: int(not value),
}
_BINARY: dict[str, tuple[int, Callable[[int, int], int]]] = {
    "|": (1, operator.or_),
    "^": (2, operator.xor),
    "&": (3, operator.and_),
    "<<": (4, lambda value, count: value << count % 64),
    ">>": (4, lambda value, count: value >> count % 64),
    "+": (5, operator.add),
    "-": (5, operator.sub),
    "*": (6, operator.mul),
    "/": (6, _quotient),
    "%": (6, lambda dividend, divisor: dividend % 2**64 % (divisor % 2**64)),
}
_NAMED_CONSTANTS = {"WARP_SZ": 32}


def operand(tokens: Tokens) -> tree.Operand:
    first = _simple_operand(tokens)
    return tree.Pair(first, _simple_operand(tokens)) if tokens.accept("|") else first


def call_operand(tokens: Tokens) -> tree.Operand:
    """Parse an operand of a call, where parentheses enclose a list and not an expression."""
    if tokens.text == "(":
        return tree.Arguments(tokens.enclosed("(", lambda: _simple_operand(tokens), ")"))
    return _simple_operand(tokens)


def name(tokens: Tokens) -> tree.Name:
    negated = tokens.accept("!")
    return tree.Name(tokens.name(), _offset(tokens), negated)


def initializer(tokens: Tokens) -> tree.Initializer:
    if tokens.text == "{":
        return tokens.enclosed("{", lambda: initializer(tokens), "}")
    if _at_name(tokens):
        return _reference(tokens, None)
    value = _literal(tokens)
    if isinstance(value, tree.Integer) and tokens.accept("("):
        masked = _reference(tokens, value.value)
        tokens.expect(")")
        return masked
    return value


def _reference(tokens: Tokens, mask: int | None) -> tree.Reference:
    symbol = tokens.name()
    generic = symbol == "generic" and tokens.accept("(")
    if generic:
        symbol = tokens.name()
        tokens.expect(")")
    return tree.Reference(symbol, _offset(tokens), generic, mask)


def _at_name(tokens: Tokens) -> bool:
    return tokens.kind == "word" and tokens.text not in _NAMED_CONSTANTS


def _simple_operand(tokens: Tokens) -> tree.Operand:
    if _at_name(tokens) or tokens.text == "!":
        return name(tokens)
    if tokens.text == "{":
        return tree.Vector(tokens.enclosed("{", lambda: _simple_operand(tokens), "}"))
    if tokens.accept("["):
        base = tokens.name() if _at_name(tokens) else None
        offset = _offset(tokens) if base else _expression(tokens)
        with tokens.nested():
            rest = tokens.separated(lambda: _simple_operand(tokens)) if tokens.accept(",") else ()
        tokens.expect("]")
        return tree.Address(base, offset, rest)
    return _literal(tokens)


def _offset(tokens: Tokens) -> int:
    return _expression(tokens) if tokens.text in ("+", "-") else 0


def _literal(tokens: Tokens) -> tree.Integer | tree.Float:
    negative = tokens.accept("-")
    if tokens.kind != "float":
        first = _term(tokens)
        return tree.Integer(_binary_operators(tokens, -first if negative else first, 0))
    text = tokens.advance()
    if width := {"0f": 32, "0d": 64}.get(text[:2].lower()):
        bits = int(text[2:], 16)
    else:
        width, bits = 64, int.from_bytes(struct.pack("<d", float(text)), "little")
    return tree.Float(bits ^ negative << (width - 1), width)


def _expression(tokens: Tokens, min_precedence: int = 0) -> int:
    with tokens.nested():
        return _binary_operators(tokens, _term(tokens), min_precedence)


def _binary_operators(tokens: Tokens, value: int, min_precedence: int) -> int:
    """Apply the operators after `value` whose precedence is greater than `min_precedence`."""
    while tokens.text in _BINARY and _BINARY[tokens.text][0] > min_precedence:
        precedence, apply = _BINARY[tokens.advance()]
        try:
            value = apply(value, _expression(tokens, precedence))
        except ZeroDivisionError:
            raise malformed(tokens.line, "a constant is divided by zero") from None
        if abs(value) >> 64:
            value %= 1 << 64
    return value


def _term(tokens: Tokens) -> int:
    if tokens.text in _UNARY:
        with tokens.nested():
            return _UNARY[tokens.advance()](_term(tokens))
    if tokens.text in _NAMED_CONSTANTS:
        return _NAMED_CONSTANTS[tokens.advance()]
    if tokens.accept("("):
        value = _expression(tokens)
        tokens.expect(")")
        return value
    if tokens.kind != "integer":
        tokens.expected("an operand")
    return tokens.integer()
