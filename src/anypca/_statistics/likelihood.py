"""The model as a Gaussian distribution, and distances from its centre.

This is probabilistic PCA (Tipping and Bishop). With components V, variances Λ and noise
variance s², the covariance is VᵀΛV + s² (I - VᵀV). Directions of variance 0 are left
out, which gives the pseudo-inverse and the pseudo-determinant. `span` finds the rows that lie
along them.
"""

from __future__ import annotations

import math
from typing import Any

from .._platform.backend import backend_of, cast, is_array, namespace
from .._platform.linalg import linalg
from .._platform.standard import Array
from .._platform.tracing import known_false, known_true, stop_gradient
from .._solve.arithmetic import column_sums, diagonal, indicator, row_sums, safe_divide
from .._solve.correlations import correlated, whitened
from .._solve.maps import project
from .._solve.model import Model
from .._solve.products import matmul

# This is ten times the rounding of TF32 products, and of components that were published
# with three decimals.
NEARLY_ORTHONORMAL = 1e-2


def require_orthonormal(model: Model) -> None:
    """Check that V Vᵀ z = z for one z, which costs far less than forming V Vᵀ."""
    backend, axes = backend_of(model.mean), model.components
    z = cast(1 + 1 / (1 + backend.index_column(axes.shape[-2]).mT), axes.dtype)
    if known_false(backend.xp.abs(z @ axes @ axes.mT - z) < NEARLY_ORTHONORMAL):
        raise ValueError(
            "This needs orthonormal components, and the rows that were assigned to "
            "components_ are not. Keep rescaled components in an array of your own."
        )


def _split(model: Model, X: Any, unit: Array | None = None) -> tuple[Array, Array]:
    """Return each row's scores, and the squared length of the residual that they leave.

    The residual is in any `unit`, (..., 1, 1). Null components take no part. X may be a sparse
    block from which the mean has been subtracted, and then the unit must be positive.
    """
    axes = model.live_components()
    if not is_array(X):
        rows = X / (model.scale[None, :] * (1.0 if unit is None else unit))
        scores = rows @ axes.mT
        return scores * (1.0 if unit is None else unit), rows.unexplained(scores, axes)
    rows = model.standardise(X)
    scores = matmul(rows, axes.mT)
    left = rows - matmul(scores, axes)
    return scores, row_sums((left if unit is None else safe_divide(left, unit)) ** 2)


def hotelling_t2(model: Model, shifted: Array) -> Array:
    """Return T² = Σ scoreᵢ² / λᵢ for rows from which the model's `mean` has been subtracted."""
    return row_sums(whitened(model, project(model._replace(whiten=False), shifted)) ** 2)


def q_residuals(model: Model, X: Array) -> Array:
    """Return Q, the squared length of each row's residual."""
    return _split(model, X)[1]


def distances(model: Model, X: Array) -> Array:
    """Return two columns that have no units: T², and Q over the noise variance."""
    scores, beyond = _split(model, X, model.noise_deviation[..., None, None])
    return namespace(scores).concat([row_sums(whitened(model, scores) ** 2), beyond], axis=-1)


def covariance(model: Model) -> Array:
    noise, scale = model.noise_variance[..., None, None], model.scale[..., None, :]
    axes = model.components
    loadings = model.components.mT * model.deviations[..., None, :]
    matrix = correlated(model, loadings, 1.0) @ loadings.mT - noise * axes.mT @ axes
    return (matrix + noise * backend_of(noise).identity(scale.shape[-1])) * scale * scale.mT


def _qr_of_scaled_axes(model: Model) -> tuple[Array, Array]:
    """Factor the axes in the data's units, however much those units differ."""
    backend, axes = backend_of(model.mean), model.components
    xp = backend.xp
    # Rounding at a constant column, whose scale is 1, could outweigh a column in tiny
    # units. It was measured at up to 7 ε.
    is_rounding = xp.abs(axes) < 64 * backend.epsilon(axes.dtype)
    axes = axes - stop_gradient(xp.where(is_rounding, axes, 0.0))
    # Householder's QR keeps the digits of small rows only if they come last (Cox and
    # Higham).
    rows = (axes * model.scale[..., None, :]).mT
    sizes = row_sums(xp.abs(rows) * indicator(model.deviations[..., None, :] > 0))
    order = xp.argsort(-stop_gradient(sizes), axis=-2, stable=True)

    def permuted(x: Array, places: Array) -> Array:
        return xp.take_along_axis(x, xp.broadcast_to(places, x.shape), axis=-2)

    q, r = linalg.qr(permuted(rows, order))
    return permuted(q, xp.argsort(order, axis=-2, stable=True)), r


class Gaussian:
    """A model's density in the data's own units.

    The model must be in the widest float.
    """

    def __init__(self, model: Model) -> None:
        require_orthonormal(model)
        self.model, backend = model, backend_of(model.mean)
        xp, (k, d) = backend.xp, model.components.shape[-2:]
        deviations, scale = model.deviations[..., None, :], model.scale[..., None, :]
        noise = model.noise_deviation[..., None, None]

        def log_sum(sizes: Array) -> Array:
            return row_sums(xp.log(xp.where(sizes > 0, sizes, 1.0)))

        live = row_sums(indicator(deviations > 0))
        dimensions = xp.where(noise > 0, float(d), live)
        log_volume = log_sum(scale)
        # Centred rows times `whitener.mT` are the whitened scores.
        self.whitener = safe_divide(model.divided_by_scale(model.components), deviations.mT)

        self.is_sheared = model.scaled and k and not known_true(dimensions == d)
        if self.is_sheared:
            # A singular Gaussian lies in a subspace, which scaling shears. The
            # pseudo-inverse projects on the sheared subspace at right angles, which
            # takes a QR.
            q, r = _qr_of_scaled_axes(model)
            r = xp.where((deviations > 0) & (deviations.mT > 0), r, backend.identity(k))
            sheared = safe_divide(linalg.solve(r, q.mT), deviations.mT)
            self.whitener = xp.where(dimensions < d, sheared, self.whitener)
            sheared_volume = log_sum(xp.abs(diagonal(r)))
            log_volume = xp.where(dimensions < d, sheared_volume, log_volume)

        self.whitener = correlated(model, self.whitener.mT, -0.5).mT
        # For K with a zero diagonal, log det(I + K) is -tr(K²) / 2 to second order.
        if model.correlations is not None:
            change = correlated(model, backend.identity(k), 1.0) - backend.identity(k)
            log_volume = log_volume - column_sums(row_sums(change * change)) / 4
        log_volume = log_volume + log_sum(deviations) + (d - k) * log_sum(noise)
        self.log_peak = -log_volume - dimensions * math.log(2 * math.pi) / 2

    def log_density(self, X: Array) -> Array:
        model = self.model
        if not self.is_sheared:
            return self.log_peak - row_sums(distances(model, X)) / 2
        centred = (X - model.mean[..., None, :]) - model.mean_low[..., None, :]
        beyond = _split(model, X, model.noise_deviation[..., None, None])[1]
        return self.log_peak - (row_sums(matmul(centred, self.whitener.mT) ** 2) + beyond) / 2


def precision(model: Model) -> Array:
    """Return the pseudo-inverse of `covariance`."""
    whitener, scale = Gaussian(model).whitener, model.scale[..., None, :]
    others = backend_of(scale).identity(scale.shape[-1]) - model.components.mT @ model.components
    others = safe_divide(others / scale, model.noise_deviation[..., None, None])
    return whitener.mT @ whitener + others.mT @ others
