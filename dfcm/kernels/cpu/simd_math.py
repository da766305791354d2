"""Powers and logarithms of SIMD vectors, as polynomials, because libm's do not vectorize."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial

from dfcm.kernels.cpu.compilation import stage
from dfcm.kernels.cpu.simd import Vector, call_llvm, register_elementwise

_EXPONENT_FRACTION = 0.7  # the part of a dtype's exponent range that results may use
_MAX_INTEGER_EXPONENT = 128


def log2(x: Vector) -> Vector:
    """The logarithm of positive numbers; zero gives a finite, very negative result."""


def exp2(x: Vector) -> Vector:
    """2 ** x. Results too small to multiply safely become exactly zero."""


def power(x: Vector, exponent: Vector) -> Vector:
    """x ** exponent for x ≥ 0. Results too small to multiply safely become exactly zero."""


def set_low_bits(x: Vector, mask: Vector, integer: Vector) -> Vector:
    """x with `integer` in the bits `mask` of its mantissa. Both are whole numbers."""


def get_low_bits(x: Vector, mask: Vector) -> Vector:
    """The integer that `set_low_bits` stored."""


@stage
def find_integer_exponent(exponent: float, itemsize: int) -> tuple[int, float]:
    """`exponent` if it is a small integer, else 0; and the base below which `power` is 0."""
    integer = round(min(exponent, _MAX_INTEGER_EXPONENT))
    if integer == 0 or abs(exponent - integer) > 1e-13 * integer:
        return 0, 0.0
    return integer, 2.0 ** (-_EXPONENT_FRACTION * (128 if itemsize == 4 else 1024) / integer)


@stage
def integer_power(x: Vector, exponent: int) -> Vector:
    """x ** exponent by repeated squaring: a few multiplications, against thirty for `power`."""
    while not exponent & 1:
        x, exponent = x * x, exponent >> 1
    result = x
    while exponent > 1:
        x, exponent = x * x, exponent >> 1
        if exponent & 1:
            result *= x
    return result


def _economize_series(
    terms: list[float], interval: tuple[float, float], degree: int
) -> list[float]:
    """The Chebyshev economization of the Taylor series `terms` to `degree` over `interval`."""
    truncated = Polynomial(terms).convert(domain=interval, kind=Chebyshev).cutdeg(degree)
    return [terms[0], *truncated.convert(kind=Polynomial).coef[1:].tolist()]


class _MathEmitter:
    def __init__(self, builder: Any, vector_type: ir.VectorType) -> None:
        self.builder, self.vector_type = builder, vector_type
        self.is_single = isinstance(vector_type.element, ir.FloatType)
        self.format = np.finfo(np.float32 if self.is_single else np.float64)
        self.integer_type = ir.VectorType(ir.IntType(self.format.bits), vector_type.count)

    def splat_float(self, value: float) -> Any:
        return self.vector_type([float(value)] * self.vector_type.count)

    def splat_integer(self, value: int) -> Any:
        return self.integer_type([int(value)] * self.vector_type.count)

    def evaluate_polynomial(self, x: Any, terms: list[float]) -> Any:
        value = self.splat_float(terms[-1])
        for term in reversed(terms[:-1]):
            value = call_llvm(self.builder, "fmuladd", value, x, self.splat_float(term))
        return value

    def log2(self, x: Any) -> Any:
        """With x = 2ⁿ·y, y near 1, and t = (y−1)/(y+1): n + 2·atanh(t)/ln 2."""
        builder, shift = self.builder, self.splat_integer(self.format.nmant)
        root_half = self.format.dtype.type(math.sqrt(0.5)).view(f"i{self.format.bits // 8}")
        bits = builder.bitcast(x, self.integer_type)
        n = builder.ashr(builder.sub(bits, self.splat_integer(int(root_half))), shift)
        y = builder.bitcast(builder.sub(bits, builder.shl(n, shift)), self.vector_type)
        t = builder.fdiv(builder.fsub(y, self.splat_float(1)), builder.fadd(y, self.splat_float(1)))
        terms = [2 / math.log(2) / (2 * i + 1) for i in range(14)]
        series = _economize_series(terms, (0, 0.0295), 3 if self.is_single else 7)
        ratio = self.evaluate_polynomial(builder.fmul(t, t), series)
        return call_llvm(builder, "fmuladd", t, ratio, builder.sitofp(n, self.vector_type))

    def exp2(self, y: Any) -> Any:
        builder = self.builder
        limit = self.format.maxexp * _EXPONENT_FRACTION
        y = builder.select(
            builder.fcmp_ordered("<", y, self.splat_float(limit)), y, self.splat_float(limit)
        )
        # Adding 1.5·2^mantissa rounds y to an integer and leaves that in the low bits.
        rounder = self.splat_float(1.5 * 2.0**self.format.nmant)
        rounded = builder.fadd(y, rounder)
        terms = [math.log(2) ** i / math.factorial(i) for i in range(18)]
        series = _economize_series(terms, (-0.5, 0.5), 5 if self.is_single else 11)
        fraction = self.evaluate_polynomial(builder.fsub(y, builder.fsub(rounded, rounder)), series)
        scale = builder.shl(
            builder.bitcast(rounded, self.integer_type), self.splat_integer(self.format.nmant)
        )
        value = builder.add(builder.bitcast(fraction, self.integer_type), scale)
        is_normal = builder.fcmp_ordered(">", y, self.splat_float(-limit))
        return builder.select(
            is_normal, builder.bitcast(value, self.vector_type), self.splat_float(0)
        )

    def power(self, x: Any, exponent: Any) -> Any:
        builder, zero = self.builder, self.splat_float(0)
        value = self.exp2(builder.fmul(self.log2(x), exponent))
        return builder.select(builder.fcmp_ordered(">", x, zero), value, zero)

    def set_low_bits(self, x: Any, mask: Any, integer: Any) -> Any:
        builder = self.builder
        mask, integer = (builder.fptosi(value, self.integer_type) for value in (mask, integer))
        high_bits = builder.and_(builder.bitcast(x, self.integer_type), builder.not_(mask))
        return builder.bitcast(builder.or_(high_bits, integer), self.vector_type)

    def get_low_bits(self, x: Any, mask: Any) -> Any:
        builder, integer_type = self.builder, self.integer_type
        bits = builder.and_(builder.bitcast(x, integer_type), builder.fptosi(mask, integer_type))
        return builder.sitofp(bits, self.vector_type)


def _bind_emitter(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda builder, *vectors: method(_MathEmitter(builder, vectors[0].type), *vectors)


register_elementwise(log2, 1, _bind_emitter(_MathEmitter.log2))
register_elementwise(power, 2, _bind_emitter(_MathEmitter.power))
register_elementwise(set_low_bits, 3, _bind_emitter(_MathEmitter.set_low_bits))
register_elementwise(get_low_bits, 2, _bind_emitter(_MathEmitter.get_low_bits))
register_elementwise(exp2, 1, _bind_emitter(_MathEmitter.exp2))
