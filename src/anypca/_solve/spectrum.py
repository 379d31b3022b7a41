"""From eigenpairs to the kept components, with a sign that all backends agree on."""

from __future__ import annotations

import math
from typing import NamedTuple

from .._platform.backend import backend_of, cast, namespace
from .._platform.host import move
from .._platform.jit import jittable
from .._platform.standard import Array
from .._platform.tracing import known_true
from .._platform.vectors import brought
from .arithmetic import safe_divide
from .eigensolvers.dense import zeroed_beyond
from .eigensolvers.tail import Tail, Variances
from .moments.standardise import Standardised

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


def variances_of(values: Array, tail: Tail | None, data: Standardised) -> Variances:
    """Bring a solver's variances beside the data's vectors, with 0 for those beyond its rank."""
    values, *beyond = brought([values, *(tail or ())], backend_of(data.rank))
    return Variances(zeroed_beyond(values, data.rank), Tail(*beyond) if beyond else None)


@jittable
def leading_spectrum(
    variances: Variances, axes: Array, solver: str, null_share: Array | float
) -> Spectrum:
    """Keep the variances of these axes, and leave the others to the tail."""
    (values, beyond), count = variances, axes.shape[-2]
    tail = Tail.of(values[..., count:, :], beyond)
    return Spectrum(values[..., :count, :], fix_signs(axes, values), tail, solver, null_share)


def fix_signs(axes: Array, variances: Array) -> Array:
    """Flip axes, perhaps in place, so that each one's largest entry is positive.

    If several entries tie for the largest magnitude, the first decides.
    """
    if not axes.shape[-2]:
        return axes
    backend, extremes = backend_of(variances), _extremes(axes)
    xp, (above, below) = backend.xp, brought(extremes, backend)
    largest, other = xp.maximum(above, -below), xp.minimum(above, -below)
    # Skip the two shortcuts if the vectors are on a GPU, where each would have to wait for it.
    if backend.is_gpu or not known_true(other < largest * (1 - MAX_TIE)):
        sensitivity = _sensitivity(variances)[..., : axes.shape[-2], :]
        margin = TIE_PER_SENSITIVITY * sensitivity * largest**2
        least = largest * (1 - xp.clip(margin + MIN_TIE, max=MAX_TIE))
        if backend.is_gpu or not known_true(other < least):
            return _signed_by_first(axes, move(least, backend_of(axes), axes.dtype))
    axes *= namespace(axes).sign(extremes[0] + extremes[1])
    return axes


@jittable
def _extremes(axes: Array) -> list[Array]:
    xp = namespace(axes)
    return [xp.max(axes, axis=-1, keepdims=True), xp.min(axes, axis=-1, keepdims=True)]


@jittable
def _signed_by_first(axes: Array, least: Array) -> Array:
    """Make each axis positive in its first entry that has at least this magnitude."""
    xp = namespace(axes)
    first = xp.argmax(cast(xp.abs(axes) >= least, xp.int8), axis=-1, keepdims=True)
    axes *= xp.sign(xp.take_along_axis(axes, first, axis=-1))
    return axes


def _sensitivity(variances: Array) -> Array:
    """Divide each variance by the gap to its nearest neighbour."""
    xp = namespace(variances)
    edge = backend_of(variances).full((*variances.shape[:-2], 1, 1), math.inf)
    gaps = variances[..., :-1, :] - variances[..., 1:, :]
    gaps = xp.concat([edge, gaps, edge], axis=-2)
    return safe_divide(variances, xp.minimum(gaps[..., :-1, :], gaps[..., 1:, :]))
