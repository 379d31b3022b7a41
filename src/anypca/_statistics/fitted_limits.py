"""The distributions of T² and Q on the rows that a model was fitted to.

For Gaussian rows of any covariance, the left singular vectors are a uniformly random frame in the
m = n - 1 directions that centring leaves, whatever the singular values. So a row's squared entries
Dⱼ in them are Dirichlet, with m parameters of 1/2. With c = (n - 1) m / n,

    T² = c Σ Dⱼ       over the kept components, which is a beta (Tracy, Young and Mason, 1992)
    Q  = c Σ λⱼ Dⱼ    over the others

Q is thus a ratio of quadratic forms, whose tail a saddlepoint approximation gives to a few percent
of itself (Lieberman, 1994).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._platform.host import to_host
from .._platform.releases import optional
from .._solve.model import Model
from .likelihood import require_orthonormal
from .limits import Numbers, effective_rows, level_of_each

# The saddlepoints, as shares of the pole at the largest variance. They are so close that Q's normal
# score is linear in between, to a thousandth.
_STEPS = np.geomspace(1e-4, 30, 200)
TILTS = -np.expm1(np.r_[_STEPS[::-1], -_STEPS])
MAX_QUANTILES = 1000


class FittedDistributions(NamedTuple):
    """It has the methods of `NullDistributions`."""

    directions: Numbers  # m, (..., 1). Skipped rows can make it differ within a stack.
    scale: Numbers  # c
    dimensions: Numbers  # T² sums over this many components.
    # Q over the noise variance has these normal scores at these values, (..., points). A model
    # without noise has zeros.
    q: Numbers
    z: Numbers

    @classmethod
    def of(cls, model: Model, centred: bool) -> FittedDistributions:
        require_orthonormal(model)
        n = effective_rows(model)[0][..., None]
        live = np.count_nonzero(to_host(model.deviations), axis=-1, keepdims=True)
        m, arrays = n - centred, (model.tail_deviations, model.tail_counts, model.noise_deviation)
        tail, counts, noise = (to_host(x).astype(float) for x in arrays)
        q, z = np.zeros((2, *noise.shape, len(TILTS)))
        for at in np.ndindex(noise.shape):
            if noise[at] > 0 and (tail[at] * counts[at]).any():
                own = round(m[at][0])
                spectrum = _among((tail[at] / noise[at]) ** 2, counts[at], own - live[at][0])
                q[at], z[at] = _normal_scores(*spectrum, own)
        return cls(m, (n - 1) * m / n, live, (n - 1) * m / n * q, z)

    def given(self, *_: object) -> FittedDistributions:
        """The only fitted rows with missing values have no values at all, and are not tested."""
        return self

    def limits(self, alpha: float) -> Numbers:
        stats, k = optional("scipy.stats"), self.dimensions
        level = np.where(k > 0, level_of_each(alpha, self.q[..., -1:] > 0), alpha)
        t2 = self.scale * stats.beta.isf(level, k / 2, (self.directions - k) / 2)
        limits = np.stack([t2, _interpolated(stats.norm.isf(level), self.z, self.q)], axis=-1)
        return np.where(limits > 0, limits, np.inf)

    def pvalues(self, distances: Numbers) -> Numbers:
        stats, k = optional("scipy.stats"), self.dimensions
        t2 = stats.beta.sf(distances[..., 0] / self.scale, k / 2, (self.directions - k) / 2)
        q = stats.norm.sf(_interpolated(distances[..., 1], self.q, self.z))
        tested = np.stack([(k > 0) & (k < self.directions), self.q[..., -1:] > 0], axis=-1)
        return np.where(tested, np.stack([t2, q], axis=-1), 1.0)


def _among(variances: Numbers, counts: Numbers, room: int) -> tuple[Numbers, Numbers]:
    """Return the positive variances of a tail, in at most so many directions.

    A search spreads its estimate over all that its matrix has, though few rows span fewer.
    """
    variances, counts = variances[variances * counts > 0], counts[variances * counts > 0]
    known = counts == 1
    if known.all() or counts.sum() < room - 0.5:
        return variances, counts
    # A search's last few values are no better known than the rest, unless they stand out.
    known &= variances > 2 * np.average(variances[~known], weights=(counts * variances)[~known])
    rest, count = variances[~known], max(room - int(known.sum()), 1)
    mean, square = (counts[~known] @ rest**p / count for p in (1, 2))
    # They become quantiles of a gamma distribution, with their own mean and mean square.
    spread, nodes = max(square / mean**2 - 1, 1e-12), min(count, MAX_QUANTILES)
    rest = optional("scipy.stats").gamma.ppf((np.arange(nodes) + 0.5) / nodes, 1 / spread)
    rest = mean * (1 + spread**0.5 * (rest - rest.mean()) / (rest.std() or 1))
    return np.r_[variances[known], rest], np.r_[counts[known], np.full(nodes, count / nodes)]


def _normal_scores(variances: Numbers, counts: Numbers, m: int) -> tuple[Numbers, Numbers]:
    """Tabulate Σ λⱼDⱼ and its normal score, which is Barndorff-Nielsen's r*.

    It exceeds q where Σ (λⱼ - q) χ²ⱼ is positive. Each saddlepoint of that sum gives its own q, so
    no equation is solved.
    """
    variances, counts = np.r_[variances, 0], np.r_[counts, max(m - counts.sum(), 0)]
    tilts = TILTS[:, None] / variances.max()
    tilted = counts / (1 - tilts * variances)
    q = (tilted @ variances / tilted.sum(axis=1))[:, None]
    signed_root = np.sign(TILTS) * np.sqrt(
        (np.log1p(-tilts * variances) - np.log1p(-tilts * q)) @ counts
    )
    curvature = ((variances - q) / (1 - tilts * variances)) ** 2 @ counts
    z = signed_root + np.log(tilts[:, 0] * np.sqrt(curvature / 2) / signed_root) / signed_root
    if not (finite := np.isfinite(z)).any():  # All rows have the same Q.
        return 0 * TILTS, 0 * TILTS
    return q[:, 0], np.maximum.accumulate(np.interp(TILTS, TILTS[finite], z[finite]))


def _interpolated(x: Numbers, points: Numbers, values: Numbers) -> Numbers:
    """Interpolate in each model's own table."""
    found = np.empty(x.shape)
    for at in np.ndindex(points.shape[:-1]):
        found[at] = np.interp(x[at], points[at], values[at])
    return found
