"""A kernel's parameters, read from its declaration alone.

The driver accepts PTX that the parser may not support, so kernel bodies are not parsed here.
"""

import re
from typing import NamedTuple

from warpstore.errors import CompileError

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.S)
_ENTRY = re.compile(r"\.entry\s+([\w$%]+)\s*(?:\(([^)]*)\))?")
_TYPE = re.compile(r"\.([bsuf])(8|16|32|64|128)\b")
_LENGTH = re.compile(r"\[\s*(\d+)\s*\]")


class Declared(NamedTuple):
    letter: str  # b, s, u or f
    nbytes: int
    aggregate: bool


def declared_parameters(ptx: str, entry: str) -> list[Declared]:
    """Return a kernel's parameters. Raise CompileError if the PTX has no such kernel."""
    entries = dict(_ENTRY.findall(_COMMENT_OR_STRING.sub(" ", ptx)))
    if entry not in entries:
        known = ", ".join(entries) or "none"
        raise CompileError(f"the PTX has no kernel named {entry!r}; its kernels: {known}")
    return [_declared(text) for text in entries[entry].split(",") if text.strip()]


def _declared(text: str) -> Declared:
    scalar = _TYPE.search(text)
    if not scalar:
        raise CompileError(f"cannot pass the kernel parameter {text.strip()!r}")
    length = _LENGTH.search(text)
    count = int(length[1]) if length else 1
    return Declared(scalar[1], int(scalar[2]) // 8 * count, length is not None)
