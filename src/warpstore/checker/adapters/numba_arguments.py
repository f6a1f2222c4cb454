"""Reads the values into which Numba flattens a kernel's arguments."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from warpstore.checker.adapters.kernels import pack_word
from warpstore.runtime.observer import Span


def packed(values: Sequence[Any]) -> list[bytes]:
    """Return the bytes of each integer, NumPy scalar or ctypes scalar."""
    return [pack_word(v) if isinstance(v, int) else bytes(memoryview(v)) for v in values]


def spans(compiled: Any, dispatcher: Any, values: Sequence[Any]) -> list[Span]:
    """Return the memory of the arrays and records among the arguments, under their names."""
    # An extension can put anything in an argument's place. With no spans, all is checked.
    if not dispatcher or compiled.extensions:
        return []
    names, remaining = inspect.signature(dispatcher.py_func).parameters, iter(values)
    pairs = zip(names, compiled.argument_types, strict=False)
    return [span for name, kind in pairs for span in _spans_of(name, kind, remaining)]


def extent(data: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> range:
    """Return the addresses from an array's lowest byte to its highest."""
    reaches = [(length - 1) * step for length, step in zip(shape, strides, strict=True)]
    first = data + sum(each for each in reaches if each < 0)
    return range(first, first + (sum(map(abs, reaches)) + itemsize if all(shape) else 0))


def _spans_of(name: str, kind: Any, values: Iterator[Any]) -> Iterator[Span]:
    """Consume one argument's flattened values, and yield the spans of its memory."""
    from numba.cuda import types

    if isinstance(kind, types.BaseTuple):
        for index, each in enumerate(kind):
            yield from _spans_of(f"{name}[{index}]", each, values)
    elif isinstance(kind, types.Array):
        _, _, _, itemsize, data, *axes = itertools.islice(values, 5 + 2 * kind.ndim)
        addresses = extent(data, axes[: kind.ndim], axes[kind.ndim :], itemsize)
        yield Span(addresses.start, len(addresses), name)
    elif isinstance(kind, types.Record):
        yield Span(next(values), kind.size, name)
    else:
        for _ in range(2 if isinstance(kind, types.Complex) else 1):
            next(values)
