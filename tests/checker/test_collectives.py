"""Shuffles, votes and matches give the same results in the form that a GPU's checked kernel has."""

import numpy as np
import pytest
from checking import Case, assert_clean

from warpstore.checker import variants
from warpstore.checker.instrument.kernel import instrument


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(
        variants, "instrument", lambda *given, for_gpu: instrument(*given, for_gpu=True)
    )


def run_both_ways(dev, body, words):
    case = Case(dev, body)
    assert_clean(case.run(2, 64, words=words))
    unchecked = dev.zeros(words, "int32")
    case.kernel.launch(2, 64, unchecked, 0)
    assert np.array_equal(case.data.numpy(), unchecked.numpy())
    return unchecked.numpy()


def test_each_form(dev):
    body = r"""
    int* own = data + (B * 64 + T) * 12;
    own += own[0];  // so that the accesses are checked
    unsigned key = T * T % 7, all = ~0u; int same = 0, word = 77, inside = 0;
    own[1] = __shfl_xor_sync(all, key, 5);
    own[2] = __shfl_up_sync(all, key, 3, 8);
    own[3] = __ballot_sync(all, !(key & 1));
    own[4] = __any_sync(all, key > 3) + 2 * __all_sync(all, key < 4) + 4 * __uni_sync(all, B);
    own[5] = __match_any_sync(all, key);
    own[6] = __match_any_sync(all, (unsigned long long)key << 40);
    own[7] = __match_all_sync(all, B, &same);
    own[8] = same;
    asm volatile("{ .reg .pred on, valid; setp.lt.u32 on, %3, 16; mov.pred valid, 0;"
                 "@on shfl.sync.down.b32 %0|valid, %2, 4, 15, 0xffff; selp.u32 %1, 1, 0, valid; }"
                 : "+r"(word), "=r"(inside) : "r"(key), "r"(T % 32));
    own[9] = word;
    own[10] = inside;
    asm volatile("{ .reg .pred odd; setp.ne.u32 odd, %1, 0; vote.sync.ballot.b32 %0, !odd, -1; }"
                 : "=r"(own[11]) : "r"(key & 1));"""
    results = run_both_ways(dev, body, 128 * 12).reshape(128, 12)
    assert results[:, 1:].any(axis=0).all()
    assert results[:32, 10].tolist() == [1] * 12 + [0] * 20


def test_lanes_that_share_an_atomic_by_their_active_mask(dev):
    body = """
    unsigned lanes = __activemask(), below = __popc(lanes & (1u << T % 32) - 1), first = 0;
    if (!below) first = atomicAdd(data, __popc(lanes));
    data[1 + __shfl_sync(lanes, first, __ffs(lanes) - 1) + below] = 1;"""
    assert run_both_ways(dev, body, 130).tolist() == [128] + [1] * 128 + [0]
