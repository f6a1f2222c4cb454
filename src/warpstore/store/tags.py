"""Tags: the small value, such as a step's number, that a batch commits with its rows."""

import operator
from typing import Any

Tag = int | str | bytes | None

LONGEST = 4096  # bytes

_LONGEST_SHOWN = 100


def encode(tag: Any) -> bytes:
    """Return a letter for the tag's type and then its bytes, or nothing for None."""
    if tag is None:
        return b""
    if isinstance(tag, str):
        encoded = b"s" + tag.encode(errors="surrogatepass")
    elif isinstance(tag, bytes | bytearray | memoryview):
        encoded = b"b" + bytes(tag)
    elif hasattr(tag, "__index__") and not isinstance(tag, bool):
        number = operator.index(tag)
        encoded = b"i" + number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)
    else:
        raise TypeError(f"a tag is an int, a str or bytes, not {type(tag).__name__}")
    if (nbytes := len(encoded) - 1) > LONGEST:
        raise ValueError(f"a tag has at most {LONGEST:,} bytes, and this one has {nbytes:,}")
    return encoded


def decode(encoded: bytes) -> Tag:
    """Return the tag, or raise ValueError if these bytes are not one."""
    match encoded[:1], encoded[1:]:
        case b"", _:
            return None
        case b"s", text:
            return text.decode(errors="surrogatepass")
        case b"b", data:
            return data
        case b"i", digits:
            return int.from_bytes(digits, "little", signed=True)
    raise ValueError("a tag is of no known type")


def abridged(encoded: bytes) -> str:
    tag = decode(encoded)
    if len(encoded) > _LONGEST_SHOWN:
        return f"{len(encoded) - 1:,} bytes of {type(tag).__name__}"
    return "none" if tag is None else repr(tag)
