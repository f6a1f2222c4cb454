"""Reads and writes of an array that is several times its cache, checked against NumPy."""

import numpy as np
from numpy.typing import NDArray

import warpstore as ws
from stress.assertions import require_equal
from stress.soak.context import JobContext, Words, last_of_each

_ROW_WORDS = 1, 13, 128, 1024, 2500
_FILE_WORDS_PER_SIZE = 256


def in_a_private_cache(context: JobContext) -> None:
    page_size = context.choose([512, 4096, 16384])
    size = max(context.size * _FILE_WORDS_PER_SIZE // 2, 8 * page_size)
    io = context.choose(["auto", "auto", "direct"])
    with ws.Cache(size, page_size=page_size, io=io, device=context.device) as cache:
        _exercise(context, cache)
    context.done["caches opened"] += 1


def in_the_shared_cache(context: JobContext) -> None:
    _exercise(context, context.shared.cache)


def _exercise(context: JobContext, cache: ws.Cache) -> None:
    width = context.choose(_ROW_WORDS)
    model = context.words(context.size * _FILE_WORDS_PER_SIZE // width + 1, width)
    paths = [context.folder / "first.npy", context.folder / "second.npy"]
    with _opened(context, cache, model, [str(each) for each in paths]) as array:
        for step in context.random.permutation(2 * len(_STEPS)) % len(_STEPS):
            _STEPS[step](context, array, model)
        require_equal(array[:], model, "all of an array")
    if not paths[1].exists():
        require_equal(np.load(paths[0]), model, "the file of a closed array")
    context.done["arrays opened"] += 1


def _opened(context: JobContext, cache: ws.Cache, model: Words, paths: list[str]) -> ws.Array:
    match context.choose(["saved", "created", "concatenated", "stripe", "replicate"]):
        case "saved":
            np.save(paths[0], model)
            return cache.open(paths[0], mode="r+")
        case "concatenated":
            for path, half in zip(paths, np.array_split(model, 2), strict=True):
                np.save(path, half)
            with cache.open(paths[0], mode="r+") as first, cache.open(paths[1], mode="r+") as rest:
                return cache.concatenate([first, rest])
        case "created":
            array = cache.create(paths[0], model.shape, model.dtype)
        case layout:
            array = cache.create(paths, model.shape, model.dtype, layout=layout)
    array[:] = model
    return array


def _rows(context: JobContext, model: Words) -> NDArray[np.int64]:
    return context.random.integers(0, len(model), min(context.count(), len(model)))


def _gather(context: JobContext, array: ws.Array, model: Words) -> None:
    rows = _rows(context, model)
    require_equal(array[context.anywhere(rows)], model[rows], "a gather")
    context.done["rows gathered"] += len(rows)


def _scatter(context: JobContext, array: ws.Array, model: Words) -> None:
    rows = _rows(context, model)
    values, winners = context.words(len(rows), model.shape[1]), last_of_each(rows)
    array[context.anywhere(rows)] = context.anywhere(values)
    model[rows[winners]] = values[winners]
    context.done["rows scattered"] += len(rows)


def _add(context: JobContext, array: ws.Array, model: Words) -> None:
    rows = _rows(context, model)
    values = context.words(len(rows), model.shape[1])
    array.add_at(context.anywhere(rows), context.anywhere(values))
    np.add.at(model, rows, values)
    context.done["rows added to"] += len(rows)


def _index_two_axes(context: JobContext, array: ws.Array, model: Words) -> None:
    rows = _rows(context, model)
    columns = context.random.integers(0, model.shape[1], len(rows))
    values = context.words(len(rows), 1)[:, 0].copy()
    array.add_at((context.anywhere(rows), context.anywhere(columns)), context.anywhere(values))
    np.add.at(model, (rows, columns), values)
    require_equal(array[context.anywhere(rows), ::-7], model[rows, ::-7], "a gather on two axes")
    context.done["rows gathered"] += len(rows)


def _use_kernels(context: JobContext, array: ws.Array, model: Words) -> None:
    at = context.random.integers(0, model.size, context.count())
    out = context.device.empty(len(at), np.uint32)
    context.launch("add_one", len(at), array, at)
    context.launch("pick", len(at), array, at, out)
    np.add.at(model.reshape(-1), at, np.uint32(1))
    require_equal(out, model.reshape(-1)[at], "a kernel's reads of an array")


def _prefetch(context: JobContext, array: ws.Array, model: Words) -> None:
    array.prefetch(context.anywhere(_rows(context, model)))
    context.done["prefetches"] += 1


def _flush(context: JobContext, array: ws.Array, model: Words) -> None:
    array.flush()
    if len(files := list(context.folder.glob("*.npy"))) == 1:
        require_equal(np.load(files[0]), model, "the file after a flush")
    context.done["flushes"] += 1


_STEPS = _gather, _scatter, _add, _index_two_axes, _use_kernels, _prefetch, _flush
