"""The user's options for reading a graph."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Column = str | int  # a name in the header, or a position counted from 1
Direction = Literal["auto", "directed", "undirected", "any"]  # "any": the algorithm ignores it

DECIMAL_MARKS = {"decimal-point": ".", "decimal-comma": ","}
BEL_TYPES = ("uint32", "float32")
_WEIGHTS = ("auto", "none", *DECIMAL_MARKS, *BEL_TYPES)


@dataclass(frozen=True)
class Options:
    columns: tuple[Column, ...] = ()  # the source, the target and optionally the weight
    header: bool = False  # skip the first row, even if it is numeric
    direction: Direction = "auto"
    weights: str = "none"

    @property
    def names(self) -> list[str]:
        return [column for column in self.columns if isinstance(column, str)]

    @property
    def positions(self) -> list[int]:
        """The columns that were given by position, counted from 0."""
        return [column - 1 for column in self.columns if isinstance(column, int)]


def parse_options(
    *,
    columns: Iterable[Column] | None = None,
    header: bool = False,
    directed: bool = False,
    undirected: bool = False,
    weights: str = "none",
    any_direction: bool = False,
) -> Options:
    """Validate a public call's arguments. `any_direction` accepts a file of ambiguous direction."""
    if weights not in _WEIGHTS:
        raise ValueError(f"weights must be {', '.join(map(repr, _WEIGHTS))}, not {weights!r}")
    if directed and undirected:
        raise ValueError("a graph cannot be both directed and undirected")
    default: Direction = "any" if any_direction else "auto"
    direction: Direction = "directed" if directed else "undirected" if undirected else default
    return Options(() if columns is None else _parse_columns(columns), header, direction, weights)


def _parse_columns(columns: Iterable[Column]) -> tuple[Column, ...]:
    if isinstance(columns, str | bytes | set | frozenset) or not isinstance(columns, Iterable):
        raise TypeError(f"columns is a tuple such as ('source', 'target'), not {columns!r}")
    given = tuple(columns)
    if len(given) not in (2, 3):
        raise ValueError(
            f"columns takes two or three: the source, the target and optionally the weight, "
            f"not {given!r}"
        )
    if all(isinstance(each, numbers.Integral) for each in given):
        given = positions = tuple(map(int, given))
        if min(positions) < 1:
            raise ValueError(f"the positions of columns count from 1, so {given!r} has a wrong one")
    elif not all(isinstance(each, str) for each in given):
        raise TypeError(f"columns are all names or all positions, not {given!r}")
    if len(set(given)) < len(given):
        raise ValueError(f"columns must differ from each other, unlike {given!r}")
    return given
