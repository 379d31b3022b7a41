"""The maps between rows and scores, for the functions, the class and the layer alike.

They read no value and use little but operators, so every compiler and exporter can trace them.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import matmul
from typing import NamedTuple, Protocol

from .._platform.backend import cast, namespace
from .._platform.context import spares_passes
from .._platform.dtypes import is_complex
from .._platform.standard import Array
from .._platform.tracing import is_in_graph
from .arithmetic import row_maxima, safe_divide
from .settings import Whiten

Multiply = Callable[[Array, Array], Array]
# This multiplies scores by the power -1/2 or 1/2 of their variances, with a ridge.
Rescale = Callable[[Array, Array, float, float], Array]


class Projector(Protocol):
    """The arrays that projecting takes. Any leading axes are a stack."""

    @property
    def components(self) -> Array: ...
    @property
    def mean(self) -> Array: ...
    @property
    def mean_low(self) -> Array: ...
    @property
    def deviations(self) -> Array: ...
    @property
    def discarded(self) -> Array | None:
        """A size that is 0 if the fit discarded no variance."""


class PlainProjector(NamedTuple):
    components: Array
    mean: Array
    mean_low: Array
    deviations: Array
    discarded: Array


def as_row(x: Array, rows: Array) -> Array:
    """Let a value for each column broadcast over the rows, unless they are a single vector."""
    return x if rows.ndim == 1 else x[..., None, :]


def divided(centred: Array, scale: Array | None, overwrite: bool = False) -> Array:
    if scale is None:
        return centred
    scale = as_row(scale, centred)
    if is_in_graph(scale):
        return safe_divide(centred, scale)
    if not overwrite:
        return centred / scale
    centred /= scale
    return centred


def standardised(model: Projector, scale: Array | None, X: Array) -> Array:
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
    return scores * sizes if power > 0 else _over(scores, sizes)


def _over(x: Array, sizes: Array) -> Array:
    """In some libraries a complex number over infinity, as in `safe_divide`, is NaN."""
    return x * safe_divide(sizes**0, sizes) if is_complex(x) else safe_divide(x, sizes)


def whitened(
    model: Projector,
    scores: Array,
    rows: Array | None,
    whiten: Whiten,
    ridge: float,
    multiply: Multiply = matmul,
    rescale: Rescale = rescaled,
) -> Array:
    """Turn the plain scores of some standardised rows into what `transform` returns."""
    if whiten != "zca":
        return rescale(scores, model.deviations, ridge, -0.5) if whiten else scores
    assert rows is not None
    return _zca(model, scores, rows, ridge, -0.5, multiply, rescale)


def _zca(
    model: Projector,
    scores: Array,
    rows: Array,
    ridge: float,
    power: float,
    multiply: Multiply,
    rescale: Rescale,
) -> Array:
    """Multiply rows by a power of C + ridge λ₁ I.

    If no variance was discarded, C is known to be 0 outside the components' span, and the ridge
    alone acts there. Otherwise those directions are left out.
    """
    sized, (k, d) = rescale(scores, model.deviations, ridge, power), model.components.shape[-2:]
    if not ridge or k in (0, d) or model.discarded is None:
        return multiply(sized, model.components)
    size = row_maxima(model.deviations) * ridge**0.5
    size = as_row(namespace(size).where(model.discarded[..., None] == 0, size, 0.0), rows)
    inside, whole = (x * size if power > 0 else _over(x, size) for x in (scores, rows))
    return multiply(sized - inside, model.components) + whole


def adjoint(x: Array) -> Array:
    return namespace(x).conj(x).mT if is_complex(x) else x.mT


def project(model: Projector, scale: Array | None, X: Array, whiten: Whiten, ridge: float) -> Array:
    """Return the scores in the type of their product, which autocast may have chosen."""
    rows, low = X - as_row(model.mean, X), as_row(model.mean_low, X)
    if whiten != "zca" and spares_passes(rows, model.components):
        axes = divided(model.components, scale).mT
        scores = rows @ axes
        scores -= low @ axes
    else:
        rows -= low
        rows = divided(rows, scale, overwrite=True)
        scores = rows @ adjoint(model.components)
    return cast(whitened(model, scores, rows, whiten, ridge), scores.dtype) if whiten else scores


def rebuild(
    model: Projector,
    scale: Array | None,
    given: Array,
    whiten: Whiten,
    ridge: float,
    multiply: Multiply = matmul,
    rescale: Rescale = rescaled,
) -> Array:
    """Undo `project`, as far as the components can."""
    if whiten == "zca":
        scores = multiply(given, adjoint(model.components))
        rows, dtype = _zca(model, scores, given, ridge, 0.5, multiply, rescale), scores.dtype
    else:
        scores = rescale(given, model.deviations, ridge, 0.5) if whiten else given
        dtype = (rows := multiply(scores, model.components)).dtype
    return cast(unstandardised(model, scale, rows), dtype)


def unstandardised(model: Projector, scale: Array | None, rows: Array) -> Array:
    rows = rows if scale is None else rows * as_row(scale, rows)
    return (rows + as_row(model.mean_low, rows)) + as_row(model.mean, rows)
