"""Race checks that are open on several threads at once. Each must get only its own findings."""

import numpy as np

import warpstore as ws
from stress.assertions import require, require_equal
from stress.soak.context import BLOCK_THREADS, JobContext

# A check also takes the launches of threads that have none open, unless their names differ.
_KERNELS = "checked_*"
_REVERSE = """
__global__ void checked_reverse(unsigned* data) {
  __shared__ unsigned staged[THREADS];
  data += blockIdx.x * THREADS;
  staged[threadIdx.x] = data[threadIdx.x];
  if (FIXED) __syncthreads();
  data[threadIdx.x] = staged[THREADS - 1 - threadIdx.x];
}"""
_RACING_LINES = [5, 7]


def check_launches(context: JobContext) -> None:
    _reverse(context, fixed=False)
    _reverse(context, fixed=True)
    _read_the_shared_table(context)
    context.done["checks"] += 3


def _reverse(context: JobContext, *, fixed: bool) -> None:
    """Compile and check a new kernel each time, so that kernels are loaded and unloaded too."""
    defines = {"THREADS": BLOCK_THREADS, "FIXED": int(fixed)}
    kernel = context.device.compile(_REVERSE, "checked_reverse", defines=defines)
    words = context.words(-(-context.count() // BLOCK_THREADS), BLOCK_THREADS)
    data = context.device.asarray(words)
    with ws.check(raises=False, kernels=_KERNELS) as report:
        kernel.launch(len(words), BLOCK_THREADS, data)
    lines = [sorted(access.line for access in each.accesses) for each in report.findings]
    require(lines == [_RACING_LINES] * (not fixed), f"a check's findings: {report}")
    require(report.complete and report.launches == 1, f"a check's launches: {report}")
    if fixed:
        require_equal(data, words[:, ::-1], "the result of a checked kernel")


def _read_the_shared_table(context: JobContext) -> None:
    shared = context.shared
    at = context.random.integers(0, shared.table.size, BLOCK_THREADS)
    out = context.device.empty(len(at), np.uint32)
    with ws.check(raises=False, kernels=_KERNELS) as report:
        context.launch("checked_pick", len(at), shared.reader, at, out)
    clean = report.complete and report.launches == 1 and not report.findings
    require(clean, f"a check of reads of an array: {report}")
    require_equal(out, shared.table.reshape(-1)[at], "a checked kernel's reads of an array")
