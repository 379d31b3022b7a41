"""The distributions of T² and Q, and the limits beyond which a row is an outlier."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from .._platform.host import to_host
from .model import Model
from .new_rows import Expected, Numbers, expected
from .parameters import is_share, refuse


class Laws(NamedTuple):
    """On new rows, T² is a scaled F, and Q over the noise variance a shifted χ².

    Arrays have shape (..., 1), or (..., rows) once they are `given` the rows' holes.
    """

    rows: Numbers  # that were fitted
    dimensions: Numbers  # that T² has
    t2_scale: Numbers
    t2_freedom: Numbers
    q_mean: Numbers
    q_second: Numbers
    q_third: Numbers
    gains: Numbers  # (..., k); see `Expected`

    @classmethod
    def of(cls, model: Model) -> Laws:
        *stack, k, d = model.components.shape
        arrays = [model.deviations, model.tail_deviations, model.tail_counts]
        arrays += [model.noise_deviation, model.effective_rows]
        host = [to_host(array).astype(float) for array in arrays]
        host.append(np.ones(stack) if model.seen is None else to_host(model.seen))
        fields, gains = np.empty((7, *stack, 1)), np.zeros((*stack, k))
        with np.errstate(all="ignore"):
            for index in np.ndindex(*stack):
                fields[:, *index, 0], own = _laws(d, *(x[index] for x in host))
                gains[index][: len(own)] = own
        return cls._make([*fields, gains])

    def given(self, model: Model, seen: Numbers, spanned: Numbers) -> Laws:
        """For rows with only the `seen` cells, in which the components span so much."""
        d, count, shares = (
            seen.shape[-1],
            seen.sum(axis=-1),
            _noise_shares(model)[..., None],
        )
        with np.errstate(all="ignore"):
            # Each column keeps its share of the noise, less what the fit takes up.
            part, own = (seen @ shares)[..., 0], (seen @ shares**2)[..., 0]
            free, whole_free = 1 - spanned / count, 1 - self.dimensions / d
            whole = np.sum(shares**2, axis=-2) / whole_free
            second = np.clip(self.q_second + own / part**2 / free - whole, 1 / d, 1)
            third = self.q_third * (second / self.q_second) ** 2

            # Fewer cells add noise to each score, and the model knows too little of it.
            noise = to_host(model.noise_deviation)[..., None] / to_host(
                model.deviations
            )
            added = (
                np.nan_to_num(noise**2, posinf=0)[..., None, :]
                * (d / count - 1)[..., None]
            )
            truly = (self.q_mean / (d - self.dimensions))[..., None]
            gains = self.gains[..., None, :]
            gain = np.sum((gains + np.nan_to_num(truly) * added) / (1 + added), axis=-1)
            kept = spanned / self.dimensions
            holed = (
                spanned,
                self.t2_scale * kept * gain / gains.sum(axis=-1),
                self.t2_freedom * kept,
                self.q_mean * part * free / whole_free,
                second,
                np.clip(third, second**2, second**1.5),
            )
        own_laws = (
            np.where(count < d, *x) for x in zip(holed, self[1:-1], strict=True)
        )
        return Laws._make([self.rows, *own_laws, self.gains])

    def limits(self, alpha: float) -> Numbers:
        """For T² and Q along the last axis. Together they flag alpha of new rows."""
        from scipy import stats

        n, k, tests_q = self.rows, self.dimensions, self.q_mean > 0
        # The two statistics are independent, so each takes this share (Šidák).
        level = np.where(tests_q, -math.expm1(math.log1p(-alpha) / 2), alpha)
        with np.errstate(all="ignore"):
            # The F quantile, through the beta distribution's, holds for tiny levels.
            share = stats.beta.isf(level, self.t2_freedom / 2, (n - k) / 2)
            t2 = share / (1 - share) * (n - k) / self.t2_freedom * self.t2_scale
            # Components that fit noise give the fitted rows the larger T². Rather than
            # flag more than alpha of those, T² leaves part of its share to Q.
            fitted = (n - 1) ** 2 / n * stats.beta.isf(alpha, k / 2, (n - k - 1) / 2)
            t2 = np.where(tests_q, np.fmax(t2, fitted), t2)
            used = np.nan_to_num(stats.f.sf(t2 / self.t2_scale, self.t2_freedom, n - k))
            freedom, width = self._chi2()
            q = (
                1
                + (stats.chi2.isf((alpha - used) / (1 - used), freedom) - freedom)
                * width
            )
            limits = np.stack([t2, q * self.q_mean], axis=-1)
            return np.where(limits > 0, limits, np.inf)

    def pvalues(self, distances: Numbers) -> Numbers:
        from scipy import stats

        with np.errstate(all="ignore"):
            t2, q = distances[..., 0] / self.t2_scale, distances[..., 1] / self.q_mean
            freedom, width = self._chi2()
            t2 = stats.f.sf(t2, self.t2_freedom, self.rows - self.dimensions)
            q = stats.chi2.sf((q - 1) / width + freedom, freedom)
        tested = np.stack([self.t2_scale > 0, self.q_mean > 0], axis=-1)
        return np.where(tested, np.stack([t2, q], axis=-1), 1.0)

    def _chi2(self) -> tuple[Numbers, Numbers]:
        """The freedom and the width that match Q's first three moments (Pearson)."""
        return self.q_second**3 / self.q_third**2, self.q_third / self.q_second


def checked_level(alpha: float, name: str = "alpha") -> float:
    if not is_share(alpha):
        refuse(name, alpha, "a probability between 0 and 1")
    return float(alpha)


def _noise_shares(model: Model) -> Numbers:
    d, shares = model.mean.shape[-1], model.noise_shares
    return np.full(d, 1 / d) if shares is None else to_host(shares).astype(float)


def _laws(
    d: int,
    kept: Numbers,
    tail: Numbers,
    counts: Numbers,
    noise: Numbers,
    rows: Numbers,
    seen: Numbers,
) -> tuple[tuple[Any, ...], Numbers]:
    kept, n = kept[kept > 0], np.minimum(rows, 1e12)  # beyond that, n changes nothing
    k, new = len(kept), Expected(np.ones(len(kept)), 0, 1, 1)
    if noise > 0:
        sizes = ((kept / noise) ** 2, (tail / noise) ** 2)
        new = expected(*sizes, counts, float(n), float(seen), d)
    scale = (
        new.gains.sum() * (n * n - 1) / (n * (n - k))
    )  # the textbook's, with gains 1
    return (
        n,
        k,
        scale,
        new.gains.sum() ** 2 / (new.gains @ new.gains),
        *new[1:],
    ), new.gains
