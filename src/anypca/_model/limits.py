"""The control limits beyond which T² or Q marks a new row as an outlier.

The textbook limits take the fitted variances for the true ones. But a sample's
components fit its own rows better than new ones, by a share that grows with d / n, so
each limit is rescaled to the mean that its statistic has on new rows.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._platform.host import to_host
from .model import Model
from .parameters import is_share, refuse

Numbers = NDArray[Any]

# Jackson and Mudholkar's power transform needs an exponent well above 0.
LEAST_EXPONENT = 0.2
CONTOUR_POINTS = 512


def control_limits(model: Model, alpha: float) -> Numbers:
    """Limits (..., 2) for T² and Q over the noise variance, of joint level alpha."""
    if not is_share(alpha):
        refuse("alpha", alpha, "a probability between 0 and 1")
    *stack, k, d = model.components.shape
    arrays = [model.deviations, model.tail_deviations, model.tail_counts]
    arrays += [model.noise_deviation, model.effective_rows]
    host = [to_host(array).astype(float) for array in arrays]
    limits = np.empty((*stack, 2))
    with np.errstate(all="ignore"):
        for index in np.ndindex(*stack):
            limits[index] = _limits(float(alpha), d - k, *(x[index] for x in host))
    return np.where(np.isnan(limits), np.inf, limits)


def _limits(
    alpha: float,
    discarded: int,
    kept: Numbers,
    tail: Numbers,
    counts: Numbers,
    noise: Numbers,
    n: Numbers,
) -> tuple[float, float]:
    from scipy import stats

    kept, n = kept[kept > 0], np.minimum(n, 1e12)  # beyond that, n changes nothing
    k = len(kept)
    # The two statistics are independent, so each takes this share (Šidák).
    level = -math.expm1(math.log1p(-alpha) / 2) if k and noise else alpha
    # The F quantile, through the beta distribution's, which holds for tiny levels.
    share = stats.beta.isf(level, k / 2, (n - k) / 2)
    t2_limit = (n * n - 1) / n * share / (1 - share)
    if noise == 0:
        return t2_limit, math.inf

    kept, tail = (kept / noise) ** 2, (tail / noise) ** 2
    t2_mean, q_mean = _means_on_new_rows(kept, tail, counts, n - 1)
    second, third = (float(counts @ (tail / discarded) ** p) for p in (2, 3))
    # Sampling spreads the variances out, which adds these terms to the two sums.
    freedom = max(float(n) - 1 - k, 1)
    second = max(second - 1 / freedom, 1 / discarded)
    third = np.clip(third - 3 * second / freedom - freedom**-2, second**2, second**1.5)
    q_limit = (n + 1) / n * q_mean * _q_limit(level, second, third)
    return t2_limit * t2_mean * (n - 1 - k) / (k * (n - 1)), q_limit


def _q_limit(level: float, second: float, third: float) -> float:
    """The limit for Q / θ₁, given θ₂ / θ₁² and θ₃ / θ₁³."""
    from scipy import stats

    h0 = 1 - 2 * third / (3 * second**2)
    if h0 > LEAST_EXPONENT:  # Jackson and Mudholkar
        normal = stats.norm.isf(level) * h0 * math.sqrt(2 * second)
        return float(max(1 + normal + second * h0 * (h0 - 1), 0) ** (1 / h0))
    # One large variance beside many small ones: match a χ² on three moments (Pearson).
    freedom = second**3 / third**2
    return float(1 + (stats.chi2.isf(level, freedom) - freedom) * third / second)


def _means_on_new_rows(
    kept: Numbers, tail: Numbers, counts: Numbers, freedom: Numbers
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
