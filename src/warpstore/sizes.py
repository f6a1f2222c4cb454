"""Parsing and formatting of byte sizes and counts, and the size of the host's memory."""

import operator
import os
import re
from fractions import Fraction

_SIZE = re.compile(
    r"\s*(\d{1,24}(?:\.\d{0,24})?|\.\d{1,24})\s*(?:([kmgt])(i?))?(b?)\s*", re.I | re.A
)
_PREFIXES = "kmgt"


def parse_size(size: int | str) -> int:
    """Return the bytes in 4096, "2GiB" or "1.5 GB". GB is 10^9; GiB and a bare G are 2^30."""
    if not isinstance(size, str):
        if isinstance(size, bool) or not hasattr(size, "__index__"):
            raise TypeError(f"a size is a whole number of bytes or text like '2GiB', not {size!r}")
        if size < 0:
            raise ValueError(f"a size cannot be negative: {size}")
        return operator.index(size)
    match = _SIZE.fullmatch(size)
    if not match:
        raise ValueError(f"{size!r} is not a size; write it like 4096, 512MiB or 1.5GB")
    number, prefix, binary, suffix = match.groups()
    if not prefix:
        if Fraction(number).denominator != 1:
            raise ValueError(f"{size!r} is not a whole number of bytes")
        return int(Fraction(number))
    base = 1000 if suffix and not binary else 1024
    return int(Fraction(number) * base ** (_PREFIXES.index(prefix.lower()) + 1))


def format_size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, len(_PREFIXES))
    if power == 0:
        return f"{nbytes} B"
    return f"{round(nbytes / 1024**power, 1):g} {_PREFIXES[power - 1].upper()}iB"


def host_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def format_count(number: int, singular: str, plural: str) -> str:
    return f"{number:,} {singular if number == 1 else plural}"
