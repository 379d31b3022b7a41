"""How each column is centred and scaled, and how much of its variance is rounding."""

from __future__ import annotations

from typing import NamedTuple

from ..._platform.backend import HOST, backend_of, cast, namespace, widen
from ..._platform.jit import jittable
from ..._platform.standard import Array, DType
from ..._platform.tracing import known_true
from ..._platform.vectors import brought
from ..arithmetic import indicator, safe_divide
from ..settings import Settings
from .dither import dither_offsets
from .moments import Moments

# A stored value is off by up to ε/2 of its size. A value that was computed from others,
# such as a total, collects a few such errors.
SPREAD_ROUNDINGS = 4.0

# A column counts as constant if its deviation is at most this many spacings of the
# floats at its mean. Rounding a constant up or down gives at most a half.
CONSTANT_BELOW = 0.5**0.5

# Weights, such as those of a half-life, can shrink the variance of a column of mostly
# zeros without limit. It is scaled only while its scale is a normal float32, or in
# float64 while its variance is a normal number.
MIN_FLOAT32_SCALE, MIN_FLOAT64_SPREAD = 2.0**-126, 2.0**-511


class Standardised(NamedTuple):
    """Describes A = (X / moments.unit - mean) * factor.

    The factors give A's widest column a variance of 1.

    A is never formed. Blocks of X are shifted by a rounded mean, and the rest of the
    formula is applied to the vectors that multiply them, which are smaller. The
    covariance is the weighted mean of the outer products of A's rows.
    """

    moments: Moments
    centred: bool
    mean: Array  # It is in the moments' units, and 0 without centring.
    mean_low: Array
    factor: Array  # It includes Bessel's correction, and is 0 for a constant column.
    variances: Array  # These are the variances of A's columns.
    # Storage rounding alone can give a column of A this standard deviation.
    rounding: Array
    # The model divides by this: each column's scale, over the square root of its
    # feature weight. It is None if there is neither.
    scale: Array | None
    own_scale: Array | None  # With feature weights, this is the scale without them.
    # Multiply a standard deviation of A by this to get the model's.
    working_unit: Array
    rank: Array  # At most this many directions have any variance, (..., 1, 1).
    dof: Array | float  # This is n - 1, or its equivalent under weights.
    # Some column may count as constant though its values differ, so that only its factor hides it.
    hides_rounding: bool
    is_uniform: bool  # One factor can stand for those of all the columns.

    @jittable
    def origin(self, dtype: DType, dithered: bool = True) -> tuple[Array, Array]:
        """Return a point near the mean in `dtype`, and the mean's offset from it."""
        backend, near = backend_of(self.mean), self.mean
        if dithered and dtype == backend.xp.float32:
            near = near + dither_offsets(backend.xp.sqrt(self.moments.squares))
        rounded = cast(near, dtype)
        return rounded, (self.mean - widen(rounded)) + self.mean_low

    def sqrt_covariance(self) -> Array:
        """Return R such that RᵀR is the covariance."""
        assert self.moments.sqrt_scatter is not None
        rows = [self.moments.sqrt_scatter] + [self.moments.mean] * (not self.centred)
        return namespace(self.mean).concat(rows, axis=-2) * self.factor

    def covariance(self) -> Array:
        """Return the covariance matrix, on the scatter's device. Its largest entry is 1."""
        scatter, factor = self.moments.scatter, self.factor
        assert scatter is not None
        if self.is_uniform and self.centred and factor.ndim == 2 and namespace(factor) is HOST.xp:
            # All columns that vary then share one factor, which needs no copy to a GPU.
            return scatter / (float(HOST.xp.max(factor)) or 1.0) ** -2
        factor, mean = brought([factor, self.moments.mean], backend_of(scatter))
        return _scaled(scatter, None if self.centred else mean, factor)


@jittable
def _scaled(scatter: Array, mean: Array | None, factor: Array) -> Array:
    matrix = (scatter if mean is None else scatter + mean.mT * mean) * factor
    matrix *= factor.mT
    return matrix


def are_varying(spread: Array, mean: Array, epsilon: Array | float) -> Array:
    """Flag the columns that vary by more than the rounding of a constant could."""
    xp = namespace(mean)
    return spread > CONSTANT_BELOW * epsilon * 2.0 ** xp.floor(xp.log2(xp.abs(mean)))


@jittable
def standardise(
    moments: Moments, settings: Settings, sqrt_feature_weights: Array | None = None
) -> Standardised:
    """Apply `center`, `scale` and the feature weights to the moments."""
    xp = namespace(moments.mean)
    mean, mean_low, squares = moments.mean, moments.mean_low, moments.squares
    if not settings.center:
        squares = squares + mean * mean
        mean = mean_low = xp.zeros_like(mean)
    dof, spread = moments.weight_sums.dof, xp.sqrt(squares)
    # The small term is for a single row, which has no degrees of freedom.
    deviation = spread * (1 + 1 / (dof + 1e-30)) ** 0.5
    deviation = deviation if moments.unit is None else deviation * moments.unit
    storage = moments.epsilon * xp.abs(mean)  # This is one to two spacings of floats at the mean.
    hides_rounding = False
    if not known_true(varies := spread > storage):
        varies = are_varying(spread, mean, moments.epsilon)
        hides_rounding = not known_true(varies | (spread == 0))
        deviation = xp.where(varies, deviation, 0.0)
    scale = own_scale = None
    if settings.scale:
        varies = varies & (
            deviation >= MIN_FLOAT32_SCALE
            if moments.result_bits == 32
            else spread >= MIN_FLOAT64_SPREAD
        )
        scale = xp.where(varies, deviation, 1.0)
        deviation = indicator(varies)
    if sqrt_feature_weights is not None:
        own_scale = xp.ones_like(deviation) if scale is None else scale
        scale = own_scale / sqrt_feature_weights
        deviation = deviation * sqrt_feature_weights
    working_unit = xp.max(deviation, axis=-1, keepdims=True)
    relative = safe_divide(deviation, working_unit)
    factor = safe_divide(relative, spread)

    rounding = storage + SPREAD_ROUNDINGS * moments.epsilon * spread
    # The rounding is capped, so that a column that varies is never itself taken for null.
    rounding = xp.minimum(rounding, spread / 2) * factor
    live = xp.sum(xp.sign(relative), axis=-1, keepdims=True)
    most = moments.weight_sums.rows - float(settings.center)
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
        dof,
        hides_rounding,
        scale is None and moments.unit is None and not hides_rounding,
    )
