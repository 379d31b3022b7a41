"""From eigenpairs to the kept components, with a sign that all backends agree on."""

from __future__ import annotations

import math
from typing import NamedTuple

from .._platform.backend import backend_of, cast, namespace
from .._platform.jit import jittable
from .._platform.standard import Array
from .._platform.tracing import known_true
from .._platform.vectors import record_brought
from .arithmetic import row_maxima, safe_divide
from .eigensolvers.contract import SolverResult
from .eigensolvers.tail import Tail
from .operators.base import Operator
from .rank import count_kept
from .settings import Settings

# Two entries of a component tie if float32 rounding could swap them. The margin is the
# same for every float type, and grows as the component's variance nears its
# neighbour's.
MIN_TIE, TIE_PER_SENSITIVITY, MAX_TIE = 3e-5, 4e-6, 1e-3


class Spectrum(NamedTuple):
    """The kept components and their variances, in the units of A."""

    variances: Array  # (..., k, 1)
    axes: Array  # (..., k, d)
    tail: Tail
    solver: str
    null_share: Array | float  # This is as in `Operator.null_share`.
    # In a differentiable fit, these are the correlations among tied scores. They are 0,
    # but have derivatives.
    correlations: Array | None = None


def select_components(
    operator: Operator, result: SolverResult, settings: Settings, spare: int
) -> Spectrum:
    """Keep as many components as `n_components` asks for, and `spare` more."""
    moments, values = operator.data.moments, result.pairs.values
    count = count_kept(values, operator.data, settings) + spare
    count = min(count, values.shape[-2], moments.weight_sums.most_rows, moments.width)
    axes = operator.axes(result.pairs.leading(count))
    tail = result.tail and record_brought(result.tail, backend_of(values))
    return _leading_spectrum(axes, values, tail, result.solver, operator.null_share())


@jittable
def _leading_spectrum(
    axes: Array, values: Array, beyond: Tail | None, solver: str, null_share: Array | float
) -> Spectrum:
    count = axes.shape[-2]
    tail = Tail.of(values[..., count:, :], beyond)
    return Spectrum(values[..., :count, :], fix_signs(axes, values), tail, solver, null_share)


def fix_signs(axes: Array, variances: Array) -> Array:
    """Flip axes in place, so that each one's largest entry is positive."""
    if axes.shape[-2]:
        axes *= 1 - 2 * cast(_leads_negative(axes, variances), axes.dtype)
    return axes


def _leads_negative(axes: Array, variances: Array) -> Array:
    """Tell whether the first entry that ties for the largest magnitude is negative."""
    xp = namespace(axes)
    above, below = row_maxima(axes), -xp.min(axes, axis=-1, keepdims=True)
    largest, other = xp.maximum(above, below), xp.minimum(above, below)
    # On a GPU, skip the two shortcuts: each forces a host synchronisation.
    on_cpu = not backend_of(axes).is_gpu
    if on_cpu and known_true(other < largest * (1 - MAX_TIE)):
        return below > above
    sensitivity = _sensitivity(variances)[..., : axes.shape[-2], :]
    margin = TIE_PER_SENSITIVITY * cast(sensitivity, axes.dtype) * largest**2
    least = largest * (1 - xp.clip(margin + MIN_TIE, max=MAX_TIE))
    if on_cpu and known_true(other < least):
        return below > above
    first = xp.argmax(cast(xp.abs(axes) >= least, xp.int8), axis=-1, keepdims=True)
    return xp.take_along_axis(axes, first, axis=-1) < 0


def _sensitivity(variances: Array) -> Array:
    """Divide each variance by the gap to its nearest neighbour."""
    xp = namespace(variances)
    edge = backend_of(variances).full((*variances.shape[:-2], 1, 1), math.inf)
    gaps = variances[..., :-1, :] - variances[..., 1:, :]
    gaps = xp.concat([edge, gaps, edge], axis=-2)
    return safe_divide(variances, xp.minimum(gaps[..., :-1, :], gaps[..., 1:, :]))
