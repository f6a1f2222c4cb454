"""Recover the special function unit's coefficients from a GPU, and write `coefficients.py`.

    PYTHONPATH=tests python -m instructions.fit

Each table is swept over all its arguments. Within a segment the answers are a linear function of
the offset and its truncated square, cut down to f32. Least squares finds c1 and c2 to about their
last place, and every answer then bounds c0 from both sides.
"""

import itertools
import math
from pathlib import Path

import numpy as np

import warpstore as ws
from warpstore.backends.cpu.operations import coefficients
from warpstore.backends.cpu.operations.special import (
    ARGUMENT_BITS,
    OFFSET_BITS,
    RESULT_BITS,
    SQUARE_DROPS,
    TANH_SEGMENTS,
)

# Below these bits, c0 holds a rounding bias that the segments of a table share.
BIAS_BITS = 13

SWEEP = """
extern "C" __global__ void sweep(float* x) {
    float& each = x[blockIdx.x * blockDim.x + threadIdx.x];
    asm("%s %%0, %%0;" : "+f"(each));
}
"""

HEADER = '''"""(c0, c1, c2) for each segment of the special function unit's tables.

Fitted to the answers of an H100 by tests/instructions/fit.py, which writes this file.
"""

# fmt: off
COEFFICIENTS: dict[str, list[tuple[int, int, int]]] = {
'''


def truncated_square(t):
    pairs = [(low, high) for high in range(OFFSET_BITS) for low in range(high + 1)]
    weights = [(low, high, low + high + (low < high) - SQUARE_DROPS) for low, high in pairs]
    return sum((t >> low & t >> high & 1) << shift for low, high, shift in weights if shift >= 0)


def fit_segment(t, square, answers):
    scaled = answers.astype(float) * 2.0**RESULT_BITS
    last_place = np.spacing(answers).astype(float) * 2.0**RESULT_BITS
    terms = np.column_stack([np.ones_like(t), t, square])
    estimate = np.linalg.lstsq(terms, scaled + last_place / 2)[0][1:].round().astype(int)
    for step in itertools.product([0, -1, 1, -2, 2], repeat=2):
        c1, c2 = (estimate + step).tolist()
        rest = scaled - c1 * t - c2 * square
        c0 = math.ceil(rest.max())
        if c0 < (rest + last_place).min():
            return c0, c1, c2
    raise ValueError("no coefficients give these answers: this GPU's unit works another way")


def fit_table(arguments, answers, segment_bits):
    # The first answer may be a special case, such as an exact root of 1.
    arguments, answers = arguments[1:], answers[1:]
    offset_bits = ARGUMENT_BITS - segment_bits
    t = arguments % (1 << offset_bits) << OFFSET_BITS - offset_bits
    squares = truncated_square(np.arange(1 << OFFSET_BITS))[t]
    starts = np.searchsorted(arguments, np.arange(1, 1 << segment_bits) << offset_bits)
    rows = list(map(fit_segment, *(np.split(each, starts) for each in (t, squares, answers))))
    bias = max(c0 % (1 << BIAS_BITS) for c0, _, _ in rows)
    return [(c0 >> BIAS_BITS << BIAS_BITS | bias, c1, c2) for c0, c1, c2 in rows]


def fit_tanh(sweep):
    t = np.arange(1 << OFFSET_BITS)
    square = truncated_square(t)
    for exponent, count in TANH_SEGMENTS.items():
        x = np.ldexp(1 + np.arange(count * len(t)) / (count * len(t)), exponent)
        answers = np.ldexp(sweep("tanh", x.astype(np.float32)), -min(exponent + 1, 0))
        yield from (fit_segment(t, square, each) for each in np.split(answers, count))


def fit_tables(sweep):
    """`sweep(function, x)` gives the unit's answers for an array of f32."""
    arguments = np.arange(1 << ARGUMENT_BITS)
    binade = (1 + arguments / 2**ARGUMENT_BITS).astype(np.float32)
    yield "rcp", fit_table(arguments, sweep("rcp", binade), 7)
    for root in ("sqrt", "rsqrt"):
        yield f"{root}_even", fit_table(arguments, sweep(root, binade), 6)
        yield f"{root}_odd", fit_table(arguments, sweep(root, 2 * binade), 6)
    yield "ex2", fit_table(arguments, sweep("ex2", binade) / 2, 6)
    yield "lg2", fit_table(arguments, sweep("lg2", binade), 6)
    radians = (arguments * (math.pi / 2 / 2**ARGUMENT_BITS)).astype(np.float32)
    quarter_turns = 4 * radians.astype(float) * float(np.float32(1 / math.tau))
    yield "sin", fit_table((quarter_turns * 2**ARGUMENT_BITS).astype(int), sweep("sin", radians), 6)
    yield "tanh", list(fit_tanh(sweep))


def module_text(tables):
    lines = []
    for name, rows in tables:
        lines += [f'  "{name}": [', "   "]
        for c0, c1, c2 in rows:
            cell = f" ({c0:#x}, {c1}, {c2}),"
            if len(lines[-1] + cell) > 100:
                lines.append("   ")
            lines[-1] += cell
        lines.append("  ],")
    return HEADER + "\n".join(lines) + "\n}\n"


def main():
    dev = ws.device("cuda")

    def sweep(function, x):
        buffer = dev.asarray(x)
        kernel = dev.compile(SWEEP % f"{function}.approx.f32", "sweep")
        kernel.launch(len(x) // 256, 256, buffer)
        return buffer.numpy()

    Path(coefficients.__file__).write_text(module_text(fit_tables(sweep)))


if __name__ == "__main__":
    main()
