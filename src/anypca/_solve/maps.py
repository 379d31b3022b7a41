"""The maps of `projection` for a whole `Model`, with products that no device may round coarsely."""

from __future__ import annotations

from functools import partial

from .._platform.backend import namespace
from .._platform.buffers import subtract_row
from .._platform.context import spares_passes
from .._platform.jit import jittable
from .._platform.standard import Array
from .._platform.tracing import is_one_of_a_batch, known_true
from . import projection
from .correlations import rescaled
from .model import Model
from .products import LONG_RUN, matmul

# No partial sum of the mean's product then exceeds so many of its component's deviations, and so
# it adds about as much rounding as the rows' own spread does.
SMALL_MEAN = 4.0


@jittable
def project(model: Model, shifted: Array) -> Array:
    """Return the scores of rows from which `mean` has already been subtracted."""
    axes, low = model.components, model.mean_low[..., None, :]
    if model.scaled and spares_passes(shifted, axes):
        axes = model.divided_by_scale(axes)
    elif model.scaled:
        shifted, low = model.divided_by_scale(shifted), model.divided_by_scale(low)
    scores = matmul(shifted, axes.mT, LONG_RUN)
    scores = subtract_row(scores, matmul(low, axes.mT, LONG_RUN), overwrite=True)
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


def has_small_mean(model: Model) -> bool:
    """Tell whether the mean's scores can be subtracted after the product, which saves a pass."""
    if not hasattr(model.deviations, "shape") or is_one_of_a_batch(model.mean):
        return False
    xp = namespace(model.mean)
    sizes = model.divided_by_scale(xp.abs(model.mean[..., None, :])) @ xp.abs(model.components).mT
    return known_true(sizes <= SMALL_MEAN * model.deviations[..., None, :])
