"""Runs bulk and tensor copies and reductions, and encodes and edits tensor maps."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from instructions import samples
from instructions.matrix_probes import noise

from warpstore.backends.tensor_map import Im2col, TensorMap
from warpstore.runtime.buffer import address
from warpstore.runtime.queue import runtime_of

SHARED_BYTES, GLOBAL_BYTES = 16 << 10, 64 << 10
# By CUtensorMapDataType.
TYPES = ["u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16", *["f32"] * 3]
U8, U16, U32, F16, F32 = 0, 1, 2, 6, 7

# Fills shared memory from `shared`, runs the code in one thread of the first of two blocks, and
# writes both blocks' shared memory back. The last word says if their barriers' phases ended.
KERNEL = f"""\
.version 8.7
.target sm_90a
.address_size 64

.visible .entry probe(.param .align 64 .b8 map[128], .param .align 4 .b8 numbers[48],
    .param .u64 shared, .param .u64 global) .reqnctapercluster 2, 1, 1
{{
.shared .align 1024 .b8 tile[{SHARED_BYTES}];
.shared .align 8 .b64 barrier;
.reg .pred %p;
.reg .b16 %o<3>;
.reg .b32 %t, %at, %tile, %barrier, %peer, %peers_barrier, %rank, %expected, %size, %c<5>;
.reg .b64 %shared, %global, %map, %x, %y;
ld.param.u64 %shared, [shared];
ld.param.u64 %global, [global];
mov.u64 %map, map;
cvta.param.u64 %map, %map;
mov.u32 %rank, %cluster_ctarank;
mad.wide.u32 %shared, %rank, {SHARED_BYTES + 16}, %shared;
mov.u32 %tile, tile;
mov.u32 %barrier, barrier;
{"".join(f"ld.param.u32 %c{each}, [numbers+{4 * each}];" for each in range(5))}
{"".join(f"ld.param.u16 %o{each}, [numbers+{20 + 4 * each}];" for each in range(3))}
ld.param.u32 %size, [numbers+36];
ld.param.u32 %expected, [numbers+40];
ld.param.u32 %t, [numbers+44];
setp.eq.u32 %p, %rank, 0;
selp.u32 %expected, %expected, %t, %p;
mov.u32 %at, 0;
fill:
mad.wide.u32 %x, %at, 1, %shared;
ld.global.v2.b64 {{%x, %y}}, [%x];
add.u32 %t, %tile, %at;
st.shared.v2.b64 [%t], {{%x, %y}};
add.u32 %at, %at, 16;
setp.lt.u32 %p, %at, {SHARED_BYTES};
@%p bra fill;
mbarrier.init.shared.b64 [%barrier], 1;
fence.mbarrier_init.release.cluster;
fence.proxy.async;
barrier.cluster.arrive;
barrier.cluster.wait;
mbarrier.arrive.expect_tx.shared.b64 _, [%barrier], %expected;
setp.ne.u32 %p, %rank, 0;
@%p bra issued;
ld.param.u32 %at, [numbers+32];
add.u32 %at, %at, %tile;
mapa.shared::cluster.u32 %peer, %at, 1;
mapa.shared::cluster.u32 %peers_barrier, %barrier, 1;
CODE
cp.async.bulk.commit_group;
cp.async.bulk.wait_group 0;
issued:
barrier.cluster.arrive;
barrier.cluster.wait;
mov.u32 %at, 0;
poll:
mbarrier.test_wait.parity.shared.b64 %p, [%barrier], 0;
selp.u32 %t, 1, 0, %p;
st.global.u32 [%shared+{SHARED_BYTES}], %t;
nanosleep.u32 1000;
add.u32 %at, %at, 1;
setp.lt.and.u32 %p, %at, 2000, !%p;
@%p bra poll;
barrier.cluster.arrive;
barrier.cluster.wait;
mov.u32 %at, 0;
drain:
add.u32 %t, %tile, %at;
ld.shared.v2.b64 {{%x, %y}}, [%t];
st.global.v2.b64 [%shared], {{%x, %y}};
add.u64 %shared, %shared, 16;
add.u32 %at, %at, 16;
setp.lt.u32 %p, %at, {SHARED_BYTES};
@%p bra drain;
ret;
}}
"""
SIGNALS = "mbarrier::complete_tx::bytes"


def size_of(type_name):
    return int(type_name.lstrip("busf")) // 8


@functools.cache
def loaded(dev, code):
    return dev.load_ptx(KERNEL.replace("CODE", code), "probe")


@functools.cache
def contents(type_name, nbytes, operand):
    """Noise, which starts with the edge cases of a reduction's first or second operand."""
    data = noise(f"copy {operand}", 1, nbytes // 8).view(np.uint8)[0].copy()
    if type_name:
        values = samples.cases((type_name, type_name)).operands[operand]
        values = values.astype(f"<u{size_of(type_name)}").view(np.uint8)[:SHARED_BYTES]
        data[: len(values)] = values
    return data


class Copy(NamedTuple):
    name: str
    code: str
    tensor: TensorMap | None = None  # its address is an offset into the global memory
    coordinates: tuple[int, ...] = ()
    offsets: tuple[int, ...] = ()
    start: int = 0  # in shared memory
    size: int = 0
    expected: tuple[int, int] = (0, 0)  # bytes, at each block's barrier
    type: str = ""

    def __call__(self, dev):
        memory = dev.asarray(contents(self.type, GLOBAL_BYTES, 0))
        tiles = dev.asarray(np.array([contents(self.type, SHARED_BYTES + 16, e) for e in (1, 0)]))
        encoded = bytes(128)
        if self.tensor:
            tensor = self.tensor._replace(address=address(memory) + self.tensor.address)
            encoded = runtime_of(dev).backend.encode_tensor_map(tensor)
        numbers = [*(*self.coordinates, *[0] * 5)[:5], *(*self.offsets, 0, 0, 0)[:3]]
        numbers = np.array([*numbers, self.start, self.size, *self.expected], "<i4").tobytes()
        loaded(dev, self.code).launch(2, 1, encoded, numbers, tiles, memory)
        return [*tiles.numpy(), memory.numpy()]


def dense(data_type, sizes, box, steps=None, **options):
    """A tensor whose rows are padded to 32 bytes."""
    row = sizes[0] * ([size_of(TYPES[data_type]), 16, 32][options.get("interleave", 0)])
    strides = list(itertools.accumulate(sizes[1:-1], int.__mul__, initial=row + -row % 32))
    steps = steps or [1] * len(sizes)
    return TensorMap(data_type, 0, sizes, strides[: len(sizes) - 1], box, steps, **options)


def tensor_copy(direction, tensor, coordinates, offsets=(), start=0, type_name=""):
    """`direction` is "load", "multicast", "remote", "store", or the operation of a reduction."""
    rank, im2col = len(coordinates), isinstance(tensor.box, Im2col)
    place = f"[%map, {{{', '.join(f'%c{each}' for each in range(rank))}}}]"
    if im2col:
        count = tensor.box.pixels * (1 if tensor.interleave else tensor.box.channels)
    else:
        steps = [tensor.element_strides[0] if tensor.interleave else 1, *tensor.element_strides[1:]]
        counts = [-(-box // step) for box, step in zip(tensor.box, steps, strict=True)]
        count = math.prod(counts) // (counts[-2] if tensor.interleave else 1)
    nbytes = count * [size_of(TYPES[tensor.data_type]), 16, 32][tensor.interleave]
    expected = {"load": (nbytes, 0), "multicast": (nbytes, nbytes), "remote": (0, nbytes)}
    if direction in expected:
        mode = f"{'.im2col' * im2col}.{SIGNALS}{'.multicast::cluster' * (direction == 'multicast')}"
        target, barrier = (
            ("%peer", "%peers_barrier") if direction == "remote" else ("%at", "%barrier")
        )
        rest = f", {{{', '.join(f'%o{each}' for each in range(rank - 2))}}}" * im2col
        rest += ", 3" * (direction == "multicast")
        code = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global{mode}"
        code += f" [{target}], {place}, [{barrier}]{rest};"
    else:
        opcode, action = ("cp", "") if direction == "store" else ("cp.reduce", f".{direction}")
        mode = ".im2col_no_offs" if im2col else ".tile"
        code = f"{opcode}.async.bulk.tensor.{rank}d.global.shared::cta{action}{mode}.bulk_group"
        code += f" {place}, [%at];"
    name = f"{direction} {tuple(tensor)} at {coordinates} {offsets} {start} {type_name}"
    counts = expected.get(direction, (0, 0))
    return Copy(name, code, tensor, coordinates, offsets, start, 0, counts, type_name)


def tiled_copies():
    sizes, box = (24, 5, 4, 3, 3), (16, 3, 2, 2, 2)
    for rank, direction in itertools.product(range(1, 6), ["load", "store", "add"]):
        tensor = dense(U32, sizes[:rank], box[:rank])
        yield tensor_copy(direction, tensor, (4, 1, 2, 0, 1)[:rank])
        yield tensor_copy(direction, tensor, (16, 3, 3, 2, 2)[:rank], start=128)
        yield tensor_copy(direction, tensor, (24, 0, 0, 0, 0)[:rank])
        yield tensor_copy(
            direction,
            dense(U32, sizes[:rank], (16, 5, 4, 3, 3)[:rank], (2, 2, 3, 1, 2)[:rank]),
            (4, 1, 0, 0, 1)[:rank],
        )
        if direction == "load":
            yield tensor_copy(direction, tensor, (-8, -1, -1, 0, -1)[:rank])
    for direction in ("multicast", "remote"):
        yield tensor_copy(
            direction, dense(F16, (70, 40), (64, 16), swizzle=3), (16, 30), start=1024
        )
    for direction, swizzle in itertools.product(["load", "store"], [1, 2, 3]):
        for row, start in [(8 << swizzle, 0), (8 << swizzle, 384), (8, 0), (4 << swizzle, 1024)]:
            tensor = dense(F16, (100, 40), (row, 19), swizzle=swizzle)
            yield tensor_copy(direction, tensor, (88, 25) if start else (8, 3), start=start)
        yield tensor_copy(
            direction, dense(U8, (99,), (16 << swizzle,), swizzle=swizzle), (16,), start=128
        )
    for data_type, name in enumerate(TYPES):
        floating = "f" in name
        for fill in range(1 + floating):
            tensor = dense(data_type, (61, 30), (64, 16), fill=fill)
            yield tensor_copy("load", tensor, (0, -1), type_name=name * floating)
        yield tensor_copy(
            "store", dense(data_type, (61, 30), (64, 16)), (0, 0), type_name=name * floating
        )
    for direction, interleave in itertools.product(["load", "store"], [1, 2]):
        for swizzle, rank in itertools.product([1] if interleave == 2 else range(4), [3, 4, 5]):
            for box, steps, at in [(8, 1, 1), (16, 2, 0), (8, 1, 7)]:
                tensor = dense(
                    F16,
                    (10, 4, 3, 3, 2)[:rank],
                    (box, 2, 2, 2, 2)[:rank],
                    (steps, 1, 1, 1, 1)[:rank],
                    interleave=interleave,
                    swizzle=swizzle,
                )
                yield tensor_copy(direction, tensor, (at, 1, 0, 1, 0)[:rank])


def im2col_copies():
    for rank in (3, 4, 5):
        sizes, spatial = (24, *(7, 5, 3)[: rank - 2], 3), rank - 2
        for lower, upper, steps, at, offsets in [
            ((0, 0, 0), (0, 0, 0), (1, 1, 1), (2, 1, 1), (0, 0, 0)),
            ((-1, -2, 0), (-1, 0, -1), (1, 1, 1), (-1, -2, 0), (2, 1, 1)),
            ((-1, -1, -1), (1, -1, 0), (2, 3, 2), (1, 2, -1), (1, 0, 2)),
            ((1, 1, 0), (-2, -1, 0), (1, 2, 1), (3, 1, 2), (0, 0, 0)),
        ]:
            for channels, swizzle in [(16, 0), (32, 2)]:
                box = Im2col(lower[:spatial], upper[:spatial], channels, 50)
                tensor = dense(F16, sizes, box, (1, *steps[:spatial], 1), swizzle=swizzle)
                yield tensor_copy("load", tensor, (8, *at[:spatial], 1), offsets[:spatial])
                if min(lower) >= 0:
                    for direction in ("store", "max"):
                        yield tensor_copy(direction, tensor, (8, *at[:spatial], 1))
        for interleave in (1, 2):
            box = Im2col((-1, 0, 0)[:spatial], (0, 1, 0)[:spatial], 8 * interleave, 20)
            sizes = (*(7, 5, 2)[:spatial], 3, 3)
            tensor = dense(F16, sizes, box, interleave=interleave, swizzle=interleave - 1)
            yield tensor_copy("load", tensor, (1,) * rank, (1, 0, 0)[:spatial])


REDUCTIONS = {
    "global": {
        "add": "u32 s32 u64 noftz.f16 noftz.bf16 f32 f64",
        **dict.fromkeys(["min", "max"], "u32 s32 u64 s64 f16 bf16"),
        **dict.fromkeys(["inc", "dec"], "u32"),
        **dict.fromkeys(["and", "or", "xor"], "b32 b64"),
    },
    "shared::cluster": {
        "add": "u32 s32 u64",
        **dict.fromkeys(["min", "max"], "u32 s32"),
        **dict.fromkeys(["inc", "dec"], "u32"),
        **dict.fromkeys(["and", "or", "xor"], "b32"),
    },
}
TENSOR_REDUCTIONS = {
    "add": [2, 3, 4, *range(6, 13)],
    **dict.fromkeys(["min", "max"], (2, 3, 4, 5, 6, 9)),
    **dict.fromkeys(["inc", "dec"], (2,)),
    **dict.fromkeys(["and", "or", "xor"], (2, 3, 4)),
}


def bulk_copies():
    def bulk(code, expected, type_name="", size=4080):
        return Copy(
            code, code, None, (7, -5, 3, 9), (), 32 * (not type_name), size, expected, type_name
        )

    load = f"cp.async.bulk.shared::cluster.global.{SIGNALS}"
    yield bulk(f"{load} [%at], [%global+16], %size, [%barrier];", (4080, 0))
    yield bulk(f"{load.replace('cluster', 'cta')} [%at], [%global], 48, [%barrier];", (48, 0))
    yield bulk(f"{load} [%peer], [%global], %size, [%peers_barrier];", (0, 4080))
    for mask in (1, 2, 3):
        code = f"{load}.multicast::cluster [%at], [%global], %size, [%barrier], {mask};"
        yield bulk(code, (mask % 2 * 4080, mask // 2 * 4080))
    yield bulk("cp.async.bulk.global.shared::cta.bulk_group [%global+48], [%at], %size;", (0, 0))
    across = "[%peer], [%at], %size, [%peers_barrier];"
    yield bulk(f"cp.async.bulk.shared::cluster.shared::cta.{SIGNALS} {across}", (0, 4080))
    for kind, value, size in [
        ("b32", "%c1", 4),
        ("b64", "0x123456789", 8),
        ("v2.b32", "{%c0, %c1}", 8),
        ("v4.b32", "{%c0, %c1, %c2, %c3}", 16),
    ]:
        code = f"st.async.weak.shared::cluster.{SIGNALS}.{kind} [%peer], {value}, [%peers_barrier];"
        yield bulk(code, (0, size))
    for space, table in REDUCTIONS.items():
        for action, kind in [(key, each) for key in table for each in table[key].split()]:
            head, name = f"cp.reduce.async.bulk.{space}.shared::cta", kind.split(".")[-1]
            if space == "global":
                code = f"{head}.bulk_group.{action}.{kind} [%global], [%at], %size;"
                yield bulk(code, (0, 0), name, SHARED_BYTES)
                continue
            code = f"{head}.{SIGNALS}.{action}.{kind} {across}"
            yield bulk(code, (0, SHARED_BYTES), name, SHARED_BYTES)
            code = f"red.async.relaxed.cluster.{space}.{SIGNALS}.{action}.{kind}"
            yield bulk(f"{code} [%peer], 77, [%peers_barrier];", (0, size_of(kind)))
    for action, data_types in TENSOR_REDUCTIONS.items():
        yield from (tensor_reduction(action, each) for each in data_types)


def tensor_reduction(action, data_type):
    name = TYPES[data_type] if data_type > U16 else ""
    return tensor_copy(action, dense(data_type, (64, 32), (64, 32)), (0, 0), type_name=name)


def faults():
    """Copies that end a GPU's context, each with words of the cpu device's error."""

    def padded(lower, upper):
        return dense(F16, (24, 7, 3), Im2col(lower, upper, 16, 8))

    tensor, image = dense(F16, (64, 32), (16, 8)), padded((0,), (0,))
    return [
        (tensor_copy("load", tensor, (3, 0)), "multiples of 16 bytes"),
        (tensor_copy("store", tensor, (3, 0)), "multiples of 16 bytes"),
        (tensor_copy("store", tensor, (0, -1)), "negative coordinates"),
        (tensor_copy("load", tensor, (0, 0), start=64), "must be a multiple of 128"),
        (tensor_copy("load", image, (0, -1, 0), (0,)), "outside its bounding box"),
        (tensor_copy("load", image, (0, 7, 0), (0,)), "outside its bounding box"),
        (tensor_copy("store", padded((-1,), (0,)), (0, 0, 0)), "must lie within its tensor"),
        (tensor_copy("store", padded((0,), (1,)), (0, 0, 0)), "must lie within its tensor"),
        (tensor_copy("load", tensor, (0, 0))._replace(tensor=image), "another rank or mode"),
        *(
            (tensor_reduction(action, each), "does not have this reduction")
            for action, data_types in TENSOR_REDUCTIONS.items()
            for each in sorted({*range(len(TYPES))} - {*data_types})
        ),
    ]


class Encoding(NamedTuple):
    """A tensor map's bytes, or none if it is refused."""

    tensor: TensorMap

    @property
    def name(self):
        return f"encode {tuple(self.tensor)}"

    def __call__(self, dev):
        try:
            return [np.frombuffer(runtime_of(dev).backend.encode_tensor_map(self.tensor), np.uint8)]
        except ValueError:
            return []


PLAIN = TensorMap(F16, 0x7F1234567800, (64, 9, 7), (0x200, 0x4000), (16, 3, 5), (1, 1, 1))


def encodings():
    changes = {
        "data_type": range(17),
        "address": [0, 0x7F1234567808, 0x7F1234567810, 1 << 56, 1 << 57, 1 << 63],
        "sizes": [
            (0, 9, 7),
            (1, 1, 1),
            (2**32, 2**31, 3),
            (2**32 + 1, 9, 7),
            (1024, 8, 8),
            (1023, 8, 8),
            (64, 9, 8),
        ],
        "strides": [
            (0, 0),
            (16, 16),
            (8, 0x4000),
            (0x210, 2**40 - 16),
            (0xABCDE12340, 64),
            (64, 2**40),
        ],
        "box": [
            (0, 3, 5),
            (4, 3, 5),
            (256, 1, 256),
            (264, 1, 1),
            (8, 257, 1),
            (256, 256, 2),
            (256, 228, 2),
            (256, 227, 2),
            (256, 229, 2),
            (64, 1, 1),
            (32, 1, 1),
        ],
        "element_strides": [(0, 1, 1), (2, 3, 8), (1, 9, 1), (8, 1, 2)],
        "interleave": range(4),
        "swizzle": range(8),
        "l2_promotion": range(5),
        "fill": range(3),
    }
    bases = [
        PLAIN,
        PLAIN._replace(data_type=U32, swizzle=2),
        PLAIN._replace(interleave=1),
        PLAIN._replace(interleave=2, swizzle=1),
    ]
    bases.append(PLAIN._replace(box=Im2col((-3,), (2,), 16, 40)))
    tensors = [base._replace(**{key: e}) for base in bases for key in changes for e in changes[key]]
    for rank, interleave in itertools.product(range(1, 7), range(2)):
        sizes, strides = (64, 9, 7, 5, 3, 2)[:rank], [0x200 << 8 * e for e in range(4)] + [16]
        tensor = PLAIN._replace(
            sizes=sizes,
            strides=strides[: rank - 1],
            interleave=interleave,
            element_strides=(1, 2, 3, 4, 5, 6)[:rank],
        )
        tensors.append(tensor._replace(box=(16, 3, 5, 2, 4, 1)[:rank]))
        most = {3: 1 << 15, 4: 1 << 7}.get(rank, 1 << 4)
        for lower, upper, channels, pixels in [
            ((-1, -2, -3), (1, 2, -4), 8, 1024),
            ((-most, 0, 0), (most - 1, 0, 0), 256, 1),
            ((-most - 1, 0, 0), (0, 0, 0), 8, 8),
            ((0, 0, 0), (most, 0, 0), 8, 8),
            ((4, 0, 0), (-4, 0, 0), 8, 8),
            ((4, 0, 0), (-5, 0, 0), 8, 8),
            *(
                ((0, 0, 0), (0, 0, 0), *e)
                for e in [(4, 8), (0, 8), (8, 0), (264, 8), (8, 1025), (256, 1024)]
            ),
        ]:
            if 3 <= rank <= 5:
                box = Im2col(lower[: rank - 2], upper[: rank - 2], channels, pixels)
                tensors.append(tensor._replace(box=box))
    return map(Encoding, tensors)


class Replacement(NamedTuple):
    """A map after `tensormap.replace`, from a map of zeros and from one of ones."""

    name: str

    def __call__(self, dev):
        field, operands = self.name.split(" ", 1)
        kind = "b64" if field in ("global_address", "global_stride") else "b32"
        code = "".join(
            f"tensormap.replace.tile.{field}.{space}.b1024.{kind} [{place}], {operands};"
            for space, place in [("global", "%global"), ("shared::cta", "%at")]
        )
        memory = dev.zeros(128, "uint8")
        tiles = dev.asarray(np.full((2, SHARED_BYTES + 16), 255, np.uint8))
        loaded(dev, code).launch(2, 1, bytes(128), bytes(48), tiles, memory)
        return [memory.numpy(), tiles.numpy()[0, :128]]


def replacements():
    values = {
        "global_address": ["0x7f1234567810"],
        "rank": range(5),
        "box_dim": [*(f"{each}, {each + 130}" for each in range(5)), "0, 256", "1, 1"],
        "global_dim": [*(f"{each}, {each + 0x87654321}" for each in range(5)), "1, 0"],
        "global_stride": [f"{each}, {0xABCDE12340 + 16 * each}" for each in range(4)],
        "element_stride": [*(f"{each}, {each + 1}" for each in range(5)), "2, 8"],
        "elemtype": range(13),
        "interleave_layout": range(3),
        "swizzle_mode": range(4),
        "fill_mode": range(2),
    }
    return (Replacement(f"{field} {each}") for field in values for each in values[field])


class Family(NamedTuple):
    name: str
    probes: list[Callable]

    def run(self, dev):
        return {probe.name: probe(dev) for probe in self.probes}


FAMILIES = [
    Family(each.__name__, list(each()))
    for each in (tiled_copies, im2col_copies, bulk_copies, encodings, replacements)
]
