"""The checks that generated kernels make on a cast, and the error for one that fails."""

import hashlib
import struct
from typing import NamedTuple

from warpstore.errors import KernelError

_WORDS = {"i": "<q", "u": "<Q", "f": "<d"}


class CastCheck(NamedTuple):
    noun: str  # what the number is, such as "key"
    source: str  # the kind of the 64-bit number that a kernel reports: "i", "u" or "f"
    target: str  # what it must fit
    place: str  # the file and line


_checks: dict[int, CastCheck] = {}


def register(check: CastCheck) -> int:
    """Return the code that a kernel reports `check` by. It is the same in every process."""
    digest = hashlib.blake2b(ascii(check).encode(), digest_size=8).digest()
    code = int.from_bytes(digest, "little")
    _checks[code] = check
    return code


def explain(bits: int, code: int, where: str) -> KernelError:
    """Return the error for the number with these bits, which failed the check `code`."""
    noun, source, target, place = _checks[code]
    (number,) = struct.unpack(_WORDS[source], struct.pack("<Q", bits))
    return KernelError(f"the {noun} {number} does not fit {target}, at {place} ({where})")
