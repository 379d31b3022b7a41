"""The maps between rows and scores, for the functions, the class and the layer alike.

They read no value and use little but operators, so every compiler and exporter can trace them.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import matmul
from typing import Protocol

from .._platform.backend import namespace
from .._platform.standard import Array
from .._platform.tracing import is_in_graph
from .arithmetic import row_maxima, safe_divide
from .settings import Whiten

Multiply = Callable[[Array, Array], Array]
# This multiplies scores by the power -1/2 or 1/2 of their variances, with a ridge.
Rescale = Callable[[Array, Array, float, float], Array]


class Axes(Protocol):
    """The arrays that projecting takes. Any leading axes are a stack."""

    @property
    def components(self) -> Array: ...
    @property
    def mean(self) -> Array: ...
    @property
    def mean_low(self) -> Array: ...
    @property
    def deviations(self) -> Array: ...


def as_row(x: Array, rows: Array) -> Array:
    """Let a value for each column broadcast over the rows, unless they are a single vector."""
    return x if rows.ndim == 1 else x[..., None, :]


def divided(centred: Array, scale: Array | None) -> Array:
    if scale is None:
        return centred
    scale = as_row(scale, centred)
    return safe_divide(centred, scale) if is_in_graph(scale) else centred / scale


def standardised(model: Axes, scale: Array | None, X: Array) -> Array:
    return divided((X - as_row(model.mean, X)) - as_row(model.mean_low, X), scale)


def ridged(deviations: Array, ridge: float) -> Array:
    """Return √(λ + ridge λ₁) for each component, without a square that could overflow."""
    if not (ridge and deviations.shape[-1]):
        return deviations
    top = row_maxima(deviations)  # Assigned components can be in any order.
    return top * namespace(top).sqrt(safe_divide(deviations, top) ** 2 + ridge)


def rescaled(scores: Array, deviations: Array, ridge: float, power: float) -> Array:
    """Whiten scores, or with a positive power undo that. A null component scores 0."""
    sizes = as_row(ridged(deviations, ridge), scores)
    return scores * sizes if power > 0 else safe_divide(scores, sizes)


def whitened(
    model: Axes,
    scores: Array,
    whiten: Whiten,
    ridge: float,
    multiply: Multiply = matmul,
    rescale: Rescale = rescaled,
) -> Array:
    """Turn plain scores into what `transform` returns."""
    scores = rescale(scores, model.deviations, ridge, -0.5) if whiten else scores
    return multiply(scores, model.components) if whiten == "zca" else scores


def project(model: Axes, scale: Array | None, X: Array, whiten: Whiten, ridge: float) -> Array:
    return whitened(model, standardised(model, scale, X) @ model.components.mT, whiten, ridge)


def rebuild(
    model: Axes,
    scale: Array | None,
    scores: Array,
    whiten: Whiten,
    ridge: float,
    multiply: Multiply = matmul,
    rescale: Rescale = rescaled,
) -> Array:
    """Undo `project`, as far as the components can."""
    scores = multiply(scores, model.components.mT) if whiten == "zca" else scores
    scores = rescale(scores, model.deviations, ridge, 0.5) if whiten else scores
    return unstandardised(model, scale, multiply(scores, model.components))


def unstandardised(model: Axes, scale: Array | None, rows: Array) -> Array:
    rows = rows if scale is None else rows * as_row(scale, rows)
    return (rows + as_row(model.mean_low, rows)) + as_row(model.mean, rows)
