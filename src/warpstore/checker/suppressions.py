"""Suppressions, which hide findings: `KIND`, `FILE[:LINE]` or `KIND FILE[:LINE]`."""

import json
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from warpstore.checker.findings import FIXES, Finding

_PLACE = re.compile(r"(?P<file>[^:]+)(?::0*(?P<line>[1-9*?][0-9*?]*))?")
_COMMENT = re.compile(r"(^|\s)#.*")


class Suppression(NamedTuple):
    """Glob patterns for a finding's kind, file and line."""

    kind: str = "*"
    file: str = "*"
    line: str = "*"

    def matches(self, finding: Finding) -> bool:
        places = [(access.file, access.line) for access in finding.accesses]
        places += [(each.file, each.line) for access in finding.accesses for each in access.frames]
        return self.covers(finding.kind, places)

    def covers(self, kind: str, places: Iterable[tuple[str, int]]) -> bool:
        """Return whether it hides a kind of finding at any of these files and lines."""
        return fnmatchcase(kind, self.kind) and any(
            fnmatchcase(str(line), self.line) and self._matches_file(file) for file, line in places
        )

    def _matches_file(self, file: str) -> bool:
        """Match the end of the file's path, or a path relative to the working directory."""
        whole = os.path.realpath(file)
        return whole == os.path.realpath(self.file) or any(
            fnmatchcase(path, self.file) or fnmatchcase(path, f"*/{self.file}")
            for path in (file, whole)
        )


def parse(entry: str) -> Suppression:
    words = entry.split()
    kind = words.pop(0).lower() if words and _names_a_kind(words[0]) else None
    if kind and not words:
        return Suppression(kind)
    place = _PLACE.fullmatch(words[0]) if len(words) == 1 and words[0].isprintable() else None
    # A bare word is far more often a misspelt kind than a file with no suffix.
    if not place or not (place["line"] or set(place["file"]) & set("./")):
        raise ValueError(
            f"{entry!r} is not a suppression: write KIND, FILE[:LINE] or KIND FILE[:LINE], with ? "
            f"for a space in a name; the kinds are {', '.join(FIXES)}"
        )
    return Suppression(kind or "*", os.path.normpath(place["file"]), place["line"] or "*")


def read_entries(path: Path) -> list[str]:
    """Read and validate a suppressions file: one entry per line, with `#` comments."""
    data = path.read_bytes()
    entries = []
    for number, line in enumerate(data.decode(json.detect_encoding(data), "replace").splitlines()):
        if entry := _COMMENT.sub("", line).strip():
            try:
                parse(entry)
            except ValueError as error:
                raise ValueError(f"{path}, line {number + 1}: {error}") from None
            entries.append(entry)
    return entries


def _names_a_kind(word: str) -> bool:
    return any(fnmatchcase(kind, word.lower()) for kind in FIXES)
