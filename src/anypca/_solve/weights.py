"""The few numbers that the divisor needs from the rows' weights."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._platform.backend import backend_of, cast
from .._platform.standard import Array
from .._platform.tracing import value
from .arithmetic import divide, max_down, product_over_rows, smaller, sum_down


class Mass(NamedTuple):
    """How much a set of rows weighs. Arrays only for stacks and while tracing.

    The divisor is a difference, which cancels if one row has nearly all the weight.
    So that row is kept apart.
    """

    rows: int  # of positive weight
    heaviest: float | Array
    others: float | Array  # the sum of all other weights
    other_squares: float | Array  # the sum of their squares, over the heaviest

    @classmethod
    def of(cls, weights: Array | None, n: int) -> Mass:
        if weights is None or n == 0:
            return cls(n, float(n > 0), max(n - 1.0, 0.0), max(n - 1.0, 0.0))
        backend, heaviest = backend_of(weights), max_down(weights)
        xp, tied = backend.xp, weights == heaviest
        ties = cast(xp.count_nonzero(tied, axis=-2, keepdims=True) - 1, weights.dtype)
        lighter = xp.where(tied, 0.0, weights)
        squares = product_over_rows(divide(lighter, heaviest), lighter)
        sums = [heaviest, *(x + ties * heaviest for x in (sum_down(lighter), squares))]
        rows = int(value(xp.max(xp.count_nonzero(weights, axis=-2)), n))
        return cls(rows, *(x if x.ndim > 2 else value(x[0, 0], x) for x in sums))

    def merge(self, other: Mass) -> Mass:
        a, b = (self, other) if self.heaviest >= other.heaviest else (other, self)
        squares = (b.heaviest + b.other_squares) * (b.heaviest / a.heaviest)
        others = a.others + b.total
        return Mass(a.rows + b.rows, a.heaviest, others, a.other_squares + squares)

    def times(self, factor: float) -> Mass:
        """The same rows, with all their weights multiplied."""
        return Mass(self.rows, *(factor * each for each in self[1:]))

    @property
    def total(self) -> float | Array:
        return self.heaviest + self.others

    @property
    def row_weight(self) -> float | Array:
        """The weight that counts as one row: min(1, Σw² / W)."""
        typical: Any = (self.heaviest + self.other_squares) / self.total * self.heaviest
        return smaller(typical, typical**0)  # type: ignore[no-any-return]

    @property
    def freedom(self) -> float | Array:
        """The divisor W - min(1, Σw² / W) in rows, which is n - 1 without weights."""
        # W - Σw² / W is a sum over pairs of rows, in which nothing cancels.
        pairs: Any = self.others * (self.others / self.total)
        pairs += (2 * self.others - self.other_squares) * (self.heaviest / self.total)
        whole: Any = self.heaviest - 1 + self.others
        return -smaller(-pairs, -whole) / self.row_weight  # type: ignore[no-any-return]

    def relative(self, weights: Array) -> Array:
        """Weights whose mean over `rows` is 1, which keeps weighted sums in range."""
        return weights / self.total * self.rows


Mass.numbers_vary = True  # type: ignore[attr-defined]  # see `stage`
