"""The mean and the spread of each column's observed values."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..._platform.backend import cast, namespace
from ..._platform.standard import Array
from ..._solve.arithmetic import power_of_two, safe_divide, safe_sqrt, two_sum
from ..._solve.moments.magnitudes import column_magnitudes
from ..._solve.moments.moments import Moments, WeightSums
from ..._solve.source import ROWS, Block, BlockHint, Source, sum_over_blocks


class ObservedColumns(NamedTuple):
    """Standardises each column's observed values to mean 0 and variance 1, for EM."""

    weight_sums: WeightSums
    unit: Array
    mean: Array  # The mean and the spread are in that unit.
    spread: Array
    counts: Array  # These count each column's observed values, with weights.

    @classmethod
    def of(cls, source: Source) -> ObservedColumns:
        backend = source.backend
        unit = power_of_two(column_magnitudes(source, allow_nan=True))
        weight_sums = source.weight_sums()
        columns = cls(weight_sums, unit, 0 * unit, unit**0, 0 * unit)

        def sums(block: Block) -> list[Array]:
            values, observed, weights = columns.read(block)
            return [weights.mT @ terms for terms in (observed, values, values * values)]

        # The second pass is about the mean, which avoids cancellation.
        for _ in range(2):
            counts, first, second = sum_over_blocks(
                source, sums, BlockHint(ROWS, backend.widest_float, dense_width=source.shape[-1])
            )
            offset = safe_divide(first, counts)
            columns = columns._replace(mean=columns.mean + offset, counts=counts)
        return columns._replace(spread=safe_sqrt(safe_divide(second, counts) - offset * offset))

    @property
    def rows(self) -> float:
        return float(self.weight_sums.dof) + 1

    @property
    def observed_fraction(self) -> float:
        return float(namespace(self.counts).mean(self.counts)) / self.rows

    def read(self, block: Block) -> tuple[Array, Array, Array]:
        """Return standardised values with 0 for NaN, the observed mask and weights."""
        values, spread = block.shifted(self.mean, self.unit), block.own_columns(self.spread)
        xp = namespace(values)
        values /= xp.where(spread > 0, spread, math.inf)  # A block is large, so this is in place.
        observed = xp.isfinite(values)
        weights = xp.ones_like(values[:, :1])
        if block.weights is not None:
            weights = block.weights / self.weight_sums.row_weight
        values = xp.where(observed, values, 0.0)
        return values, cast(observed, values.dtype), weights

    def moments(self, source: Source, mean: Array, squares: Array) -> Moments:
        """Convert moments of the standardised columns to those of the source's own."""
        bits = 8 * source.backend.itemsize(source.dtype)
        mean, low = two_sum(self.mean, mean * self.spread)
        squares = squares * self.spread**2
        return Moments(
            self.weight_sums, bits, mean, low, squares, 0 * squares, source.epsilons(), self.unit
        )
