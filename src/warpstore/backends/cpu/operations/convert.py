"""`cvt`, and the modifiers that floating-point instructions apply to operands and results."""

from .bits import Bits, join, outlined
from .exact import ROUNDED, ROUNDINGS, Exact
from .formats import BF16, F16, F32, F64, FORMATS, TF32, Float, Format, Real
from .integer import INTEGER
from .table import Form, instruction, lanewise, width

_ANY_INTEGER = f"u8|s8|{INTEGER}"
_TO_INTEGRAL = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_INTEGRAL = "|".join(_TO_INTEGRAL)
_TF32_PADDING = F32.width - TF32.width


def operands(form: Form, *sources: Bits) -> list[Float]:
    """Return the sources as numbers of the form's last type, flushed if the form has `.ftz`."""
    numbers = [Float(source, FORMATS[form.type]) for source in sources]
    return [number.flushed() for number in numbers] if "ftz" in form else numbers


def flush_result(result: Float, doubled: Float) -> Float:
    """Apply `.ftz` to a result. `doubled` is twice the exact result, rounded.

    The GPU flushes what would be subnormal if rounded to full precision, even where the coarser
    rounding of a subnormal reaches a normal number. Twice the result has that precision.
    """
    tiny = doubled.magnitude < 2 * result.format.smallest_normal
    # The doubling of an operand can overflow, but then a small result is exact.
    return result.flushed().unless(tiny, result.bits & result.format.sign)


def finish(form: Form, result: Float) -> Bits:
    """Apply the modifiers that clamp a rounded result."""
    if "sat" in form:
        result = result.saturated()
    return (result.rectified() if "relu" in form else result).bits


def convert_float(number: Float, target: Format, rounding: str = "rn") -> Float:
    if target is F64 or (target is F32 and (number.format is not F64 or rounding == "rn")):
        result = number.real().to(target).encoded()
        return result.unless(result.is_nan, _convert_nan(number, target))
    if number.format is F32 and rounding == "rn":
        return Float(_narrow_to_nearest(target, number.bits), target)
    return Float(_narrow(number.format, target, rounding, number.bits), target)


@outlined
def _narrow_to_nearest(target: Format, bits: Bits) -> Bits:
    """Narrow an f32 with round-to-nearest: a fast path, used by every sum and product of halves."""
    number = Float(bits, F32)
    dropped = F32.fraction_bits - target.fraction_bits
    rebiased = number.magnitude.signed - (F32.bias - target.bias << F32.fraction_bits)
    below_half = (1 << dropped - 1) - 1
    magnitude = (rebiased + below_half + (rebiased >> dropped & 1)).unsigned >> dropped
    if target.bias < F32.bias:
        # The host rounds a subnormal when it is added to a number with the same last place.
        anchor = number.real().like(2.0 ** (1 - target.bias + dropped))
        subnormal = (abs(number).real() + anchor).encoded().bits - anchor.encoded().bits
        magnitude = (rebiased < F32.smallest_normal).select(subnormal, magnitude)
    result = Float(magnitude.min(target.infinity).to(target.width), target)
    return result.with_sign(number.negative).unless(number.is_nan, target.nan).bits


@outlined
def _narrow(source: Format, target: Format, rounding: str, bits: Bits) -> Bits:
    number = Float(bits, source)
    result = Exact.from_float(number).rounded(target, rounding)
    result = result.unless(~number.is_finite, result.bits & target.sign | target.infinity)
    return result.unless(number.is_nan, _convert_nan(number, target)).bits


def _convert_nan(nan: Float, target: Format) -> Bits | int:
    """Convert a NaN. Only conversions to and from f64 keep the sign and the payload's top bits."""
    if F64 not in (nan.format, target):
        return target.nan
    payload = nan.bits.to(64) << 64 - nan.format.fraction_bits >> 64 - target.fraction_bits
    magnitude = Float(payload.to(target.width) | target.infinity | target.quiet, target)
    return magnitude.with_sign(nan.negative).bits


def _can_overflow(target: str, source: str) -> bool:
    if source[0] == "s" and target[0] == "u":
        return True
    return width(target) - (target[0] == "s") < width(source) - (source[0] == "s")


_SATURATING = [
    f"cvt.sat.{target}.{source}"
    for target in _ANY_INTEGER.split("|")
    for source in _ANY_INTEGER.split("|")
    if _can_overflow(target, source)
]


@instruction("D = T", f"cvt.{_ANY_INTEGER}.{_ANY_INTEGER}", *_SATURATING)
def integer_to_integer(form: Form, a: Bits) -> Bits:
    target = form.types[0]
    if "sat" in form:
        return a.saturate(width(target), signed=target.startswith("s"))
    return a.to(width(target))


@instruction("u32 = s32 s32", "cvt.pack.sat.u16|s16.s32")
@instruction("u32 = s32 s32 b32", "cvt.pack.sat.u2|s2|u4|s4|u8|s8.s32.b32")
def pack_integers(form: Form, high: Bits, low: Bits, *rest: Bits) -> Bits:
    return join([integer_to_integer(form, low), integer_to_integer(form, high), *rest]).to(32)


@instruction(
    "D = T",
    f"cvt.{ROUNDED}.ftz?.sat?.f32.{_ANY_INTEGER}",
    f"cvt.{ROUNDED}.sat?.f16|f64.{_ANY_INTEGER}",
    f"cvt.{ROUNDED}.bf16.{INTEGER}",
)
def integer_to_float(form: Form, a: Bits) -> Bits:
    target, rounding = FORMATS[form.types[0]], form.choice(ROUNDINGS)
    if target in (F32, F64) and (rounding == "rn" or a.width <= target.fraction_bits):
        result = Real.from_integer(a, target).encoded()
    else:
        result = Exact.from_integer(a).rounded(target, rounding)
    return finish(form, result)


@instruction(
    "D = T",
    f"cvt.{_INTEGRAL}.ftz?.sat?.{_ANY_INTEGER}.f32",
    f"cvt.{_INTEGRAL}.sat?.{_ANY_INTEGER}.f16|f64",
    f"cvt.{_INTEGRAL}.{INTEGER}.bf16",
    "cvt.rzi.s8|u8.bf16",
)
def float_to_integer(form: Form, source: Bits) -> Bits:
    (number,) = operands(form, source)
    target, real = form.types[0], number.real()
    if "rzi" not in form:
        real = real.call(_TO_INTEGRAL[form.choice(_TO_INTEGRAL)])
    result = real.to_integer(width(target), signed=target.startswith("s"))
    if 64 in (source.width, result.width):
        return real.is_nan.select(1 << result.width - 1, result)
    return result


@instruction(
    "D = T",
    f"cvt.{_INTEGRAL}?.ftz?.sat?.f32.f32",
    f"cvt.{_INTEGRAL}?.sat?.f16.f16",
    f"cvt.{_INTEGRAL}?.sat?.f64.f64",
    f"cvt.{_INTEGRAL}?.bf16.bf16",
)
def round_to_integral(form: Form, source: Bits) -> Bits:
    (number,) = operands(form, source)
    if rounding := form.choice(_TO_INTEGRAL):
        integral = number.real().call(_TO_INTEGRAL[rounding]).encoded()
        number = convert_float(
            integral.unless(number.is_nan, number.real().encoded()), number.format
        )
    elif "ftz" in form or source.width == 16:
        number = number.canonical()
    return finish(form, number)


@instruction(
    "D = T",
    "cvt.ftz?.sat?.f64.f32",
    "cvt.ftz?.sat?.f32.f16",
    "cvt.sat?.f64.f16",
    f"cvt.{ROUNDED}?.ftz?.f32.bf16",
    f"cvt.{ROUNDED}?.f16|f64.bf16",
    f"cvt.{ROUNDED}?.bf16.f16",
    f"cvt.{ROUNDED}.ftz?.sat?.f32.f64",
    f"cvt.{ROUNDED}.sat?.f16.f64",
    f"cvt.{ROUNDED}.bf16.f64",
    f"cvt.{ROUNDED}.ftz?.sat?.f16.f32",
    f"cvt.{ROUNDED}.ftz?.bf16.f32",
    "cvt.rn|rz.relu.f16|bf16.f32",
    "cvt.rn|rz.relu?.satfinite.f16|bf16.f32",
    "cvt.rn.relu?.satfinite.e4m3x2|e5m2x2.f16x2",
    "cvt.rn.relu?.f16x2.e4m3x2|e5m2x2",
)
@lanewise
def float_to_float(form: Form, source: Bits) -> Bits:
    number, target = Float(source, FORMATS[form.type]), FORMATS[form.types[0].removesuffix("x2")]
    if number.format is BF16 and target is F32:
        widened = number.real().encoded()
        return (widened.flushed().canonical() if "ftz" in form else widened).bits
    # Here `.ftz` acts only on a side that is f32, and the GPU ignores it on the way to f16.
    if "ftz" in form and number.format is F32 and target is not F16:
        number = number.flushed().canonical()
    rounding = form.choice(ROUNDINGS, "rn")
    result = convert_float(number, target, rounding)
    if "ftz" in form and number.format is F64:
        doubled = (number.real() * 2).encoded()
        result = flush_result(result, convert_float(doubled, target, rounding))
    if "satfinite" in form:
        result = result.unless(~result.is_finite & ~number.is_nan, result.bits - 1)
    return finish(form, result)


@instruction(
    "D = T T",
    "cvt.rn|rz.relu?.satfinite?.f16x2|bf16x2.f32",
    "cvt.rn.relu?.satfinite.e4m3x2|e5m2x2.f32",
)
def pack_floats(form: Form, high: Bits, low: Bits) -> Bits:
    return join([float_to_float(form, low), float_to_float(form, high)])


@instruction("D = T", "cvt.rn|rz.relu?.tf32.f32")
def to_tensor_float(form: Form, source: Bits) -> Bits:
    return float_to_float(form, source).to(32) << _TF32_PADDING


@instruction("D = T", "cvt.rna.satfinite?.tf32.f32")
def to_tensor_float_ties_away(form: Form, source: Bits) -> Bits:
    """Round with integer instructions, as the GPU does, which truncates a NaN like any number."""
    last_place = 1 << _TF32_PADDING
    bits = Float(source, F32).is_finite.select(source + last_place // 2, source) & -last_place
    if "satfinite" in form:
        return Float(bits, F32).is_finite.select(bits, bits - last_place)
    return bits
