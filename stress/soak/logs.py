"""A log that kernels append to, and that is closed and opened again as it grows."""

import numpy as np

import warpstore as ws
from stress.assertions import require, require_equal
from stress.soak.context import JobContext, Words

_OPENINGS, _LAUNCHES = 3, 2
_MOST_THREAD_PARTITIONS, _SHARED_PARTITIONS = 128, 8


def append_and_reopen(context: JobContext) -> None:
    path, is_shared = context.folder / "x.log", context.choose([False, True])
    threads = context.size if is_shared else min(context.size, _MOST_THREAD_PARTITIONS)
    partitions = _SHARED_PARTITIONS if is_shared else threads
    ws.Log.create(
        path,
        partitions=partitions,
        capacity=4 * _OPENINGS * _LAUNCHES * threads // partitions,
        kind="shared" if is_shared else "thread",
        durability=context.choose(["always", "on_commit"]),
        device=context.device,
    ).close()
    model = np.zeros((0, partitions), np.uint32)  # a column for each partition
    for opening in range(_OPENINGS + 1):
        with ws.Log.open(path, device=context.device) as log:
            compare(log, model, ordered=not is_shared)
            if context.choose([False, False, True]):
                log.clear()
                model = model[:0]
            for _ in range(_LAUNCHES * (opening < _OPENINGS)):
                model = np.vstack([model, append(context, log, threads)])
                if context.choose([False, True]):
                    log.commit()
        context.done["logs opened"] += 1


def append(context: JobContext, log: ws.Log, threads: int) -> Words:
    """Append a word from each thread, and return a column of them for each partition."""
    words, done = context.words(threads), context.device.zeros(threads, bool)
    context.launch("append", threads, log, words, context.choose([False, True]), done)
    require(done.numpy().all(), "an append or a commit gave false")
    context.done["records appended"] += threads
    return words.reshape(-1, log.partitions)


def compare(log: ws.Log, model: Words, *, ordered: bool) -> None:
    for partition, expected in enumerate(model.T):
        held = log.read(partition, np.uint32)
        if not ordered:
            held, expected = np.sort(held), np.sort(expected)
        require_equal(held, expected, f"partition {partition} of a log")
