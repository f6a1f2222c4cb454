"""A thread log that one launch fills."""

from collections.abc import Iterator

import warpstore as ws
from stress.scale.steps import Plan, Row, Step
from stress.verifying import require
from warpstore.bench import host_io, logs
from warpstore.bench.rows import BLOCK_THREADS, WORD
from warpstore.sizes import format_size

ABOUT = "Each thread appends 1 KiB in records of 64 B. The file is cold when it is opened again."

_WORDS_EACH = 256


def measure(plan: Plan) -> Iterator[Row]:
    device, path = plan.device, plan.folder / "x.log"
    nbytes = plan.usual.file_bytes // 8 * plan.times
    words, threads = nbytes // WORD.itemsize, nbytes // WORD.itemsize // _WORDS_EACH
    block, work = min(BLOCK_THREADS, threads), f"{format_size(nbytes)}, {threads:,} threads"
    append, audit = (device._own_kernel(logs._SOURCE, k) for k in ("append<16, false>", "audit"))

    step = Step(device, "create and append", work, nbytes)
    with step:
        log = ws.Log.create(
            path,
            partitions=threads,
            capacity=nbytes // threads,
            durability="on_commit",
            device=device,
        )
        append.launch(threads // block, block, log, _WORDS_EACH)
    yield step.row()

    step = Step(device, "commit and close", work, nbytes)
    with step, log:
        log.commit()
    yield step.row()

    host_io.drop_from_os_cache(path)
    step = Step(device, "reopen", work, nbytes)
    with step:
        log = ws.Log.open(path, device=device)
    with log:
        right = device.zeros(1, WORD)
        audit.launch(threads // block, block, log, _WORDS_EACH, device.empty(words, WORD), right)
        count = int(right.numpy()[0])
    require(count == words, f"{words - count:,} words of the reopened log")
    yield step.row()
    path.unlink()
