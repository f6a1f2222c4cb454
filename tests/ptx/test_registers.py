"""How many registers the assembler gives to the functions that a kernel calls."""

import pytest

from warpstore.backends.cuda import assembler


@pytest.mark.parametrize(
    ("entries", "registers"),
    [
        ([""], 40),
        ([".maxntid 128, 1, 1"], 40),
        ([".maxntid 128, 1, 1\n.minnctapersm 8"], 64),
        ([".maxntid 128, 1, 1\n.minnctapersm 1"], 64),
        ([".maxntid 16, 16, 1\n.minnctapersm 5"], 48),
        ([".maxnreg 168"], 64),
        ([".maxntid 1024, 1, 1\n.minnctapersm 2"], 32),
        ([".maxntid 128, 1, 1\n.minnctapersm 8", ""], 40),
    ],
)
def test_callees_get_what_every_kernels_launch_bounds_allow(entries, registers):
    ptx = "".join(f".visible .entry k(.param .u64 a)\n{each}\n{{ ret; }}\n" for each in entries)
    assert assembler._callee_registers(ptx) == registers


def test_callees_of_a_kernel_with_wgmma_get_all_its_registers():
    ptx = ".visible .entry k()\n.maxnreg 168\n{ wgmma.fence.sync.aligned; }"
    assert assembler._callee_registers(ptx) == 168
