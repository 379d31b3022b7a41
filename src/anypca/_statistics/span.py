"""Whether a row leaves the span of a singular model by more than rounding.

Such a model has no variance outside the span of its components, so a row out there is impossible.
But no stored row lies exactly in a span. Let P project on it, and let hⱼ = Pⱼⱼ be the leverage of
column j. An error e in that column leaves (1 - hⱼ) e of residual there, and spreads a residual of
length √(hⱼ (1 - hⱼ)) e over the others. The *margin* adds these up over all columns. So a large
column that takes no part in a dependence does not hide a fault among small ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from .._platform.backend import backend_of, namespace
from .._platform.linalg import linalg
from .._platform.standard import Array
from .._platform.tracing import known_true, stop_gradient
from .._solve.arithmetic import column_sums, indicator, row_maxima, row_sums, safe_divide
from .._solve.eigensolvers.graded import NULL_BELOW as NULL_IN_ONE_READ
from .._solve.model import Model
from .._solve.moments.standardise import SPREAD_ROUNDINGS
from .._solve.precision import FLOAT32_EPSILON
from .._solve.products import matmul
from .missing import IMPUTED_NULL_BELOW
from .posterior import NewRows, RowPosterior, with_missing_values

# The components themselves err by at most these shares of σ₁. The first and the last are the
# promised absolute errors. For float32 rows `eigh` is trusted down to σ = 3e-5 σ₁, where it errs by
# float64's ε σ₁² / σ.
FLOAT64_ERROR, FLOAT32_ERROR, ERROR_WITHOUT_FLOAT64 = 1e-13, 1e-10, 1e-5
ROWS_IF_UNKNOWN = 10_000
# A column that varies at all has a deviation of over a third of its rounding.
UNEXPLAINED = 0.01


def is_singular(model: Model) -> Array:
    """Flag the models that have directions without any variance, (..., 1, 1)."""
    rank = row_sums(indicator(model.deviations[..., None, :] > 0))
    singular: Array = rank < model.mean.shape[-1]
    return singular & (model.noise_deviation[..., None, None] == 0)


def departures(model: Model, rows: NewRows) -> Callable[[Array], Array] | None:
    """Return a function for two columns: each row's residual over its margin, and that margin.

    Both are 0 for the regular models of a stack. If there are no others, return None.
    """
    if known_true(~(singular := is_singular(model))):
        return None
    span = Span(model.map(stop_gradient), rows)
    measure = with_missing_values(span.of_complete, span.model, rows, span.of_incomplete)
    return lambda X: namespace(X).where(singular, measure(stop_gradient(X)), 0.0)


def rounding_of_constants(model: Model) -> Array | None:
    """Return how far rounding can move each constant column, and 0 for the others, (..., 1, d).

    The fit took no variance from such a column, so neither may a statistic. If no column has more
    rounding than the model has noise, this returns None.
    """
    if model.rounding is None or not hasattr(model.noise_deviation, "shape"):
        return None
    xp, rounding = namespace(model.mean), stop_gradient(model.rounding[..., None, :])
    is_coarse = rounding > model.noise_deviation[..., None, None]
    if known_true(~is_coarse):
        return None
    explained = model.deviations[..., None, :] @ xp.abs(model.components)
    is_constant = is_coarse & (explained < UNEXPLAINED * rounding)
    if known_true(~is_constant):
        return None
    return xp.where(is_constant, rounding * stop_gradient(model.scale[..., None, :]), 0.0)


class Span:
    """The span of a model in the widest float. All sizes are in its standardised units."""

    def __init__(self, model: Model, rows: NewRows) -> None:
        backend, xp = backend_of(model.mean), namespace(model.mean)
        self.model, self.epsilons, self.axes = model, rows.epsilons, model.live_components()
        axes, deviations = self.axes, model.deviations[..., None, :]
        zero = 0 * model.noise_deviation[..., None, None]
        largest = row_maxima(xp.concat([deviations, zero], axis=-1))
        self.spreads = largest * xp.sqrt(safe_divide(deviations, largest) ** 2 @ axes**2)

        leverages = column_sums(axes * axes)
        # Where 1 - h cancels, the rounding of the components would pass for a dependence.
        if not known_true(leverages < 0.99):
            leverages = 2 * leverages - column_sums(axes * (axes @ axes.mT @ axes))
        self.own = xp.abs(1 - leverages)
        self.coupling = xp.sqrt(xp.abs(leverages) * self.own).mT

        coarse = xp.max(rows.epsilons) >= FLOAT32_EPSILON
        error = xp.where(coarse, zero + FLOAT32_ERROR, FLOAT64_ERROR)
        error = error if backend.has_float64 else zero + ERROR_WITHOUT_FLOAT64
        if model.rounding is None:
            # Published components may have only a few decimals, which shows in their lengths.
            errors = xp.abs(row_sums(model.components**2).mT - 1)
            error = ERROR_WITHOUT_FLOAT64 + row_maxima(xp.concat([errors, zero], axis=-1))
        self.error = error * largest
        self.rounding = self._widest() if model.rounding is None else model.rounding[..., None, :]
        # A single fitted row can hold all of a variance that was taken for null.
        self.reach = math.sqrt(model.n_samples if type(model.n_samples) is int else ROWS_IF_UNKNOWN)

    def _widest(self) -> Array:
        """Allow for float32 storage and for any route, where the fit's own is not known."""
        model = self.model
        share = NULL_IN_ONE_READ if model.noise_shares is None else IMPUTED_NULL_BELOW
        means = model.divided_by_scale(namespace(model.mean).abs(model.mean[..., None, :]))
        spreads = self.spreads * (SPREAD_ROUNDINGS * FLOAT32_EPSILON + math.sqrt(share))
        return FLOAT32_EPSILON * means + spreads

    def of_complete(self, X: Array) -> Array:
        axes, left = self.axes, self.model.standardise(X)
        scores = matmul(left, axes.mT)
        left = left - matmul(scores, axes)
        left = left - matmul(matmul(left, axes.mT), axes)  # The axes are not exactly orthonormal.
        return self._measured(X, left, safe_divide(scores, self.model.deviations[..., None, :]))

    def of_incomplete(self, posterior: RowPosterior) -> Array:
        """Fit each row's observed values by least squares, through a QR.

        A ridge at the level of the errors keeps those from passing for further directions.
        """
        backend, (k, d) = backend_of(self.axes), self.axes.shape[-2:]
        xp, deviations = backend.xp, self.model.deviations[..., None, :]
        level = (self.rounding + self.epsilons * self.spreads) @ self.coupling + self.error
        ridge = xp.where(deviations > 0, safe_divide(level, deviations), 1.0) * backend.identity(k)
        own = posterior.own_axes().mT
        ridge = xp.broadcast_to(ridge[..., None, :, :], (*own.shape[:-2], k, k))
        values = xp.where(posterior.observed, self.model.standardise(posterior.X), 0.0)
        left = xp.concat([values[..., None], 0 * posterior.scores], axis=-2)
        if k:
            basis = linalg.qr(xp.concat([own, ridge], axis=-2))[0]
            left = left - basis @ (basis.mT @ left)
        X = xp.where(posterior.observed, posterior.X, self.model.mean[..., None, :])
        return self._measured(X, left[..., :d, 0], safe_divide(left[..., d:, 0], level))

    def _measured(self, X: Array, residuals: Array, whitened: Array) -> Array:
        """Compare rows' residuals with their margins. The errors of the axes grow with T."""
        xp, t = namespace(X), namespace(X).sqrt(row_sums(whitened**2))
        sizes = SPREAD_ROUNDINGS * self.model.divided_by_scale(xp.abs(X))
        errors = self.epsilons * (sizes + (SPREAD_ROUNDINGS + t) * self.spreads)
        errors = errors + (self.reach + t) * self.rounding
        residuals = xp.abs(residuals)
        # What may be a column's own rounding counts twice, to keep it clear of the limit.
        margin = 2 * row_sums(xp.minimum(residuals, self.own * errors)) + errors @ self.coupling
        margin = margin + (self.reach + t) * self.error
        # Where a model of constants has no margin at all, any residual is infinitely far out.
        ratios = xp.where(residuals == 0, 0.0, residuals / margin)
        return xp.concat([xp.sqrt(row_sums(ratios**2)), margin], axis=-1)
