"""Step 4: from eigenpairs to components, with their number and their signs."""

from __future__ import annotations

import math
from typing import NamedTuple

from .._platform.backend import backend_of, cast, namespace
from .._platform.stages import stage
from .._platform.standard import Array
from .._platform.tracing import surely
from .arithmetic import divide, max_across
from .operators import Operator
from .pairs import Found, Tail
from .rank import count_kept
from .settings import Settings

# Entries tie when float32 rounding could swap them. The margin is the same for
# every type, so that all agree, and grows as a variance nears its neighbour.
LEAST_TIE, TIE_PER_SENSITIVITY, LARGEST_TIE = 3e-5, 4e-6, 1e-3


class Spectrum(NamedTuple):
    """The kept components, in working units."""

    variances: Array  # (..., k, 1)
    axes: Array  # (..., k, d)
    tail: Tail
    solver: str
    correlations: Array | None = None  # of tied scores: zeros, with a derivative


def keep(operator: Operator, found: Found, settings: Settings, spare: int) -> Spectrum:
    moments, values = operator.data.moments, found.pairs.values
    count = count_kept(values, operator.data, settings) + spare
    count = min(count, values.shape[-2], moments.mass.rows, moments.width)
    return _cut(operator.axes(found.pairs.leading(count)), found)


@stage
def _cut(axes: Array, found: Found) -> Spectrum:
    values, count = found.pairs.values, axes.shape[-2]
    tail = Tail.of(values[..., count:, :], found.beyond)
    return Spectrum(values[..., :count, :], signed(axes, values), tail, found.solver)


def signed(axes: Array, variances: Array) -> Array:
    """Flip axes in place, so that each one's largest entry is positive."""
    if axes.shape[-2]:
        axes *= 1 - 2 * cast(_leads_negative(axes, variances), axes.dtype)
    return axes


def _leads_negative(axes: Array, variances: Array) -> Array:
    """Whether the first entry that ties for the largest magnitude is negative."""
    xp = namespace(axes)
    above, below = max_across(axes), -xp.min(axes, axis=-1, keepdims=True)
    largest, other = xp.maximum(above, below), xp.minimum(above, below)
    looks = not backend_of(axes).accelerated  # there, a look costs more than it saves
    if looks and surely(other < largest * (1 - LARGEST_TIE)):
        return below > above
    sensitivity = _sensitivity(variances)[..., : axes.shape[-2], :]
    margin = TIE_PER_SENSITIVITY * cast(sensitivity, axes.dtype) * largest**2
    least = largest * (1 - xp.clip(margin + LEAST_TIE, max=LARGEST_TIE))
    if looks and surely(other < least):
        return below > above
    first = xp.argmax(cast(xp.abs(axes) >= least, xp.int8), axis=-1, keepdims=True)
    return xp.take_along_axis(axes, first, axis=-1) < 0


def _sensitivity(variances: Array) -> Array:
    """Each variance over the gap to its nearest neighbour."""
    xp = namespace(variances)
    edge = backend_of(variances).full((*variances.shape[:-2], 1, 1), math.inf)
    gaps = variances[..., :-1, :] - variances[..., 1:, :]
    gaps = xp.concat([edge, gaps, edge], axis=-2)
    return divide(variances, xp.minimum(gaps[..., :-1, :], gaps[..., 1:, :]))
