"""A guess at the spectrum from a few rows, for planning. It affects only the time.

The variances are taken to fall as 1 / iᵖ. Two rows x and y give E[(x·y)²] = tr C², and E[x·x] is
tr C. So the effective rank (tr C)² / tr C² needs no eigenvalue, and it fixes p.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from .._platform.backend import widen
from .._platform.host import read_scalars
from .arithmetic import column_maxima, column_sums, diagonal, row_maxima, row_sums, safe_divide
from .settings import Settings
from .source import ROWS, BlockHint, Source

SAMPLE_ROWS = 64  # This gives p to about a tenth of itself.
STEEPEST = 8.0
# Where no sample is taken, p is guessed. Counts of words and genes are flatter than most.
USUAL_DENSE, USUAL_SPARSE = 1.0, 0.6
WORTH_SAMPLING = 2**26  # Below this many operations, a sample costs more than it can save.


class PowerLaw(NamedTuple):
    """The variances 1 / iᵖ, for i from 1 to `width`."""

    power: float
    width: int
    is_measured: bool = False

    def total(self, first: int = 1) -> float:
        """Sum the variances from this one on, by Euler and Maclaurin's formula."""
        p, end = self.power, self.width + 0.5
        start, q = min(first + 0.5, end), (1 - p) or 1e-9
        return float(first**-p + (end**q - start**q) / q) if first <= self.width else 0.0

    def count_for(self, share: float) -> int:
        """Return how many of the variances add up to this share."""
        low, high, left = 0, self.width, (1 - share) * self.total()
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self.total(middle + 1) < left else (middle, high)
        return high

    def effective_rank(self) -> float:
        return self.total() ** 2 / PowerLaw(2 * self.power, self.width).total()


def guess_power_law(source: Source, settings: Settings) -> PowerLaw:
    """Fit the law to a sample, unless that would make a GPU wait or a compiler work."""
    is_quick = not (source.backend.is_gpu or source.backend.uses_jit)
    measured = measured_power_law(source, settings) if is_quick else None
    return measured or PowerLaw(
        USUAL_DENSE if source.density is None else USUAL_SPARSE, source.shape[-1]
    )


def measured_power_law(source: Source, settings: Settings) -> PowerLaw | None:
    """Fit the law to a sample, if there is one and the work is large enough to repay that."""
    backend, (*stack, n, d) = source.backend, source.shape
    if stack or n * d * min(n, d) < WORTH_SAMPLING:
        return None
    if not source.has_sample or source.density is not None:
        return None
    rows = source.sample(SAMPLE_ROWS).dense(source.dtype)
    m = rows.shape[0]
    rows = rows - column_sums(rows) / m if settings.center else rows
    sizes = column_maxima(backend.xp.abs(rows))
    rows = safe_divide(rows, sizes if settings.scale else row_maxima(sizes))
    with source.repeated_passes(BlockHint(ROWS, source.dtype)):  # This wakes no BLAS threads.
        products = widen(rows @ rows.mT)
    sums = [row_sums(diagonal(products)), column_sums(row_sums(products * products))]
    sums.append(row_sums(diagonal(products) ** 2))
    trace, squares, own = read_scalars(backend.xp.concat(sums, axis=-1)) or [0.0] * 3
    if not (0 < trace < math.inf and m > 2):
        return None
    # Centring gives each product a mean of -tr C / (m - 1).
    trace /= m
    second = (squares - own) / (m * (m - 1)) - settings.center * (trace / (m - 1)) ** 2
    low, high = 0.0, STEEPEST
    for _ in range(10):
        law = PowerLaw((low + high) / 2, d, is_measured=True)
        is_too_flat = law.effective_rank() * second > trace**2
        low, high = (law.power, high) if is_too_flat else (low, law.power)
    return law
