"""On PTX such as Triton makes, in which 128 threads hold the 16 elements of a tensor."""

import pytest

import warpstore as ws
from warpstore.checker.adapters.redundant_loads import without_idle_loads
from warpstore.checker.adapters.shuffles import with_warp_syncs
from warpstore.checker.analysis.flow import instructions
from warpstore.checker.analysis.program import Program
from warpstore.checker.analysis.sites import Role
from warpstore.compiler.cuda_cpp import Compiled
from warpstore.ptx import parser, printer, tree

KERNEL = """
.version 8.7
.target sm_90a
.address_size 64
.visible .entry k(.param .u64 .ptr .global .align 1 x) .reqntid 128 {
  .reg .pred %p<6>; .reg .b32 %r<12>; .reg .b64 %rd<4>;
  ld.param.b64 %rd1, [x];
  mov.u32 %r1, %tid.x; and.b32 %r2, %r1, 15; mad.wide.u32 %rd2, %r2, 4, %rd1;
  bfe.u32 %r3, %r1, 5, 2; and.b32 %r4, %r1, 16; or.b32 %r5, %r3, %r4; setp.eq.b32 %p1, %r5, 0;
  setp.ne.b32 %p4, %r2, 3;
  mov.u32 %r6, 0; @%p4 ld.global.b32 { %r6 }, [ %rd2 + 0 ];
  add.s32 %r7, %r6, 1;
  USE
  ret;
}"""
STORE = "@%p1 st.global.b32 [%rd2], %r7;"
OTHER_WARPS, OTHER_LANES = 0b1100000, 0b10000


def trimmed(use):
    return without_idle_loads(parser.parse(KERNEL.replace("USE", use)).definitions["k"])


@pytest.mark.parametrize(
    ("use", "idle"),
    [
        (STORE, OTHER_WARPS | OTHER_LANES),
        (
            "setp.gt.s32 %p2, %r7, 0; and.pred %p3, %p2, %p1; @%p3 st.global.b32 [%rd2], 1;",
            OTHER_WARPS | OTHER_LANES,
        ),
        (f"shfl.sync.bfly.b32 %r7, %r7, 8, 31, -1; {STORE}", OTHER_WARPS | OTHER_LANES),
        (f"shfl.sync.bfly.b32 %r7, %r7, 16, 31, -1; {STORE}", OTHER_WARPS),
        (f"shfl.sync.idx.b32 %r7, %r7, 1, 31, -1; {STORE}", OTHER_WARPS),
        (f"{STORE} st.global.b32 [%rd2+64], %r6;", 0),
        ("@!%p1 st.global.b32 [%rd2], %r7;", 0),
        (f"setp.eq.b32 %p2, %r7, 0; @%p2 bra out; {STORE} out:", 0),
        ("setp.eq.b32 %p2, %r7, 0; or.pred %p3, %p2, %p1; @%p3 st.global.b32 [%rd2], 1;", 0),
        (f"setp.eq.b32 %p1, %r2, 0; {STORE}", 0),
        (f"redux.sync.add.s32 %r7, %r7, -1; {STORE}", 0),
    ],
)
def test_a_load_stays_in_every_thread_where_it_can_matter(use, idle):
    code = instructions(trimmed(use))
    tests = [e for e in code if e.opcode == "and" and e.operands[0].name == "%__ws_replica"]
    assert sum(each.operands[2].value for each in tests) % 128 == idle


def test_an_update_in_place_no_longer_races_with_its_replicas(dev):
    head = ".version 8.7\n.target sm_75\n.address_size 64\n"
    kernel = dev.load_ptx(head + printer.render(tree.Module((trimmed(STORE),))), "k")
    with ws.check() as report:
        kernel.launch(1, 128, x := dev.asarray([5] * 8))
    assert report.complete
    assert x.numpy().view("int32").tolist() == [6, 1] * 8


@pytest.mark.parametrize(("after", "syncs"), [(STORE, 1), (f"bar.sync 0; {STORE}", 0), ("", 0)])
def test_a_shuffle_is_a_syncwarp_only_between_a_load_and_a_store(after, syncs):
    code = instructions(
        with_warp_syncs(trimmed("shfl.sync.idx.b32 %r7, %r7, 1, 31, -1;" * 2 + after))
    )
    assert [each.mnemonic for each in code].count("bar.warp.sync") == syncs


def test_a_sparse_wgmma_is_no_gap_where_shared_memory_is_private():
    product = "wgmma.mma_async.sp.sync.aligned.m64n8k64.s32.s8.s8 {%r7}, 0, 0, %r7, 0, 1;"
    compiled = Compiled(KERNEL.replace("USE", product), "k", [])
    gaps = [
        len(Program(compiled, private).sites_with(Role.UNMODELLED)) for private in (False, True)
    ]
    assert gaps == [1, 0]
