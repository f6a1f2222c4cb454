"""Formats a kernel's `printf`. As with CUDA, the host's C library formats each conversion."""

import ctypes
import re
import struct
from collections.abc import Callable

MAX_FIELD_WIDTH = 1 << 16

_CONVERSION = re.compile(
    rb"%(?P<flags>[-+ #0]*)(?P<width>\*|\d{0,9})(?:\.(?P<precision>\*|\d{0,9}))?"
    rb"(?P<length>hh?|ll?|[jzt])?(?P<kind>[diouxXcpeEfFgGaAs%])"
)
_snprintf = ctypes.CDLL(None).snprintf
_snprintf.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_char_p]


def render(
    template: bytes,
    arguments: int,
    read: Callable[[int, int], bytes],
    read_string: Callable[..., bytes],
) -> tuple[bytes, int]:
    """Return the formatted text, and how many arguments it consumed.

    `arguments` is the address of the argument list, in which each value is naturally aligned.
    """
    count = 0

    def take(code: str) -> int:
        nonlocal arguments, count
        size = struct.calcsize(code)
        start = arguments + -arguments % size
        arguments, count = start + size, count + 1
        return int(struct.unpack(code, read(start, size))[0])

    def number(text: bytes) -> int:
        value = take("i") if text == b"*" else int(text or 0)
        return max(-MAX_FIELD_WIDTH, min(value, MAX_FIELD_WIDTH))

    def convert(match: re.Match[bytes]) -> bytes:
        kind, length = match["kind"], match["length"] or b""
        if kind == b"%":
            return kind
        width = number(match["width"])
        precision = -1 if match["precision"] is None else number(match["precision"])
        value: object
        if kind == b"s":
            address, limit = take("Q"), [precision] * (precision >= 0)
            value, length = read_string(address, *limit) if address else b"(null)", b""
        elif kind in b"eEfFgGaA":
            value, length = ctypes.c_double.from_buffer_copy(struct.pack("Q", take("Q"))), b""
        elif kind == b"p" or (kind != b"c" and length[:1] not in b"h"):
            value, length = ctypes.c_uint64(take("Q")), b"" if kind == b"p" else b"ll"
        else:
            value, length = ctypes.c_int(take("i")), b"" if kind == b"c" else length
        form = b"%" + match["flags"] + b"*.*" + length + kind
        size = _snprintf(None, 0, form, width, precision, value)
        text = ctypes.create_string_buffer(size + 1)
        _snprintf(text, size + 1, form, width, precision, value)
        return text.raw[:size]

    text = _CONVERSION.sub(convert, template)
    return text, count
