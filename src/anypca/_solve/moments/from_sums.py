"""From sums about an origin to moments about the mean, and whether those can be trusted."""

from __future__ import annotations

from typing import Any

from ..._platform.backend import backend_of, namespace, widen
from ..._platform.jit import jittable
from ..._platform.standard import Array
from ..._platform.tracing import PassCount, count_passed, known_true
from ..._platform.vectors import backend_for_vectors, brought
from ..arithmetic import diagonal, two_sum
from ..source import Source
from .moments import Moments, WeightSums
from .request import MomentsRequest
from .scatter import Sums


def moments_from_sums(
    sums: Sums,
    slab: Source,
    weight_sums: WeightSums,
    unit: Array | None,
    request: MomentsRequest,
    may_use_host: bool = False,
) -> tuple[Moments, PassCount]:
    """Also count two checks: the squares are in range, and the origin was near the mean."""
    vectors, scatter = _averaged(sums, weight_sums, request.scatter)
    backend = (backend_for_vectors if may_use_host else backend_of)(vectors[0])
    bits, epsilons = 8 * slab.backend.itemsize(slab.dtype), slab.epsilons(backend)
    limits = request.largest, request.settings.scale or request.precision.in_slices
    return _moments_of(
        brought(vectors, backend), scatter, weight_sums, bits, epsilons, unit, *limits
    )


@jittable
def _averaged(sums: Sums, weight_sums: WeightSums, scatter: bool) -> tuple[list[Any], Array | None]:
    """Turn sums about an origin into averages about the mean. It may overwrite them.

    With m = E[x - origin], the scatter is E[(x - origin)(x - origin)ᵀ] - m mᵀ. Before it come four
    rows: the origin, m, the scatter's diagonal, and any rounding sensitivity.
    """
    origin, offset, second, sensitivity = sums
    xp = namespace(offset)
    offset /= weight_sums.rows
    second /= weight_sums.rows
    second -= (offset.mT if scatter else offset) * offset
    squares = xp.abs(diagonal(second) if scatter else second)
    if sensitivity is not None:
        sensitivity = sensitivity / weight_sums.rows
    if origin.dtype == xp.float32:
        origin, sensitivity = widen(origin), squares if sensitivity is None else sensitivity
    return [origin, offset, squares, sensitivity], second if scatter else None


@jittable
def _moments_of(
    vectors: list[Any],
    scatter: Array | None,
    weight_sums: WeightSums,
    bits: int,
    epsilons: Array,
    unit: Array | None,
    largest: float,
    may_be_scaled: bool,
) -> tuple[Moments, PassCount]:
    origin, offset, squares, sensitivity = vectors
    xp, (mean, mean_low) = namespace(offset), two_sum(origin, offset)
    sensitivity = 0 * squares if sensitivity is None else sensitivity
    moments = Moments(
        weight_sums, bits, mean, mean_low, squares, sensitivity, epsilons, unit, scatter
    )

    sizes = xp.abs(mean) + xp.sqrt(squares)
    sound = in_range(sizes, largest)
    if not (may_be_scaled or known_true(sound)):
        # A size of 0 may be an underflow. Unscaled, that matters only if all columns
        # are 0, but the moments from slices must serve any later scaling.
        sound = sound | ((sizes == 0) & (xp.sum(sizes, axis=-1, keepdims=True) > 0))
    return moments, count_passed(sound, offset * offset <= squares)


def is_near(moments: Moments, origin: Array) -> Array:
    """Tell whether the origin was within one standard deviation of the mean."""
    return ((moments.mean - origin) ** 2 <= moments.squares) & (moments.unit is None)


def in_range(sizes: Array, largest: float) -> Array:
    return (sizes < largest) & (sizes > 1 / largest)
