"""Lays out the runtime's records for one launch."""

import ctypes
import hashlib
import math
import mmap
from collections import deque
from typing import Self, TypeVar

from warpstore.backends.cpu import jit
from warpstore.backends.cpu.address_space import AddressSpace
from warpstore.backends.cpu.image import Image
from warpstore.backends.cpu.intervals import merged
from warpstore.backends.cpu.memory import ALIGNMENT, Bytes, Region
from warpstore.backends.cpu.program import ENTRY_SYMBOL, HINTS_SYMBOL, Program
from warpstore.backends.cpu.ranges import RangeTable
from warpstore.backends.cpu.runtime import async_queue, matrices, state
from warpstore.backends.cpu.runtime.records import WORD, Array, Record
from warpstore.backends.cpu.runtime.state import WARP_SIZE, Space
from warpstore.backends.protocol import Launch

R = TypeVar("R", bound=Record)

MAX_RESIDENT_BLOCKS = 32
MAX_RESIDENT_THREADS = 8192
# The extra stack that a thread gets for recursion. It gets as much extra local memory.
RECURSION_BYTES = 128 << 10

# Stack space below the kernel's frames, for the runtime's frames and a signal handler's.
_STACK_RESERVE = 32 << 10
# Stacks that are a whole number of pages apart would all map to the same cache sets.
_STACK_STAGGER = 5 * 64
_WORKSPACE_BYTES = 64
_CHUNK_BYTES = 32 << 10
_DYNAMIC = "the dynamic shared memory"

# A page fault costs more than running a short thread does, so stacks are reused across launches.
_spare_stacks: dict[int, Bytes] = {}
_MAX_SPARE_STACKS = 3
_MAX_SPARE_BYTES = 1 << 30


def resident_blocks(block_threads: int) -> int:
    warps = -(-block_threads // WARP_SIZE)
    return min(MAX_RESIDENT_BLOCKS, MAX_RESIDENT_THREADS // (warps * WARP_SIZE))


class Grid:
    """The state of one launch. It owns all the memory that `machine` points to."""

    def __init__(
        self,
        program: Program,
        image: Image,
        library: jit.Library,
        space: AddressSpace,
        launch: Launch,
    ) -> None:
        self.program, self.image, self.launch, self.space = program, image, launch, space
        self._hints = library.addresses[HINTS_SYMBOL]
        self._owned: list[object] = []
        self._chunk_next = self._chunk_end = 0
        machine = self.machine = self._new(state.Machine)[0]
        machine.entry = library.addresses[ENTRY_SYMBOL]
        machine.grid_x, machine.grid_y, machine.grid_z = launch.grid
        machine.block_x, machine.block_y, machine.block_z = launch.block
        machine.block_threads = math.prod(launch.block)
        machine.block_warps = -(-machine.block_threads // WARP_SIZE)
        machine.cluster_x, machine.cluster_y, machine.cluster_z = launch.cluster or (1, 1, 1)
        machine.cluster_blocks = size = math.prod(launch.cluster or ())
        machine.is_explicit_cluster = int(launch.cluster is not None)
        clusters = max(resident_blocks(machine.block_threads) // size, 1)
        machine.block_capacity = min(clusters * size, math.prod(launch.grid))
        machine.random = int.from_bytes(hashlib.sha256(b"%d" % launch.seed).digest()[:8], "little")
        machine.pollers = self._new(state.Poller, len(launch.pollers))
        machine.poller_count = len(launch.pollers)
        for index, poller in enumerate(launch.pollers):
            machine.pollers[index].step, machine.pollers[index].context = poller
        machine.epoch = 1
        self._lay_out_blocks()
        self._lay_out_operations()
        self._lay_out_memory()
        self._lay_out_stacks()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._stacks.nbytes <= _MAX_SPARE_BYTES:
            _spare_stacks[self._stacks.nbytes] = self._stacks
        for nbytes in list(_spare_stacks)[:-_MAX_SPARE_STACKS]:
            _spare_stacks.pop(nbytes, None)
        # A traceback may keep this object alive, and must not keep the user's memory alive too.
        self._owned.clear()

    def grant(self, region: Region) -> None:
        """Let the kernel read and write a region of global memory."""
        self.readable[Space.GLOBAL].add(region)
        self._writable.add(region)

    def revoke(self, region: Region) -> None:
        self.readable[Space.GLOBAL].remove(region)
        self._writable.remove(region)
        self._clear_hints()

    def _clear_hints(self) -> None:
        ctypes.memset(self._hints, 0, self.program.hint_count * state.Hint.nbytes())

    def _lay_out_blocks(self) -> None:
        machine = self.machine
        blocks = machine.block_capacity
        warps = blocks * machine.block_warps
        machine.clusters = self._new(state.Cluster, blocks // machine.cluster_blocks)
        machine.blocks = self._new(state.Block, blocks)
        machine.barriers = self._new(state.Barrier, blocks * state.BARRIERS)
        machine.warps = self._new(state.Warp, warps)
        machine.threads = self._new(state.Thread, warps * WARP_SIZE)
        machine.histories = self._new(state.SpinHistory, warps * WARP_SIZE)
        machine.free_clusters = self._work_list(blocks)
        machine.free_stacks = self._work_list(warps * WARP_SIZE)
        machine.ready, machine.sleeping = self._work_list(warps), self._work_list(warps)
        machine.host = self._new(state.Thread)[0]
        machine.host.machine = machine
        # A nonzero stack marks a thread as started.
        machine.host.stack = 1

    def _lay_out_operations(self) -> None:
        machine, most = self.machine, async_queue.MAX_OPERATIONS * bool(self.program.extensions)
        machine.pending = self._work_list(most)
        if not most:
            return
        machine.is_extended = 1
        threads = machine.block_capacity * machine.block_warps * WARP_SIZE
        machine.queues = self._new(state.Queue, threads * async_queue.QUEUES)
        machine.operations = self._new(state.Operation, most)
        machine.free_operations = self._work_list(most)
        machine.scratch = self._allocate(matrices.ALL_SCRATCH_BYTES)
        payloads = most * async_queue.PAYLOAD_BYTES
        staging = async_queue.STAGING_BUFFERS * async_queue.STAGING_BYTES
        self._owned.append(rarely_used := Bytes(payloads + staging, sparse=True))
        machine.payloads, machine.staging = rarely_used.address, rarely_used.address + payloads

    def _lay_out_memory(self) -> None:
        machine, image, launch = self.machine, self.image, self.launch
        machine.variables, machine.constants = image.variables.address, image.constants.address
        dynamic = Region(self.program.dynamic_shared_offset, launch.shared, None, name=_DYNAMIC)
        shared, constant = [*image.regions(Space.SHARED), dynamic], image.regions(Space.CONST)
        machine.dynamic_shared_bytes = launch.shared
        machine.shared_bytes = max(r.address + r.nbytes if r.nbytes else 0 for r in shared)
        machine.shared_stride = machine.shared_bytes + -machine.shared_bytes % ALIGNMENT
        machine.shared_memory = self._allocate(machine.block_capacity * machine.shared_stride)
        regions = image.regions(Space.GLOBAL)
        if launch.cooperative:
            machine.grid_workspace = self._allocate(_WORKSPACE_BYTES)
            regions.append(Region(machine.grid_workspace, _WORKSPACE_BYTES, None))
        self.own_regions = {Space.GLOBAL: regions, Space.SHARED: shared, Space.CONST: constant}
        self._owned.append(dropped := deque[Region]())
        index = self.space.index(dropped)

        records = self._new(state.Ranges, 5)
        machine.readable, machine.shared_ranges = records[0], records[1]
        machine.constant_ranges, machine.writable = records[2], records[3]
        machine.host_visible = records[4]
        self.readable = {
            Space.GLOBAL: RangeTable(machine.readable, index.readable.bounds),
            Space.SHARED: RangeTable(machine.shared_ranges, merged(sorted(r.span for r in shared))),
            Space.CONST: RangeTable(
                machine.constant_ranges, merged(sorted(r.span for r in constant))
            ),
        }
        self._writable = RangeTable(machine.writable, index.writable.bounds)
        self._owned.append(RangeTable(machine.host_visible, index.host_visible.bounds))
        for region in regions:
            self.grant(region)
        self._clear_hints()

    def _lay_out_stacks(self) -> None:
        """Reserve the stacks, with room for the last permitted call to pass a limit by a frame."""
        machine, program = self.machine, self.program
        allowance = RECURSION_BYTES if program.recursive else 0
        machine.frame_limit = program.frame_bytes + allowance
        machine.local_limit = program.local_bytes + allowance
        calls = 2 if program.recursive else 1
        below = _whole_pages(_STACK_RESERVE + calls * program.frame_bytes + allowance)
        above = _whole_pages(calls * program.local_bytes + allowance)
        machine.stack_stride = below + above + _STACK_STAGGER
        threads = machine.block_capacity * machine.block_threads
        nbytes = threads * machine.stack_stride
        large_enough = [size for size in list(_spare_stacks) if size >= nbytes]
        spare = _spare_stacks.pop(min(large_enough), None) if large_enough else None
        self._stacks = spare or Bytes(nbytes, mmap.PAGESIZE, sparse=True)
        machine.next_stack = self._stacks.address + below

    def _allocate(self, nbytes: int) -> int:
        """Allocate zeroed bytes from an arena, since allocation is much of a launch's cost."""
        nbytes += ALIGNMENT - nbytes % ALIGNMENT
        if self._chunk_next + nbytes > self._chunk_end:
            chunk = Bytes(max(nbytes, _CHUNK_BYTES))
            self._owned.append(chunk)
            self._chunk_next, self._chunk_end = chunk.address, chunk.address + chunk.nbytes
        self._chunk_next += nbytes
        return self._chunk_next - nbytes

    def _new(self, kind: type[R], count: int = 1) -> Array[R]:
        return kind.array(self._allocate(count * kind.nbytes()))

    def _work_list(self, capacity: int) -> state.WorkList:
        work_list = state.WorkList(self._allocate(state.WorkList.nbytes() + capacity * WORD))
        work_list.items = Array(work_list.address + work_list.nbytes(), int)
        return work_list


def _whole_pages(nbytes: int) -> int:
    return nbytes + -nbytes % mmap.PAGESIZE
