"""PTX that declares a newer version than the assembler or the driver reads."""

import numpy as np
import pytest

import warpstore as ws
from warpstore.backends.cuda import assembler
from warpstore.compiler import linker
from warpstore.ptx import versions

PTX = """
// Not this one: .version 1.0
/* nor
.version 2.0 */
.version 9.99
.target sm_75
.address_size 64
.visible .entry store(.param .u64 out) {
  .reg .u64 p; .reg .u32 v;
  ld.param.u64 p, [out];
  mov.u32 v, %tid.x;
  st.u32 [p], v;
  ret;
}"""
UNKNOWN = PTX.replace("mov.u32", "mov.unheard_of.u32")
NEWEST_DRIVER = (13, 99)


def test_only_a_newer_version_is_lowered_and_lines_keep_their_numbers():
    assert versions.declared(PTX) == (9, 99)
    assert versions.lower(PTX, (9, 2)) == PTX.replace("9.99", "9.2")
    assert versions.lower(PTX, (10, 0)) == PTX
    assert versions.lower("not PTX", (9, 0)) == "not PTX"


@pytest.mark.parametrize("directive", ["", '.language "cuda c++", 3'])
def test_newer_ptx_assembles_runs_and_is_checked(dev, directive):
    ptx = PTX.replace("out) {", f"out) {directive} {{")
    assert assembler.assemble(ptx, 90).startswith(b"\x7fELF")
    store, out = dev.load_ptx(ptx, "store"), dev.asarray(np.full(1, 7, "u4"))
    store.launch(1, 1, out)
    assert out.numpy()[0] == 0
    with ws.check(raises=False) as report:
        store.launch(1, 64, out)
    assert report.findings


def test_an_unknown_instruction_is_named(dev):
    with pytest.raises(ws.Error, match="unheard_of"):
        dev.load_ptx(UNKNOWN, "store").launch(1, 1, dev.zeros(1, "u4"))


def test_the_error_says_what_is_too_old():
    with pytest.raises(ws.CompileError, match=r"(?s)unheard_of.*PTX 9.99.*newer nvidia-nvjitlink"):
        assembler.load_ptx(UNKNOWN, 90, linker.version(), bytes)


def test_a_newer_driver_gets_what_the_assembler_does_not_know():
    assert assembler.load_ptx(PTX, 90, NEWEST_DRIVER, bytes).startswith(b"\x7fELF")
    assert assembler.load_ptx(UNKNOWN, 90, NEWEST_DRIVER, bytes) == UNKNOWN.encode() + b"\0"
    assert b"\n.version 9.7\n" in assembler.load_ptx(PTX, 990, (13, 7), bytes)


def test_what_the_driver_refuses_too_has_the_assemblers_error():
    def refuse(code):
        raise ws.CompileError("a PTX JIT compilation failed")

    with pytest.raises(ws.CompileError, match="unheard_of"):
        assembler.load_ptx(UNKNOWN, 90, NEWEST_DRIVER, refuse)
