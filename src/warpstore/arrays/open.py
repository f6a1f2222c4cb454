"""Opening, creating and concatenating arrays. Callers hold the cache's I/O lock."""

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


def open_array(
    cache: PageCache,
    path: Any,
    dtype: Any,
    offset: int,
    shape: Any,
    name: str | None,
    *,
    writes: bool,
) -> Handle:
    paths = _as_paths(path)
    cache.begin_open()
    if isinstance(paths, str):
        find = functools.partial(find_layout, dtype=dtype, offset=offset, shape=shape, name=name)
        opened = cache.sources.open(paths, find, writes=writes)
    elif dtype is not None or offset or shape is not None or name is not None:
        raise ValueError("a set describes itself, so it takes no dtype, offset, shape or name")
    else:
        opened = cache.sources.open_set(paths, writes=writes)
    with opened as source:
        return cache.add([source], source.layout.shape, writable=writes)


def create_array(
    cache: PageCache, path: Any, shape: Any, dtype: Any, layout: str | None, overwrite: bool
) -> Handle:
    paths, shape, dtype = _as_paths(path), parse_shape(shape), parse_dtype(dtype)
    if not all(0 <= length < 2**63 for length in shape):
        raise ValueError(f"a new array's lengths are from 0 to 2**63 - 1, not {shape}")
    if isinstance(paths, str) and layout is not None:
        raise ValueError("a layout is for a list of paths")
    if isinstance(paths, list) and layout not in _LAYOUTS:
        raise ValueError(f"several paths need layout='stripe' or 'replicate', not {layout!r}")
    cache.begin_open()
    paths = [paths] if isinstance(paths, str) else paths
    with contextlib.ExitStack() as on_failure:
        with cache.sources.create(paths, shape, dtype, layout, overwrite) as source:
            handle = cache.add([source], shape, writable=True)
            on_failure.callback(cache.discard, handle)  # if the files get no names
        on_failure.pop_all()
    return handle


def concatenate_arrays(cache: PageCache, parts: Sequence[Handle]) -> Handle:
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
    cache.begin_open()
    sources = [source for part in parts for source in part.sources]
    writes = all(part.writable for part in parts) and not _repeat_bytes(sources)
    shape = (sum(part.shape[0] for part in parts), *first.shape[1:])
    return cache.add(sources, shape, writable=writes)


def _as_paths(given: Any) -> list[str] | str:
    if isinstance(given, str | bytes | os.PathLike):
        return os.fsdecode(given)
    if not isinstance(given, Iterable):
        raise TypeError(f"a path is a str or a Path, or for a set a list of them, not {given!r}")
    if not (paths := [os.fsdecode(each) for each in given]):
        raise ValueError("the list of paths is empty")
    return paths


def _repeat_bytes(sources: Sequence[Source]) -> bool:
    """Return whether any bytes appear twice, so that a write to one page would miss the other."""
    spans = sorted(
        (each.files[0].identity, each.segment.start, each.segment.nbytes)
        for each in sources
        if each.segment.nbytes
    )
    return any(a[0] == b[0] and a[1] + a[2] > b[1] for a, b in itertools.pairwise(spans))
