"""The few numbers that the divisor needs from the rows' weights."""

from __future__ import annotations

from typing import NamedTuple

from .._platform.backend import namespace
from .._platform.standard import Array
from .._platform.tracing import value
from .arithmetic import divide, product_over_rows, sum_down


class Mass(NamedTuple):
    """How much a set of rows weighs. Arrays only for stacks and while tracing."""

    rows: int  # of positive weight
    total: float | Array  # W = sum(w)
    typical: float | Array  # sum(w²) / W

    @classmethod
    def of(cls, weights: Array | None, n: int) -> Mass:
        if weights is None or n == 0:
            return cls(n, float(n), 1.0)
        xp, total = namespace(weights), sum_down(weights)
        typical = product_over_rows(divide(weights, total), weights)
        rows = int(value(xp.max(xp.count_nonzero(weights, axis=-2)), n))
        if weights.ndim > 2:
            return cls(rows, total, typical)
        return cls(rows, value(total[0, 0], total), value(typical[0, 0], typical))

    def merge(self, other: Mass) -> Mass:
        total = self.total + other.total
        typical = self.typical + other.total / total * (other.typical - self.typical)
        return Mass(self.rows + other.rows, total, typical)

    @property
    def effective_rows(self) -> float | Array:
        """The n for which the divisor W - min(1, sum(w²)/W) is in effect n - 1."""
        if isinstance(self.typical, float | int):
            return self.total / min(1.0, self.typical)
        return self.total / namespace(self.typical).clip(self.typical, max=1.0)

    def relative(self, weights: Array) -> Array:
        """Weights whose mean over `rows` is 1, which keeps weighted sums in range."""
        return weights / self.total * self.rows
