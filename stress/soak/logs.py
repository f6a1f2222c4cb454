"""A log that kernels append to, and that is closed and opened again as it grows."""

import numpy as np

import warpstore as ws
from stress.soak.turn import Turn, Words
from stress.verifying import require, require_equal

_OPENINGS, _LAUNCHES = 3, 2
_MOST_THREAD_PARTITIONS, _SHARED_PARTITIONS = 128, 8


def append_and_reopen(turn: Turn) -> None:
    path, is_shared = turn.folder / "x.log", turn.choose([False, True])
    threads = turn.size if is_shared else min(turn.size, _MOST_THREAD_PARTITIONS)
    partitions = _SHARED_PARTITIONS if is_shared else threads
    ws.Log.create(
        path,
        partitions=partitions,
        capacity=4 * _OPENINGS * _LAUNCHES * threads // partitions,
        kind="shared" if is_shared else "thread",
        durability=turn.choose(["always", "on_commit"]),
        device=turn.device,
    ).close()
    model = np.zeros((0, partitions), np.uint32)  # a column for each partition
    for opening in range(_OPENINGS + 1):
        with ws.Log.open(path, device=turn.device) as log:
            compare(log, model, ordered=not is_shared)
            if turn.choose([False, False, True]):
                log.clear()
                model = model[:0]
            for _ in range(_LAUNCHES * (opening < _OPENINGS)):
                model = np.vstack([model, append(turn, log, threads)])
                if turn.choose([False, True]):
                    log.commit()
        turn.done["logs opened"] += 1


def append(turn: Turn, log: ws.Log, threads: int) -> Words:
    """Append a word from each thread, and return a column of them for each partition."""
    words, done = turn.words(threads), turn.device.zeros(threads, bool)
    turn.launch("append", threads, log, words, turn.choose([False, True]), done)
    require(done.numpy().all(), "an append or a commit gave false")
    turn.done["records appended"] += threads
    return words.reshape(-1, log.partitions)


def compare(log: ws.Log, model: Words, *, ordered: bool) -> None:
    for partition, expected in enumerate(model.T):
        held = log.read(partition, np.uint32)
        if not ordered:
            held, expected = np.sort(held), np.sort(expected)
        require_equal(held, expected, f"partition {partition} of a log")
