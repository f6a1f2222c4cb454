"""A store that is filled, opened again and read in full."""

import shutil
from collections.abc import Iterator

import warpstore as ws
from stress.assertions import require
from stress.scale import keys
from stress.scale.steps import Plan, Row, Step
from warpstore.bench import host_io, stores
from warpstore.bench.rows import BLOCK_THREADS, WORD, blocks_for
from warpstore.runtime.kernel import own_kernel

ABOUT = (
    "Random keys and rows of 64 B, in batches of the usual size, with a cache an eighth of the "
    "rows. It is reopened with its keys and log cold, and its rows in the OS cache."
)

_ROW_WORDS, _USUAL_BATCHES = 16, 16


def measure(plan: Plan) -> Iterator[Row]:
    device, path, count = plan.device, plan.folder / "store", plan.usual.keys * plan.times
    size, work = plan.usual.keys // _USUAL_BATCHES, f"{count:,} keys"
    batches = [range(first, first + size) for first in range(0, count, size)]
    cache, versions = max(count * _ROW_WORDS // 2, 32 << 10), device.zeros(size, WORD)

    def launch(name: str, given: ws.Buffer, *rest: ws.Buffer) -> None:
        kernel, words = own_kernel(device, stores.SOURCE, name), size * _ROW_WORDS
        kernel.launch(blocks_for(words), BLOCK_THREADS, given, versions, _ROW_WORDS, words, *rest)

    step = Step(device, "durable put", work, count)
    with ws.Store.create(path, dtype=WORD, shape=_ROW_WORDS, cache=cache, device=device) as store:
        for batch in batches:
            given, rows = keys.make(device, batch, count)[1], device.empty((size, _ROW_WORDS), WORD)
            launch("fill", given, rows)
            with step:
                store.put(given, rows)
    yield step.row()

    for name in ("keys", "log"):
        host_io.drop_from_os_cache(path / name)
    with (step := Step(device, "reopen", work, count)):
        store = ws.Store.open(path, cache=cache, device=device)
    with store:
        require(len(store) == count, f"the reopened store has {len(store):,} keys")
        yield step.row()

        step, wrong = Step(device, "random get of all", work, count), device.zeros(1, WORD)
        for batch in batches:
            given = keys.make(device, batch, count, keys.SHUFFLING_STRIDE)[1]
            with step:
                rows, found = store.get(given)
            launch("count_wrong", given, rows, wrong)
            require(found.numpy().all() and not wrong.numpy()[0], "a row of the store")
        yield step.row()
    shutil.rmtree(path)
