"""A translated kernel, in the form in which it is cached: no PTX tree and no LLVM needed."""

import json
import zlib
from typing import Any, NamedTuple

ENTRY_SYMBOL = "kernel"
HINTS_SYMBOL = "hints"
MAX_SHARED_BYTES = 227 << 10


class Site(NamedTuple):
    """An instruction that can wait or fail."""

    instruction: str
    ptx_line: int
    # "file:line", from the innermost inlined function out.
    source: list[str]
    # The problem that it stops with, the host function that it calls, or the access that it makes.
    note: str = ""
    # Of an access.
    space: int = 0
    size: int = 0


class Placement(NamedTuple):
    """Where a variable lies in its space."""

    name: str
    space: int
    offset: int
    nbytes: int
    # In hexadecimal. What it leaves out is zero.
    initial: str = ""


class Relocation(NamedTuple):
    """Bytes of an initialiser that hold part of the address of a global variable."""

    space: int
    offset: int
    target: int
    first_byte: int
    nbytes: int


class Program(NamedTuple):
    sites: list[Site]
    parameters: list[Placement]
    variables: list[Placement]
    relocations: list[Relocation]
    name: str
    hint_count: int
    dynamic_shared_offset: int
    # Upper bounds for one call of each function, and whether a thread can need more.
    frame_bytes: int
    local_bytes: int
    recursive: bool
    # From `.maxntid` and `.reqntid`.
    max_threads: int | None
    required_block: list[int] | None

    def pack(self, code: bytes) -> bytes:
        return zlib.compress(json.dumps(self).encode() + b"\0" + code, 1)

    @classmethod
    def unpack(cls, packed: bytes) -> tuple["Program", bytes]:
        text, _, code = zlib.decompress(packed).partition(b"\0")
        fields = json.loads(text)
        kinds: list[Any] = [Site, Placement, Placement, Relocation]
        tables = [[kind(*row) for row in rows] for kind, rows in zip(kinds, fields, strict=False)]
        return cls._make([*tables, *fields[len(kinds) :]]), code
