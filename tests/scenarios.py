"""Many small programs in one kernel, since one with mbarriers takes seconds to compile.

A program sees the zeros `data`, the shared zeros `tile`, the mbarriers `bars`, the switch `fixed`
and the macros of checker/hopper_macros.cuh. `USE(x)` stores a value to a word of the thread's own.
Its racing lines end in `// RACE`. With or without its fix, it must neither hang nor fault.
"""

from pathlib import Path
from typing import NamedTuple

import pytest
from checking import Case, assert_clean

import warpstore as ws
from warpstore.runtime.kernel import Kernel, loaded

OPTIONS = ("-arch=compute_90a", f"-I{Path(__file__).with_name('checker')}")
HEADER = "hopper_macros.cuh"

# After a __syncwarp of only some lanes, the device leaves every pair that it cannot order to the
# host. One of a single lane orders nothing.
_PROLOGUE = """
  __shared__ __align__(1024) int tile[1024]; __shared__ long bars[4];
  #define USE(value) (out[(B + gridDim.x * blockIdx.y) * blockDim.x + T] = (value))
  for (int i = T; i < 1024; i += blockDim.x) tile[i] = 0;
  if (on_host) __syncwarp(1u << T % 32);
"""
_PARAMETERS = "int* data, int* out, int which, int fixed, int on_host"


class Scenario(NamedTuple):
    kind: str  # of its one finding, or "" if it has none even without its fix
    body: str
    advice: str = ""  # a part of the finding's fix
    grid: int | tuple[int, int] = 1
    block: int = 64


class Scenarios:
    """A kernel that runs `setup`, and then the program that a parameter picks."""

    def __init__(self, programs, *, setup="__syncthreads();", headers=(), **options):
        self.programs, self._cases = programs, {}
        self._options = {"headers": [*headers, HEADER], "options": OPTIONS, **options}
        # The comments keep the compiler from merging the programs' common instructions.
        self._body = _PROLOGUE + setup
        for number, each in enumerate(programs.values()):
            start, end = (f'DO("// {word} {number}");' for word in ("start", "end"))
            self._body += f"\nif (which == {number}) {{ {start} {each.body}\n{end} return; }}"

    def parametrize(self, test):
        """Decorate a test of `name` and `on_host`, to run it for each program in both ways."""
        judges = pytest.mark.parametrize("on_host", [False, True], ids=["device", "host"])
        return pytest.mark.parametrize("name", self.programs)(judges(test))

    def run(self, dev, name, *, fixed=0, on_host=False, **options):
        # Devices that differ only in their seed share a Case.
        each, kernel = self.programs[name], Kernel(dev, loaded(self._case(dev).kernel))
        buffers = dev.zeros(4096, "int32"), dev.zeros(1 << 15, "int32")
        switches = list(self.programs).index(name), fixed, int(on_host)
        with ws.check(raises=False, timeout=100, **options) as report:
            kernel.launch(each.grid, each.block, *buffers, *switches)
        return report

    def check(self, dev, name, on_host=False):
        """Assert that a program is clean with its fix, and return its one finding without."""
        each, case = self.programs[name], self._case(dev)
        assert_clean(self.run(dev, name, fixed=1, on_host=on_host))
        if not each.kind:
            return None
        number = list(self.programs).index(name)
        first = case.source[: case.source.index(f'"// start {number}"')].count("\n") + 1
        lines = enumerate(each.body.split("\n"), first)
        case.marked = {at for at, line in lines if line.endswith("// RACE")}
        finding = case.only(self.run(dev, name, on_host=on_host), each.kind)
        assert each.advice in finding.fix
        return finding

    def _case(self, dev):
        if dev not in self._cases:
            self._cases[dev] = Case(dev, self._body, parameters=_PARAMETERS, **self._options)
        return self._cases[dev]
