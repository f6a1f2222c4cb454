"""Reads and writes of an array that is several times its cache, checked against NumPy."""

import numpy as np
from numpy.typing import NDArray

import warpstore as ws
from stress.soak.turn import Turn, Words, last_of_each
from stress.verifying import require_equal

_ROW_WORDS = 1, 13, 128, 1024, 2500
_FILE_WORDS_PER_SIZE = 256


def in_a_private_cache(turn: Turn) -> None:
    page_size = turn.choose([512, 4096, 16384])
    size = max(turn.size * _FILE_WORDS_PER_SIZE // 2, 8 * page_size)
    io = turn.choose(["auto", "auto", "direct"])
    with ws.Cache(size, page_size=page_size, io=io, device=turn.device) as cache:
        _exercise(turn, cache)
    turn.done["caches opened"] += 1


def in_the_shared_cache(turn: Turn) -> None:
    _exercise(turn, turn.shared.cache)


def _exercise(turn: Turn, cache: ws.Cache) -> None:
    width = turn.choose(_ROW_WORDS)
    model = turn.words(turn.size * _FILE_WORDS_PER_SIZE // width + 1, width)
    paths = [turn.folder / "first.npy", turn.folder / "second.npy"]
    with _opened(turn, cache, model, [str(each) for each in paths]) as array:
        for step in turn.random.permutation(2 * len(_STEPS)) % len(_STEPS):
            _STEPS[step](turn, array, model)
        require_equal(array[:], model, "all of an array")
    if not paths[1].exists():
        require_equal(np.load(paths[0]), model, "the file of a closed array")
    turn.done["arrays opened"] += 1


def _opened(turn: Turn, cache: ws.Cache, model: Words, paths: list[str]) -> ws.Array:
    match turn.choose(["saved", "created", "concatenated", "stripe", "replicate"]):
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


def _rows(turn: Turn, model: Words) -> NDArray[np.int64]:
    return turn.random.integers(0, len(model), min(turn.count(), len(model)))


def _gather(turn: Turn, array: ws.Array, model: Words) -> None:
    rows = _rows(turn, model)
    require_equal(array[turn.anywhere(rows)], model[rows], "a gather")
    turn.done["rows gathered"] += len(rows)


def _scatter(turn: Turn, array: ws.Array, model: Words) -> None:
    rows = _rows(turn, model)
    values, winners = turn.words(len(rows), model.shape[1]), last_of_each(rows)
    array[turn.anywhere(rows)] = turn.anywhere(values)
    model[rows[winners]] = values[winners]
    turn.done["rows scattered"] += len(rows)


def _add(turn: Turn, array: ws.Array, model: Words) -> None:
    rows = _rows(turn, model)
    values = turn.words(len(rows), model.shape[1])
    array.add_at(turn.anywhere(rows), turn.anywhere(values))
    np.add.at(model, rows, values)
    turn.done["rows added to"] += len(rows)


def _index_two_axes(turn: Turn, array: ws.Array, model: Words) -> None:
    rows = _rows(turn, model)
    columns = turn.random.integers(0, model.shape[1], len(rows))
    values = turn.words(len(rows), 1)[:, 0].copy()
    array.add_at((turn.anywhere(rows), turn.anywhere(columns)), turn.anywhere(values))
    np.add.at(model, (rows, columns), values)
    require_equal(array[turn.anywhere(rows), ::-7], model[rows, ::-7], "a gather on two axes")
    turn.done["rows gathered"] += len(rows)


def _use_kernels(turn: Turn, array: ws.Array, model: Words) -> None:
    at = turn.random.integers(0, model.size, turn.count())
    out = turn.device.empty(len(at), np.uint32)
    turn.launch("add_one", len(at), array, at)
    turn.launch("pick", len(at), array, at, out)
    np.add.at(model.reshape(-1), at, np.uint32(1))
    require_equal(out, model.reshape(-1)[at], "a kernel's reads of an array")


def _prefetch(turn: Turn, array: ws.Array, model: Words) -> None:
    array.prefetch(turn.anywhere(_rows(turn, model)))
    turn.done["prefetches"] += 1


def _flush(turn: Turn, array: ws.Array, model: Words) -> None:
    array.flush()
    if len(files := list(turn.folder.glob("*.npy"))) == 1:
        require_equal(np.load(files[0]), model, "the file after a flush")
    turn.done["flushes"] += 1


_STEPS = _gather, _scatter, _add, _index_two_axes, _use_kernels, _prefetch, _flush
