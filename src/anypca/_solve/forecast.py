"""What a sample of rows says of the arithmetic that their scatter will need.

It only guides. Whatever it chooses, the result is right but for rounding, and the judge
reads from the whole pass how much of that there is.
"""

from __future__ import annotations

import math
from enum import Enum
from typing import NamedTuple

from .._platform.backend import namespace, widen
from .._platform.host import linalg, values
from .._platform.stages import stage
from .._platform.standard import Array
from .arithmetic import divide, ones_where, sum_across, sum_down
from .precision import FLOAT32_EPSILON, REPEATED_ERROR, SCATTERED_ERROR, allowed_error
from .settings import Rule

MOST_ROWS = 320
STRONG = 6  # directions; with the ones and the dither, a product 8 wide
LEAST_DEFLATED = 128  # columns, below which float64 products cost no more
MARGIN = 1.5  # a needless deflation costs a quarter of a pass, and a failure two


class Need(Enum):
    FLOAT32 = "plain float32 products"
    DEFLATED = "float32 products, with the strongest directions taken out"
    FLOAT64 = "float64 products"


class Sampled(NamedTuple):
    """The sample with columns of length 1, and its strongest directions."""

    cells: Array  # (m, d)
    lengths: Array  # (1, d), that the columns had
    axes: Array  # (d, r)
    strengths: Array  # (1, r + 1): the squared lengths along the axes, and in all


@stage
def sampled(shifted: Array) -> Sampled:
    """One power step from a few of the rows is enough."""
    step = math.ceil(shifted.shape[-2] / MOST_ROWS)
    xp, cells = namespace(shifted), widen(shifted[::step, :])
    lengths = xp.sqrt(sum_down(cells * cells))
    cells = divide(cells, lengths)
    start = cells[: min(STRONG, cells.shape[-1] // 2), :]
    axes, _ = linalg.qr(cells.mT @ (cells @ start.mT))
    live = sum_across(ones_where(lengths > 0))
    strengths = xp.concat([sum_down((cells @ axes) ** 2), live], axis=-1)
    return Sampled(cells, lengths, axes, strengths)


def forecast(sample: Sampled, n: int, k: int | float | Rule | None) -> Need:
    d, found = sample.cells.shape[-1], values(sample.strengths)
    if not (found and 0 < sum(found) < math.inf):  # traced, constant or out of range
        return Need.FLOAT32
    strengths, live = sorted(found[:-1]), round(found[-1])
    rest = max(live - sum(strengths), 0.0)
    weakest = _weakest_reported(strengths[0], rest, len(strengths), live, k)
    weakest *= (
        1 if isinstance(k, int | float) else (1 - math.sqrt(min(d / n, 0.8))) ** 2
    )
    allowed = allowed_error(weakest, strengths[-1]) / FLOAT32_EPSILON
    if allowed >= MARGIN * (SCATTERED_ERROR + REPEATED_ERROR):
        return Need.FLOAT32
    deflatable = d >= LEAST_DEFLATED and SCATTERED_ERROR * rest / live < allowed
    return Need.DEFLATED if deflatable else Need.FLOAT64


def _weakest_reported(
    last: float, rest: float, r: int, d: int, k: int | float | Rule | None
) -> float:
    """The least variance to report, if a power law from `last` on sums to `rest`."""
    if d <= r or rest <= 0:
        return last if d <= r else 0.0

    def beyond(count: int, power: float) -> float:
        low, high = ((x + 0.5) / r for x in (count, d))
        return float(
            last * r * (low ** (1 - power) - high ** (1 - power)) / (power - 1)
        )

    low, high = 0.0, 30.0  # no midpoint of these is 1
    for _ in range(12):
        power = (low + high) / 2
        low, high = (power, high) if beyond(r, power) > rest else (low, power)
    if isinstance(k, int) and k < d:  # the discarded ones count through their mean
        return (beyond(max(k, r), power) + max(r - k, 0) * last) / (d - k)
    least = float(last * (r / d) ** power)
    return max(least, 1 - k) if isinstance(k, float) else least
