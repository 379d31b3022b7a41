"""Moments as six plain arrays, which compiled loops can carry. `functional.Moments` lists them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._platform.backend import backend_of, cast, namespace, widen
from ..._platform.standard import Array
from ..two_floats import TwoFloats
from .moments import Moments, WeightSums
from .unchecked import moments_of


def packed(own: Moments) -> list[Any]:
    """Drop the axis that the solver keeps on each value for a feature."""
    xp, sums, scatter = namespace(own.mean), [*own.weight_sums], own.scatter
    if isinstance(scatter, TwoFloats):
        sums, scatter = [*sums, 0 * sums[0]], xp.concat(scatter, axis=-2)
    epsilon = cast(own.epsilon, xp.float32 if own.result_bits == 32 else xp.float64)
    rows = (xp.concat(sums, axis=-1), own.mean, own.mean_low, epsilon)  # type: ignore[arg-type]
    weights, mean, mean_low, epsilon = (x[..., 0, :] for x in rows)
    unit = xp.ones_like(mean) if own.unit is None else own.unit[..., 0, :]
    return [weights, mean, mean_low, scatter, unit, epsilon]


def unpacked(state: Sequence[Array]) -> Moments:
    *sums, scatter, unit, epsilon = state
    backend, d = backend_of(scatter), scatter.shape[-1]
    # A checkpoint may have been cast, as an optimizer does to its state.
    weights, mean, mean_low = (widen(x)[..., None, :] for x in sums)
    whole: Any = widen(scatter)
    if not backend.has_float64:
        whole = TwoFloats(whole[..., :d, :], whole[..., d:, :])
    # Float32 rows cannot leave the range of float64, so their unit is always 1.
    has_unit = epsilon.dtype == backend.widest_float
    bits = 64 if has_unit and backend.has_float64 else 32
    own_unit = unit[..., None, :] if has_unit else None
    totals = WeightSums._make(_entries(weights)[:4])
    return moments_of(totals, bits, mean, mean_low, epsilon[..., None, :], own_unit, whole)


def merged(first: Sequence[Array], second: Sequence[Array], decay: Any) -> list[Any]:
    """Merge packed moments, after multiplying the first one's weights by a decay, if not None."""
    a, b = unpacked(first), unpacked(second)
    if decay is not None:
        a = a._replace(weight_sums=a.weight_sums.times(decay))
    has_float64 = backend_of(a.mean).has_float64
    whole = a.merge(b, compensated=a.unit is not None or b.unit is not None)
    weights, *others = packed(whole)
    if not has_float64:
        weights = _without_rounding(first[0], second[0], weights, 1.0 if decay is None else decay)
    return [weights, *others]


def _without_rounding(first: Array, second: Array, merged: Array, decay: Any) -> Array:
    """Add up the weights again in two floats, since one stops counting at 2²⁴ rows."""
    xp = namespace(merged)
    *parts, (rows, heaviest, others, squares, low) = (
        _entries(x[..., None, :]) for x in (first, second, merged)
    )
    a, b = (TwoFloats(x[2], x[4]) + TwoFloats.of(x[1]) for x in parts)
    exact = a * (low + decay) + b - TwoFloats.of(heaviest)
    # Where the heaviest row has most of the weight, that difference has cancelled.
    others, low = (xp.where(others > heaviest, *x) for x in zip(exact, (others, low), strict=True))
    return xp.concat([rows, heaviest, others, squares, low], axis=-1)[..., 0, :]


def _entries(weights: Array) -> list[Array]:
    return [weights[..., i : i + 1] for i in range(weights.shape[-1])]
