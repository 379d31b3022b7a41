"""Choosing, from a sample of rows, how precisely to multiply all of them.

The choice affects only the time. `check_accuracy` bounds the rounding error from the
whole pass, and asks for more precision if the sample misled.
"""

from __future__ import annotations

import math
from enum import Enum
from typing import NamedTuple

from ..._platform.backend import namespace, widen
from ..._platform.host import read_scalars
from ..._platform.jit import jittable
from ..._platform.linalg import linalg
from ..._platform.standard import Array
from ..arithmetic import column_sums, indicator, row_sums, safe_divide
from ..precision import FLOAT32_EPSILON, REPEATED_ERROR, SCATTERED_ERROR, allowed_error
from ..settings import Rule

MAX_ROWS = 320
# So many strong directions can be split off. With a column of ones and the dither, these make
# products of a fast width. Many more would round the remainder by enough to hide a null.
STRONG_COUNTS = (6, 14, 30, 62)
STRONG = STRONG_COUNTS[0]
# With fewer columns, float64 products cost no more than a low-rank split.
MIN_SPLIT_COLUMNS = 128
# With variances this far below the largest, most need a pass in float64 to refine them anyway.
FAINTEST = 1e-10
# Err on the safe side: a needless split costs a quarter of a pass, and a failed check
# two passes.
MARGIN = 1.5


class ProductMethod(Enum):
    FLOAT32 = "plain float32 products"
    LOW_RANK_SPLIT = "float32 products of what the strongest directions leave"
    FLOAT64 = "float64 products, or exact slices where those are cheaper"


class RowSample(NamedTuple):
    """A sample whose columns are scaled to one size, and its strongest directions."""

    rows: Array  # (m, d)
    lengths: Array  # The columns were divided by these, (1, d).
    axes: Array  # (d, r)


@jittable
def summarise_sample(shifted: Array, count: int = STRONG) -> tuple[RowSample, Array]:
    """Find the strongest directions roughly, by one power step from a few rows.

    Also returns the sums of squares along each of them, and last in all, (1, r + 1).
    """
    step = math.ceil(shifted.shape[-2] / MAX_ROWS)
    xp, rows = namespace(shifted), widen(shifted[::step, :])
    lengths = xp.sqrt(column_sums(rows * rows))
    rows = safe_divide(rows, lengths)
    start = rows[: min(count, rows.shape[-1] // 2, max(rows.shape[-2] // 4, STRONG)), :]
    axes, _ = linalg.qr(rows.mT @ (rows @ start.mT))
    live = row_sums(indicator(lengths > 0))
    strengths = xp.concat([column_sums((rows @ axes) ** 2), live], axis=-1)
    return RowSample(rows, lengths, axes), strengths


def choose_method(
    squares: Array, n: int, d: int, k: int | float | Rule | None, is_steep: bool
) -> ProductMethod:
    """Pick the cheapest products that should resolve the smallest reported variance.

    `is_steep` says that the plan has already found plain float32 too rough.
    """
    found = read_scalars(squares)
    # The sample is traced, constant or out of range, and so says nothing.
    if not (found and 0 < sum(found) < math.inf):
        return ProductMethod.FLOAT32
    strengths, live = sorted(found[:-1]), round(found[-1])
    rest = max(live - sum(strengths), 0.0)
    weakest = _weakest_reported(strengths[0], rest, len(strengths), live, k)
    weakest *= 1 if isinstance(k, int | float) else (1 - math.sqrt(min(d / n, 0.8))) ** 2
    allowed = allowed_error(weakest, strengths[-1]) / FLOAT32_EPSILON
    if not is_steep and allowed >= MARGIN * (SCATTERED_ERROR + REPEATED_ERROR):
        return ProductMethod.FLOAT32
    splittable = d >= MIN_SPLIT_COLUMNS and SCATTERED_ERROR * rest / live < allowed
    splittable = splittable and weakest > FAINTEST * strengths[-1]
    return ProductMethod.LOW_RANK_SPLIT if splittable else ProductMethod.FLOAT64


def _weakest_reported(
    last: float, rest: float, r: int, d: int, k: int | float | Rule | None
) -> float:
    """Extrapolate the smallest reported variance, along a power law.

    The law is λᵢ = last (r / i)^p for i > r. Bisection finds the p at which those
    variances sum to `rest`.
    """
    if d <= r or rest <= 0:
        return last if d <= r else 0.0

    def beyond(count: int, power: float) -> float:
        low, high = ((x + 0.5) / r for x in (count, d))
        return float(last * r * (low ** (1 - power) - high ** (1 - power)) / (power - 1))

    # No midpoint of this interval is 1, where the integral would divide by 0.
    low, high = 0.0, 30.0
    for _ in range(12):
        power = (low + high) / 2
        low, high = (power, high) if beyond(r, power) > rest else (low, power)
    # Discarded variances are reported only through their mean.
    if isinstance(k, int) and k < d:
        return (beyond(max(k, r), power) + max(r - k, 0) * last) / (d - k)
    least = float(last * (r / d) ** power)
    return max(least, 1 - k) if isinstance(k, float) else least
