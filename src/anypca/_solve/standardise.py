"""Step 1: how each column is centred and scaled, and how much of it is rounding."""

from __future__ import annotations

from typing import NamedTuple

from .._platform.backend import backend_of, cast, namespace, widen
from .._platform.stages import stage
from .._platform.standard import Array, DType
from .arithmetic import divide, max_across, ones_where, sum_across
from .dither import offsets
from .moments import Moments
from .settings import Settings

# A stored cell is off by up to half an epsilon of its size. Cells that were computed
# from others, such as totals, collect a few such errors.
SPREAD_ROUNDINGS = 4.0

# A column counts as constant if its deviation is at most this many spacings of the
# floats at its mean. Rounding a constant up or down gives at most a half.
CONSTANT_BELOW = 0.5**0.5


class Standardised(NamedTuple):
    """The matrix A = (X / moments.unit - mean) * factor, whose variances are ≤ 1.

    It is never formed. Blocks are shifted by a rounded mean, and the rest is applied
    to vectors, which are smaller.
    """

    moments: Moments
    centred: bool
    mean: Array  # in the moments' units; 0 without centring
    mean_low: Array
    factor: Array  # includes the divisor's correction; 0 for a constant column
    variances: Array  # of A's columns
    rounding: Array  # the standard deviation that rounding can give each of them
    scale: Array | None  # in the data's units, over the root of any feature weight
    own_scale: Array | None  # without those roots, where there are any
    working_unit: Array  # a deviation of 1 in A, in the model's units
    rank: Array  # (..., 1, 1): at most this many directions have any variance
    freedom: Array | float  # n - 1, or its equivalent under weights

    def origin(self, dtype: DType, dithered: bool = True) -> tuple[Array, Array]:
        """A point near the mean, to shift blocks by, and the mean's offset from it."""
        backend, near = backend_of(self.mean), self.mean
        if dithered and dtype == backend.xp.float32:
            near = near + offsets(backend.xp.sqrt(self.moments.squares))
        rounded = cast(near, dtype)
        return rounded, (self.mean - widen(rounded)) + self.mean_low

    def root(self) -> Array:
        """Rows whose products with themselves are the covariance."""
        assert self.moments.root is not None
        rows = [self.moments.root] + [self.moments.mean] * (not self.centred)
        return namespace(self.mean).concat(rows, axis=-2) * self.factor

    @stage
    def covariance(self) -> Array:
        scatter, mean = self.moments.scatter, self.moments.mean
        assert scatter is not None
        matrix = (scatter if self.centred else scatter + mean.mT * mean) * self.factor
        matrix *= self.factor.mT
        return matrix


@stage
def standardise(
    moments: Moments, settings: Settings, roots: Array | None = None
) -> Standardised:
    xp = namespace(moments.mean)
    mean, mean_low, squares = moments.mean, moments.mean_low, moments.squares
    if not settings.center:
        squares = squares + mean * mean
        mean = mean_low = xp.zeros_like(mean)
    freedom, spread = moments.mass.freedom, xp.sqrt(squares)
    deviation = spread * (1 + 1 / (freedom + 1e-30)) ** 0.5  # a lone row has no freedom
    deviation = deviation if moments.unit is None else deviation * moments.unit
    spacing = moments.epsilon * 2.0 ** xp.floor(xp.log2(xp.abs(mean)))
    varies = spread > CONSTANT_BELOW * spacing

    scale = own_scale = None
    if settings.scale:
        scale, deviation = xp.where(varies, deviation, 1.0), ones_where(varies)
    if roots is not None:
        own_scale = xp.ones_like(deviation) if scale is None else scale
        scale, deviation = own_scale / roots, deviation * roots
    working_unit = max_across(deviation)
    relative = divide(deviation, working_unit)
    factor = divide(relative, spread)

    rounding = moments.epsilon * (xp.abs(mean) + SPREAD_ROUNDINGS * spread)
    # A constant column is all rounding, and one that varies must stand above its own.
    rounding = xp.where(varies, xp.minimum(rounding, spread / 2), 2 * spread) * factor
    live = sum_across(ones_where(relative > 0))
    most = moments.mass.rows - float(settings.center)
    return Standardised(
        moments,
        settings.center,
        mean,
        mean_low,
        factor,
        relative * relative,
        rounding,
        scale,
        own_scale,
        working_unit,
        xp.where(live > most, most, live),
        freedom,
    )
