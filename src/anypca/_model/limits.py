"""The distributions of T² and Q on new rows, and the limits that mark an outlier.

The textbook ones take the fitted variances for the true ones. But a sample's components
fit its own rows better than new ones, by a share that grows with d / n. So each
distribution is matched to the moments that its statistic has on new rows.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._platform.host import to_host
from .model import Model
from .parameters import is_share, refuse

Numbers = NDArray[Any]
CONTOUR_POINTS = 512


class Laws(NamedTuple):
    """T² is a scaled F. Q over the noise variance is a χ², matched on three moments."""

    t2_mean: Numbers  # but for the F distribution's own excess over 1
    t2_freedom: Numbers
    sample_freedom: Numbers
    q_mean: Numbers
    q_second: Numbers  # θ₂ / θ₁², where θₚ sums the p-th powers of the variances in Q
    q_third: Numbers

    @classmethod
    def of(cls, model: Model) -> Laws:
        """Each field has shape (..., 1), to go with the rows of a stack."""
        *stack, k, d = model.components.shape
        arrays = [model.deviations, model.tail_deviations, model.tail_counts]
        arrays += [model.noise_deviation, model.effective_rows]
        host = [to_host(array).astype(float) for array in arrays]
        host.append(np.ones(stack) if model.seen is None else to_host(model.seen))
        fields = np.empty((6, *stack, 1))
        with np.errstate(all="ignore"):
            for index in np.ndindex(*stack):
                fields[:, *index, 0] = _laws(d - k, *(x[index] for x in host))
        return cls(*fields)

    def given(self, model: Model, seen: Numbers, spanned: Numbers) -> Laws:
        """For rows with only the `seen` cells, in which the components span so much."""
        d, count = seen.shape[-1], seen.sum(axis=-1)
        live = np.count_nonzero(to_host(model.deviations), axis=-1)[..., None]
        shares = model.noise_shares
        noise = (np.ones(d) / d if shares is None else to_host(shares))[..., None]
        with np.errstate(all="ignore"):
            # Each column keeps its share of the noise, less what the fit takes up.
            part, own = (seen @ noise)[..., 0], (seen @ noise**2)[..., 0]
            free, whole_free = 1 - spanned / count, 1 - live / d
            whole = np.sum(noise**2, axis=-2) / whole_free
            second = np.clip(self.q_second + own / part**2 / free - whole, 1 / d, 1)
            third = self.q_third * (second / self.q_second) ** 2
            kept = spanned / live
            holed = self._replace(
                t2_mean=self.t2_mean * kept,
                t2_freedom=self.t2_freedom * kept,
                q_mean=self.q_mean * part * free / whole_free,
                q_second=second,
                q_third=np.clip(third, second**2, second**1.5),
            )
        return Laws(*(np.where(count < d, *x) for x in zip(holed, self, strict=True)))

    def limits(self, alpha: float) -> Numbers:
        """For T² and Q along the last axis, of joint level alpha."""
        from scipy import stats

        # The two statistics are independent, so each takes this share (Šidák).
        shared = -math.expm1(math.log1p(-alpha) / 2)
        level = np.where((self.t2_mean > 0) & (self.q_mean > 0), shared, alpha)
        with np.errstate(all="ignore"):
            # The F quantile, through the beta distribution's, holds for tiny levels.
            share = stats.beta.isf(level, self.t2_freedom / 2, self.sample_freedom / 2)
            t2 = share / (1 - share) * self.sample_freedom / self.t2_freedom
            freedom, width = self._chi2()
            q = 1 + (stats.chi2.isf(level, freedom) - freedom) * width
            limits = np.stack([t2 * self.t2_mean, q * self.q_mean], axis=-1)
            return np.where(limits > 0, limits, np.inf)

    def pvalues(self, distances: Numbers) -> Numbers:
        from scipy import stats

        with np.errstate(all="ignore"):
            t2, q = distances[..., 0] / self.t2_mean, distances[..., 1] / self.q_mean
            freedom, width = self._chi2()
            t2 = stats.f.sf(t2, self.t2_freedom, self.sample_freedom)
            found = np.stack(
                [t2, stats.chi2.sf((q - 1) / width + freedom, freedom)], -1
            )
        tested = np.stack([self.t2_mean > 0, self.q_mean > 0], axis=-1)
        return np.where(tested, found, 1.0)

    def _chi2(self) -> tuple[Numbers, Numbers]:
        return self.q_second**3 / self.q_third**2, self.q_third / self.q_second


def checked_level(alpha: float, name: str = "alpha") -> float:
    if not is_share(alpha):
        refuse(name, alpha, "a probability between 0 and 1")
    return float(alpha)


def _laws(
    discarded: int,
    kept: Numbers,
    tail: Numbers,
    counts: Numbers,
    noise: Numbers,
    n: Numbers,
    seen: Numbers,
) -> tuple[Any, ...]:
    kept, n = kept[kept > 0], np.minimum(n, 1e12)  # beyond that, n changes nothing
    k = len(kept)
    textbook = k * (n * n - 1) / (n * (n - k))
    if noise == 0:
        return textbook, k, n - k, 0, 1, 1

    kept, tail = (kept / noise) ** 2, (tail / noise) ** 2
    t2_mean, q_mean = _means_on_new_rows(kept, tail, counts, n - 1)
    t2_mean *= textbook * (n - 1 - k) / (k * (n - 1))
    gains = _gains_on_new_rows(kept, tail, counts, n - 1)

    second, third = (float(counts @ (tail / discarded) ** p) for p in (2, 3))
    # Sampling spreads the variances out, which adds these terms to the two sums.
    freedom = max(float(n) - 1 - k, 1)
    second = max(second - 1 / freedom, 1 / discarded)
    third = np.clip(third - 3 * second / freedom - freedom**-2, second**2, second**1.5)
    # Each component that stands above the noise is tilted, and leaks into Q. As a share
    # of the noise, the leaks add up to χ²(leaks) / χ²(f), whose moments these are.
    leaks, f = (
        np.clip(1 - np.r_[tail, 0][0] / kept, 0, 1).sum(),
        max(freedom * float(seen), 8),
    )
    leaked = leaks / (f - 2)
    leak_second = leaked * (leaks + f - 2) / ((f - 2) * (f - 4))
    leak_third = leak_second * (2 * leaks + f - 2) / ((f - 2) * (f - 6))
    # They lie in the same directions as the noise, whose own size is an estimate.
    more = leaked + 1 / (2 * freedom)
    third = third * (1 + 3 * more) + 3 * second * leak_second + leak_third
    second = second * (1 + 2 * more) + leak_second
    second, third = second / (1 + leaked) ** 2, third / (1 + leaked) ** 3
    q_mean *= (n + 1) / n * (1 + leaked) / (1 + leaked * seen)
    return t2_mean, gains.sum() ** 2 / (gains @ gains), n - k, q_mean, second, third


def _gains_on_new_rows(
    kept: Numbers, tail: Numbers, counts: Numbers, freedom: Numbers
) -> Numbers:
    """About each component's true variance over its fitted one (Ledoit and Wolf)."""
    variances, counts = np.r_[kept, tail], np.r_[np.ones_like(kept), counts]
    smoothed = kept * (1 + 1j * freedom ** (-1 / 3))
    g = (counts * variances) @ (1 / np.subtract.outer(variances, smoothed))
    return np.asarray(1 / abs(1 - g / freedom) ** 2)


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
