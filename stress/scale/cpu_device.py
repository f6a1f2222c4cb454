"""The CPU device, whichever device the other parts run on."""

from collections.abc import Iterator

import numpy as np

import warpstore as ws
from stress.assertions import require_equal
from stress.scale.steps import Plan, Row, Step
from warpstore.bench import cpu_device, numba_simulator
from warpstore.bench.numba_simulator import BLOCK_THREADS
from warpstore.runtime.kernel import own_kernel

ABOUT = "Twenty launches in each step. Buffers that a launch is not given should cost it nothing."

_LAUNCHES = 20


def measure(plan: Plan) -> Iterator[Row]:
    cpu, threads = ws.device("cpu"), plan.usual.simulated_threads * plan.times
    for name in ("saxpy", "reduction"):
        yield _launches(Step(cpu, name, f"{threads:,} threads", threads), name, threads)
    unrelated = [cpu.zeros(1, np.int32) for _ in range(threads // 16)]
    step = Step(cpu, "one block", f"beside {len(unrelated):,} Buffers", 1)
    yield _launches(step, "saxpy", BLOCK_THREADS)


def _launches(step: Step, name: str, threads: int) -> Row:
    cpu = ws.device("cpu")
    kernel = own_kernel(cpu, cpu_device.SOURCE, name)
    x, before, after = numba_simulator.inputs(name, threads)
    given = cpu.asarray(x)
    for _ in range(_LAUNCHES):
        out = cpu.asarray(before)
        arguments = (2.0, given, out, threads) if name == "saxpy" else (given, out)
        with step:
            kernel.launch(threads // BLOCK_THREADS, BLOCK_THREADS, *arguments)
        require_equal(out, after, name)
    return step.row()
