"""A skip list that batches and kernels change in turn."""

import numpy as np

import warpstore as ws
from stress.assertions import require_equal
from stress.soak.context import JobContext
from stress.soak.tables import Table


def in_a_private_list(context: JobContext) -> None:
    model, path = Table(context, np.uint64), context.folder / "list.npz"
    index = ws.SkipList(capacity=len(model.keys), device=context.device)
    for _ in range(3):
        _change_in_batches(context, index, model)
        _change_in_a_kernel(context, index, model)
    index.save(path)
    model.compare_range(ws.SkipList.load(path, device=context.device).range(), "a loaded list")


def in_the_shared_list(context: JobContext) -> None:
    model, index = Table(context, np.uint64), context.shared.index
    for _ in range(3):
        _change_in_batches(context, index, model)
    model.compare_range(index.range(*model.bounds), "the shared list")
    require_equal(index.erase(model.keys), model.present, "erasing a worker's keys")


def _change_in_batches(context: JobContext, index: ws.SkipList, model: Table) -> None:
    numbers = context.random.permutation(np.unique(model.draw()))
    values, new = context.words(len(numbers)).astype(np.uint64), ~model.present[numbers]
    require_equal(index.insert(model.given(numbers), values), new, "which keys a list added")
    model.assign(numbers[new], values[new])

    assigned = model.draw()
    values = context.words(len(assigned)).astype(np.uint64)
    index.assign(model.given(assigned), context.anywhere(values))
    model.assign(assigned, values)

    erased = np.unique(model.draw())
    require_equal(index.erase(model.given(erased)), model.present[erased], "a list's erases")
    model.erase(erased)

    asked = model.draw()
    model.compare_lookup(asked, index.find(model.given(asked)), "a list")
    context.done["skip list operations"] += sum(map(len, (numbers, assigned, erased, asked)))


def _change_in_a_kernel(context: JobContext, index: ws.SkipList, model: Table) -> None:
    numbers = context.random.permutation(np.unique(model.draw()))
    added, new = context.device.zeros(len(numbers), bool), ~model.present[numbers]
    context.launch("toggle", len(numbers), index, model.keys[numbers], added)
    require_equal(added, new, "which keys a kernel added")
    model.erase(numbers[~new])
    model.assign(numbers[new], ~model.keys[numbers[new]])
    context.done["skip list operations"] += len(numbers)
