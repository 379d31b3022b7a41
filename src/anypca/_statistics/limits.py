"""The distributions of T² and Q on new rows, and their limits for outliers.

A sample's components fit its own rows better than new ones, by a share that grows with
d / n. So the textbook distributions are corrected, from the whole fitted spectrum.
Variances here are multiples of the model's noise variance.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._platform.host import to_host
from .._platform.releases import optional
from .._solve.model import Model
from .likelihood import require_orthonormal

Numbers = NDArray[Any]
CONTOUR_POINTS = 512
MIN_DOF = 8  # An F distribution needs over 6 degrees of freedom to have a third moment.


class NullDistributions(NamedTuple):
    """T² as a scaled F, and Q over the noise variance as a shifted χ².

    Arrays have shape (..., 1), or (..., rows) once they are `given` incomplete rows.
    The fields that start with q, and `gains`, are as in `NewRowMoments`.
    """

    rows: Numbers  # This is the effective number of fitted rows.
    # Weights that count as more rows than that give smaller variances, and statistics that are
    # this many times as large.
    inflation: Numbers
    dimensions: Numbers  # T² sums over this many components.
    t2_scale: Numbers
    t2_dof: Numbers
    q_mean: Numbers
    q_second: Numbers
    q_third: Numbers
    gains: Numbers  # (..., k)

    @classmethod
    def of(cls, model: Model) -> NullDistributions:
        require_orthonormal(model)
        *stack, k, d = model.components.shape
        arrays = [model.deviations, model.tail_deviations, model.tail_counts]
        host = [to_host(array).astype(float) for array in (*arrays, model.noise_deviation)]
        n, inflation = effective_rows(model)
        fraction = model.observed_fraction
        host += [n, np.ones(stack) if fraction is None else to_host(fraction)]
        fields, gains = np.empty((7, *stack, 1)), np.zeros((*stack, k))
        with np.errstate(all="ignore"):
            for index in np.ndindex(*stack):
                fields[:, *index, 0], own = _null_parameters(d, *(x[index] for x in host))
                gains[index][: len(own)] = own
        return cls._make([fields[0], inflation[..., None], *fields[1:], gains])

    def given(self, model: Model, observed: Numbers, spanned: Numbers) -> NullDistributions:
        """Adapt to rows that have only the `observed` values.

        In those columns, the components span `spanned` dimensions.
        """
        d = observed.shape[-1]
        count = observed.sum(axis=-1)
        shares = _noise_shares(model)[..., None]
        with np.errstate(all="ignore"):
            # Each column has its share of the noise, less what the least-squares fit
            # absorbs.
            part = (observed @ shares)[..., 0]
            own = (observed @ shares**2)[..., 0]
            free, whole_free = 1 - spanned / count, 1 - self.dimensions / d
            whole = np.sum(shares**2, axis=-2) / whole_free
            second = np.clip(self.q_second + own / part**2 / free - whole, 1 / d, 1)
            third = self.q_third * (second / self.q_second) ** 2

            # With fewer values, each score is noisier, by more than the fitted noise
            # suggests.
            noise = to_host(model.noise_deviation)[..., None] / to_host(model.deviations)
            added = np.nan_to_num(noise**2, posinf=0)[..., None, :] * (d / count - 1)[..., None]
            truly = (self.q_mean / (d - self.dimensions))[..., None]
            gains = self.gains[..., None, :]
            gain = np.sum((gains + np.nan_to_num(truly) * added) / (1 + added), axis=-1)
            kept = spanned / self.dimensions
            incomplete = (
                spanned,
                self.t2_scale * kept * gain / gains.sum(axis=-1),
                self.t2_dof * kept,
                self.q_mean * part * free / whole_free,
                second,
                np.clip(third, second**2, second**1.5),
            )
        own_distributions = (
            np.where(count < d, *x) for x in zip(incomplete, self[2:-1], strict=True)
        )
        return NullDistributions._make([*self[:2], *own_distributions, self.gains])

    def limits(self, alpha: float) -> Numbers:
        """Return the limits of T² and Q, which together flag `alpha` of new rows."""
        stats = optional("scipy.stats")
        n, k, tests_q = self.rows, self.dimensions, self.q_mean > 0
        level = level_of_each(alpha, tests_q)
        with np.errstate(all="ignore"):
            # The F quantile is taken through the beta's, which stays accurate at tiny
            # levels.
            share = stats.beta.isf(level, self.t2_dof / 2, (n - k) / 2)
            t2 = share / (1 - share) * (n - k) / self.t2_dof * self.t2_scale
            # Where components fit noise, the fitted rows have a larger T² than new
            # ones. To flag no more than alpha of those, T² leaves part of its level to
            # Q.
            fitted = (n - 1) ** 2 / n * stats.beta.isf(alpha, k / 2, (n - k - 1) / 2)
            t2 = np.where(tests_q, np.fmax(t2, fitted), t2)
            used = np.nan_to_num(stats.f.sf(t2 / self.t2_scale, self.t2_dof, n - k))
            dof, width = self._chi2()
            q = 1 + (stats.chi2.isf((alpha - used) / (1 - used), dof) - dof) * width
            limits = np.stack([t2, q * self.q_mean], axis=-1) * self.inflation[..., None]
            return np.where(limits > 0, limits, np.inf)

    def pvalues(self, distances: Numbers) -> Numbers:
        stats = optional("scipy.stats")
        with np.errstate(all="ignore"):
            t2 = distances[..., 0] / self.inflation / self.t2_scale
            q = distances[..., 1] / self.inflation / self.q_mean
            dof, width = self._chi2()
            t2 = stats.f.sf(t2, self.t2_dof, self.rows - self.dimensions)
            q = stats.chi2.sf((q - 1) / width + dof, dof)
        tested = np.stack([self.t2_scale > 0, self.q_mean > 0], axis=-1)
        return np.where(tested, np.stack([t2, q], axis=-1), 1.0)

    def _chi2(self) -> tuple[Numbers, Numbers]:
        """Return the χ²'s dof and scale that match three moments of Q (Pearson)."""
        return self.q_second**3 / self.q_third**2, self.q_third / self.q_second


def level_of_each(alpha: float, tests_both: Numbers) -> Numbers:
    """Share a level between two independent tests (Šidák)."""
    return np.where(tests_both, -math.expm1(math.log1p(-alpha) / 2), alpha)


def effective_rows(model: Model) -> tuple[Numbers, Numbers]:
    """Return `NullDistributions.rows` and `inflation`, and raise if the rows are too few."""
    (k, d), counted = model.components.shape[-2:], to_host(model.effective_rows).astype(float)
    n = np.minimum(counted, model.n_samples)  # An older file tells no more than this.
    n = n if model.kish_size is None else to_host(model.kish_size).astype(float)
    # The margins are for the rounding of weighted sums.
    if (least := float(n.min())) < min(k + 1.01, d + 0.99):
        raise ValueError(
            f"The outlier tests need variance left over, and the {least:.4g} rows that this fit "
            f"counts leave none beyond {k} components of {d} features, so every new row would be "
            "flagged. Keep fewer components, as with truncate."
        )
    return n, (1 + 1 / (n - 1)) / (1 + 1 / (counted - 1))


def _noise_shares(model: Model) -> Numbers:
    d, shares = model.mean.shape[-1], model.noise_shares
    return np.full(d, 1 / d) if shares is None else to_host(shares).astype(float)


def _null_parameters(
    d: int,
    kept: Numbers,
    tail: Numbers,
    counts: Numbers,
    noise: Numbers,
    rows: Numbers,
    observed_fraction: Numbers,
) -> tuple[tuple[Any, ...], Numbers]:
    """Return the fields of `NullDistributions` for one model."""
    # Beyond 1e12 rows, n changes nothing.
    kept, n = kept[kept > 0], np.minimum(rows, 1e12)
    k, new = len(kept), NewRowMoments(np.ones(len(kept)), 0, 1, 1)
    if noise > 0:
        sizes = ((kept / noise) ** 2, (tail / noise) ** 2)
        new = moments_on_new_rows(*sizes, counts, float(n), float(observed_fraction), d)
    # With all gains 1, this is the textbook's k (n² - 1) / (n (n - k)).
    scale = new.gains.sum() * (n * n - 1) / (n * (n - k))
    return (n, k, scale, new.gains.sum() ** 2 / (new.gains @ new.gains), *new[1:]), new.gains


class NewRowMoments(NamedTuple):
    """The expected moments of T² and Q on rows that were not fitted."""

    # Each kept component has this many times its fitted variance on new rows.
    gains: Numbers
    q_mean: float
    # This is θ₂ / θ₁², where θₚ sums the p-th powers of the variances that make up Q.
    # `q_third` is θ₃ / θ₁³.
    q_second: float
    q_third: float


def moments_on_new_rows(
    kept: Numbers, tail: Numbers, counts: Numbers, n: float, observed_fraction: float, d: int
) -> NewRowMoments:
    """Estimate those moments from the kept variances and the tail."""
    k = len(kept)
    tail, counts = tail[tail * counts > 0], counts[tail * counts > 0]
    # No discarded variance was observed, so the noise is taken as equal in all
    # directions.
    if not counts @ tail > 0:
        return NewRowMoments(np.ones(k), d - k, 1 / (d - k), 1 / (d - k) ** 2)
    spread = kept
    # Imputation drew the kept components that are only noise toward the noise level;
    # undo that.
    if observed_fraction < 1:
        level = (1 - observed_fraction * (counts @ tail) / (d - k)) / (1 - observed_fraction)
        unfilled = np.maximum(level + (kept - level) / observed_fraction, tail[0])
        spread = np.where(unfilled < 3 * tail[0], unfilled, kept)
        tail = tail * max(d - k - np.sum(spread - kept), counts @ tail / 2) / (counts @ tail)
        spread = np.maximum(spread, tail[0])

    t2_mean, q_mean = _means_on_new_rows(spread, tail, counts, n - 1)
    gains = _gains_on_new_rows(spread, tail, counts, n - 1)
    gains *= t2_mean * (n - 1 - k) / (n - 1) / (gains.sum() or 1) * spread / kept

    second, third = (float(counts @ (tail / (counts @ tail)) ** p) for p in (2, 3))
    # Sampling error spreads the eigenvalues out, which adds terms in 1 / dof to the two
    # sums, so subtract those.
    dof, flat = max(n - 1 - k, 1), 1 / (d - k)
    second = max(second - 1 / dof, flat)
    third = np.clip(third - 3 * second / dof - dof**-2, second**2, second**1.5)

    # Each component above the noise is estimated at a slight angle, so some of its
    # variance leaks into Q. Relative to the noise, the leaks add up to a ratio of two
    # χ², with `leaks` and f degrees of freedom. These are its first three moments.
    leaks = np.sum(1 - tail[0] / spread)
    f = max(dof * observed_fraction, MIN_DOF)
    leaked = leaks / (f - 2)
    leak_second = leaked * (leaks + f - 2) / ((f - 2) * (f - 4))
    leak_third = leak_second * (2 * leaks + f - 2) / ((f - 2) * (f - 6))
    # The leaks lie in the same directions as the noise, whose own size is an estimate.
    more = leaked + 1 / (2 * dof)
    third = third * (1 + 3 * more) + 3 * second * leak_second + leak_third
    second = second * (1 + 2 * more) + leak_second
    q_mean *= (n + 1) / n * (1 + leaked) / (1 + leaked * observed_fraction)
    return NewRowMoments(gains, q_mean, second / (1 + leaked) ** 2, third / (1 + leaked) ** 3)


def _gains_on_new_rows(kept: Numbers, tail: Numbers, counts: Numbers, dof: float) -> Numbers:
    """Estimate each true variance over its fitted one (Ledoit and Wolf's shrinkage)."""
    variances, counts = np.r_[kept, tail], np.r_[np.ones_like(kept), counts]
    smoothed = kept * (1 + 1j * dof ** (-1 / 3))
    g = (counts * variances) @ (1 / np.subtract.outer(variances, smoothed))
    return np.asarray(1 / abs(1 - g / dof) ** 2)


def _means_on_new_rows(
    kept: Numbers, tail: Numbers, counts: Numbers, dof: float
) -> tuple[float, float]:
    """Estimate the means of T² and of Q from the sample's variances λ alone.

    For the true covariance Σ and the sample's S, tr Σ(S - z)⁻¹ is close to

        g / (1 - g / dof),    where g = Σ λ / (λ - z)

    (Ledoit and Péché). It has one pole below each λ, whose residue is the true variance
    along that component. A contour integral around a circle that separates the kept
    poles from the others gives both sums.
    """
    if len(kept) == 0:
        return 0.0, float(counts @ tail)
    variances, counts = np.r_[kept, tail], np.r_[np.ones_like(kept), counts]

    def g(z: Any) -> Any:
        return (counts * variances) @ (1 / np.subtract.outer(variances, z))

    def pole_between(low: float, high: float) -> float:
        for _ in range(50):
            middle = (low + high) / 2
            low, high = (low, middle) if g(middle) > dof else (middle, high)
        return high

    first, second = np.r_[tail, 0][:2]
    radius = (pole_between(first, kept[-1]) + pole_between(second, first)) / 2
    half_turn = np.pi * (np.arange(CONTOUR_POINTS) + 0.5) / CONTOUR_POINTS
    z = min(radius, 2 * first) * np.exp(1j * half_turn)
    trace = 1 / (1 / g(z) - 1 / dof)
    return float(np.mean(trace.real)), float(np.mean(-(z * trace).real))
