"""CUDA's math library is long chains of these instructions, and must keep its stated accuracy."""

import math

import numpy as np
import pytest

COUNT = 1024
WIDE, SMALL, UNIT, POSITIVE = "wide", "small", "unit", "positive"


def through_math(function):
    return lambda x: np.array([function(each) for each in x.astype(float)], np.longdouble)


# Name: the reference, the domain of each argument, and the error allowed in ulps for float and
# double. Zero means correctly rounded.
FUNCTIONS = {
    "sin": (np.sin, [WIDE], 2, 2),
    "cos": (np.cos, [WIDE], 2, 2),
    "tan": (np.tan, [WIDE], 4, 2),
    "asin": (np.arcsin, [UNIT], 2, 2),
    "acos": (np.arccos, [UNIT], 2, 2),
    "atan2": (np.arctan2, [SMALL, SMALL], 3, 2),
    "sinh": (np.sinh, [SMALL], 3, 2),
    "tanh": (np.tanh, [SMALL], 2, 1),
    "exp": (np.exp, [SMALL], 2, 1),
    "exp2": (np.exp2, [SMALL], 2, 1),
    "expm1": (np.expm1, [UNIT], 1, 1),
    "log": (np.log, [POSITIVE], 1, 1),
    "log2": (np.log2, [POSITIVE], 1, 1),
    "log1p": (np.log1p, [UNIT], 1, 1),
    "pow": (np.power, [POSITIVE, UNIT], 4, 2),
    "cbrt": (np.cbrt, [WIDE], 1, 1),
    "hypot": (np.hypot, [WIDE, WIDE], 3, 2),
    "rsqrt": (lambda x: 1 / np.sqrt(x), [POSITIVE], 2, 1),
    "erf": (through_math(math.erf), [SMALL], 2, 3),
    "sqrt": (np.sqrt, [POSITIVE], 0, 0),
    "fmod": (np.fmod, [WIDE, SMALL], 0, 0),
    "rint": (np.rint, [SMALL], 0, 0),
}


def source(real):
    calls = (
        f"out[{row * COUNT} + i] = {name}{'f' * (real == 'float')}("
        + ", ".join(f"in[{(2 * row + at) * COUNT} + i]" for at in range(len(domains)))
        + ");"
        for row, (name, (_, domains, _, _)) in enumerate(FUNCTIONS.items())
    )
    return f"""extern "C" __global__ void evaluate(const {real}* in, {real}* out) {{
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        {" ".join(calls)}
    }}"""


def arguments(dtype):
    random = np.random.default_rng(0)
    values = np.zeros((len(FUNCTIONS), 2, COUNT), dtype)
    for row, (_, domains, _, _) in enumerate(FUNCTIONS.values()):
        for at, domain in enumerate(domains):
            unit, scale = random.uniform(-1, 1, COUNT), 2.0 ** random.integers(-60, 60, COUNT)
            choices = {
                UNIT: unit,
                SMALL: 20 * unit,
                WIDE: unit * scale,
                POSITIVE: abs(unit) * scale,
            }
            values[row, at] = choices[domain]
            values[row, at, :5] = np.roll([0.0, 1.0, np.inf, -np.inf, np.nan], at)
    return values


@pytest.mark.parametrize(("real", "dtype"), [("float", "float32"), ("double", "float64")])
def test_functions_are_within_their_error_bounds(dev, real, dtype):
    values, out = arguments(dtype), dev.zeros((len(FUNCTIONS), COUNT), dtype)
    dev.compile(source(real), "evaluate").launch(COUNT // 128, 128, dev.asarray(values), out)

    too_far = {}
    for name, inputs, got in zip(FUNCTIONS, values, out.numpy(), strict=True):
        reference, domains, *bounds = FUNCTIONS[name]
        with np.errstate(all="ignore"):
            expected = reference(*inputs[: len(domains)].astype(np.longdouble)).astype(dtype)
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(got[~finite], expected[~finite], err_msg=name)
        error = (abs(got[finite] - expected[finite]) / np.spacing(abs(expected[finite]))).max()
        if not error <= bounds[real == "double"]:
            too_far[name] = error
    assert not too_far
