"""The elementary functions as formulas over the primitives, so that they vectorise.

Each reduces its argument to a short range and evaluates a polynomial there. Coefficients are listed
from the constant term up. They minimise the largest relative error of the result: Lawson's
reweighted least squares on 300 Chebyshev nodes, against 60-digit values, rounding one coefficient
at a time and refitting the rest. The comment on each gives the function, the range and that error.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnxfuse.custom_ops.body import CPU, CUDA
from onnxfuse.custom_ops.dtypes import DType
from onnxfuse.custom_ops.expr import (
    Expr,
    bitcast,
    cast,
    equal,
    floor,
    fma,
    function,
    maximum,
    minimum,
    rewrite,
    sqrt,
    where,
)

LN2 = math.log(2)


@dataclass(frozen=True)
class _Format:
    """What the formulas that serve both float32 and float64 need to know of each."""

    integer: DType
    fraction_bits: int
    bias: int
    ln2: tuple[float, float]
    """A head so short that its product with any exponent is exact, and the rest."""
    exp: tuple[float, ...]
    """(e^r - 1 - r) / r^2, for |r| <= ln(2) / 2."""
    coth: tuple[float, ...]
    """(h coth(h) - 1) / h^2 in h^2, for |h| <= ln(2) / 4."""
    log: tuple[float, ...]
    """(2 atanh(s) / s - 2) / s^2 in s^2, for |s| <= 3 - 2 sqrt(2)."""

    @property
    def rounder(self) -> float:
        """Adding this rounds to a whole number, and leaves that number in the low bits."""
        return 1.5 * 2.0**self.fraction_bits


# fmt: off
_FORMATS = {
    DType.float32: _Format(
        DType.int32, 23, 127, (0.693359375, -0.00021219444005469057),
        exp=(0.49999994, 0.16666521, 0.041668262, 0.008368673, 0.0013820995),  # 3e-9
        coth=(0.3333325, -0.022133732),  # 2e-9
        log=(0.66666776, 0.39977583, 0.29870808),  # 8e-10
    ),
    DType.float64: _Format(
        DType.int64, 52, 1023, (0.6931471803691238, 1.9082149292705877e-10),
        exp=(0.5000000000000011, 0.1666666666666646, 0.04166666666652852, 0.008333333333472782,
             0.001388888894381258, 0.00019841269542059751, 2.4801493029898593e-05,
             2.7557561313443042e-06, 2.763025150012218e-07, 2.500654693282818e-08),  # 4e-18
        coth=(0.33333333333333204, -0.022222222221610924, 0.002116402022701258,
              -0.0002116339414617692, 2.118715934567479e-05),  # 9e-19
        log=(0.6666666666666734, 0.3999999999941655, 0.28571428742062244, 0.22222198600378454,
             0.18183563146540938, 0.15314076108448338, 0.14795731394127323),  # 1e-18
    ),
}

# (log(1 + e) - e) / e^2 on [0, 1]: 3e-8.
_LOG1P = (-0.49999648, 0.3332133, -0.24857217, 0.19153848, -0.13754188, 0.07920883, -0.0300683,
          0.0053654225)
# log2(erfc(x)) / x on [0, 4]: 8e-9 of erf(x), weighted by max(1.2, x) for Gelu's sake.
_ERFC = (-1.627907, -0.9184474, -0.14828049, 0.027648399, 0.00019522726, -0.0023637526,
         0.00088805635, -0.00016217871, 1.2459657e-05)
# (2^r - 1) / r for |r| <= 1/2: 1e-8.
_EXP2 = (0.6931472, 0.24022649, 0.055503674, 0.009618309, 0.0013387388, 0.0001538284)
# (f(x) - x) / x^3 in x^2.
_SIN = (-0.16666655, 0.008332954, -0.00019801334, 2.5876568e-06)  # |x| <= 1.66: 2e-8
_TAN = (0.33332944, 0.13344114, 0.05298796, 0.02588258, 0.0008809445, 0.01065883)  # 0.83: 4e-8
_ASIN = (0.16666752, 0.074953094, 0.04546915, 0.024184778, 0.042158306)  # 0.5: 5e-9
_ATAN = (-0.33333153, 0.19993769, -0.14211024, 0.10665893, -0.075519934, 0.043209426, -0.01636652,
         0.0029203598)  # 1: 2e-8
_SINH = (0.16666716, 0.008330273, 0.00020372945)  # 1: 2e-8
# Parts whose sum is pi. The first two are short, so that even a processor without fused
# multiply-add subtracts up to 4096 half turns exactly.
_PI = (3.1416015625, -8.821487426757812e-06, -8.742277657347586e-08, -3.4302490200117637e-15)
# fmt: on

_LARGEST_ANGLE = 2.0**20
"""Beyond this, float32 cannot tell which multiple of pi is near, and the C library takes over."""


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def _times_polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """x times a polynomial, as two chains side by side, which takes 30% off Gelu on AVX2."""
    even, odd = (_polynomial(x * x, coefficients[start::2]) for start in (0, 1))
    return fma(x, even, x * x * odd)


def _odd_series(x: Expr, coefficients: Sequence[float]) -> Expr:
    square = x * x
    return fma(x * square, _polynomial(square, coefficients), x)


def _bits(x: Expr) -> Expr:
    return bitcast(x, _FORMATS[x.dtype].integer)


def _with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    return bitcast(_bits(magnitude) | (_bits(x) ^ _bits(abs(x))), x.dtype)


def _from_exponent(field: Expr, dtype: DType) -> Expr:
    """The power of two whose exponent field is the low bits of `field`."""
    return bitcast(field << _FORMATS[dtype].fraction_bits, dtype)


def _split_exponent(
    x: Expr, offset: int, rate: float = 1, *, is_damped: bool = False
) -> tuple[Expr, Expr]:
    """`n + offset` in an integer's low bits, and a small `r`: e^(rate x) = 2^n e^(rate r).

    One step is enough for `r` if the caller damps its error, which grows with `n`.
    """
    form = _FORMATS[x.dtype]
    rounded = fma(x, rate / LN2, form.rounder + offset)
    n = rounded - (form.rounder + offset)
    if is_damped:
        return _bits(rounded), fma(n, -LN2 / rate, x)
    head, rest = form.ln2
    return _bits(rounded), fma(n, -rest / rate, fma(n, -head / rate, x))


def _exp_factors(x: Expr, doublings: int = 0) -> tuple[Expr, Expr, Expr]:
    """`r` and two powers of two, whose product with e^r is e^x 2^doublings.

    With two factors the product can overflow, and underflow gradually. Far down both are zero, so
    a mask's -inf does not take the processor's slow path for denormals.
    """
    offset = 2 * _FORMATS[x.dtype].bias + doublings
    field, r = _split_exponent(minimum(maximum(x, -offset * LN2), (offset - 2) * LN2), offset)
    half = field >> 1
    return r, _from_exponent(half, x.dtype), _from_exponent(field - half, x.dtype)


def _exp(x: Expr, doublings: int = 0) -> Expr:
    r, first, second = _exp_factors(x, doublings)
    return _polynomial(r, (1, 1, *_FORMATS[x.dtype].exp)) * first * second


def _falling_exp(x: Expr) -> Expr:
    """e^x for x <= 0, as softmax needs it. Results in the denormal range become 0."""
    form = _FORMATS[x.dtype]
    field, r = _split_exponent(maximum(x, -form.bias * LN2), form.bias, is_damped=True)
    return _polynomial(r, (1, 1, *form.exp)) * _from_exponent(field, x.dtype)


def _expm1(x: Expr) -> Expr:
    form = _FORMATS[x.dtype]
    r, first, second = _exp_factors(maximum(x, -(form.fraction_bits + 3) * LN2))
    small, scale = fma(r * r, _polynomial(r, form.exp), r), first * second
    return where(scale < math.inf, fma(small, scale, scale - 1), fma(small, first, first) * second)


def _exp_as_ratio(
    x: Expr, rate: float, doublings: int = 0, *, is_damped: bool = False
) -> tuple[Expr, Expr, Expr]:
    """`scale`, `q` and `r` with e^(rate x) 2^doublings = scale (q + r) / (q - r).

    It needs a far shorter polynomial than e^r, and tanh and sigmoid divide anyway.
    """
    form = _FORMATS[x.dtype]
    field, r = _split_exponent(x, form.bias + doublings, rate, is_damped=is_damped)
    series = [c * (rate / 2) ** (2 * k - 1) for k, c in enumerate((1, *form.coth))]
    return _from_exponent(field, x.dtype), _polynomial(r * r, series), r


def _sigmoid(x: Expr) -> Expr:
    # At the two limits the scale is exactly inf and 0. Results in the denormal range become 0.
    bias = _FORMATS[x.dtype].bias
    scale, q, r = _exp_as_ratio(minimum(maximum(x, -(bias + 1) * LN2), bias * LN2), -1)
    return (q - r) / fma(scale, q + r, q - r)


def _tanh(x: Expr) -> Expr:
    # (e^2x - 1) / (e^2x + 1), arranged so that it is r / q near 0, where nothing cancels.
    half_scale, q, r = _exp_as_ratio(minimum(abs(x), 20), 2, doublings=-1, is_damped=True)
    excess = half_scale - 0.5
    return _with_sign_of(x, fma(excess, q + r, r) / fma(excess, q + r, q))


def _exp2_parts(x: Expr) -> tuple[Expr, Expr]:
    """`scale` and `rest` with 2^x = scale (1 + rest), as long as that is a normal float32."""
    form = _FORMATS[x.dtype]
    rounded = x + (form.rounder + form.bias)
    r = x - (rounded - (form.rounder + form.bias))
    return _from_exponent(_bits(rounded), x.dtype), _times_polynomial(r, _EXP2)


def _normal_exp2(x: Expr) -> Expr:
    scale, rest = _exp2_parts(x)
    return fma(scale, rest, scale)


def _log2_erfc(x: Expr) -> tuple[Expr, Expr]:
    """Whether erfc(|x|) is too small to matter beside 1, and if not, its logarithm."""
    return abs(x) > 4.2, _times_polynomial(abs(x), _ERFC)


def _erf(x: Expr) -> Expr:
    vanishes, logarithm = _log2_erfc(x)
    scale, rest = _exp2_parts(logarithm)
    return _with_sign_of(x, where(vanishes, 1, fma(-scale, rest, 1 - scale)))


def _one_plus_erf(x: Expr) -> Expr:
    """Gelu's gate, without the cancellation for negative x."""
    vanishes, logarithm = _log2_erfc(x)
    erfc = where(vanishes, 0, function("normal_exp2", logarithm))
    return where(x < 0, erfc, 2 - erfc)


def _sinh(x: Expr) -> Expr:
    half = _exp(abs(x), doublings=-1)
    return where(abs(x) < 1, _odd_series(x, _SINH), _with_sign_of(x, half - 0.25 / half))


def _cosh(x: Expr) -> Expr:
    half = _exp(abs(x), doublings=-1)
    return half + 0.25 / half


def _log1p_near_zero(f: Expr) -> Expr:
    # 2 atanh(s), with its leading 2s written as f - s f so that the largest term is exact.
    s = f / (2 + f)
    return fma(s, fma(s * s, _polynomial(s * s, _FORMATS[f.dtype].log), -f), f)


def _log(x: Expr) -> Expr:
    form = _FORMATS[x.dtype]
    denormal = x < 2.0 ** (1 - form.bias)
    bits = _bits(where(denormal, x * 2.0**form.fraction_bits, x))
    # x = 2^n m, with m between sqrt(1/2) and sqrt(2).
    root_half = int((form.bias - 2 + math.sqrt(2)) * 2**form.fraction_bits)
    exponent = (bits - root_half) >> form.fraction_bits
    m = bitcast(bits - (exponent << form.fraction_bits), x.dtype)
    n = cast(cast(exponent, DType.int32), x.dtype)
    n = where(denormal, n - form.fraction_bits, n)
    result = fma(n, form.ln2[0], fma(n, form.ln2[1], _log1p_near_zero(m - 1)))
    # 0, inf, negative numbers and NaN.
    special = where(x < 0, math.nan, where(equal(x, 0), -math.inf, x))
    return where((x > 0) & (x < math.inf), result, special)


def _log1p(x: Expr) -> Expr:
    total = 1 + x
    lost = x - (total - 1)
    return _log(total) + where(abs(lost) > 0, lost / total, 0)


def _softplus(x: Expr) -> Expr:
    e = function("exp", -abs(x))
    if x.dtype is DType.float32:
        return maximum(x, 0) + fma(e * e, _polynomial(e, _LOG1P), e)
    return maximum(x, 0) + function("log1p", e)


def _asinh(x: Expr) -> Expr:
    a = abs(x)
    return _with_sign_of(x, _log1p_or_log_twice(a + a * a / (1 + sqrt(fma(a, a, 1))), a))


def _acosh(x: Expr) -> Expr:
    t = x - 1
    return where(x < 1, math.nan, _log1p_or_log_twice(t + sqrt(fma(t, t, t + t)), x))


def _log1p_or_log_twice(argument: Expr, x: Expr) -> Expr:
    """log1p(argument), or log(2x) where x is so large that the argument may have overflowed."""
    huge = x > 2.0**60
    result = _log1p(where(huge, x, argument))
    return where(huge, result + LN2, result)


def _atanh(x: Expr) -> Expr:
    a = abs(x)
    return where(a > 1, math.nan, _with_sign_of(x, 0.5 * _log1p((a + a) / (1 - a))))


def _pow(x: Expr, y: Expr) -> Expr:
    # The logarithm's error is multiplied by up to 100, so it is taken in float64.
    wide = _exp(cast(y, DType.float64) * _log(cast(abs(x), DType.float64)))
    size = where(equal(y, 0) | equal(abs(x), 1) & equal(abs(y), math.inf), 1, cast(wide, x.dtype))
    whole = equal(floor(y), y)
    signed = where(whole & (floor(0.5 * y) * 2 < y), _with_sign_of(x, size), size)
    return where(equal(x, 1), 1, where((x < 0) & (x > -math.inf) & ~whole, math.nan, signed))


def _reduce_angle(x: Expr, period: float, phase: float = 0) -> tuple[Expr, Expr]:
    """`n` in an integer's low bits, and a small `r`: x = (n - phase) period pi + r."""
    rounder, rate = _FORMATS[x.dtype].rounder, 1 / (period * math.pi)
    rounded = fma(x, rate, phase) + rounder if phase else fma(x, rate, rounder)
    turns = rounded - rounder - phase if phase else rounded - rounder
    for part in _PI:
        x = fma(turns, -period * part, x)
    return _bits(rounded), x


def _unless_huge(name: str, x: Expr, result: Expr) -> Expr:
    huge = abs(x) > _LARGEST_ANGLE
    return where(huge, function(name, x, only_if=huge), result)


def _wave(name: str, x: Expr, phase: float) -> Expr:
    n, r = _reduce_angle(x, 1, phase)
    sine = _odd_series(bitcast(_bits(r) ^ (n << 31), x.dtype), _SIN)
    # The last coefficient is nudged up so that cos(0) is 1, and next to that it can overshoot.
    return _unless_huge(name, x, minimum(maximum(sine, -1), 1))


def _tan(x: Expr) -> Expr:
    n, r = _reduce_angle(x, 0.5)
    tangent = _odd_series(r, _TAN)
    return _unless_huge("tan", x, where(equal(n & 1, 0), tangent, -1 / tangent))


def _folded_asin(x: Expr) -> tuple[Expr, Expr]:
    """Whether |x| > 1/2, and then acos(|x|) / 2, or else asin(|x|)."""
    outer = abs(x) > 0.5
    return outer, _odd_series(where(outer, sqrt(fma(abs(x), -0.5, 0.5)), abs(x)), _ASIN)


def _asin(x: Expr) -> Expr:
    outer, angle = _folded_asin(x)
    return _with_sign_of(x, where(outer, fma(angle, -2, math.pi / 2), angle))


def _acos(x: Expr) -> Expr:
    outer, angle = _folded_asin(x)
    outside = where(x < 0, fma(angle, -2, math.pi), angle + angle)
    return where(outer, outside, math.pi / 2 - _with_sign_of(x, angle))


def _atan(x: Expr) -> Expr:
    outer = abs(x) > 1
    angle = _odd_series(where(outer, 1 / abs(x), abs(x)), _ATAN)
    return _with_sign_of(x, where(outer, math.pi / 2 - angle, angle))


def _quotient(a: Expr | float, b: Expr) -> Expr:
    """`a / b`, perhaps 2 ulp off, and perhaps 0 once `b` passes 2^126."""
    return function("fast_divide", a, b)


type _Formulas = Mapping[str, Callable[..., Expr]]

_EVERYWHERE: _Formulas = {
    "softplus": _softplus,
    "sigmoid": lambda x: _quotient(1, 1 + function("exp", -x)),
}
_EXACT_DIVISION: _Formulas = {"fast_divide": lambda a, b: a / b}
_CPU: _Formulas = {
    **_EVERYWHERE,
    **_EXACT_DIVISION,
    "exp": _exp,
    "falling_exp": _falling_exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
}
_CPU_FLOAT32: _Formulas = {
    "normal_exp2": _normal_exp2,
    "erf": _erf,
    "sinh": _sinh,
    "pow": _pow,
    "sin": lambda x: _wave("sin", x, 0),
    "cos": lambda x: _wave("cos", x, 0.5),
    "tan": _tan,
    "asin": _asin,
    "acos": _acos,
    "atan": _atan,
}
_FORMULAS: Mapping[tuple[str, DType], _Formulas] = {
    (CPU, DType.float64): _CPU,
    (CPU, DType.float32): {**_CPU, **_CPU_FLOAT32},
    # CUDA's library is inlined, and has the hardware's exponential and reciprocal to draw on.
    (CUDA, DType.float64): {
        **_EVERYWHERE,
        **_EXACT_DIVISION,
        "falling_exp": lambda x: function("exp", x),
    },
    (CUDA, DType.float32): {
        **_EVERYWHERE,
        "falling_exp": lambda x: function("normal_exp2", x * (1 / LN2)),
    },
}


def _argument_of(name: str, expr: Expr) -> Expr | None:
    return expr.operands[0] if expr.primitive == "function" and expr.detail == name else None


def _combine(expr: Expr) -> Expr:
    """Replaces a pair of operations by a form that is cheaper and at least as accurate."""
    inner = _argument_of("tanh", expr)
    if inner is not None and (x := _argument_of("softplus", inner)) is not None:
        # Mish's gate needs one exponential. Far out it must be exactly 1, which a GPU's quick
        # quotient of two equal numbers need not be.
        e = function("exp", x)
        n = fma(e, e, e + e)
        return where(x > 21, 1, _quotient(n, n + 2))
    if expr.primitive == "add" and expr.dtype is DType.float32:
        for one, other in (expr.operands, expr.operands[::-1]):
            if one.value == 1 and (x := _argument_of("erf", other)) is not None:
                divisor = x.operands[1].value if x.primitive == "div" else None
                is_gelus = divisor is not None and 1 < divisor < 2
                return _one_plus_erf(x.operands[0] * (1 / divisor) if divisor and is_gelus else x)
            if one.value == 1 and (x := _argument_of("tanh", other)) is not None:
                return 2 * function("sigmoid", x + x)
    return expr


def expand(roots: Sequence[Expr], provider: str) -> list[Expr]:
    """`roots` with no functions left but those to call in the provider's C math library.

    For CUDA, float32 `fast_divide` and `normal_exp2` may also remain: the GPU has both.
    """

    def substitute(expr: Expr) -> Expr:
        if expr.primitive != "function":
            return expr
        formula = _FORMULAS[provider, expr.dtype].get(str(expr.detail))
        return expr if formula is None else formula(*expr.operands)

    expanded, previous = rewrite(roots, _combine), None
    while expanded != previous:  # a formula may use other functions, two levels deep at most
        expanded, previous = rewrite(expanded, substitute), expanded
    return expanded
