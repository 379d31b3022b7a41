"""Small operations that the standard does not spell in one call."""

from __future__ import annotations

import math
from typing import TypeVar

from .._platform.backend import backend_of, cast, namespace
from .._platform.standard import Array
from .._platform.tracing import is_recorded, stop_gradient

# Sums in float32 drift with their length, so they run over at most this many rows
# before they are widened. Narrow results are cheap enough to widen more often.
LONG_RUN, SHORT_RUN, RUN_PER_COLUMN = 4096, 512, 48

# Without `syrk`, a symmetric product wider than this is worth splitting.
PANEL = 256


def divide(numerator: Array, denominator: Array) -> Array:
    """The quotient, or 0 where the denominator is not positive."""
    xp, positive = namespace(denominator), denominator > 0
    if not is_recorded(denominator):
        return numerator / xp.where(positive, denominator, math.inf)
    # A derivative may square the denominator, so that is brought to 1 first.
    size = xp.where(positive, stop_gradient(denominator), math.inf)
    return numerator / size / xp.where(positive, denominator / size, 1.0)


def root(x: Array) -> Array:
    """The square root, with value and gradient 0 where x is not positive."""
    xp = namespace(x)
    if not is_recorded(x):
        return xp.sqrt(xp.clip(x, min=0.0))
    vanishes = x <= 0
    return xp.where(vanishes, 0.0, xp.sqrt(xp.where(vanishes, 1.0, x)))


def sum_down(x: Array) -> Array:
    return namespace(x).sum(x, axis=-2, keepdims=True)


def sum_across(x: Array) -> Array:
    return namespace(x).sum(x, axis=-1, keepdims=True)


def max_down(x: Array) -> Array:
    return namespace(x).max(x, axis=-2, keepdims=True)


def max_across(x: Array) -> Array:
    return namespace(x).max(x, axis=-1, keepdims=True)


def ones_where(condition: Array) -> Array:
    """1 where it holds and 0 elsewhere, in the widest float."""
    return namespace(condition).astype(condition, backend_of(condition).wide)


def diagonal(matrix: Array) -> Array:
    """The diagonal as a row, (..., 1, d)."""
    *stack, order, _ = matrix.shape
    flat = namespace(matrix).reshape(matrix, (*stack, 1, order * order))
    return flat[..., :: order + 1]


def power_of_two(size: Array) -> Array:
    """A power of two near each size: dividing by it is exact. 1 for a size of 0."""
    xp = namespace(size)
    limit = 124 if size.dtype == xp.float32 else 1020  # the reciprocal is normal too
    exponent = xp.floor(xp.log2(xp.where(size > 0, size, 1.0)))
    # A GPU's `pow` may be off by a digit, so the powers come from a table.
    powers = [2.0**each for each in range(-limit, limit + 1)]
    table = xp.asarray(powers, dtype=size.dtype, device=backend_of(size).device)
    places = cast(xp.clip(exponent, min=-limit, max=limit) + limit, xp.int32)
    return xp.reshape(xp.take(table, xp.reshape(places, (-1,)), axis=0), size.shape)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """a + b as its rounded value and the rounding error (Knuth)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def product_over_rows(left: Array, right: Array, longest: int = LONG_RUN) -> Array:
    """`left.mT @ right` from sums that stay short: widened, if it takes several."""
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

    # BLAS sees that a product is symmetric only from one buffer on both sides.
    left_runs = split(left)
    right_runs = left_runs if right is left else split(right)
    wide = backend_of(left).wide
    total = xp.sum(_product(left_runs, right_runs), axis=-3, dtype=wide)
    if whole < height:
        total += product_over_rows(left[..., whole:, :], right[..., whole:, :], longest)
    return total


def _product(left: Array, right: Array) -> Array:
    width = left.shape[-1]
    backend = backend_of(left)
    if right is not left or width <= PANEL or backend.syrk or backend.accelerated:
        return left.mT @ right
    # Multiply the upper block triangle only.
    first, second = left[..., : width // 2], left[..., width // 2 :]
    xp, corner = namespace(left), first.mT @ second
    top = xp.concat([_product(first, first), corner], axis=-1)
    bottom = xp.concat([corner.mT, _product(second, second)], axis=-1)
    return xp.concat([top, bottom], axis=-2)


Number = TypeVar("Number", float, Array)


def smaller(a: Number, b: Number) -> Number:
    return min(a, b) if isinstance(a, float) else namespace(a).minimum(a, b)
