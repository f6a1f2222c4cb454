"""The headers that a source may include, so that an edit to any of them recompiles it."""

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
    """Every file that an #include could mean, taken or not. None if a macro names one."""
    found: dict[Path, bytes] = {}
    unread = [(source, Path())]
    while unread:
        text, beside = unread.pop()
        text = text.replace(b"\\\r\n", b"").replace(b"\\\n", b"")
        # Both with and without comments: a "/*" in a string must not hide what follows it.
        for quoted, angled, computed in _INCLUDE.findall(text + b"\n" + _COMMENT.sub(b" ", text)):
            if computed:
                return None
            name = (quoted or angled).decode(errors="surrogateescape")
            for directory in (beside, *directories) if quoted else directories:
                try:
                    path = (directory / name).parent.resolve() / Path(name).name
                    if path not in found and path.is_file():
                        found[path] = path.read_bytes()
                        unread.append((found[path], path.parent))
                except (OSError, ValueError):
                    return None
    return found
