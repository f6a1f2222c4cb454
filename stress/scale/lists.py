"""A skip list that is built by one batch, and one that is built by one launch."""

from collections.abc import Iterator

import numpy as np

import warpstore as ws
from stress.assertions import require
from stress.scale import keys
from stress.scale.steps import Plan, Row, Step
from warpstore.bench import skiplists
from warpstore.bench.rows import BLOCK_THREADS, blocks_for
from warpstore.runtime.kernel import own_kernel

ABOUT = "Random 64-bit keys and values. The GPU's memory includes the batches and their results."


def measure(plan: Plan) -> Iterator[Row]:
    count = plan.usual.keys * plan.times
    numbers, given = keys.make(plan.device, range(count), count)
    yield from _batches(numbers, given)
    yield from _kernels(given)


def _batches(numbers: ws.Buffer, given: ws.Buffer) -> Iterator[Row]:
    index = ws.SkipList(device=given.device)
    with (step := _step("batch insert", given)):
        added = index.insert(given, numbers)
    require(added.numpy().all() and len(index) == len(given), "a batch of inserts")
    yield step.row()

    with (step := _step("batch find", given)):
        values, found = index.find(given)
    require(found.numpy().all(), "a batch of finds")
    keys.verify(values, given, "a batch of finds")
    yield step.row()

    del added, values, found
    with (step := _step("range of all", given)):
        held, values = index.range()
    require(len(held) == len(given), "the length of a range")
    keys.verify(values, held, "a range", rising=True)
    yield step.row()

    del held, values
    with (step := _step("batch erase", given)):
        erased, left = index.erase(given), len(index)
    require(erased.numpy().all() and not left, "a batch of erases")
    require(not index.contains(given).numpy().any(), "the list after the erases")
    yield step.row()


def _kernels(given: ws.Buffer) -> Iterator[Row]:
    device, count = given.device, len(given)
    insert, find = (own_kernel(device, skiplists._SOURCE, k) for k in ("insert_each", "find_each"))

    added = device.zeros(count, bool)
    with (step := _step("an insert a thread", given)):
        index = ws.SkipList(capacity=count, device=device)
        insert.launch(blocks_for(count), BLOCK_THREADS, index, given, count, added)
    require(added.numpy().all(), "a kernel's inserts")
    yield step.row()

    values = device.zeros(count, np.uint64)
    with (step := _step("compact, and a find a thread", given)):
        find.launch(blocks_for(count), BLOCK_THREADS, index, given, count, values)
    keys.verify(values, given, "a kernel's finds")
    yield step.row()


def _step(name: str, given: ws.Buffer) -> Step:
    return Step(given.device, name, f"{len(given):,} keys", len(given))
