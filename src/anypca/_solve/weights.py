"""Checking the weights of rows."""

from __future__ import annotations

import math
from typing import Any

from .._platform.backend import Backend, backend_of, namespace
from .._platform.context import gathered
from .._platform.dtypes import float_type_on
from .._platform.host import move
from .._platform.standard import Array, Shape
from .._platform.tracing import known_false
from .moments.moments import WeightSums
from .source import ROWS

MAX_TOTAL_WEIGHT = 1e36  # A model holds the sum of the weights, perhaps in float32.
BAD_WEIGHTS = (
    "sample_weight has a negative, NaN or infinite value; each weight must be a finite number of "
    "at least 0."
)


def weights_column(
    weights: Array,
    shape: Shape,
    backend: Backend,
    *,
    reads_values: bool = True,
    broadcasts: bool = False,
) -> Array:
    """Check weights for data of this shape, and make them a column on its device.

    Without `reads_values`, a bad weight becomes NaN and does not raise. With `broadcasts`, any
    axis of a stack may be absent or of length 1.
    """
    xp = backend.xp
    float_type_on(backend_of(weights), weights.dtype, "sample_weight")
    given, needed = tuple(weights.shape), shape[:-1]
    fits = given in ((), needed[-1:], needed)
    if broadcasts and not fits and len(given) <= len(needed) and given[-1] == needed[-1]:
        fits = all(x in (1, y) for x, y in zip(given, needed[-len(given) :], strict=True))
    if not fits:
        shared = f", or {needed[-1:]} for all matrices alike" * (len(needed) > 1)
        raise ValueError(
            f"sample_weight has shape {given}; X of shape {shape} "
            f"needs one weight per row, shape {needed}{shared}."
        )
    weights = move(gathered(weights), backend, backend.widest_float)
    if weights.ndim != 1 and given != needed:
        weights = xp.broadcast_to(weights, needed if weights.ndim else needed[-1:])
    if not reads_values:  # An infinite weight becomes NaN as it is divided by the total.
        return xp.where(weights >= 0, weights, math.nan)[..., None]
    if known_false(xp.isfinite(weights) & (weights >= 0)):
        raise ValueError(BAD_WEIGHTS)
    if known_false(xp.sum(weights / MAX_TOTAL_WEIGHT, axis=-1) < 1):
        raise ValueError(
            f"sample_weight sums to over {MAX_TOTAL_WEIGHT:g}, and weights count as "
            "numbers of rows. Rescale them."
        )
    return weights[..., None]


def require_two_weighted_rows(weights: Array) -> int:
    """Count the rows of positive weight, and raise if there are fewer than two."""
    counts = namespace(weights).count_nonzero(weights, axis=ROWS)
    if known_false(counts > 0):
        raise ValueError(
            f"Every sample_weight{_in_first_failing(counts[..., 0] > 0)} is zero, or too small for "
            "the device's widest float; at least 2 must be positive."
        )
    weight_sums = WeightSums.of(weights, weights.shape[ROWS])
    dof = backend_of(weights).full((1, 1), 0.0) + weight_sums.dof
    if known_false(enough := (counts[..., 0] > 1) & (dof[..., 0, 0] > 0)):
        raise ValueError(
            f"sample_weight puts all its weight{_in_first_failing(enough)} on 1 sample, and a "
            "variance needs at least 2 rows."
        )
    return weight_sums.rows


def _in_first_failing(passes: Array) -> str:
    """Name the first matrix of a stack that fails, or return "" if there is no stack."""
    if not passes.ndim:
        return ""
    xp: Any = namespace(passes)
    places = ", ".join(str(int(x[0])) for x in xp.nonzero(~passes))
    return f" in matrix {places} of the stack"
