"""A lock with a flaw on one path is reported alike, whichever path runs first."""

import pytest
from checking import Case, assert_clean

# The blocks take turns by a signal that each gives as it gets the lock, too early to order data.
# Bit 0 of `fixed` mends the program, and bit 1 reverses the turns.
TURNS = r"""
#define MENDED (fixed & 1)
#define TURN (fixed & 2 ? gridDim.x - 1 - B : B)
#define TAKE(attempt) { while (relaxed(data + 2) != TURN) {} while (attempt) {} \
  asm volatile("red.relaxed.gpu.add.u32 [%0], 1;" :: "l"(data + 2) : "memory"); }
#define CAS atomicCAS(data, 0, 1)
#define DROP atomicExch(data, 0)
#define FENCE __threadfence()
#define ATOM(name, text) __device__ __forceinline__ int name(int* p) { \
  int v; asm volatile(text : "=r"(v) : "l"(p) : "memory"); return v; }
ATOM(cas_acquire, "atom.acquire.gpu.cas.b32 %0, [%1], 0, 1;")
ATOM(drop_release, "atom.release.gpu.exch.b32 %0, [%1], 0;")
"""
LOCK, UNLOCK = "TAKE(CAS) FENCE;", "FENCE; DROP;"
# For each flaw: its kind, and how the first block locks and unlocks.
FLAWS = {
    "no acquire": ("missing-acquire", "TAKE(CAS) if (MENDED) FENCE;", UNLOCK),
    "no release": ("missing-release", LOCK, "if (MENDED) FENCE; DROP;"),
    "neither": ("missing-release", "TAKE(CAS) if (MENDED) FENCE;", "if (MENDED) FENCE; DROP;"),
    "narrow acquire": (
        "narrow-scope",
        "TAKE(CAS) if (MENDED) FENCE; else __threadfence_block();",
        UNLOCK,
    ),
    "narrow release": (
        "narrow-scope",
        LOCK,
        "if (MENDED) FENCE; else __threadfence_block(); DROP;",
    ),
    "qualifiers, no acquire": (
        "missing-acquire",
        "TAKE(MENDED ? cas_acquire(data) : CAS)",
        "drop_release(data);",
    ),
    "qualifiers, no release": (
        "missing-release",
        "TAKE(cas_acquire(data))",
        "if (MENDED) drop_release(data); else DROP;",
    ),
    "no acquiring load": ("missing-acquire", "TAKE(CAS) if (MENDED) acquire(data);", UNLOCK),
}


def alike_in_both_orders(case, grid, block, kind, severity="error"):
    for turns in (0, 2):
        case.only(case.run(grid, block, turns), kind, severity)
        assert_clean(case.run(grid, block, turns + 1))


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_flaw_on_one_path(dev, flaw):
    kind, lock, unlock = FLAWS[flaw]
    body = f"""
    if (B == 0) {{
      {lock}
      data[1] += 100;  // RACE
      {unlock}
    }} else {{
      {LOCK}
      data[1] *= 3;  // RACE
      {UNLOCK}
    }}"""
    alike_in_both_orders(Case(dev, body, before=TURNS), 3, 1, kind)


def test_a_reader_needs_its_release_too(dev):
    body = f"""
    {LOCK}
    if (B == 0) data[8] = data[1];  // RACE
    if (B == 1) data[1] = 5;  // RACE
    if (B == 1 || MENDED) FENCE;
    DROP;"""
    alike_in_both_orders(Case(dev, body, before=TURNS), 2, 1, "missing-release")


@pytest.mark.parametrize(
    ("kind", "lock", "unlock"),
    [
        (
            "missing-acquire",
            "if (!T) { TAKE(CAS) if (B || MENDED) FENCE; } __syncthreads();",
            "__syncthreads(); if (!T) { FENCE; DROP; }",
        ),
        (
            "missing-acquire",
            "if (!T) TAKE(CAS) __syncthreads(); if (B || MENDED || !T) FENCE;",
            "__syncthreads(); if (!T) { FENCE; DROP; }",
        ),
        (
            "missing-release",
            "if (!T) { TAKE(CAS) FENCE; } __syncwarp();",
            "if (B || MENDED || !T) FENCE; __syncwarp(); if (!T) DROP;",
        ),
    ],
    ids=["leader fences", "all acquire", "all release"],
)
def test_a_lock_that_a_leader_takes(dev, kind, lock, unlock):
    body = f"""
    {lock}
    data[8 + T] += 1;  // RACE
    {unlock}"""
    alike_in_both_orders(Case(dev, body, before=TURNS), 2, 32, kind)


def test_another_handoff_makes_it_a_warning(dev):
    body = f"""
    if (TURN) while (!acquire(data + 3)) {{}}
    TAKE(CAS) if (B || MENDED) FENCE;
    data[1] += 1;  // RACE
    {UNLOCK}
    release(data + 3, 1);"""
    alike_in_both_orders(Case(dev, body, before=TURNS), 2, 1, "missing-acquire", "warning")


def test_a_neighbours_fence_does_not_excuse_a_narrow_one(dev):
    """The narrow path follows a thread of its own block, which acquired the other block's write."""
    body = """
    while (relaxed(data + 2) != 2 * B + T) {}
    while (CAS) {}
    atomicAdd(data + 2, 1);
    if (B && T && !fixed) {
      __threadfence_block();
      data[1] += 7;  // RACE
    } else {
      FENCE;
      data[1] *= 3;  // RACE
    }
    FENCE; DROP;"""
    Case(dev, body, before=TURNS).races_until_fixed(2, 2, "narrow-scope")


SOUND = {
    "a flag taken by an exchange": """
      if (B == 0) { data[1] = 5; FENCE; atomicExch(data, 1); }
      if (B == 1) { while (!atomicExch(data, 0)) {} FENCE; data[1] += 1; }""",
    "a mailbox that is answered": """
      if (B == 0) { data[1] = 5; FENCE; atomicExch(data, 1); }
      if (B == 1) { while (atomicCAS(data, 1, 0) != 1) {} FENCE; data[8] = data[1];
                    atomicExch(data, 2); }""",
    "initialisation by the first to come": """
      if (!atomicCAS(data, 0, 1)) { data[1] = 5; FENCE; atomicExch(data, 2); }
      else { while (relaxed(data) != 2) {} FENCE; }
      data[8 + B] = data[1];""",
    "an item that is read only once it is announced": """
      TAKE(CAS)
      if (B == 0) { data[1] = 5; atomicExch(data + 3, 1); FENCE; }
      if (B == 1) { FENCE; if (relaxed(data + 3)) data[8] = data[1]; }
      DROP;""",
    "an item that is written and read outside the fences": """
      TAKE(CAS)
      if (B == 0) data[16] = 5;
      FENCE; int item = data[1]; data[1] = 16; FENCE;
      if (item) data[8] = data[item];
      DROP;""",
    "an inner lock that an outer one fences": """
      TAKE(CAS) FENCE;
      while (atomicCAS(data + 4, 0, 1)) {}
      data[1] += 1;
      atomicExch(data + 4, 0);
      FENCE; DROP;""",
    "six locks behind one pair of fences": """
      for (int at = 16; at < 22; ++at) while (atomicCAS(data + at, 0, 1)) {}
      FENCE;
      for (int at = 17; at < 22; ++at) atomicExch(data + at, 0);
      data[1] += 1;
      FENCE; atomicExch(data + 16, 0);""",
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_programs(dev, name):
    assert_clean(Case(dev, SOUND[name], before=TURNS).run(2, 1))


def test_a_block_fence_is_enough_within_a_block(dev):
    body = """
    while (atomicCAS(data + B, 0, 1)) {}
    __threadfence_block(); data[8 + B] += 1; __threadfence_block();
    atomicExch(data + B, 0);"""
    assert_clean(Case(dev, body).run(2, 8))
