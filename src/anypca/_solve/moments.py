"""The one mergeable summary of a set of rows: weight, mean and centred scatter."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .._platform.backend import namespace
from .._platform.standard import Array
from .arithmetic import power_of_two, two_sum
from .weights import Mass


class Moments(NamedTuple):
    """Weighted averages over rows, in the device's widest float.

    Where squares would leave the range of that float, each column is measured in a
    `unit` of its own, a power of two.
    """

    mass: Mass
    result_bits: int  # of the float that a model of these rows is given in
    mean: Array  # (..., 1, d)
    mean_low: Array  # what rounding cut from the mean; a merge needs those digits
    squares: Array  # (..., 1, d), the mean squared deviation
    coarse_squares: Array  # the part of `squares` that has only float32's digits
    epsilon: Array  # (1, d), of the coarsest float that each column was stored in
    unit: Array | None = None
    scatter: Array | None = None  # (..., d, d), with `squares` on its diagonal
    root: Array | None = None  # (m, d), with the same scatter in twice the digits

    @property
    def width(self) -> int:
        return self.mean.shape[-1]

    def map(self, function: Callable[[Array], Array]) -> Moments:
        mass, bits, *arrays = self
        mapped = (x if x is None else function(x) for x in arrays)
        return Moments(mass, bits, *mapped)  # type: ignore[arg-type]

    def merge(self, other: Moments) -> Moments:
        """The moments of both sets of rows (Chan, Golub and LeVeque's update)."""
        xp = namespace(self.mean)
        # Stepping from the heavier part keeps the step, and so its rounding, small.
        a, b = (self, other) if self.mass.total >= other.mass.total else (other, self)
        if b.mass.rows == 0:
            return a
        if a.unit is not None or b.unit is not None:
            unit = power_of_two(xp.maximum(a.sizes(), b.sizes()))
            a, b = a.in_units(unit), b.in_units(unit)

        mass = a.mass.merge(b.mass)
        share = b.mass.total / mass.total
        step = (b.mean - a.mean) + (b.mean_low - a.mean_low)
        between = (1 - share) * step

        def blend(first: Array, second: Array, spread: Array) -> Array:
            spread += second
            spread -= first
            spread *= share
            spread += first
            return spread

        squares = blend(a.squares, b.squares, between * step)
        coarse = (1 - share) * a.coarse_squares + share * b.coarse_squares
        merged = Moments(
            mass,
            max(a.result_bits, b.result_bits),
            *two_sum(a.mean, a.mean_low + share * step),
            squares,
            coarse,
            xp.maximum(a.epsilon, b.epsilon),
            a.unit,
        )
        if a.scatter is None or b.scatter is None:
            return merged
        merged = merged._replace(scatter=blend(a.scatter, b.scatter, between.mT * step))
        if a.root is None or b.root is None:
            return merged
        parts = [(1 - share, a.root), (share, b.root), (share * (1 - share), step)]
        return merged._replace(root=xp.concat([s**0.5 * x for s, x in parts], axis=-2))

    def beside(self, other: Moments) -> Moments:
        """The moments, without a scatter, of both sets of columns of the same rows."""
        xp, sides = namespace(self.mean), [self, other]
        if self.unit is not None or other.unit is not None:
            sides = [side.in_units(power_of_two(side.sizes())) for side in sides]
        pairs = zip(*(side[2:-2] for side in sides), strict=True)
        joined = (a if a is None else xp.concat([a, b], axis=-1) for a, b in pairs)
        return Moments(self.mass, self.result_bits, *joined)  # type: ignore[arg-type]

    def sizes(self) -> Array:
        """About how large each column's values are."""
        xp = namespace(self.mean)
        sizes = xp.maximum(xp.abs(self.mean), xp.sqrt(self.squares))
        return sizes if self.unit is None else sizes * self.unit

    def in_units(self, unit: Array) -> Moments:
        ratio = (1.0 if self.unit is None else self.unit) / unit
        return self._replace(
            mean=self.mean * ratio,
            mean_low=self.mean_low * ratio,
            squares=self.squares * ratio * ratio,
            coarse_squares=self.coarse_squares * ratio * ratio,
            unit=unit,
            scatter=None if self.scatter is None else self.scatter * ratio * ratio.mT,
            root=None if self.root is None else self.root * ratio,
        )
