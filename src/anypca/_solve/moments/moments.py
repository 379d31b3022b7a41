"""A summary of rows that can be merged: their weight, mean and centred scatter."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._platform.backend import Backend, backend_of, cast, namespace
from ..._platform.buffers import add_product
from ..._platform.standard import Array, Shape
from ..._platform.tracing import read_scalar
from ..arithmetic import (
    column_maxima,
    column_sums,
    diagonal,
    indicator,
    maximum,
    minimum,
    power_of_two,
    safe_divide,
    two_sum,
)
from ..two_floats import TwoFloats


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
            sums: Any = [backend.full((*stack, 1, 1), x) for x in (n, min(n, 1), max(n - 1, 0))]
            return cls._make([*sums, sums[-1]])
        weights = weights if weights.ndim == len(shape) else xp.broadcast_to(weights, shape)
        heaviest = column_maxima(weights)
        tied = weights == heaviest
        ties = xp.count_nonzero(tied, axis=-2, keepdims=True) - 1
        lighter = xp.where(tied, 0.0, weights)
        squares = column_sums(safe_divide(lighter, heaviest) * lighter)
        tied_weight = cast(ties, weights.dtype) * heaviest
        rows: Any = cast(xp.count_nonzero(weights, axis=-2, keepdims=True), weights.dtype)
        return cls(rows, heaviest, column_sums(lighter) + tied_weight, squares + tied_weight)

    def merge(self, other: WeightSums) -> WeightSums:
        a: Any = self
        b: Any = other
        heaviest, lighter = maximum(a.heaviest, b.heaviest), minimum(a.heaviest, b.heaviest)
        of_a, of_b = _shares(heaviest, a.heaviest, b.heaviest)
        squares = (a.other_squares + lighter * of_b) * of_a + b.other_squares * of_b
        return WeightSums(a.rows + b.rows, heaviest, a.others + b.others + lighter, squares)

    def times(self, factor: Any) -> WeightSums:
        """Multiply the weight of every row by a factor. With 0, no row counts any more."""
        rows: Any = self.rows
        if not isinstance(factor, (int, float)):
            rows = rows * indicator(factor > 0)
        elif factor == 0:
            rows = rows * 0
        return WeightSums(rows, *(factor * each for each in self[1:]))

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
        return self.row_weight_in(self.total)  # type: ignore[no-any-return]

    def row_weight_in(self, total: Any) -> Any:
        typical = (self.heaviest + self.other_squares) / total * self.heaviest
        if isinstance(typical, float):
            return min(typical, 1.0)
        return namespace(typical).clip(typical, max=1.0)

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

    def merge(self, other: Moments, compensated: bool = True) -> Moments:
        """Combine the moments of two sets of rows (Chan, Golub and LeVeque).

        With s and t their shares of the weight, and δ the difference of their means,

            mean = s mean_a + t mean_b
            scatter = s scatter_a + t scatter_b + s t δδᵀ

        The mean of float32 rows has digits to spare in float64, and need not be `compensated`.
        """
        xp, a, b = namespace(self.mean), self, other
        if 0 in (a.weight_sums.most_rows, b.weight_sums.most_rows):
            return b if b.weight_sums.most_rows else a
        ratios: list[Any] = [None, None]
        if a.unit is not None or b.unit is not None:
            unit = power_of_two(xp.maximum(a.magnitudes(), b.magnitudes()))
            ratios = [(1.0 if x.unit is None else x.unit) / unit for x in (a, b)]
            a, b = (x._replace(scatter=None).in_units(unit) for x in (a, b))

        totals: Any = a.weight_sums.total, b.weight_sums.total
        s, t = _shares(totals[0] + totals[1], *totals)
        step = b.mean - a.mean
        if compensated:
            step = step + (b.mean_low - a.mean_low)
            # Starting from the heavier set keeps the change small, and so its rounding too.
            start, low, share = _chosen(s >= t, (a.mean, a.mean_low, t), (b.mean, b.mean_low, -s))
            mean, mean_low = two_sum(start, low + share * step)
        else:
            mean, mean_low = s * a.mean + t * b.mean, xp.zeros_like(step)

        scatter = None
        if self.scatter is None or other.scatter is None:
            squares = s * a.squares + t * b.squares + s * t * step * step
        else:
            scatter = _pooled((self.scatter, other.scatter), (s, t), ratios, step)
            squares = xp.abs(diagonal_of(scatter))
        sensitivity = a.rounding_sensitivity
        if sensitivity is not b.rounding_sensitivity:
            sensitivity = s * sensitivity + t * b.rounding_sensitivity
        bits, epsilon = max(a.result_bits, b.result_bits), xp.maximum(a.epsilon, b.epsilon)
        if bits == 64:
            terms = s * a.rounding_terms(epsilon) + t * b.rounding_terms(epsilon)
            epsilon = mean_epsilon(terms, epsilon)
        root = None
        if a.sqrt_scatter is not None and b.sqrt_scatter is not None:
            parts = [(s, a.sqrt_scatter), (t, b.sqrt_scatter), (s * t, step)]
            root = xp.concat([share**0.5 * x for share, x in parts], axis=-2)
        sums = a.weight_sums.merge(b.weight_sums)
        return Moments(
            sums, bits, mean, mean_low, squares, sensitivity, epsilon, a.unit, scatter, root
        )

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
        sizes = xp.maximum(xp.abs(self.mean), xp.sqrt(xp.abs(self.squares)))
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


def diagonal_of(scatter: Any) -> Array:
    return diagonal(scatter.high if isinstance(scatter, TwoFloats) else scatter)


def _pooled(scatters: Any, shares: Any, ratios: list[Any], step: Array) -> Any:
    """Return the merged scatter, holding at most one other matrix. `ratios` change the units."""
    (s, t), terms = shares, zip(scatters, shares, ratios, strict=True)
    if isinstance(scatters[0], TwoFloats):
        pairs = TwoFloats.of(step.mT) * step * s * t
        for scatter, share, ratio in terms:
            pairs += TwoFloats._make([x * ratio * ratio.mT for x in scatter]) * share
        # The shares were rounded, and what they lack of 1 would wear down a long stream.
        whole, error = two_sum(s, t)
        return pairs + TwoFloats.of(pairs.high * ((1 - whole) - error))
    total = (s * t * step).mT * step
    for scatter, share, ratio in terms:
        if ratio is None:
            total = add_product(total, scatter, share)
        else:
            total = add_product(total, scatter, ratio * share, ratio.mT)
    return total


def _chosen(condition: Any, first: Any, second: Any) -> Any:
    """Choose between two tuples of arrays, perhaps for each matrix of a stack."""
    if isinstance(condition, bool):
        return first if condition else second
    return [namespace(condition).where(condition, *x) for x in zip(first, second, strict=True)]


def _shares(whole: Any, *parts: Any) -> list[Any]:
    """Divide each part by the whole. If that is 0, so are they."""
    if not isinstance(whole, float):
        backend = backend_of(whole)
        whole = backend.xp.clip(whole, min=backend.smallest_normal(whole.dtype))
    return [part / whole for part in parts]
