"""A loaded kernel."""

from __future__ import annotations

import ctypes
import math
import threading
import time
from collections import ChainMap
from collections.abc import Sequence

from warpstore.backends.cpu import faults, jit
from warpstore.backends.cpu.address_space import AddressSpace
from warpstore.backends.cpu.events import Past
from warpstore.backends.cpu.grid import Grid, resident_blocks
from warpstore.backends.cpu.hostcalls import HostCalls
from warpstore.backends.cpu.image import Image
from warpstore.backends.cpu.program import ENTRY_SYMBOL, HINTS_SYMBOL, MAX_SHARED_BYTES, Program
from warpstore.backends.cpu.runtime import exports, lowering, scheduler
from warpstore.backends.cpu.runtime.state import Space, Status
from warpstore.backends.protocol import Dim3, Event, Launch, Memory, Start
from warpstore.compiler import diskcache

_Run = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
_MOST_THREADS = 1024
_MOST_CLUSTER_BLOCKS = 16


class CpuFunction:
    def __init__(
        self, ptx: str, entry: str, space: AddressSpace, launching: threading.RLock
    ) -> None:
        packed = diskcache.cached("cpu", [jit.identity(), ptx, entry], lambda: _build(ptx, entry))
        self._program, code = Program.unpack(packed)
        self._space, self._launching = space, launching
        self._image = Image(self._program)
        self.registers = 0
        self.static_shared = sum(each.nbytes for each in self._image.regions(Space.SHARED))
        self.most_threads = self._program.max_threads or _MOST_THREADS
        self.most_shared = MAX_SHARED_BYTES - self.static_shared
        # Threads that race for the first each get their own.
        self._runtime = [jit.runtime(part) for part in (exports.CORE, *self._program.extensions)]
        runtime = dict(ChainMap(*(part.addresses for part in self._runtime)))
        self._library = jit.Library(code, [ENTRY_SYMBOL, HINTS_SYMBOL], runtime)
        self._run = _Run(runtime[lowering.symbol(scheduler.run)])

    def launch(self, launch: Launch) -> None:
        if (cluster := self._cluster(launch)) != launch.cluster:
            launch = launch._replace(cluster=cluster)
        self._check(launch)
        with self._launching:
            self._image.set_parameters(launch.parameters)
            with Grid(self._program, self._image, self._library, self._space, launch) as grid:
                host = HostCalls(grid)
                # Python gets control back every few milliseconds, and so sees signals.
                while (status := self._run(grid.machine.address)) != Status.FINISHED:
                    if status == Status.HOST_CALL:
                        host.answer()
                    elif status != Status.RUNNING:
                        raise faults.explain(grid, Status(status))
                    if launch.deadline is not None and time.monotonic() > launch.deadline:
                        raise faults.timed_out(grid)

    def prepare(self, launch: Launch) -> Start:
        def start(parameters: Sequence[bytes]) -> Event:
            self.launch(launch._replace(parameters=parameters))
            return Past()

        return start

    def resident_blocks(self, block_threads: int, shared: int) -> int:
        fits = self.static_shared + shared <= MAX_SHARED_BYTES
        return resident_blocks(block_threads) if fits and block_threads <= self.most_threads else 0

    def variable(self, name: str) -> Memory | None:
        region = self._image.find(name)
        return self._space.add(region) if region else None

    def _cluster(self, launch: Launch) -> Dim3 | None:
        """Return the launch's clusters, which the kernel may declare."""
        program, cluster = self._program, launch.cluster
        if program.required_cluster:
            x, y, z = program.required_cluster
            if cluster not in (None, (x, y, z)):
                raise ValueError(f"this kernel needs clusters of {(x, y, z)}, not {cluster}")
            cluster = x, y, z
        if cluster is None:
            if program.needs_cluster:
                raise ValueError("this kernel must be launched with the size of its clusters")
            return None
        most = min(program.max_cluster_blocks or _MOST_CLUSTER_BLOCKS, _MOST_CLUSTER_BLOCKS)
        if min(cluster) < 1 or math.prod(cluster) > most:
            raise ValueError(f"a cluster of this kernel has 1 to {most} blocks, not {cluster}")
        if any(map(int.__mod__, launch.grid, cluster)):
            raise ValueError(f"a grid of {launch.grid} is not whole clusters of {cluster}")
        return cluster

    def _check(self, launch: Launch) -> None:
        program, threads = self._program, math.prod(launch.block)
        if (shared := self.static_shared + launch.shared) > MAX_SHARED_BYTES:
            raise ValueError(
                f"this kernel asks for {shared} bytes of shared memory, "
                f"and a block has {MAX_SHARED_BYTES}"
            )
        if program.max_threads and threads > program.max_threads:
            raise ValueError(f"this kernel allows at most {program.max_threads} threads a block")
        if program.required_block and list(launch.block) != program.required_block:
            raise ValueError(f"this kernel needs blocks of {tuple(program.required_block)}")
        if launch.cooperative and math.prod(launch.grid) > (most := resident_blocks(threads)):
            raise ValueError(f"a cooperative launch has at most {most} blocks of {threads} threads")


def _build(ptx: str, entry: str) -> bytes:
    # A kernel that is cached needs neither the parser nor the tables of instructions.
    from warpstore.backends.cpu.translate.kernel import translate
    from warpstore.ptx.parser import parse

    program, text = translate(parse(ptx), entry)
    code, spilled = jit.compile_kernel(text)
    return program._replace(frame_bytes=program.frame_bytes + spilled).pack(code)
