"""Small array operations that take more than one call in the standard."""

from __future__ import annotations

import math
from typing import TypeVar

from .._platform.backend import backend_of, cast, namespace
from .._platform.standard import Array
from .._platform.tracing import is_in_graph, stop_gradient

# The error of a float32 sum grows with its length. So sums run over at most this many
# rows, and those partial sums are added in float64. With few columns that addition is
# cheap, and the runs are shorter.
LONG_RUN, SHORT_RUN, RUN_PER_COLUMN = 4096, 512, 48

# Where the library has no syrk, a symmetric product wider than this is split in two.
PANEL = 256


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """Return the quotient, or 0 where the denominator is not positive."""
    xp, positive = namespace(denominator), denominator > 0
    if not is_in_graph(denominator):
        return numerator / xp.where(positive, denominator, math.inf)
    # The derivative squares the denominator, which could overflow, so scale it to 1.
    size = xp.where(positive, stop_gradient(denominator), math.inf)
    return numerator / size / xp.where(positive, denominator / size, 1.0)


def safe_sqrt(x: Array) -> Array:
    """Return the square root. Where x is not positive, it and its gradient are 0."""
    xp = namespace(x)
    if not is_in_graph(x):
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
    return namespace(condition).astype(condition, backend_of(condition).widest_float)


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


def product_over_rows(left: Array, right: Array, longest: int = LONG_RUN) -> Array:
    """Return `left.mT @ right`, summed in short runs of rows to limit rounding.

    If it takes more than one run, the result is in the widest float.
    """
    xp, height = namespace(left), left.shape[-2]
    width = max(left.shape[-1], right.shape[-1])
    longest = min(max(RUN_PER_COLUMN * width, SHORT_RUN), longest)
    if height <= (longest if left.dtype == xp.float32 else LONG_RUN):
        return _product(left, right)
    least = math.ceil(height / longest)
    runs = next((x for x in range(least, 2 * least) if height % x == 0), least)
    whole = height - height % runs

    def split(x: Array) -> Array:
        shape = (*x.shape[:-2], runs, height // runs, x.shape[-1])
        return xp.reshape(x[..., :whole, :], shape)

    # BLAS notices that a product is symmetric only if both sides are one buffer.
    left_runs = split(left)
    right_runs = left_runs if right is left else split(right)
    wide = backend_of(left).widest_float
    total = xp.sum(_product(left_runs, right_runs), axis=-3, dtype=wide)
    if whole < height:
        total += product_over_rows(left[..., whole:, :], right[..., whole:, :], longest)
    return total


def _product(left: Array, right: Array) -> Array:
    """Return `left.mT @ right`, at about half the cost if both are the same array."""
    width = left.shape[-1]
    backend = backend_of(left)
    if right is not left or width <= PANEL or backend.has_syrk or backend.is_gpu:
        return left.mT @ right
    # Multiply the upper block triangle only.
    first, second = left[..., : width // 2], left[..., width // 2 :]
    xp, corner = namespace(left), first.mT @ second
    top = xp.concat([_product(first, first), corner], axis=-1)
    bottom = xp.concat([corner.mT, _product(second, second)], axis=-1)
    return xp.concat([top, bottom], axis=-2)


Number = TypeVar("Number", float, Array)


def minimum(a: Number, b: Number) -> Number:
    return min(a, b) if isinstance(a, float) else namespace(a).minimum(a, b)
