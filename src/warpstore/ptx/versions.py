"""The `.version` directive, which an assembler checks before it reads any instruction."""

import re

Version = tuple[int, int]

_SPACE = r"(?:\s|//[^\n]*|/\*.*?\*/)*+"
_DIRECTIVE = re.compile(rf"{_SPACE}\.version{_SPACE}(\d{{1,4}})\.(\d{{1,4}})\b", re.S)
# From PTX 9.3, a function may name its source languages. That does not affect the generated code.
_LANGUAGE = re.compile(r'(?<=[\s)])\.language(?:[ \t,]+(?:"[^"\n]*"|\d+))+')


def of_cuda(major: int, minor: int) -> Version:
    """Return the newest PTX that a CUDA release reads: 9.0 for 13.0, 9.1 for 13.1, and so on."""
    return major - 4, minor


def declared(ptx: str) -> Version:
    """Return the module's version, or (0, 0) if it has none."""
    found = _DIRECTIVE.match(ptx)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def lower(ptx: str, newest: Version) -> str:
    """Lower the `.version` directive to `newest` if it is higher.

    A compiler declares its own version regardless of what the code needs. The assembler still
    rejects any instruction that it does not know.
    """
    found = _DIRECTIVE.match(ptx)
    if not found or declared(ptx) <= newest:
        return ptx
    rest = ptx[found.end() :] if newest >= (9, 3) else _LANGUAGE.sub("", ptx[found.end() :])
    return f"{ptx[: found.start(1)]}{newest[0]}.{newest[1]}{rest}"
