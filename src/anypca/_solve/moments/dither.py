"""Keeping the rounding errors of float32 products independent of one another.

Independent errors move the variance along v by a multiple of ε Σ vⱼ²σⱼ². But equal
columns round alike, and then the errors add up as (Σ|vⱼ|σⱼ)², which can be d times as
much. So each column is shifted, or each row scaled, by a slightly different amount.
This is a dither, and it is undone in float64. The error bound allows for whatever can
still round alike.
"""

from __future__ import annotations

from typing import NamedTuple

from ..._platform.backend import Backend, backend_of, cast, namespace, widen
from ..._platform.standard import Array
from ..arithmetic import diagonal, indicator, row_sums, safe_divide, safe_sqrt
from ..precision import FLOAT32_EPSILON, REPEATED_ERROR

# The largest offset is this share of a column's spread. It adds 0.4% to the squares.
OFFSET_SHARE = 1 / 16

# Terms round alike if they differ by less than the last digit of their sum. That is
# about this share of a term, in a sum of a few thousand.
ALIKE_WITHIN = 2e-4

# After an outlier, a running sum is so large that the ordinary terms are partly lost,
# all in one direction. BLAS adds up to 512 terms in a row, and the error measured was
# 124 ε. This factor on the usual bound of 54 ε covers that.
OUTLIER_FACTOR = 4.0

# A column has outliers if its mean square is over this many times the square of its
# mean magnitude. That ratio is 1.6 for a Gaussian, and 16 for ones in 1.6% of the rows.
HEAVY_TAILED = 16.0


class ColumnSpread(NamedTuple):
    """The mean of |x| and of x² in each column of a sample of shifted rows."""

    mean_magnitude: Array
    mean_square: Array

    @classmethod
    def of(cls, rows: Array, sqrt_weights: Array) -> ColumnSpread:
        counted = cast(sqrt_weights > 0, rows.dtype).mT
        shares = safe_divide(counted, row_sums(counted))
        magnitudes = namespace(rows).abs(rows)
        return cls(widen(shares @ magnitudes), widen(shares @ (rows * rows)))


def dither_pattern(backend: Backend, count: int) -> Array:
    """Return a fixed column of numbers between -1 and 1, no two of them equal."""
    return backend.xp.sin(backend.index_column(count))


def dither_offsets(spreads: Array) -> Array:
    """Return a different small shift for each column of these spreads, (..., 1, d)."""
    return OFFSET_SHARE * spreads * dither_pattern(backend_of(spreads), spreads.shape[-1]).mT


def rounding_multiplicity(
    products: Array, rows: int, spread: ColumnSpread, dither_range: Array, origin: Array
) -> Array:
    """Bound how many columns' errors can add up coherently with each column's own.

    This is Gershgorin's bound: the sum of a column's correlations, each times the
    chance that the two columns round alike. `products` is the d×d sum over all shifted
    rows.
    """
    xp, squares = namespace(products), diagonal(products) / rows
    sizes = xp.sqrt(squares)
    # A dither has no effect if it is finer than the spacing of floats at the origin.
    finest = ALIKE_WITHIN * sizes + FLOAT32_EPSILON * xp.abs(origin)
    heavy = xp.maximum(squares, spread.mean_square) > HEAVY_TAILED * spread.mean_magnitude**2
    chance = xp.where(heavy, OUTLIER_FACTOR, safe_divide(finest, finest + dither_range))
    weights = safe_divide(safe_sqrt(chance), sizes)
    return xp.clip(1 - chance, min=0.0) + weights * (weights @ xp.abs(products)) / rows


def gram_rounding_sensitivity(squared_lengths: Array, variances: Array) -> Array:
    """Return the Gram matrix's diagonal, raised where its sums can lose whole terms.

    A sum loses the columns that are below the last digit of a large column, and the
    rest of a row that holds an outlier. `variances` are the columns', and the largest
    is 1.
    """
    xp, trace = namespace(variances), row_sums(variances)
    small_total = row_sums(variances * indicator(variances < 4 * FLOAT32_EPSILON))
    lost = xp.minimum(small_total / (REPEATED_ERROR * FLOAT32_EPSILON), OUTLIER_FACTOR * trace)
    is_large = HEAVY_TAILED * squared_lengths > trace
    return xp.where(is_large, OUTLIER_FACTOR * squared_lengths, squared_lengths) + lost
