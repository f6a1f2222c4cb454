"""The sites of the instructions that move many bytes: asynchronous copies, and matrices."""

import re
from collections.abc import Iterator
from dataclasses import replace

from warpstore.checker.analysis.sites import Role, Shape, Site, addresses_of, space_of, width_of
from warpstore.checker.layout import Queue, Strength
from warpstore.ptx import tree

_CHUNK_BYTES, _TENSOR_MAP_BYTES = 16, 128
_MAX_RANK = 5  # of a tensor
_MATRIX_SHAPE = re.compile(r"m(\d+)n(\d+)k(\d+)")
_ELEMENT_BITS = {**tree.TYPE_BITS, "tf32": 32, "s4": 4, "u4": 4, "b1": 1}


def copy_sites(instruction: tree.Instruction) -> Iterator[Site]:
    modifiers, addresses = instruction.modifiers, addresses_of(instruction)
    if {"commit_group", "wait_group", "wait_all"}.intersection(modifiers):
        yield Site(
            Role.GROUP, instruction, queue=Queue.BULK if "bulk" in modifiers else Queue.COPIES
        )
    elif "bulk" in modifiers:
        yield from _bulk_copy(instruction)
    elif modifiers[1] == "mbarrier":
        yield Site(
            Role.SIGNAL, instruction, addresses[0], space_of(instruction), queue=Queue.COPIES
        )
    elif modifiers[1] in ("ca", "cg") and isinstance(size := instruction.operands[2], tree.Integer):
        site = Site(Role.ACCESS, instruction, nbytes=size.value, queue=Queue.COPIES)
        yield replace(site, address=addresses[0], space="shared", writes=True)
        yield replace(site, address=addresses[1], space="global", reads=True)
    elif addresses:
        yield Site(Role.UNMODELLED, instruction)


def _bulk_copy(instruction: tree.Instruction) -> Iterator[Site]:
    """Yield the target, the source and any mbarrier of a bulk or tensor copy or reduction."""
    modifiers, addresses = instruction.modifiers, addresses_of(instruction)
    if "prefetch" in modifiers:
        return
    if any(each.startswith(("tile::", "im2col::", "cta_group", "cp_mask")) for each in modifiers):
        yield Site(Role.UNMODELLED, instruction)
        return
    to, origin = (each for each in modifiers if each.startswith(("shared", "global")))
    queue = Queue.BULK if to == "global" else Queue.SIGNALLED
    shape, reduces = Shape.BOX if "tensor" in modifiers else Shape.BULK, "reduce" in modifiers
    site = Site(Role.ACCESS, instruction, nbytes=_CHUNK_BYTES, shape=shape, queue=queue)
    yield replace(
        site,
        address=addresses[0],
        space=to.partition("::")[0],
        writes=True,
        strength=Strength.WIDE_ATOMIC if reduces else Strength.PLAIN,
        wide=reduces,
        remote=to == "shared::cluster",
    )
    yield replace(site, address=addresses[1], space=origin.partition("::")[0], reads=True)
    if queue is Queue.SIGNALLED:
        remote = to == "shared::cluster"
        yield Site(Role.SIGNAL, instruction, addresses[2], "shared", queue=queue, remote=remote)


def remote_store_sites(instruction: tree.Instruction) -> Iterator[Site]:
    """Yield the sites of `st.async` or `red.async`."""
    target, barrier = addresses_of(instruction)
    strength = Strength.WIDE_ATOMIC if instruction.opcode == "red" else Strength.PLAIN
    site = Site(Role.SIGNAL, instruction, barrier, "shared", queue=Queue.SIGNALLED, remote=True)
    access = replace(site, role=Role.ACCESS, address=target, nbytes=width_of(instruction))
    yield replace(access, writes=True, strength=strength)
    yield site


def tensor_map_sites(instruction: tree.Instruction) -> Iterator[Site]:
    """Yield the write of a map, and its source if a warp copies it. That belongs to lane 0."""
    target, *sources = addresses_of(instruction)
    site = Site(Role.ACCESS, instruction, nbytes=_TENSOR_MAP_BYTES, lanes=1 if sources else 32)
    yield replace(site, address=target, space=space_of(instruction), writes=True)
    yield from (replace(site, address=each, space="shared", reads=True) for each in sources)


def lane_row_sites(instruction: tree.Instruction) -> Iterator[Site]:
    """Yield the site of `ldmatrix` or `stmatrix`. Each row belongs to the lane that names it."""
    count = next((int(each[1]) for each in instruction.modifiers if each in ("x1", "x2", "x4")), 0)
    if "m8n8" not in instruction.modifiers or not count:
        yield Site(Role.UNMODELLED, instruction)
        return
    writes = instruction.opcode == "stmatrix"
    address, space = addresses_of(instruction)[0], space_of(instruction)
    yield Site(Role.ACCESS, instruction, address, space, 16, not writes, writes, lanes=8 * count)


def fragment_sites(instruction: tree.Instruction) -> Iterator[Site]:
    if addresses := addresses_of(instruction):
        writes = "store" in instruction.modifiers
        site = Site(
            Role.ACCESS, instruction, addresses[0], space_of(instruction), shape=Shape.MATRIX
        )
        _, elements, bits = matrix_rows(site)
        nbytes = min(elements * bits // 8, _CHUNK_BYTES)
        yield replace(site, nbytes=nbytes, reads=not writes, writes=writes)


def product_sites(instruction: tree.Instruction) -> Iterator[Site]:
    if "sp" in instruction.modifiers:
        yield Site(Role.UNMODELLED, instruction)
    elif "mma_async" in instruction.modifiers:
        site = Site(Role.ACCESS, instruction, None, "shared", _CHUNK_BYTES, reads=True)
        yield replace(site, shape=Shape.OPERANDS, queue=Queue.PRODUCTS)
    elif "fence" not in instruction.modifiers:
        yield Site(Role.GROUP, instruction, queue=Queue.PRODUCTS)


def tensor_operand(copy: tree.Instruction) -> tree.Address:
    """Return a tensor copy's map, with its coordinates."""
    return next(each for each in addresses_of(copy) if each.coordinates)


def coordinates_of(copy: tree.Instruction) -> list[tree.Operand]:
    """Return a tensor copy's coordinates, padded with zeros to the highest rank."""
    (given,) = tensor_operand(copy).coordinates
    items = given.items if isinstance(given, tree.Vector) else [given]
    return [*items, *[tree.Integer(0)] * _MAX_RANK][:_MAX_RANK]


def multicast_mask(copy: tree.Instruction) -> tree.Operand | None:
    return _without_cache_hint(copy)[-1] if "multicast::cluster" in copy.modifiers else None


def source_size(copy: tree.Instruction) -> tree.Operand | None:
    """Return how many bytes a `cp.async` reads, or its predicate to read none, if it has either."""
    return next(iter(_without_cache_hint(copy)[3:]), None)


def _without_cache_hint(copy: tree.Instruction) -> tuple[tree.Operand, ...]:
    return copy.operands[:-1] if "L2::cache_hint" in copy.modifiers else copy.operands


def matrix_rows(site: Site) -> tuple[int, int, int]:
    """Return a `wmma` fragment's rows in memory, the elements of each, and the bits of those."""
    modifiers = site.instruction.modifiers
    sizes = dict(zip("mnk", _matrix_shape(site.instruction), strict=True))
    axes = "mk" if "a" in modifiers else "kn" if "b" in modifiers else "mn"
    outer, inner = (axes[0], axes[1]) if "row" in modifiers else (axes[1], axes[0])
    return sizes[outer], sizes[inner], next(filter(None, map(_ELEMENT_BITS.get, modifiers)))


def product_rows(site: Site) -> tuple[int, int]:
    """Return the rows of A and the columns of B that a `wgmma` reads from shared memory."""
    m, n, _ = _matrix_shape(site.instruction)
    return 0 if isinstance(site.instruction.operands[1], tree.Vector) else m, n


def _matrix_shape(instruction: tree.Instruction) -> list[int]:
    shape = next(filter(None, map(_MATRIX_SHAPE.fullmatch, instruction.modifiers)))
    return list(map(int, shape.groups()))
