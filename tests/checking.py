"""What the tests of the checker's engine share.

A kernel is `k(int* data, int fixed)`. Its racing lines end in `// RACE`.
"""

import warpstore as ws
from warpstore.runtime import queue

HELPERS = r"""
#define T threadIdx.x
#define B blockIdx.x
#define ORDER(name, instruction) \
  __device__ __forceinline__ int name(int* p) { \
    int v; asm volatile(instruction " %0, [%1];" : "=r"(v) : "l"(p) : "memory"); return v; }
ORDER(relaxed, "ld.relaxed.gpu.b32") ORDER(acquire, "ld.acquire.gpu.b32")
__device__ __forceinline__ void release(int* p, int v) {
  asm volatile("red.release.gpu.add.u32 [%0], %1;" :: "l"(p), "r"(v) : "memory"); }
__device__ __forceinline__ void lock(int* p) { while (atomicCAS(p, 0, 1)) {} __threadfence(); }
__device__ __forceinline__ void unlock(int* p) { __threadfence(); atomicExch(p, 0); }
// An access that the compiler keeps where it is.
#define KEEP asm volatile("" ::: "memory")
"""


class Case:
    def __init__(
        self,
        dev,
        body,
        *,
        before="",
        headers=(),
        parameters="int* data, int fixed",
        options=(),
        cluster=None,
    ):
        self.dev = dev
        includes = "".join(f"#include <{each}>\n" for each in headers)
        name = f"__cluster_dims__({cluster}) k" if cluster else "k"
        kernel = f'extern "C" __global__ void {name}({parameters}) {{{body}}}'
        self.source = f"{includes}{HELPERS}{before}\n{kernel}"
        self.kernel = dev.compile(self.source, "k", options=options)
        lines = enumerate(self.source.split("\n"), 1)
        self.marked = {number for number, line in lines if line.endswith("// RACE")}

    def run(self, grid, block, fixed=0, *, words=4096, shared=0, cooperative=False, **options):
        self.data = self.dev.zeros(words, "int32")
        with ws.check(raises=False, **options) as report:
            self.kernel.launch(
                grid, block, self.data, fixed, shared=shared, cooperative=cooperative
            )
        return report

    def only(self, report, kind, severity="error"):
        """The report's one finding, which is at the marked lines."""
        assert report.complete, str(report)
        assert [(each.kind, each.severity) for each in report.findings] == [(kind, severity)], str(
            report
        )
        assert {each.line for each in report.findings[0].accesses} == self.marked, str(report)
        return report.findings[0]

    def races_until_fixed(self, grid, block, kind, severity="error", **options):
        found = self.only(self.run(grid, block, **options), kind, severity)
        assert_clean(self.run(grid, block, 1, **options))
        return found


def assert_clean(report):
    assert (list(report.findings), list(report.gaps)) == ([], []), str(report)
    assert report.launches


def assert_gap(report, words):
    assert not report.complete
    assert [words in gap for gap in report.gaps] == [True], str(report)


def check_internal_kernels(monkeypatch):
    """Have the checker also check the internal kernels of skip lists and stores."""

    def run_checked(self, name, threads, *args, holding=None):
        if threads:
            self.prepare(name, queue.blocks_for(threads), 256)(args, holding)
            self.synchronize()

    monkeypatch.setattr(queue.Queue, "run", run_checked)
