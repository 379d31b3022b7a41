"""A summary of rows that can be merged: their weight, mean and centred scatter."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ..._platform.backend import Backend, backend_of, cast, namespace
from ..._platform.standard import Array, Shape
from ..._platform.tracing import read_scalar
from ..arithmetic import (
    column_maxima,
    column_sums,
    indicator,
    minimum,
    power_of_two,
    safe_divide,
    two_sum,
)
from ..products import product_over_rows
from ..two_floats import TwoFloats

T = TypeVar("T")


class WeightSums(NamedTuple):
    """The sums of the rows' weights that the variance's divisor needs.

    With W = Σw, that divisor is W - min(1, Σw² / W). The difference cancels if one row
    has nearly all the weight, so the heaviest row is kept apart from the others. The
    fields are floats, except for stacks and while tracing.
    """

    rows: int  # Only rows of positive weight are counted.
    heaviest: float | Array
    others: float | Array  # This is Σw over all rows but the heaviest.
    # This is Σw² over those rows, divided by the heaviest weight.
    other_squares: float | Array

    @classmethod
    def of(cls, weights: Array | None, n: int) -> WeightSums:
        """Sum a column of weights. None stands for n weights of 1."""
        if weights is None or n == 0:
            return cls(n, float(n > 0), max(n - 1.0, 0.0), max(n - 1.0, 0.0))
        counts, *sums = cls.as_arrays(weights, backend_of(weights), weights.shape)
        rows = int(read_scalar(namespace(weights).max(counts), n))  # type: ignore[arg-type]
        return cls(rows, *(x if x.ndim > 2 else read_scalar(x[0, 0], x) for x in sums))  # type: ignore[union-attr,index]

    @classmethod
    def as_arrays(cls, weights: Array | None, backend: Backend, shape: Shape) -> WeightSums:
        """Sum weights of this shape, (..., n, 1), and read nothing back. `rows` is an array too."""
        xp, (*stack, n, _) = backend.xp, shape
        if weights is None or n == 0:
            return cls._make(backend.full((*stack, 1, 1), float(x)) for x in cls.of(None, n))
        weights = weights if weights.ndim == len(shape) else xp.broadcast_to(weights, shape)
        heaviest = column_maxima(weights)
        tied = weights == heaviest
        ties = xp.count_nonzero(tied, axis=-2, keepdims=True) - 1
        lighter = xp.where(tied, 0.0, weights)
        squares = product_over_rows(safe_divide(lighter, heaviest), lighter)
        tied_weight = cast(ties, weights.dtype) * heaviest
        rows: Any = cast(xp.count_nonzero(weights, axis=-2, keepdims=True), weights.dtype)
        return cls(rows, heaviest, column_sums(lighter) + tied_weight, squares + tied_weight)

    def merge(self, other: WeightSums) -> WeightSums:
        a, b = _in_order(self.heaviest >= other.heaviest, self, other)
        squares = (b.heaviest + b.other_squares) * _share(b.heaviest, a.heaviest)
        others = a.others + b.total
        return WeightSums(a.rows + b.rows, a.heaviest, others, a.other_squares + squares)

    def times(self, factor: Any) -> WeightSums:
        """Multiply the weight of every row by a factor. With 0, no row counts any more."""
        remains = factor > 0
        rows = self.rows * (int(remains) if isinstance(remains, bool) else indicator(remains))
        return WeightSums(rows, *(factor * each for each in self[1:]))  # type: ignore[arg-type]

    @property
    def most_rows(self) -> int:
        """The number of rows, or no limit if that number was not read from its array."""
        return self.rows if isinstance(self.rows, int) else sys.maxsize

    @property
    def total(self) -> float | Array:
        return self.heaviest + self.others

    @property
    def row_weight(self) -> float | Array:
        """The weight that counts as one row: min(1, Σw² / W)."""
        typical: Any = (self.heaviest + self.other_squares) / self.total * self.heaviest
        return minimum(typical, typical**0)  # type: ignore[no-any-return]

    @property
    def kish_size(self) -> float | Array:
        """Kish's effective sample size, W² / Σw², which no unit of the weights changes."""
        total: Any = self.total
        return total / self.heaviest * (total / (self.heaviest + self.other_squares))  # type: ignore[no-any-return]

    @property
    def dof(self) -> float | Array:
        """The degrees of freedom: the divisor, in rows. Without weights it is n - 1."""
        if type(self.others) is float and (self.heaviest, self.other_squares) == (1, self.others):
            return self.others  # All the weights are 1.
        # W - Σw² / W equals Σᵢ≠ⱼ wᵢwⱼ / W, in which nothing cancels.
        pairs: Any = self.others * (self.others / self.total)
        pairs += (2 * self.others - self.other_squares) * (self.heaviest / self.total)
        whole: Any = self.heaviest - 1 + self.others
        return -minimum(-pairs, -whole) / self.row_weight  # type: ignore[no-any-return]

    def normalised(self, weights: Array) -> Array:
        """Scale weights to a mean of 1, which keeps weighted sums in range."""
        return weights / self.total * self.rows


WeightSums.traces_scalars = True  # type: ignore[attr-defined]  # See `jittable`.


class Moments(NamedTuple):
    """Weighted averages over rows, in the device's widest float.

    Where squares would overflow or underflow, each column is measured in a `unit` of
    its own, which is a power of two.
    """

    weight_sums: WeightSums
    result_bits: int  # A model of these rows has floats of this many bits.
    mean: Array  # (..., 1, d)
    mean_low: Array  # The exact mean is `mean + mean_low`. A merge needs those digits.
    squares: Array  # These are the mean squared deviations, (..., 1, d).
    # Times float32's ε, this bounds the rounding error that float32 products left in
    # each column. It is 0 after float64 products.
    rounding_sensitivity: Array
    # This is ε for the type that each column was stored in, or a mean over several, (1, d).
    epsilon: Array
    unit: Array | None = None
    # The mean outer product of the centred rows, (..., d, d), has `squares` on its
    # diagonal. Without float64, `unchecked_moments` gives it as `TwoFloats`.
    scatter: Array | None = None
    # R of shape (m, d), with RᵀR = scatter, resolves twice as many digits as the
    # scatter. It is kept only on a device without float64.
    sqrt_scatter: Array | None = None

    @property
    def width(self) -> int:
        return self.mean.shape[-1]

    def map(self, function: Callable[[Array], Array]) -> Moments:
        weight_sums, bits, *arrays = self
        mapped = (x if x is None else function(x) for x in arrays)
        return Moments(weight_sums, bits, *mapped)  # type: ignore[arg-type]

    def merge(self, other: Moments) -> Moments:
        """Combine the moments of two sets of rows (Chan, Golub and LeVeque).

        With s the second set's share of the weight and δ the difference of the means,

            mean = mean_a + s δ
            scatter = (1 - s) scatter_a + s scatter_b + s (1 - s) δδᵀ
        """
        xp = namespace(self.mean)
        a, b = self, other
        if 0 in (a.weight_sums.most_rows, b.weight_sums.most_rows):
            return b if b.weight_sums.most_rows else a
        if a.unit is not None or b.unit is not None:
            unit = power_of_two(xp.maximum(a.magnitudes(), b.magnitudes()))
            a, b = a.in_units(unit), b.in_units(unit)
        # Starting from the heavier set keeps the change small, and so its rounding too.
        a, b = _in_order(a.weight_sums.total >= b.weight_sums.total, a, b)

        weight_sums = a.weight_sums.merge(b.weight_sums)
        share: float = _share(b.weight_sums.total, weight_sums.total)
        step = (b.mean - a.mean) + (b.mean_low - a.mean_low)
        between = (1 - share) * step

        def blend(first: Array, second: Array, spread: Array) -> Array:
            spread += second
            spread -= first
            spread *= share
            spread += first
            return spread

        squares = blend(a.squares, b.squares, between * step)
        sensitivity = (1 - share) * a.rounding_sensitivity + share * b.rounding_sensitivity
        epsilon = xp.maximum(a.epsilon, b.epsilon)
        if 64 in (a.result_bits, b.result_bits):
            terms = (1 - share) * a.rounding_terms(epsilon) + share * b.rounding_terms(epsilon)
            epsilon = mean_epsilon(terms, epsilon)
        merged = Moments(
            weight_sums,
            max(a.result_bits, b.result_bits),
            *two_sum(a.mean, a.mean_low + share * step),
            squares,
            sensitivity,
            epsilon,
            a.unit,
        )
        if a.scatter is not None and b.scatter is not None:
            if isinstance(a.scatter, TwoFloats):
                outer = TwoFloats.of(step.mT) * step * (1 - share)
            else:
                outer = between.mT * step
            merged = merged._replace(scatter=blend(a.scatter, b.scatter, outer))
        if a.sqrt_scatter is None or b.sqrt_scatter is None:
            return merged
        parts = [(1 - share, a.sqrt_scatter), (share, b.sqrt_scatter), (share * (1 - share), step)]
        return merged._replace(sqrt_scatter=xp.concat([s**0.5 * x for s, x in parts], axis=-2))

    def rounding_terms(self, coarsest: Array) -> Array:
        """Return two rows: the mean squares, and those times (ε / coarsest)²."""
        squares = self.mean * self.mean + self.squares
        return namespace(squares).concat(
            [squares, squares * (self.epsilon / coarsest) ** 2], axis=-2
        )

    def concat_columns(self, other: Moments) -> Moments:
        """Join the moments of two sets of the same rows' columns, without scatter."""
        xp, sides = namespace(self.mean), [self, other]
        if self.unit is not None or other.unit is not None:
            sides = [side.in_units(power_of_two(side.magnitudes())) for side in sides]
        pairs = zip(*(side[2:-2] for side in sides), strict=True)
        joined = (a if a is None else xp.concat([a, b], axis=-1) for a, b in pairs)
        return Moments(self.weight_sums, self.result_bits, *joined)  # type: ignore[arg-type]

    def magnitudes(self) -> Array:
        """Estimate how large each column's values are, in the data's units."""
        xp = namespace(self.mean)
        sizes = xp.maximum(xp.abs(self.mean), xp.sqrt(self.squares))
        return sizes if self.unit is None else sizes * self.unit

    def in_units(self, unit: Array) -> Moments:
        """Express the same moments in another unit for each column."""
        ratio = (1.0 if self.unit is None else self.unit) / unit
        return self._replace(
            mean=self.mean * ratio,
            mean_low=self.mean_low * ratio,
            squares=self.squares * ratio * ratio,
            rounding_sensitivity=self.rounding_sensitivity * ratio * ratio,
            unit=unit,
            scatter=None if self.scatter is None else self.scatter * ratio * ratio.mT,
            sqrt_scatter=None if self.sqrt_scatter is None else self.sqrt_scatter * ratio,
        )


def mean_epsilon(terms: Array, coarsest: Array) -> Array:
    """Turn a weighted mean of `rounding_terms` into an ε. A few coarse rows count little."""
    xp, whole, rounded = namespace(terms), terms[..., :1, :], terms[..., 1:, :]
    return xp.where(rounded > 0, coarsest * xp.sqrt(safe_divide(rounded, whole)), coarsest)


def _in_order(stays: Any, first: T, second: T) -> tuple[T, T]:
    """Swap two tuples of arrays unless `stays`, which may differ among the matrices of a stack."""
    if isinstance(stays, bool):
        return (first, second) if stays else (second, first)
    where = namespace(stays).where

    def chosen(a: Any, b: Any) -> Any:
        if isinstance(a, tuple):
            return type(a)(*map(chosen, a, b))
        return where(stays, a, b) if hasattr(a, "shape") and a is not b else a

    return chosen(first, second), chosen(second, first)


def _share(part: Any, whole: Any) -> Any:
    return part / whole if isinstance(whole, float) else safe_divide(part, whole)
