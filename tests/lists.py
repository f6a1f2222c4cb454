"""Scripts for skiplist/player.cu, and what must hold of a skip list between launches."""

import enum
from pathlib import Path

import numpy as np

import warpstore as ws
from warpstore.runtime.kernel import own_kernel
from warpstore.skiplist import node_pool as pools
from warpstore.skiplist import state

PLAYER = Path(__file__).with_name("skiplist") / "player.cu"
STEP = np.dtype(
    [("call", "u4"), ("ok", "u4"), ("key", "u8"), ("value", "u8"), ("start", "u4"), ("end", "u4")]
)
Call = enum.IntEnum("Call", "NOTHING INSERT ASSIGN ERASE FIND CONTAINS LOWER_BOUND", start=0)
C_TYPES = {
    **{"uint32": "u32", "int32": "int", "float32": "float", "None": "void"},
    **{"uint64": "u64", "int64": "long long", "float64": "double"},
}


def script(calls, keys, values=0):
    """Return a row for each thread. The arguments broadcast. With one axis, a row is one call."""
    columns = np.broadcast_arrays(*map(np.atleast_1d, (calls, keys, values)))
    steps = np.zeros(columns[0].shape, STEP)
    steps["call"], steps["key"], steps["value"] = columns
    return steps.reshape(len(steps), -1)


def bits(numbers, dtype):
    return np.asarray(numbers, dtype).view(f"u{np.dtype(dtype).itemsize}")


def start(index, steps, *, block=64, timed=False, kernel=None, stream=None):
    """Launch the script, and return its Buffer. Errors are left for the next call."""
    dev, types = index._device, ", ".join(C_TYPES[str(each)] for each in index._dtypes)
    kernel = kernel or own_kernel(dev, PLAYER, f"play<{types}>")
    played, clock = dev.asarray(steps), dev.zeros(1, "uint32") if timed else None
    kernel.launch(-(-len(steps) // block), block, index, played, *steps.shape, clock, stream=stream)
    return played


def play(index, calls, keys, values=0, **options):
    played = start(index, script(calls, keys, values), **options).numpy()
    return played.reshape(np.broadcast(*map(np.atleast_1d, (calls, keys, values))).shape)


def compact(index):
    with index._state.idle():
        index._state.compact()
    return index


def refuse_to_compact(monkeypatch):
    def refuse(*args, **options):
        raise ws.CapacityError("no room")

    monkeypatch.setattr(state.ListState, "compact", refuse)


def half_compacted(dev, keys, *, capacity, **dtypes):
    """Return a list with every other key in the run and the rest as nodes. Values equal keys."""
    index, keys = ws.SkipList(capacity=capacity, device=dev, **dtypes), np.asarray(keys)
    is_set = index._dtypes.value is None
    index.insert(keys[::2], None if is_set else keys[::2])
    compact(index).insert(keys[1::2], None if is_set else keys[1::2])
    return index


def items(index, lo=None, hi=None):
    keys, values = index.range(lo, hi)
    values = [None] * len(keys) if values is None else values.numpy().tolist()
    return list(zip(keys.numpy().tolist(), values, strict=True))


def _scramble(word):
    word = (word ^ word >> 16) * 0x9E3779B1 % 2**32
    word = (word ^ word >> 15) * 0x85EBCA77 % 2**32
    return word ^ word >> 13


def top_level(node):
    top = 0
    while top < 15 and (node + _scramble((node // 4 + (top + 1) * 0x9E3779B9) % 2**32)) % 4 == 0:
        node, top = node // 4, top + 1
    return top


def assert_valid(index, *, interrupted=False):
    """Check the list as the last kernel left it, without compacting it."""
    size, (run, pool, *_) = len(index), index._state._parts
    in_run = _valid_run(run, whole_bitmap=not interrupted)
    linked = _valid_nodes(pool, index._state._counts(), whole_towers=not interrupted)
    assert not in_run & linked
    assert len(in_run) + len(linked) == size


def _valid_run(run, *, whole_bitmap):
    layers, fanout = run.layers.numpy(), 32 // run.dtypes.key.itemsize
    keys, end, stride = layers[run.first_key :][: run.count], len(layers), 1
    assert (keys[1:] > keys[:-1]).all()
    while end:
        expected = np.full((run.count // stride // fanout + 1) * fanout, ~layers.dtype.type(0))
        expected[: run.count // stride] = keys[stride - 1 :: stride]
        assert np.array_equal(layers[end - len(expected) : end], expected)
        end, stride = end - len(expected), stride * fanout
    sizes = [(run.count >> 5 * level) + 1 for level in (1, 2, 3)]
    levels = np.split(run.tombstones.numpy(), np.cumsum(sizes))
    flags = [np.unpackbits(each.view("u1"), bitorder="little").astype(bool) for each in levels]
    for words, above in zip(levels, flags[1:], strict=False):
        full, said = words == 0xFFFFFFFF, above[: len(words)]
        assert np.array_equal(said, full if whole_bitmap else full & said)
    assert not flags[0][run.count :].any()
    return set(keys[~flags[0][: run.count]].tolist())


def _valid_nodes(pool, counts, *, whole_towers):
    control, towers = pool.control.numpy(), pool.towers.numpy().reshape(-1, 12).tolist()
    nodes = pool.nodes.numpy()[: counts.taken + 1]
    keys, links = nodes["key"].tolist(), nodes["links"].tolist()
    links[0] = control[pools._HEAD :].view("u4")[:16].tolist()
    tops = [15, *map(top_level, range(1, len(nodes)))]

    def link(node, level):
        assert level <= tops[node]
        return towers[node // 256][level - 4] if node and level >= 4 else links[node][level]

    present = {node for node in range(1, len(nodes)) if not link(node, 0) & 1}
    for level in range(16):
        chain = [0]
        while after := link(chain[-1], level) >> 1:
            chain.append(after)
            assert len(chain) <= len(nodes)
        along = [keys[node] for node in chain[1:]]
        assert along == sorted(along if level else set(along))
        unmarked = {node for node in chain[1:] if not link(node, level) & 1}
        assert unmarked <= present
        if whole_towers or not level:
            assert unmarked == {node for node in present if tops[node] >= level}
    free = []
    for stack in control[pools._FREE_LISTS :].tolist():
        node = stack % 2**32
        while node:
            free.append(node)
            assert link(node, 0) & 1
            assert len(free) <= len(nodes)
            node = link(node, 0) >> 1
    assert len(set(free)) == len(free) == counts.taken - counts.linked
    assert len(present) == counts.linked - counts.marked
    return {keys[node] for node in present}
