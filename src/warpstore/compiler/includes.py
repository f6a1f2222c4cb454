"""Dependency scan of a source's headers, so that an edit to any of them recompiles it."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

_COMMENT = re.compile(rb"/\*.*?\*/", re.S)
_INCLUDE = re.compile(
    rb"""(?:\#[ \t]*include(?:_next)?\b|__has_include[ \t]*\()[ \t]*
         (?:"([^"\n]+)"|<([^>\n]+)>|(\w))""",
    re.X,
)


def reachable_headers(source: bytes, directories: Sequence[Path]) -> dict[Path, bytes] | None:
    """Return the contents of every file that an #include could name, ignoring conditionals.

    Return None if that cannot be known, as when a macro names a header.
    """
    found: dict[Path, bytes] = {}
    tried: set[tuple[Path, str]] = set()
    unread = [(source, Path())]
    while unread:
        text, beside = unread.pop()
        for quoted, angled, computed in _includes(text):
            if computed:
                return None
            name = (quoted or angled).decode(errors="surrogateescape")
            for directory in (beside, *directories) if quoted else directories:
                if (directory, name) in tried:
                    continue
                tried.add((directory, name))
                try:
                    if not (named := directory / name).is_file():
                        continue
                    if (path := named.parent.resolve() / named.name) not in found:
                        found[path] = path.read_bytes()
                        unread.append((found[path], path.parent))
                except (OSError, ValueError):
                    return None
    return found


@functools.lru_cache(maxsize=256)  # most kernels include the same headers
def _includes(text: bytes) -> list[tuple[bytes, bytes, bytes]]:
    text = text.replace(b"\\\r\n", b"").replace(b"\\\n", b"")
    # Scan with and without comments, since a "/*" in a string must not hide what follows it.
    return _INCLUDE.findall(text + b"\n" + _COMMENT.sub(b" ", text))
