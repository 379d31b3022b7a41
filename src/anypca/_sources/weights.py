"""Checking `sample_weight`."""

from __future__ import annotations

from typing import Any

from .._platform.backend import Backend, backend_of, namespace
from .._platform.host import move
from .._platform.standard import Array, Shape
from .._platform.tracing import fails
from .._solve.source import ROWS
from .._solve.weights import Mass
from .values import as_array, computed, float_type_on

HEAVIEST = 1e36  # a model holds the weights' sum, perhaps in float32


def checked_weights(given: Any, shape: Shape, backend: Backend) -> Array | None:
    """A column for data of this shape, in its library and on its device."""
    if given is None:
        return None
    xp, weights = backend.xp, as_array(computed(given), "sample_weight")
    float_type_on(backend_of(weights), weights.dtype, "sample_weight")
    if tuple(weights.shape) not in ((), shape[ROWS:-1], shape[:-1]):
        raise ValueError(
            f"sample_weight has shape {tuple(weights.shape)}; X of shape {shape} "
            f"needs one weight per row, shape {shape[:-1]}."
        )
    weights = move(weights, backend, backend.wide)
    if fails(xp.isfinite(weights) & (weights >= 0)):
        raise ValueError(
            "sample_weight has a negative, NaN or infinite value; each weight must be "
            "a finite number of at least 0."
        )
    weights = weights if weights.ndim else xp.broadcast_to(weights, (shape[ROWS],))
    if fails(xp.sum(weights / HEAVIEST, axis=-1) < 1):
        raise ValueError(
            f"sample_weight sums to over {HEAVIEST:g}, and weights count as numbers of "
            "rows. Rescale them."
        )
    return weights[..., None]


def require_spread(weights: Array) -> int:
    """Refuse weights that leave fewer than two rows. Returns how many they leave."""
    counts = namespace(weights).count_nonzero(weights, axis=ROWS)
    if fails(counts > 0):
        raise ValueError(
            "Every sample_weight is zero, or too small for the device's widest float; "
            "at least 2 must be positive."
        )
    mass = Mass.of(weights, weights.shape[ROWS])
    freedom = backend_of(weights).full((), 0.0) + mass.freedom
    if fails(counts > 1) or fails(freedom > 0):
        raise ValueError(
            "sample_weight puts all its weight on 1 sample, and a variance needs at "
            "least 2 rows."
        )
    return mass.rows
