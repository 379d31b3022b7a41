"""The maps of `projection` for a whole `Model`, with products that no device may round coarsely."""

from __future__ import annotations

from functools import partial

from .._platform.buffers import subtract_row
from .._platform.jit import jittable
from .._platform.standard import Array
from . import projection
from .correlations import rescaled
from .model import Model
from .products import matmul


@jittable
def project(model: Model, shifted: Array) -> Array:
    """Return the scores of rows from which `mean` has already been subtracted."""
    axes, low = model.components.mT, model.mean_low[..., None, :]
    if model.scaled:
        shifted, low = model.divided_by_scale(shifted), model.divided_by_scale(low)
    scores = subtract_row(matmul(shifted, axes), matmul(low, axes), overwrite=True)
    return whiten_if_asked(model, scores) if model.whiten else scores


def whiten_if_asked(model: Model, scores: Array, rows: Array | None = None) -> Array:
    """Turn plain scores into what `transform` returns. ZCA needs the standardised rows too."""
    options = (model.whiten, model.ridge, matmul, partial(rescaled, model))
    return projection.whitened(model, scores, rows, *options)


@jittable
def zca(model: Model, X: Array) -> Array:
    rows = model.standardise(X)
    return whiten_if_asked(model, matmul(rows, model.components.mT), rows)


@jittable
def rebuild(model: Model, scores: Array) -> Array:
    options = (model.whiten, model.ridge, matmul, partial(rescaled, model))
    return projection.rebuild(model, model.divisor, scores, *options)


@jittable
def residuals(model: Model, X: Array) -> Array:
    left = model.standardise(X)
    left = left - matmul(matmul(left, model.components.mT), model.components)
    return left * model.scale[..., None, :] if model.scaled else left
