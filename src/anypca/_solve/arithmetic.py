"""Small array operations that take more than one call in the standard."""

from __future__ import annotations

import math
from typing import TypeVar

from .._platform.backend import HOST, backend_of, cast, namespace
from .._platform.standard import Array
from .._platform.tracing import is_in_graph, stop_gradient


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """Return the quotient, or 0 where the denominator is not positive."""
    xp, positive = namespace(denominator), denominator > 0
    if xp is HOST.xp or not is_in_graph(denominator):
        return numerator / xp.where(positive, denominator, math.inf)
    # The derivative squares the denominator, which could overflow, so scale it to 1.
    size = xp.where(positive, stop_gradient(denominator), math.inf)
    return numerator / size / xp.where(positive, denominator / size, 1.0)


def safe_sqrt(x: Array) -> Array:
    """Return the square root. Where x is not positive, it and its gradient are 0."""
    xp = namespace(x)
    if xp is HOST.xp or not is_in_graph(x):
        return xp.sqrt(xp.clip(x, min=0.0))
    vanishes = x <= 0
    return xp.where(vanishes, 0.0, xp.sqrt(xp.where(vanishes, 1.0, x)))


def column_sums(x: Array) -> Array:
    return namespace(x).sum(x, axis=-2, keepdims=True)


def row_sums(x: Array) -> Array:
    return namespace(x).sum(x, axis=-1, keepdims=True)


def column_maxima(x: Array) -> Array:
    return namespace(x).max(x, axis=-2, keepdims=True)


def row_maxima(x: Array) -> Array:
    return namespace(x).max(x, axis=-1, keepdims=True)


def indicator(condition: Array) -> Array:
    """Return 1 where the condition holds and 0 elsewhere, in the widest float."""
    backend = backend_of(condition)
    return backend.xp.astype(condition, backend.widest_float)


def diagonal(matrix: Array) -> Array:
    """Return the diagonal as a row, (..., 1, d)."""
    *stack, order, _ = matrix.shape
    flat = namespace(matrix).reshape(matrix, (*stack, 1, order * order))
    return flat[..., :: order + 1]


def power_of_two(size: Array) -> Array:
    """Round each size down to a power of two, by which division is exact. 0 gives 1."""
    xp = namespace(size)
    # Within these exponents, the reciprocal is a normal number too.
    limit = 124 if size.dtype == xp.float32 else 1020
    exponent = xp.floor(xp.log2(xp.where(size > 0, size, 1.0)))
    # A GPU's `pow` may be off by a digit, so the powers come from a table.
    powers = [2.0**each for each in range(-limit, limit + 1)]
    table = xp.asarray(powers, dtype=size.dtype, device=backend_of(size).device)
    places = cast(xp.clip(exponent, min=-limit, max=limit) + limit, xp.int32)
    return xp.reshape(xp.take(table, xp.reshape(places, (-1,)), axis=0), size.shape)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Return a + b and its exact rounding error (Knuth's TwoSum)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


Number = TypeVar("Number", float, Array)


def minimum(a: Number, b: Number) -> Number:
    return min(a, b) if isinstance(a, float) else namespace(a).minimum(a, b)


def maximum(a: Number, b: Number) -> Number:
    return max(a, b) if isinstance(a, float) else namespace(a).maximum(a, b)
