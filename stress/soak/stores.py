"""A store that batches and kernels write, and that is compacted and opened again."""

import numpy as np

import warpstore as ws
from stress.assertions import require, require_equal
from stress.soak.context import JobContext
from stress.soak.tables import Table

ROW_WORDS = 16  # as in kernels.cu


def in_a_private_store(context: JobContext) -> None:
    model, path = Table(context, np.uint32, (ROW_WORDS,)), context.folder / "store"
    cache, device = max(16 * context.size, 32 << 10), context.device
    with ws.Store.create(
        path, dtype=np.uint32, shape=ROW_WORDS, cache=cache, device=device
    ) as store:
        _write_in_batches(context, store, model)
    with ws.Store.open(
        path, cache=cache, staging=128 * context.size + 4096, device=device
    ) as store:
        _write_in_a_kernel(context, store, model)
        with store.batch(tag=context.worker):
            _write_in_batches(context, store, model)
        store.compact()
    with ws.Store.open(path, mode="r", cache=cache, device=device) as store:
        model.compare_range(store.range(), "a reopened store")
        require(store.tag == context.worker, "the tag of a reopened store")
    context.done["stores opened"] += 3


def in_the_shared_store(context: JobContext) -> None:
    model, store = Table(context, np.uint32, (ROW_WORDS,)), context.shared.store
    _write_in_batches(context, store, model)
    model.compare_range(store.range(*model.bounds), "the shared store")
    store.erase(model.keys)


def _write_in_batches(context: JobContext, store: ws.Store, model: Table) -> None:
    put, added, erased, asked = (model.draw() for _ in range(4))
    rows = context.words(len(put), ROW_WORDS)
    store.put(model.given(put), context.anywhere(rows))
    model.assign(put, rows)

    rows = context.words(len(added), ROW_WORDS)
    store.add_at(model.given(added), context.anywhere(rows))
    np.add.at(model.values, added, rows)
    model.present[added] = True

    store.erase(model.given(erased))
    model.erase(erased)

    model.compare_lookup(asked, store.get(model.given(asked)), "a store")
    context.done["store operations"] += sum(map(len, (put, added, erased, asked)))


def _write_in_a_kernel(context: JobContext, store: ws.Store, model: Table) -> None:
    numbers = np.unique(model.draw())
    done = context.device.zeros(len(numbers), bool)
    context.launch("triple", len(numbers), store, model.keys[numbers], done)
    store.commit()
    require_equal(done, model.present[numbers], "which rows a kernel found and put")
    model.values[numbers] *= 3
    context.done["store operations"] += len(numbers)
