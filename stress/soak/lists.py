"""A skip list that batches and kernels change in turn."""

import numpy as np

import warpstore as ws
from stress.soak.tables import Table
from stress.soak.turn import Turn
from stress.verifying import require_equal


def in_a_private_list(turn: Turn) -> None:
    model, path = Table(turn, np.uint64), turn.folder / "list.npz"
    index = ws.SkipList(capacity=len(model.keys), device=turn.device)
    for _ in range(3):
        _change_in_batches(turn, index, model)
        _change_in_a_kernel(turn, index, model)
    index.save(path)
    model.compare_range(ws.SkipList.load(path, device=turn.device).range(), "a loaded list")


def in_the_shared_list(turn: Turn) -> None:
    model, index = Table(turn, np.uint64), turn.shared.index
    for _ in range(3):
        _change_in_batches(turn, index, model)
    model.compare_range(index.range(*model.bounds), "the shared list")
    require_equal(index.erase(model.keys), model.present, "erasing a worker's keys")


def _change_in_batches(turn: Turn, index: ws.SkipList, model: Table) -> None:
    numbers = turn.random.permutation(np.unique(model.draw()))
    values, new = turn.words(len(numbers)).astype(np.uint64), ~model.present[numbers]
    require_equal(index.insert(model.given(numbers), values), new, "which keys a list added")
    model.assign(numbers[new], values[new])

    assigned = model.draw()
    values = turn.words(len(assigned)).astype(np.uint64)
    index.assign(model.given(assigned), turn.anywhere(values))
    model.assign(assigned, values)

    erased = np.unique(model.draw())
    require_equal(index.erase(model.given(erased)), model.present[erased], "a list's erases")
    model.erase(erased)

    asked = model.draw()
    model.compare_lookup(asked, index.find(model.given(asked)), "a list")
    turn.done["skip list operations"] += sum(map(len, (numbers, assigned, erased, asked)))


def _change_in_a_kernel(turn: Turn, index: ws.SkipList, model: Table) -> None:
    numbers = turn.random.permutation(np.unique(model.draw()))
    added, new = turn.device.zeros(len(numbers), bool), ~model.present[numbers]
    turn.launch("toggle", len(numbers), index, model.keys[numbers], added)
    require_equal(added, new, "which keys a kernel added")
    model.erase(numbers[~new])
    model.assign(numbers[new], ~model.keys[numbers[new]])
    turn.done["skip list operations"] += len(numbers)
