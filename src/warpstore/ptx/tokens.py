"""The PTX tokenizer."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

from warpstore.errors import CompileError

T = TypeVar("T")

MAX_NESTING = 100

_TOKEN = re.compile(
    r"""
    (?P<skip>      \s+ | //[^\n]* | /\*.*?\*/ )
  | (?P<word>      (?:[A-Za-z_]|[$%][\w$]) [\w$]* (?:\.\w+(?:::\w+)*)* )
  | (?P<section>   \.section\s+[.\w]+\s*\{[^{}]*\} )
  | (?P<directive> \.[A-Za-z_]\w*(?:::\w+)* )
  | (?P<float>     0[fF][0-9a-fA-F]{8} | 0[dD][0-9a-fA-F]{16}
                 | (?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)? | \d+[eE][-+]?\d+ )
  | (?P<integer>   (?:0[xX][0-9a-fA-F]+ | 0[bB][01]+ | \d+)U? )
  | (?P<string>    "(?:[^"\\\n]|\\.)*" )
  | (?P<mark>      << | >> | [-+*/%&|^~!@=<>,;:(){}\[\]] )
  | (?P<stray>     . )
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)


def malformed(line: int, problem: str) -> CompileError:
    return CompileError(f"PTX line {line}: {problem}")


def _scan(text: str) -> Iterator[tuple[str, str, int]]:
    line = 1
    for match in _TOKEN.finditer(text):
        kind, token = str(match.lastgroup), match.group()
        if kind != "skip":
            yield kind, token, line
        line += token.count("\n")
    while True:
        yield "end", "", line


class Tokens:
    """A cursor over the tokens of a text. `kind`, `text` and `line` describe the next token."""

    def __init__(self, text: str) -> None:
        # A compiler's buffer ends in a NUL.
        self._rest = _scan(text.rstrip("\0"))
        self._depth = 0
        self.kind, self.text, self.line = next(self._rest)

    def advance(self) -> str:
        text = self.text
        self.kind, self.text, self.line = next(self._rest)
        return text

    def accept(self, text: str) -> bool:
        """Consume the next token if it is `text`, and return whether it was."""
        found = self.text == text
        if found:
            self.advance()
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            self.expected(repr(text))

    def take(self, kind: str, description: str) -> str:
        if self.kind != kind:
            self.expected(description)
        return self.advance()

    def name(self) -> str:
        return self.take("word", "a name")

    def integer(self) -> int:
        line, digits = self.line, self.take("integer", "an integer").rstrip("U")
        with contextlib.suppress(ValueError):
            value = int(digits, 8 if digits.isdigit() and digits[0] == "0" else 0)
            if value < 1 << 64:
                return value
        raise malformed(line, f"{digits[:40]} is not a 64-bit integer")

    def separated(self, item: Callable[[], T]) -> tuple[T, ...]:
        """Parse one or more items that are separated by commas."""
        items = [item()]
        while self.accept(","):
            items.append(item())
        return tuple(items)

    def enclosed(self, opening: str, item: Callable[[], T], closing: str) -> tuple[T, ...]:
        """Parse a comma-separated list, possibly empty, between a pair of brackets."""
        self.expect(opening)
        with self.nested():
            items = () if self.text == closing else self.separated(item)
        self.expect(closing)
        return items

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """Count a level of nesting, so that deep input raises CompileError, not RecursionError."""
        if self._depth == MAX_NESTING:
            raise malformed(self.line, f"nested more than {MAX_NESTING} deep")
        self._depth += 1
        yield
        self._depth -= 1

    def expected(self, description: str) -> NoReturn:
        found = "the end of the text" if self.kind == "end" else repr(self.text[:40])
        raise malformed(self.line, f"expected {description}, found {found}")
