"""A store that batches and kernels write, and that is compacted and opened again."""

import numpy as np

import warpstore as ws
from stress.soak.tables import Table
from stress.soak.turn import Turn
from stress.verifying import require, require_equal

ROW_WORDS = 16  # as in kernels.cu


def in_a_private_store(turn: Turn) -> None:
    model, path = Table(turn, np.uint32, (ROW_WORDS,)), turn.folder / "store"
    cache, device = max(16 * turn.size, 32 << 10), turn.device
    with ws.Store.create(
        path, dtype=np.uint32, shape=ROW_WORDS, cache=cache, device=device
    ) as store:
        _write_in_batches(turn, store, model)
    with ws.Store.open(path, cache=cache, staging=128 * turn.size + 4096, device=device) as store:
        _write_in_a_kernel(turn, store, model)
        with store.batch(tag=turn.worker):
            _write_in_batches(turn, store, model)
        store.compact()
    with ws.Store.open(path, mode="r", cache=cache, device=device) as store:
        model.compare_range(store.range(), "a reopened store")
        require(store.tag == turn.worker, "the tag of a reopened store")
    turn.done["stores opened"] += 3


def in_the_shared_store(turn: Turn) -> None:
    model, store = Table(turn, np.uint32, (ROW_WORDS,)), turn.shared.store
    _write_in_batches(turn, store, model)
    model.compare_range(store.range(*model.bounds), "the shared store")
    store.erase(model.keys)


def _write_in_batches(turn: Turn, store: ws.Store, model: Table) -> None:
    put, added, erased, asked = (model.draw() for _ in range(4))
    rows = turn.words(len(put), ROW_WORDS)
    store.put(model.given(put), turn.anywhere(rows))
    model.assign(put, rows)

    rows = turn.words(len(added), ROW_WORDS)
    store.add_at(model.given(added), turn.anywhere(rows))
    np.add.at(model.values, added, rows)
    model.present[added] = True

    store.erase(model.given(erased))
    model.erase(erased)

    model.compare_lookup(asked, store.get(model.given(asked)), "a store")
    turn.done["store operations"] += sum(map(len, (put, added, erased, asked)))


def _write_in_a_kernel(turn: Turn, store: ws.Store, model: Table) -> None:
    numbers = np.unique(model.draw())
    done = turn.device.zeros(len(numbers), bool)
    turn.launch("triple", len(numbers), store, model.keys[numbers], done)
    store.commit()
    require_equal(done, model.present[numbers], "which rows a kernel found and put")
    model.values[numbers] *= 3
    turn.done["store operations"] += len(numbers)
