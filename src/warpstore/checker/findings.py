"""The checker's findings, each of which describes the races between one pair of source lines."""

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
    "missing-async-wait": "wait for the asynchronous operation, and then synchronise",
    "missing-proxy-fence": "put a fence.proxy.async between the write and the operation",
    "stale-read": "load it without __ldg or const __restrict__, since this launch writes it",
    "out-of-bounds": "keep every byte of the access inside the array, or make the array larger",
    "uninitialized-read": "write the memory first, or leave out the elements that were not written",
}
# A finding of one of these kinds has one access, twice.
SINGLE_ACCESS_KINDS = ("out-of-bounds", "uninitialized-read")


@dataclass(frozen=True)
class Frame:
    """One level of an inlining stack.

    Attributes:
        file: The source file's path.
        line: The line number, counted from 1.
        source: The line's text, or "" if the file cannot be read.
    """

    file: str
    line: int
    source: str


@dataclass(frozen=True)
class Access:
    """One of the two accesses of a finding.

    Attributes:
        file: The file of the innermost frame in the user's own source.
        line: That frame's line number.
        source: That line's text, or "" if the file cannot be read.
        op: "read", "write", "atomic", "barrier" or "exit".
        block: The block's index, as (x, y, z).
        thread: The thread's index in its block, as (x, y, z).
        frames: The inlining stack, innermost first.
    """

    file: str
    line: int
    source: str
    op: str
    block: Dim3
    thread: Dim3
    frames: tuple[Frame, ...]


@dataclass(frozen=True)
class Finding:
    """The races between one pair of source lines.

    Attributes:
        kind: The kind of race, such as "unsynchronized" or "missing-lock".
        severity: "error" or "warning".
        space: "global" or "shared".
        count: How many times the race was seen.
        accesses: The two accesses of one example.
        kernel: The kernel's name.
        buffer: The memory's name, or None for a barrier or for unnamed memory.
        offset: The byte offset in the buffer, the address in unnamed memory, or None for a barrier.
        seed: The seed of the CPU device's schedule, or None on a GPU.
        pid: The child process that made the launch, or None for the main process.
        process: That child's name, if it has one.
        advice: A fix for these two instructions, where their kind's would be too vague.
    """

    kind: str
    severity: str
    space: str
    count: int
    accesses: tuple[Access, Access]
    kernel: str
    buffer: str | None
    offset: int | None
    seed: int | None
    pid: int | None = None
    process: str | None = None
    advice: str | None = None

    @property
    def fix(self) -> str:
        """A one-line suggestion for fixing this kind of race."""
        return self.advice or FIXES[self.kind]


class Origin(NamedTuple):
    """Another process that has sent events to a check."""

    pid: int
    name: str
    is_main: bool = False  # it is the script that the command runs

    def __str__(self) -> str:
        return f"process {self.pid} ({self.name})" if self.name else f"process {self.pid}"


def lines_of(finding: Finding) -> Lines:
    return frozenset((access.file, access.line) for access in finding.accesses)
