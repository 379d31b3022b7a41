"""Whitening whose derivatives are right after a differentiable fit.

Scores with tied variances have correlations K that are 0, but have derivatives. Any other model has
no such correlations, and for it these functions do only the plain division.
"""

from __future__ import annotations

from functools import partial

from .._platform.standard import Array
from .._platform.tracing import stop_gradient
from . import projection
from .arithmetic import safe_divide
from .model import Model


def correlated(model: Model, scores: Array, power: float, shares: Array | None = None) -> Array:
    """Multiply whitened scores by a power of their correlation matrix I + K.

    It uses the series of (I + K)^p to second order. With a ridge, each score keeps only its `share`
    of K.
    """
    if model.correlations is None or model.correlated_axes is None:
        return scores
    signs = stop_gradient(model.components) @ model.correlated_axes.mT
    change = signs @ model.correlations @ signs.mT
    change = change if shares is None else change * shares * shares.mT
    step = power * scores @ change
    return scores + step + (power - 1) / 2 * step @ change


def whitened(model: Model, scores: Array) -> Array:
    """Whiten scores without any ridge, as the likelihood needs."""
    return correlated(model, safe_divide(scores, model.deviations[..., None, :]), -0.5)


def rescaled(model: Model, scores: Array, deviations: Array, ridge: float, power: float) -> Array:
    """Do `projection.rescaled`, with those derivatives."""
    sized = partial(projection.rescaled, deviations=deviations, ridge=ridge, power=power)
    if model.correlations is None:
        return sized(scores)
    shares = None
    if ridge:
        shares = safe_divide(deviations, projection.ridged(deviations, ridge))[..., None, :]
    before = correlated(model, sized(scores), power, shares)
    after = sized(correlated(model, scores, power, shares))
    if model.whiten == "zca":  # ZCA needs the symmetric square root.
        return (before + after) / 2
    return after if power > 0 else before
