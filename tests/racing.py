"""What the tests of reports share: kernels that race, and findings made to order."""

import dataclasses
from contextlib import contextmanager

from warpstore.checker import engine
from warpstore.checker.findings import Access, Finding, Frame

SOURCE = """
__global__ void racy(int* out) {
  out[0] = blockIdx.x;
}
__global__ void clean(int* out) { out[blockIdx.x] = 1; }
__global__ void doubtful(int* out) { *(volatile int*)out = blockIdx.x; }
__global__ void trapping(int* out) {
  out[0] = blockIdx.x;
  __threadfence();
  if (atomicAdd(out + 1, 1) == 1) __trap();
}
// These two keep writing, or the CPU device would see a deadlock.
__global__ void hanging(int* out) {
  out[0] = blockIdx.x;
  while (atomicAdd(out + 1, 2) != 1) {}
}
__global__ void waiting(int* out) { while (atomicAdd(out + 1, 2) != 1) {} }
__global__ void only_trapping(int* out) { __trap(); }
"""
RACY_LINE = 3


def launch(dev, name):
    out = dev.zeros(2, "int32")
    dev.compile(SOURCE, name).launch(2, 1, out)
    return out


def access(line, file="/project/a.cu", **changes):
    frames = (Frame(file, line, "x = 1;"),)
    plain = Access(file, line, "x = 1;", "write", (1, 0, 0), (2, 3, 0), frames)
    return dataclasses.replace(plain, **changes)


def finding(first=1, second=2, **changes):
    accesses = access(first), access(second)
    plain = Finding("unsynchronized", "error", "global", 1, accesses, "k", "out", 8, 0)
    return dataclasses.replace(plain, **changes)


class ScriptedEngine:
    """Runs nothing, and reports for each launch what the test has queued."""

    def __init__(self, monkeypatch):
        self.queued, self.seen = [], []
        monkeypatch.setattr(engine, "checked_launch", self._launch)

    def queue(self, *findings, gaps=(), error=None):
        self.queued.append((findings, gaps, error))

    @contextmanager
    def _launch(self, request, settings, on_result, repeats, suppress):
        self.seen.append((request, settings))
        findings, gaps, error = self.queued.pop(0) if self.queued else ((), (), None)
        yield lambda: None
        on_result(findings, gaps)
        if error:
            raise error
