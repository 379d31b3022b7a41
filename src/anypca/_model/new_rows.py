"""What T² and Q will be like on new rows, estimated from a fitted spectrum.

A sample's components fit its own rows better than new ones, by a share that grows with
d / n. All variances here are multiples of the model's noise variance.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[Any]
CONTOUR_POINTS = 512
LEAST_FREEDOM = 8  # for an F distribution to have a third moment, with some room


class Expected(NamedTuple):
    gains: Numbers  # each kept component's variance on new rows, over its fitted one
    q_mean: float
    q_second: float  # θ₂ / θ₁², where θₚ sums the p-th powers of the variances in Q
    q_third: float


def expected(
    kept: Numbers,
    tail: Numbers,
    counts: Numbers,
    n: float,
    seen: float,
    d: int,
) -> Expected:
    """`seen` is the share of cells from which the tail is known."""
    k = len(kept)
    tail, counts = tail[tail * counts > 0], counts[tail * counts > 0]
    if not counts @ tail > 0:  # the holes' uncertainty is all that is left
        return Expected(np.ones(k), d - k, 1 / (d - k), 1 / (d - k) ** 2)
    spread = kept
    if seen < 1:  # Filling drew the components that are noise toward its level.
        level = (1 - seen * (counts @ tail) / (d - k)) / (1 - seen)
        unfilled = np.maximum(level + (kept - level) / seen, tail[0])
        spread = np.where(unfilled < 3 * tail[0], unfilled, kept)
        tail = (
            tail
            * max(d - k - np.sum(spread - kept), counts @ tail / 2)
            / (counts @ tail)
        )
        spread = np.maximum(spread, tail[0])

    t2_mean, q_mean = _means_on_new_rows(spread, tail, counts, n - 1)
    gains = _gains_on_new_rows(spread, tail, counts, n - 1)
    gains *= t2_mean * (n - 1 - k) / (n - 1) / (gains.sum() or 1) * spread / kept

    second, third = (float(counts @ (tail / (counts @ tail)) ** p) for p in (2, 3))
    # Sampling spreads the variances out, which adds these terms to the two sums.
    freedom, flat = max(n - 1 - k, 1), 1 / (d - k)
    second = max(second - 1 / freedom, flat)
    third = np.clip(third - 3 * second / freedom - freedom**-2, second**2, second**1.5)

    # Each component that stands above the noise is tilted, and leaks into Q. As a share
    # of the noise, the leaks add up to χ²(leaks) / χ²(f), whose moments these are.
    leaks, f = np.sum(1 - tail[0] / spread), max(freedom * seen, LEAST_FREEDOM)
    leaked = leaks / (f - 2)
    leak_second = leaked * (leaks + f - 2) / ((f - 2) * (f - 4))
    leak_third = leak_second * (2 * leaks + f - 2) / ((f - 2) * (f - 6))
    # They lie in the same directions as the noise, whose own size is an estimate.
    more = leaked + 1 / (2 * freedom)
    third = third * (1 + 3 * more) + 3 * second * leak_second + leak_third
    second = second * (1 + 2 * more) + leak_second
    q_mean *= (n + 1) / n * (1 + leaked) / (1 + leaked * seen)
    return Expected(
        gains, q_mean, second / (1 + leaked) ** 2, third / (1 + leaked) ** 3
    )


def _gains_on_new_rows(
    kept: Numbers, tail: Numbers, counts: Numbers, freedom: float
) -> Numbers:
    """About each component's true variance over its fitted one (Ledoit and Wolf)."""
    variances, counts = np.r_[kept, tail], np.r_[np.ones_like(kept), counts]
    smoothed = kept * (1 + 1j * freedom ** (-1 / 3))
    g = (counts * variances) @ (1 / np.subtract.outer(variances, smoothed))
    return np.asarray(1 / abs(1 - g / freedom) ** 2)


def _means_on_new_rows(
    kept: Numbers, tail: Numbers, counts: Numbers, freedom: float
) -> tuple[float, float]:
    """Estimate the means of T² and of Q from the sample's variances λ alone.

    For the true covariance Σ and the sample's S, tr Σ(S - z)⁻¹ is close to
    g / (1 - g / freedom), where g = Σ λ / (λ - z) (Ledoit and Péché). Its poles lie one
    below each λ, and their residues are the true variances along the components. A
    circle that parts the kept poles from the others sums each group.
    """
    if len(kept) == 0:
        return 0.0, float(counts @ tail)
    variances, counts = np.r_[kept, tail], np.r_[np.ones_like(kept), counts]

    def g(z: Any) -> Any:
        return (counts * variances) @ (1 / np.subtract.outer(variances, z))

    def pole_between(low: float, high: float) -> float:
        for _ in range(50):
            middle = (low + high) / 2
            low, high = (low, middle) if g(middle) > freedom else (middle, high)
        return high

    first, second = np.r_[tail, 0][:2]
    radius = (pole_between(first, kept[-1]) + pole_between(second, first)) / 2
    half_turn = np.pi * (np.arange(CONTOUR_POINTS) + 0.5) / CONTOUR_POINTS
    z = min(radius, 2 * first) * np.exp(1j * half_turn)
    trace = 1 / (1 / g(z) - 1 / freedom)
    return float(np.mean(trace.real)), float(np.mean(-(z * trace).real))
