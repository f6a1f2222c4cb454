"""The options that affect how a single launch is checked."""

from typing import NamedTuple


class Settings(NamedTuple):
    granularity: int = 1  # bytes; a power of two up to 128
    locks: bool = True
    warps: bool = True
    memory: int | None = None  # bytes, at least MIN_MEMORY; None sizes it for the launch
    timeout: float | None = None  # seconds per launch


MIN_MEMORY = 1 << 20
