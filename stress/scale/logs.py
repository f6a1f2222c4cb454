"""A thread log that one launch fills."""

from collections.abc import Iterator

import warpstore as ws
from stress.scale.steps import Plan, Row, Step
from warpstore.bench import host_io, logs
from warpstore.bench.rows import BLOCK_THREADS, WORD
from warpstore.runtime.kernel import own_kernel
from warpstore.sizes import format_size

ABOUT = "Each thread appends 1 KiB in records of 64 B. The file is cold when it is opened again."

_WORDS_EACH = 256


def measure(plan: Plan) -> Iterator[Row]:
    device, path = plan.device, plan.folder / "x.log"
    nbytes = plan.usual.file_bytes // 8 * plan.times
    threads = nbytes // WORD.itemsize // _WORDS_EACH
    run = logs._Run(device, path, threads, nbytes // threads, record_bytes=64)
    block, work = min(BLOCK_THREADS, threads), f"{format_size(nbytes)}, {threads:,} threads"
    append = own_kernel(device, logs._SOURCE, "append<16, false>")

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
        log = run.reopen()
    with log:
        run.audit(log)
    yield step.row()
    path.unlink()
