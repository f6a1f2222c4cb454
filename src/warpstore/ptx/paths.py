"""The paths in `.file` directives."""

import os
import re

_ESCAPE = re.compile(rb"\\([0-7]{1,3}|.)", re.S)


def unescape(path: str) -> str:
    """Decode the backslash escapes in a path."""

    def byte(match: re.Match[bytes]) -> bytes:
        return bytes([int(match[1], 8) % 256]) if match[1].isdigit() else match[1]

    return os.fsdecode(_ESCAPE.sub(byte, os.fsencode(path)))
