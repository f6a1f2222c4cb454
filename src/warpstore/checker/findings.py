"""What the checker has to say about a pair of lines."""

from dataclasses import dataclass
from typing import NamedTuple

from warpstore.backends.protocol import Dim3

Lines = frozenset[tuple[str, int]]

FIXES = {
    "unsynchronized": "put a barrier or a release and acquire between them, or make both atomic",
    "missing-warp-sync": "put a __syncwarp between them, with both lanes in its mask",
    "missing-release": "signal with a release, or fence between the access and the signal",
    "missing-acquire": "wait with an acquire, or fence between the wait and the access",
    "narrow-scope": "give the fence, atomic or lock a scope that covers both threads",
    "missing-lock": "hold the same lock around both accesses",
    "divergent-barrier": "let every thread of the block reach the same barrier",
}


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    source: str  # the text of the line, or "" if the file is gone


@dataclass(frozen=True)
class Access:
    """`file` and `line` are those of the innermost frame in the user's own source."""

    file: str
    line: int
    source: str
    op: str  # "read", "write", "atomic", "barrier" or "exit"
    block: Dim3
    thread: Dim3
    frames: tuple[Frame, ...]  # through inlining, innermost first


@dataclass(frozen=True)
class Finding:
    kind: str  # a key of FIXES
    severity: str  # "error" or "warning"
    space: str  # "global" or "shared"
    count: int
    accesses: tuple[Access, Access]
    kernel: str
    buffer: str | None  # None for a barrier, or for memory that has no name
    offset: int | None  # in bytes; the address if the memory has no name
    seed: int | None  # of the CPU device's schedule
    pid: int | None = None  # of the child process that launched it; None for the main one
    process: str | None = None  # that child's name, if it has one

    @property
    def fix(self) -> str:
        return FIXES[self.kind]


class Origin(NamedTuple):
    """Another process, from which a check has heard."""

    pid: int
    name: str
    is_main: bool = False  # it is the script that the command runs

    def __str__(self) -> str:
        return f"process {self.pid} ({self.name})" if self.name else f"process {self.pid}"


def lines_of(finding: Finding) -> Lines:
    return frozenset((access.file, access.line) for access in finding.accesses)
