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


def views(compiled: Any, dispatcher: Any, values: Sequence[Any]) -> dict[int, Span]:
    """Return the memory of the arrays and records, by the positions of their pointers."""
    # An extension can put anything in an argument's place. With no spans, all is checked.
    if not dispatcher or compiled.extensions:
        return {}
    names, remaining = inspect.signature(dispatcher.py_func).parameters, enumerate(values)
    pairs = zip(names, compiled.argument_types, strict=False)
    return dict(each for name, kind in pairs for each in _spans_of(name, kind, remaining))


def extent(data: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> range:
    """Return the addresses from an array's lowest byte to its highest."""
    reaches = [(length - 1) * step for length, step in zip(shape, strides, strict=True)]
    first = data + sum(each for each in reaches if each < 0)
    return range(first, first + (sum(map(abs, reaches)) + itemsize if all(shape) else 0))


def _spans_of(
    name: str, kind: Any, values: Iterator[tuple[int, Any]]
) -> Iterator[tuple[int, Span]]:
    """Consume one argument's flattened values, and yield the spans of its memory."""
    from numba.cuda import types

    if isinstance(kind, types.BaseTuple):
        for index, each in enumerate(kind):
            yield from _spans_of(f"{name}[{index}]", each, values)
    elif isinstance(kind, types.Array):
        positions, fields = zip(*itertools.islice(values, 5 + 2 * kind.ndim), strict=True)
        _, _, _, itemsize, data, *axes = fields
        addresses = extent(data, axes[: kind.ndim], axes[kind.ndim :], itemsize)
        yield positions[4], Span(addresses.start, len(addresses), name)
    elif isinstance(kind, types.Record):
        position, address = next(values)
        yield position, Span(address, kind.size, name)
    else:
        for _ in range(2 if isinstance(kind, types.Complex) else 1):
            next(values)
