"""The R-MAT graphs of the Graph500 benchmark.

The generator is counter-based: an edge depends only on its index, so any thread can make any range.
"""

import numpy as np

from warpstore.graph.csr import MAX_VERTICES, Remarks, require_memory
from warpstore.graph.records import Edges, Records, with_weights
from warpstore.native.decorators import jit

EDGE_FACTOR = 16
MAX_SCALE = MAX_VERTICES.bit_length() - 1

# At each level a 16-bit draw picks a quadrant, with probabilities 0.57, 0.19, 0.19 and 0.05.
_TOP_RIGHT, _BOTTOM_LEFT, _BOTTOM_RIGHT = (round(p * 2**16) for p in (0.57, 0.76, 0.95))
_DRAWS_PER_WORD = 4
_WORDS_PER_EDGE = 8
_TILE = 1024
_WEIGHT_COUNTERS = 2**62  # far from the counters that the edges use
_WEIGHT_BITS = 24  # as many as a float32 holds

# SplitMix64's constants.
_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MIX_1 = np.uint64(0xBF58476D1CE4E5B9)
_MIX_2 = np.uint64(0x94D049BB133111EB)


def rmat(scale: int, *, weighted: bool = False) -> Edges:
    """Generate a directed graph of `2**scale` vertices, keeping repeated edges and self-loops."""
    if not 1 <= scale <= MAX_SCALE:
        raise ValueError(f"the scale of an R-MAT graph is from 1 to {MAX_SCALE}, not {scale}")
    require_memory(1 << scale)

    def read(start: int, stop: int) -> Records:
        pairs = np.zeros((stop - start, 2), np.uint32)
        _generate(scale, start, pairs.reshape(-1), np.empty(_TILE, np.uint64))
        if not weighted:
            return pairs
        weights = np.empty(stop - start, np.float32)
        _generate_weights(start, weights)
        return with_weights(pairs, weights)

    dtype, remarks = None, Remarks()
    if weighted:
        dtype, remarks = np.dtype(np.float32), Remarks(weights="uniform between 0 and 1")
    return Edges(1 << scale, EDGE_FACTOR << scale, read, weight_dtype=dtype, remarks=remarks)


@jit
def _generate_weights(first: int, weights: np.ndarray) -> None:
    for i in range(len(weights)):
        word = _random(_WEIGHT_COUNTERS + first + i)
        weights[i] = (word >> np.uint64(64 - _WEIGHT_BITS)) / (1 << _WEIGHT_BITS)


@jit
def _generate(scale: int, first: int, ends: Records, words: np.ndarray) -> None:
    """Fill `ends`, one tile and one level at a time, so that the inner loops vectorise."""
    for start in range(0, len(ends) // 2, _TILE):
        tile = ends[2 * start : 2 * (start + _TILE)]
        count = len(tile) // 2
        for level in range(scale):
            if level % _DRAWS_PER_WORD == 0:
                for i in range(count):
                    edge = first + start + i
                    words[i] = _random(edge * _WORDS_PER_EDGE + level // _DRAWS_PER_WORD)
            for i in range(count):
                draw = np.int32(np.uint16(words[i]))
                words[i] >>= np.uint64(16)
                bottom = draw >= _BOTTOM_LEFT
                right = (draw >= _TOP_RIGHT) ^ bottom ^ (draw >= _BOTTOM_RIGHT)
                tile[2 * i] = 2 * tile[2 * i] + bottom
                tile[2 * i + 1] = 2 * tile[2 * i + 1] + right
        for i in range(len(tile)):
            tile[i] = _scramble(tile[i], scale)


@jit
def _random(counter: int) -> np.uint64:
    word = np.uint64(counter + 1) * _GAMMA
    word = (word ^ (word >> np.uint64(30))) * _MIX_1
    word = (word ^ (word >> np.uint64(27))) * _MIX_2
    return word ^ (word >> np.uint64(31))


@jit
def _scramble(vertex: int, scale: int) -> int:
    """Permute a vertex id, to spread the hubs over all ids. The largest hub stays vertex 0."""
    mask = (1 << scale) - 1
    for _ in range(3):
        vertex = (vertex * 0x2C1B3C6D) & mask
        vertex ^= vertex >> (scale // 2 + 1)
    return vertex
