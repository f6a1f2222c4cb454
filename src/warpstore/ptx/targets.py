"""PTX targets such as sm_90a, and which devices run them."""

import re
from collections.abc import Collection
from typing import NamedTuple

_NAME = re.compile(r"(?:sm|compute|lto)_(\d+)([af]?)")
# From the fewest features to the most: portable, of one family, and of one architecture.
_SUFFIXES = ("", "f", "a")


class Target(NamedTuple):
    architecture: int
    suffix: str = ""

    def __str__(self) -> str:
        return f"sm_{self.architecture}{self.suffix}"

    @property
    def virtual(self) -> str:
        """nvcc's name for its PTX."""
        return f"compute_{self.architecture}{self.suffix}"

    @property
    def rank(self) -> tuple[int, int]:
        """A sort key that puts the target with the most features last."""
        return self.architecture, _SUFFIXES.index(self.suffix)

    def runs_on(self, architecture: int) -> bool:
        if self.suffix == "a":
            return architecture == self.architecture
        same_family = architecture // 10 == self.architecture // 10
        return architecture >= self.architecture and (same_family or not self.suffix)


def find(text: str) -> Target | None:
    """Return the first target that the text names."""
    return Target(int(found[1]), found[2]) if (found := _NAME.search(text)) else None


def closest(targets: Collection[Target], architecture: int) -> Target:
    """Return the richest target that a device runs, or else the richest of the nearest number."""
    if runnable := [each for each in targets if each.runs_on(architecture)]:
        return max(runnable, key=lambda each: each.rank)
    return max(targets, key=lambda each: (-abs(each.architecture - architecture), each.rank))
