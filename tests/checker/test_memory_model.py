"""The finer rules of the PTX memory model: sizes, scopes, release sequences and kinds of fence."""

import pytest
from checking import Case, assert_clean

from warpstore.checker.layout import Packing
from warpstore.checker.verdicts import loops

# WAIT spins on a load of `bits` bits until it is at least `least`.
PTX = r"""
#define DO(text, at) asm volatile(text :: "l"(at) : "memory")
#define FENCE(kind) asm volatile("fence." kind ";" ::: "memory")
#define WAIT(kind, bits, at, least) for (unsigned long long v = 0; v < least;) asm volatile( \
  "{ .reg .u" #bits " t; ld." kind ".u" #bits " t, [%1]; cvt.u64.u" #bits " %0, t; }" \
  : "=l"(v) : "l"(at) : "memory")
"""


def handoff(dev, signal, wait, between=""):
    """Block 0 writes and signals, block 1 waits and reads, and block 2 runs `between`."""
    body = f"""
    if (B == 0) {{
      data[8] = 1;  // RACE
      {signal};
    }} else if (B == 1) {{
      {wait};
      data[9] = data[8];  // RACE
    }} else {{
      {between};
    }}"""
    return Case(dev, body, before=PTX)


def kinds_at_marks(case, report):
    assert report.complete, str(report)
    return [f.kind for f in report.findings if {each.line for each in f.accesses} == case.marked]


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_atomics_of_different_sizes_do_not_synchronise(dev, compiled, monkeypatch):
    monkeypatch.setattr(loops, "INTERPRETED_STEPS", 0 if compiled else 2**62)
    wait = """
    if (fixed) { WAIT("acquire.gpu", 64, data, 1); } else { WAIT("acquire.gpu", 32, data, 1); }"""
    case = handoff(dev, 'DO("st.release.gpu.u64 [%0], 1;", data)', wait)
    case.races_until_fixed(2, 1, "unsynchronized")


@pytest.mark.parametrize("word", [0, 1])
def test_an_atomic_of_another_size_ends_a_release_sequence(dev, word):
    flag = f"data + {word}"
    between = f"""
    WAIT("relaxed.gpu", 32, {flag}, 1);
    if (fixed) DO("red.relaxed.gpu.add.u32 [%0], 1;", {flag});
    else DO("red.relaxed.gpu.add.u64 [%0], {1 << 32 * word};", data);
    DO("st.relaxed.gpu.u32 [%0], 1;", data + 4)"""
    wait = f'WAIT("relaxed.gpu", 32, data + 4, 1); WAIT("acquire.gpu", 32, {flag}, 2)'
    case = handoff(dev, f"release({flag}, 1)", wait, between)
    assert kinds_at_marks(case, case.run(3, 1))
    assert_clean(case.run(3, 1, 1))


def test_a_vector_synchronises_as_its_scalars(dev):
    wait = """
    if (fixed) { WAIT("acquire.gpu", 32, data, 1); } else { WAIT("acquire.gpu", 64, data, 1); }"""
    signal = '__threadfence(); DO("st.relaxed.gpu.v2.u32 [%0], {1, 1};", data)'
    handoff(dev, signal, wait).races_until_fixed(2, 1, "unsynchronized")


def test_a_narrow_atomic_of_another_block_ends_a_release_sequence(dev):
    between = """
    WAIT("relaxed.gpu", 32, data, 1);
    if (fixed) DO("red.relaxed.gpu.add.u32 [%0], 1;", data);
    else DO("red.relaxed.cta.add.u32 [%0], 1;", data);
    DO("red.relaxed.gpu.add.u32 [%0], 1;", data);
    DO("st.relaxed.gpu.u32 [%0], 1;", data + 4)"""
    wait = 'WAIT("relaxed.gpu", 32, data + 4, 1); WAIT("acquire.gpu", 32, data, 3)'
    case = handoff(dev, "release(data, 1)", wait, between)
    assert kinds_at_marks(case, case.run(3, 1)) == ["narrow-scope"]
    assert_clean(case.run(3, 1, 1))


def test_a_wide_atomic_of_the_same_block_relays_a_narrow_one(dev):
    body = """
    if (B == 0 && T == 0) {
      data[8] = 1;  // RACE
      if (fixed) FENCE("acq_rel.gpu"); else FENCE("acq_rel.cta");
      DO("red.relaxed.cta.add.u32 [%0], 1;", data);
    } else if (B == 0) {
      WAIT("relaxed.gpu", 32, data, 1);
      DO("red.relaxed.gpu.add.u32 [%0], 1;", data);
      release(data + 4, 1);
    } else if (T == 0) {
      WAIT("relaxed.gpu", 32, data + 4, 1);
      WAIT("acquire.gpu", 32, data, 2);
      data[9] = data[8];  // RACE
    }"""
    case = Case(dev, body, before=PTX)
    assert kinds_at_marks(case, case.run(2, 2)) == ["narrow-scope"]
    assert not kinds_at_marks(case, case.run(2, 2, 1))


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [("acquire", "acquire", "missing-release"), ("release", "release", "missing-acquire")],
)
def test_a_one_way_fence(hopper, before, after, kind):
    signal = f'if (fixed) FENCE("release.gpu"); else FENCE("{before}.gpu"); atomicExch(data, 1)'
    wait = f"""while (!relaxed(data)) {{}}
    if (fixed) FENCE("acquire.gpu"); else FENCE("{after}.gpu")"""
    handoff(hopper, signal, wait).races_until_fixed(2, 1, kind)


def test_mmio_is_a_relaxed_atomic(dev):
    body = """
    if (B == 0) DO("st.mmio.relaxed.sys.u32 [%0], 1;", data);
    else WAIT("mmio.relaxed.sys", 32, data, 1);"""
    assert_clean(Case(dev, body, before=PTX).run(2, 1))


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        ("release.sync_restrict::shared::cta", "acq_rel", "missing-release"),
        ("acq_rel", "acquire.sync_restrict::shared::cluster", "missing-acquire"),
    ],
)
def test_a_restricted_fence_orders_only_shared_memory(hopper, before, after, kind):
    body = f"""
    __shared__ int flag, cell;
    if (T == 0) flag = 0;
    __syncthreads();
    if (T == 0) {{
      cell = fixed;
      if (!fixed) data[8] = 1;  // RACE
      FENCE("{before}.cluster");
      atomicExch(&flag, 1);
    }} else if (T == 32) {{
      while (!relaxed(&flag)) {{}}
      FENCE("{after}.cluster");
      data[10] = cell;
      data[9] = data[8];  // RACE
    }}"""
    Case(hopper, body, before=PTX).races_until_fixed(1, 64, kind)


@pytest.mark.parametrize(
    ("signal", "wait"),
    [
        ('DO("st.release.cluster.u32 [%0], 1;", data)', 'WAIT("acquire.cluster", 32, data, 1)'),
        ("release(data, 1)", 'while (!relaxed(data)) {} FENCE("acq_rel.cluster")'),
        ('FENCE("sc.cluster"); atomicExch(data, 1)', "while (!acquire(data)) {}"),
    ],
    ids=["atomics", "acquiring fence", "releasing fence"],
)
def test_cluster_scope_covers_only_the_cluster(hopper, signal, wait, monkeypatch):
    """The host is told that the blocks are in clusters of two. Block 0 hands over to 1 or to 2."""
    pack = Packing.of
    monkeypatch.setattr(Packing, "of", lambda *shape: pack(*shape)._replace(rank_bits=1))
    body = f"""
    if (B == 0) {{
      data[8] = 1;  // RACE
      {signal};
      DO("st.relaxed.gpu.u32 [%0], 1;", data + 4);
    }} else if (B == 2 - fixed) {{
      WAIT("relaxed.gpu", 32, data + 4, 1);
      {wait};
      data[9] = data[8];  // RACE
    }}"""
    case = Case(hopper, body, before=PTX)
    assert kinds_at_marks(case, case.run(4, 1)) == ["narrow-scope"]
    assert_clean(case.run(4, 1, 1))
