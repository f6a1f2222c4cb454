"""A check's options, and their validation."""

import math
import numbers
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from warpstore.checker import suppressions
from warpstore.checker.settings import MIN_MEMORY, Settings
from warpstore.sizes import format_size, parse_size

_GRANULARITIES = (1, 2, 4, 8, 16, 32, 64, 128)


class Options(NamedTuple):
    strict: bool = False
    raises: bool = True
    kernels: tuple[str, ...] = ("*",)
    suppress: tuple[suppressions.Suppression, ...] = ()
    stop_at_first: bool = False
    settings: Settings = Settings()

    def selects(self, kernel: str) -> bool:
        return "*" in self.kernels or any(
            kernel == each or fnmatchcase(kernel, each) for each in self.kernels
        )


def validated(
    *,
    strict: bool,
    raises: bool,
    kernels: str | Iterable[str] | None,
    suppress: str | Iterable[str],
    stop_at_first: bool,
    granularity: int,
    locks: bool,
    warps: bool,
    memory: int | str | None,
    timeout: float | None,
) -> Options:
    """Return the options of `warpstore.check`, or raise TypeError or ValueError for a bad one."""
    settings = Settings(
        _granularity(granularity),
        _boolean(locks, "locks"),
        _boolean(warps, "warps"),
        None if memory is None else _memory(memory),
        None if timeout is None else _timeout(timeout),
    )
    return Options(
        _boolean(strict, "strict"),
        _boolean(raises, "raises"),
        ("*",) if kernels is None else _patterns(kernels),
        tuple(map(suppressions.parse, _strings(suppress, "suppress"))),
        _boolean(stop_at_first, "stop_at_first"),
        settings,
    )


def _boolean(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is True or False, not {value!r}")
    return value


def _strings(value: Any, name: str) -> tuple[str, ...]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        value = [value]
    values = tuple(value)
    for each in values:
        if not isinstance(each, str):
            raise TypeError(f"{name} is a str or a list of them, and {each!r} is not a str")
    return values


def _patterns(value: object) -> tuple[str, ...]:
    patterns = _strings(value, "kernels")
    if not patterns or not all(patterns):
        raise ValueError("kernels cannot be empty: give a name, or a pattern such as 'scan_*'")
    return patterns


def _granularity(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"granularity is a whole number of bytes, not {value!r}")
    if int(value) not in _GRANULARITIES:
        raise ValueError(f"granularity is a power of two from 1 to 128, not {value}")
    return int(value)


def _memory(value: int | str) -> int:
    if (nbytes := parse_size(value)) < MIN_MEMORY:
        raise ValueError(f"memory must be at least {format_size(MIN_MEMORY)}, not {value}")
    return nbytes


def _timeout(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"timeout is a number of seconds, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"timeout must be a positive, finite number of seconds, not {value}")
    return float(value)
