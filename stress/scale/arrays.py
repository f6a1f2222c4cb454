"""An array many times its cache. The disk need hold only the usual size."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import warpstore as ws
from stress.assertions import require
from stress.scale.steps import Plan, Row, Step
from warpstore.arrays.formats.npy import DATA_ALIGNMENT
from warpstore.bench import rows
from warpstore.bench.gathers import PAGE_SIZE, empty_cache
from warpstore.bench.rows import BLOCK_THREADS, WORD
from warpstore.sizes import format_size

ABOUT = (
    "A concatenation of views of ONE file of the usual size, which is in the OS cache. Each view "
    "starts 4 KiB later, so that no two have the same data at the same place. The cache is an "
    "eighth of one view at both sizes, and starts each step empty."
)

_SPARE_PAGES = 16
_SUM_BLOCKS = 1024


def measure(plan: Plan) -> Iterator[Row]:
    device, nbytes = plan.device, plan.usual.file_bytes
    if not (path := plan.folder / "rows.npy").exists():
        rows.write_file(path, nbytes + _SPARE_PAGES * PAGE_SIZE, PAGE_SIZE, aligned=True)

    def open_views(row_bytes: int) -> ws.Array:
        shape = nbytes // row_bytes, row_bytes // WORD.itemsize
        offsets = DATA_ALIGNMENT + PAGE_SIZE * np.arange(plan.times)
        views = [cache.open(path, dtype=WORD, offset=int(at), shape=shape) for at in offsets]
        whole = cache.concatenate(views)
        for view in views:
            view.close()
        return whole

    with ws.Cache(nbytes // 8, page_size=PAGE_SIZE, device=device) as cache:
        # This faults the mapping in, which would weigh more on the smaller size.
        _sum(plan, cache.open(path)).numpy()
        step = Step(device, "open", format_size(nbytes * plan.times), plan.times)
        with step:
            large = open_views(PAGE_SIZE)
        yield step.row()
        yield _gathers(plan, large, nbytes // 4)
        yield _gathers(plan, open_views(512), nbytes // 8)

        empty_cache(large)
        step = Step(device, "a kernel sums it", format_size(nbytes * plan.times), plan.times)
        with step:
            total = _sum(plan, large)
        require(int(total.numpy()[0]) == _expected_sum(plan), "the sum of the array")
        yield step.row()


def _gathers(plan: Plan, array: ws.Array, batch_bytes: int) -> Row:
    """A batch of the usual size for each view, each from all over the array."""
    device, row_bytes = plan.device, array.shape[1] * WORD.itemsize
    work = f"{format_size(batch_bytes * plan.times)} of {format_size(len(array) * row_bytes)}"
    step = Step(device, f"gather, {format_size(row_bytes)} rows", work, plan.times)
    out = device.empty((batch_bytes // row_bytes, array.shape[1]), WORD)
    random = np.random.default_rng(0)
    empty_cache(array)
    for _ in range(plan.times):
        indices = random.integers(0, len(array), len(out))
        on_device = device.asarray(indices)
        with step:
            array.take(on_device, out=out)
        view, within = np.divmod(indices, len(array) // plan.times)
        rows.check(out, device.asarray(within + view * (PAGE_SIZE // row_bytes)))
    return step.row()


def _sum(plan: Plan, array: ws.Array) -> ws.Buffer:
    total, blocks = plan.device.zeros(1, np.uint64), min(_SUM_BLOCKS, len(array) // 256 or 1)
    rows.kernel(plan.device, "sum_runs").launch(blocks, BLOCK_THREADS, array, total)
    return total


def _expected_sum(plan: Plan) -> int:
    parts = np.array_split(np.load(plan.folder / "rows.npy", mmap_mode="r"), 16)
    with ThreadPoolExecutor() as threads:
        pages = np.concatenate(list(threads.map(lambda part: part.sum(1, np.uint64), parts)))
    count = len(pages) - _SPARE_PAGES
    return sum(int(pages[view : view + count].sum()) for view in range(plan.times)) % 2**64
