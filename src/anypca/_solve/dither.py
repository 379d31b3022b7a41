"""Keeping the rounding errors of float32 products independent of one another.

Independent errors move the variance along v by a multiple of epsilon times Σ vⱼ²σⱼ².
But equal columns round alike, and then the errors add up as (Σ|vⱼ|σⱼ)², which can be d
times as much. So each column is shifted, or each row scaled, by a slightly different
amount (a dither), which is undone in float64. What can still round alike is counted.
"""

from __future__ import annotations

from typing import NamedTuple

from .._platform.backend import Backend, backend_of, cast, namespace, widen
from .._platform.standard import Array
from .arithmetic import diagonal, divide, ones_where, root, sum_across
from .precision import FLOAT32_EPSILON, REPEATED_ERROR

# The largest offset, as a share of a column's spread. It adds 0.4% to the squares.
OFFSET_SHARE = 1 / 16

# Terms round alike if they differ by less than the last digit of their sum. That is
# about this share of a term, in a sum of a few thousand.
ALIKE_WITHIN = 2e-4

# After an outlier, a sum is so large that the usual terms are partly lost, all in one
# direction. BLAS adds up to 512 terms in one chain, so this costs up to a quarter of
# that many epsilon (124 was measured), or this many times the usual multiple.
OUTLIER_FACTOR = 4.0

# A column has outliers if its mean square is over this many times the square of its
# mean magnitude. That ratio is 1.6 for a Gaussian, and 16 for ones in 1.6% of the rows.
HEAVY_TAILED = 16.0


class Spread(NamedTuple):
    """Of the columns of a sample of shifted rows, each (..., 1, d)."""

    mean_magnitude: Array
    mean_square: Array

    @classmethod
    def of(cls, rows: Array, sqrt_weights: Array) -> Spread:
        counted = cast(sqrt_weights > 0, rows.dtype).mT
        shares, magnitudes = (
            divide(counted, sum_across(counted)),
            namespace(rows).abs(rows),
        )
        return cls(widen(shares @ magnitudes), widen(shares @ (rows * rows)))


def pattern(backend: Backend, count: int) -> Array:
    """A column of numbers between -1 and 1, no two of them equal."""
    return backend.xp.sin(backend.positions(count))


def offsets(spreads: Array) -> Array:
    """By how much to shift columns of these spreads, (..., 1, d)."""
    return OFFSET_SHARE * spreads * pattern(backend_of(spreads), spreads.shape[-1]).mT


def rounding_multiplicity(
    products: Array, rows: int, spread: Spread, dither_range: Array, origin: Array
) -> Array:
    """For each column, how many columns' worth of error add up along with its own.

    It is Gershgorin's bound: the sum of a column's correlations, each times the chance
    that the two columns round alike. `products` are the sums over all shifted rows.
    """
    xp, squares = namespace(products), diagonal(products) / rows
    sizes = xp.sqrt(squares)
    # A dither finer than the floats at the origin is lost.
    finest = ALIKE_WITHIN * sizes + FLOAT32_EPSILON * xp.abs(origin)
    heavy = (
        xp.maximum(squares, spread.mean_square)
        > HEAVY_TAILED * spread.mean_magnitude**2
    )
    chance = xp.where(heavy, OUTLIER_FACTOR, divide(finest, finest + dither_range))
    weights = divide(root(chance), sizes)
    return xp.clip(1 - chance, min=0.0) + weights * (weights @ xp.abs(products)) / rows


def gram_exposure(squared_lengths: Array, variances: Array) -> Array:
    """The diagonal of a Gram matrix, raised where its sums can lose whole terms.

    They lose the columns that are under the last digit of a loud one, and the rest of a
    row that holds an outlier. `variances` are the columns', and the largest is 1.
    """
    xp, trace = namespace(variances), sum_across(variances)
    quiet = sum_across(variances * ones_where(variances < 4 * FLOAT32_EPSILON))
    lost = xp.minimum(
        quiet / (REPEATED_ERROR * FLOAT32_EPSILON), OUTLIER_FACTOR * trace
    )
    loud = HEAVY_TAILED * squared_lengths > trace
    return xp.where(loud, OUTLIER_FACTOR * squared_lengths, squared_lengths) + lost
