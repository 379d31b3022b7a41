"""From eigenpairs to the kept components, with a sign that all backends agree on."""

from __future__ import annotations

import math
from typing import NamedTuple

from .._platform.backend import HOST, backend_of, cast, namespace
from .._platform.host import move
from .._platform.jit import jittable
from .._platform.standard import Array
from .._platform.tracing import known_true
from .._platform.vectors import brought
from .arithmetic import safe_divide
from .eigensolvers.contract import SolverResult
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


def variances_of(
    result: SolverResult, data: Standardised, *others: Array
) -> tuple[Variances, list[Array]]:
    """Bring a solver's variances beside the data's vectors, with 0 for those beyond its rank.

    Any other arrays come along in the same copy.
    """
    backend, values, tail = backend_of(data.rank), result.pairs.values, result.tail or ()
    if backend is HOST and result.values_read is not None:
        values = result.values_read
    values, *rest = brought([values, *tail, *others], backend)
    beyond = Tail(*rest[: len(tail)]) if tail else None
    return Variances(zeroed_beyond(values, data.rank), beyond), rest[len(tail) :]


@jittable
def leading_spectrum(
    variances: Variances, axes: Array, solver: str, null_share: Array | float
) -> Spectrum:
    """Keep the variances of these axes, and leave the others to the tail."""
    (values, beyond), count = variances, axes.shape[-2]
    tail = Tail.of(values[..., count:, :], beyond)
    return Spectrum(values[..., :count, :], axes, tail, solver, null_share)


@jittable
def fix_signs(variances: Array, axes: Array, *others: Array) -> list[Array]:
    """Flip axes, perhaps in place, so that each one's largest entry is positive.

    Any other arrays follow them in the result, and come beside the variances in the same copy.
    """
    if not axes.shape[-2]:
        return [axes, *brought([*others], backend_of(variances))]
    axes, *extremes = signed_by_largest(axes)
    above, below, *rest = brought([*extremes, *others], backend_of(variances))
    return [with_ties_settled(variances, axes, above, below), *rest]


@jittable
def signed_by_largest(axes: Array) -> tuple[Array, Array, Array]:
    """Flip axes, perhaps in place, with no regard to ties. Also return their old extremes."""
    xp = (backend := backend_of(axes)).xp
    above, below = xp.max(axes, axis=-1, keepdims=True), xp.min(axes, axis=-1, keepdims=True)
    axes *= xp.copysign(backend.full(above.shape, 1.0, axes.dtype), above + below)
    return axes, above, below


def with_ties_settled(variances: Array, axes: Array, above: Array, below: Array) -> Array:
    """Where entries of both signs tie for the largest magnitude, let the first decide."""
    backend, k = backend_of(variances), axes.shape[-2]
    xp, above, below = backend.xp, above[..., :k, :], -below[..., :k, :]
    largest, other = xp.maximum(above, below), xp.minimum(above, below)
    # Skip the two shortcuts if the vectors are on a GPU, where each would have to wait for it.
    if not backend.is_gpu and known_true(other < largest * (1 - MAX_TIE)):
        return axes
    margin = TIE_PER_SENSITIVITY * _sensitivity(variances)[..., :k, :] * largest**2
    least = largest * (1 - xp.clip(margin + MIN_TIE, max=MAX_TIE))
    if not backend.is_gpu and known_true(other < least):
        return axes
    return _signed_by_first(axes, move(least, backend_of(axes), axes.dtype))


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
