"""The ways to get an array: from files that exist, from new ones, and from other arrays."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any

from warpstore.arrays.formats.detection import find_layout
from warpstore.arrays.handle import Handle
from warpstore.arrays.page_cache import PageCache
from warpstore.arrays.sources import Source
from warpstore.runtime.shapes import parse_dtype, parse_shape

_LAYOUTS = ("stripe", "replicate")


class Opener:
    """Every method is called with the runtime's lock held."""

    def __init__(self, pool: PageCache) -> None:
        self._pool, self._sources = pool, pool.sources

    def open(
        self, path: Any, dtype: Any, offset: int, shape: Any, name: str | None, *, writes: bool
    ) -> Handle:
        paths = _as_paths(path)
        self._pool.begin_call()
        if isinstance(paths, str):
            find = functools.partial(
                find_layout, dtype=dtype, offset=offset, shape=shape, name=name
            )
            opened = self._sources.open(paths, find, writes=writes)
        elif dtype is not None or offset or shape is not None or name is not None:
            raise ValueError("a set describes itself, so it takes no dtype, offset, shape or name")
        else:
            opened = self._sources.open_set(paths, writes=writes)
        with opened as source:
            return self._pool.add([source], source.layout.shape, writable=writes)

    def create(
        self, path: Any, shape: Any, dtype: Any, layout: str | None, overwrite: bool
    ) -> Handle:
        paths, shape, dtype = _as_paths(path), parse_shape(shape), parse_dtype(dtype)
        if not all(0 <= length < 2**63 for length in shape):
            raise ValueError(f"a new array's lengths are from 0 to 2**63 - 1, not {shape}")
        if isinstance(paths, str) and layout is not None:
            raise ValueError("a layout is for a list of paths")
        if isinstance(paths, list) and layout not in _LAYOUTS:
            raise ValueError(f"several paths need layout='stripe' or 'replicate', not {layout!r}")
        self._pool.begin_call()
        paths = [paths] if isinstance(paths, str) else paths
        with contextlib.ExitStack() as on_failure:
            with self._sources.create(paths, shape, dtype, layout, overwrite) as source:
                handle = self._pool.add([source], shape, writable=True)
                on_failure.callback(self._pool.discard, handle)  # if the files get no names
            on_failure.pop_all()
        return handle

    def concatenate(self, parts: Sequence[Handle]) -> Handle:
        if not parts:
            raise ValueError("there are no arrays to concatenate")
        first = parts[0]
        for part in parts:
            if not part.shape:
                raise ValueError(f"{part.paged.name} has no axes to concatenate along")
            if (part.dtype, part.shape[1:]) != (first.dtype, first.shape[1:]):
                raise ValueError(
                    f"the rows of {part.paged.name} are {part.shape[1:]} of {part.dtype}, "
                    f"and those of {first.paged.name} are {first.shape[1:]} of {first.dtype}"
                )
        self._pool.begin_call()
        sources = [source for part in parts for source in part.sources]
        writes = all(part.writable for part in parts) and not _repeat_bytes(sources)
        shape = (sum(part.shape[0] for part in parts), *first.shape[1:])
        return self._pool.add(sources, shape, writable=writes)


def _as_paths(given: Any) -> list[str] | str:
    if isinstance(given, str | bytes | os.PathLike):
        return os.fsdecode(given)
    if not isinstance(given, Iterable):
        raise TypeError(f"a path is a str or a Path, or for a set a list of them, not {given!r}")
    if not (paths := [os.fsdecode(each) for each in given]):
        raise ValueError("the list of paths is empty")
    return paths


def _repeat_bytes(sources: Sequence[Source]) -> bool:
    """Then two pages would hold the same bytes, and a write to one would not reach the other."""
    spans = sorted(
        (each.files[0].identity, each.segment.start, each.segment.nbytes)
        for each in sources
        if each.segment.nbytes
    )
    return any(a[0] == b[0] and a[1] + a[2] > b[1] for a, b in itertools.pairwise(spans))
