"""The model as a Gaussian (probabilistic PCA), and distances from its centre.

It has the kept variances along the components and the noise variance in every other
direction. Directions of variance 0 are left out.
"""

from __future__ import annotations

import math

from .._platform.backend import backend_of, namespace
from .._platform.host import linalg
from .._platform.standard import Array
from .._platform.tracing import surely
from .._solve.arithmetic import diagonal, divide, ones_where, sum_across, sum_down
from .model import Model


def _split(model: Model, X: Array) -> tuple[Array, Array]:
    """Each row's scores, and what they leave of it."""
    standardised = model.standardise(X)
    scores = standardised @ model.components.mT
    return scores, standardised - scores @ model.components


def hotelling_t2(model: Model, X: Array) -> Array:
    return sum_across(model.whitened(model.standardise(X) @ model.components.mT) ** 2)


def q_residuals(model: Model, X: Array) -> Array:
    return sum_across(_split(model, X)[1] ** 2)


def distances(model: Model, X: Array) -> Array:
    """T², and Q over the noise variance, as two columns. Both are free of units."""
    scores, residuals = _split(model, X)
    within = model.whitened(scores)
    beyond = divide(residuals, model.noise_deviation[..., None, None])
    parts = [sum_across(part**2) for part in (within, beyond)]
    return namespace(X).concat(parts, axis=-1)


def covariance(model: Model) -> Array:
    noise, scale = model.noise_variance[..., None, None], model.scale[..., None, :]
    axes, loadings = (
        model.components,
        model.components.mT * model.deviations[..., None, :],
    )
    matrix = model.correlated(loadings, 1.0) @ loadings.mT - noise * axes.mT @ axes
    return (
        (matrix + noise * backend_of(noise).identity(scale.shape[-1]))
        * scale
        * scale.mT
    )


class Gaussian:
    """A model's density in the data's own units. Takes a model in the widest float."""

    def __init__(self, model: Model) -> None:
        self.model, backend = model, backend_of(model.mean)
        xp, (k, d) = backend.xp, model.components.shape[-2:]
        deviations, scale = model.deviations[..., None, :], model.scale[..., None, :]
        noise = model.noise_deviation[..., None, None]

        def log_sum(sizes: Array) -> Array:
            return sum_across(xp.log(xp.where(sizes > 0, sizes, 1.0)))

        live = sum_across(ones_where(deviations > 0))
        dimensions = xp.where(noise > 0, float(d), live)
        log_volume = log_sum(scale)
        # Rows @ whitener.mT are the whitened scores.
        self.whitener = divide(model.scaled_down(model.components), deviations.mT)

        if model.scaled and k and not surely(dimensions == d):
            # Scaling shears the subspace that a singular Gaussian lives on, and the
            # pseudo-inverse projects on that subspace at right angles.
            q, r = linalg.qr((model.components * scale).mT)
            r = xp.where((deviations > 0) & (deviations.mT > 0), r, backend.identity(k))
            sheared = divide(linalg.solve(r, q.mT), deviations.mT)
            self.whitener = xp.where(dimensions < d, sheared, self.whitener)
            sheared_volume = log_sum(xp.abs(diagonal(r)))
            log_volume = xp.where(dimensions < d, sheared_volume, log_volume)

        self.whitener = model.correlated(self.whitener.mT, -0.5).mT
        if model.correlations is not None:  # log det(I + K) is -tr(K²) / 2
            change = model.correlated(backend.identity(k), 1.0) - backend.identity(k)
            log_volume = log_volume - sum_down(sum_across(change * change)) / 4
        log_volume = log_volume + log_sum(deviations) + (d - k) * log_sum(noise)
        self.log_peak = -log_volume - dimensions * math.log(2 * math.pi) / 2

    def log_density(self, X: Array) -> Array:
        model = self.model
        centred = (X - model.mean[..., None, :]) - model.mean_low[..., None, :]
        noise = model.noise_deviation[..., None, None]
        beyond = divide(_split(model, X)[1], noise)
        squares = sum_across((centred @ self.whitener.mT) ** 2)
        return self.log_peak - (squares + sum_across(beyond**2)) / 2


def precision(model: Model) -> Array:
    whitener, scale = Gaussian(model).whitener, model.scale[..., None, :]
    others = (
        backend_of(scale).identity(scale.shape[-1])
        - model.components.mT @ model.components
    )
    others = divide(others / scale, model.noise_deviation[..., None, None])
    return whitener.mT @ whitener + others.mT @ others
