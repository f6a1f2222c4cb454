"""A translated kernel in its cached form, which needs neither the PTX tree nor LLVM to read."""

import json
import zlib
from typing import Any, NamedTuple

ENTRY_SYMBOL = "kernel"
HINTS_SYMBOL = "hints"
MAX_SHARED_BYTES = 227 << 10


class Site(NamedTuple):
    """An instruction that can block or fault."""

    instruction: str
    ptx_line: int
    # "file:line", from the innermost inlined function out.
    source: list[str]
    # The error message, or the name of the host function that it calls.
    note: str = ""


class Placement(NamedTuple):
    """The position of a variable in its state space."""

    name: str
    space: int
    offset: int
    nbytes: int
    # The initial bytes, in hexadecimal. Any bytes past their end are zero.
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
    # Upper bounds on stack and local memory with one call of each function. Recursion needs more.
    frame_bytes: int
    local_bytes: int
    recursive: bool
    # From `.maxntid` and `.reqntid`.
    max_threads: int | None
    required_block: list[int] | None
    # From `.reqnctapercluster`, `.maxclusterrank` and `.explicitcluster`.
    required_cluster: list[int] | None
    max_cluster_blocks: int | None
    needs_cluster: bool
    # The parts of the runtime that it calls, besides the core.
    extensions: list[str]

    def pack(self, code: bytes) -> bytes:
        return zlib.compress(json.dumps(self).encode() + b"\0" + code, 1)

    @classmethod
    def unpack(cls, packed: bytes) -> tuple["Program", bytes]:
        text, _, code = zlib.decompress(packed).partition(b"\0")
        fields = json.loads(text)
        kinds: list[Any] = [Site, Placement, Placement, Relocation]
        tables = [[kind(*row) for row in rows] for kind, rows in zip(kinds, fields, strict=False)]
        return cls._make([*tables, *fields[len(kinds) :]]), code
