"""Variational EM for a few factors and a noise for each column (Ilin and Raiko).

It needs no d×d matrix. Scores z and loadings w each have a Gaussian posterior. The
loadings' prior is learnt, so factors beyond the rank fade. After each round the scores
are brought back to mean 0 and covariance I, which speeds EM up and keeps its matrices
well conditioned (parameter expansion).

The first score is held at 1, which makes the first loading the mean. Being first, its
huge precision is pivoted out before it can swamp the others.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from ..._platform.backend import backend_of, namespace
from ..._platform.host import gaussian, linalg
from ..._platform.standard import Array
from ..._platform.tracing import surely
from ..arithmetic import divide, max_across, ones_where, root, sum_across, sum_down
from ..pairs import eigh
from ..source import ROWS, Block, Cut, Source, total
from .observed import Observed
from .squarem import fixed_point

POWER_STEPS = 3
PRIOR_ROWS = 2.0  # that draw each column's noise toward the typical one
FLOOR, CERTAIN = 1e-12, 1e30

# EM stops within these distances of its limit: in the columns' means and variances, in
# the kept factors' variances as far as they are imputed, and in the noise. All are
# relative, and those of the columns are averages.
MOMENT_TOLERANCE, FACTOR_TOLERANCE, NOISE_TOLERANCE = 1e-3, 2e-3, 5e-3

# A noise below this is compared by its difference, since its ratio is rounding.
SMALL_NOISE = 1e-9


class Posterior(NamedTuple):
    """What it takes to find a row's scores, with p factors and the mean among them."""

    precisions: (
        Array  # (d, p²): what each column adds to their precision, if it is seen
    )
    gains: Array  # (d, p), the loadings over the noise

    def scores(self, cells: Array, seen: Array) -> tuple[Array, Array]:
        """The mean (m, p, 1) and the covariance (m, p, p) of each row's scores."""
        backend, p = backend_of(cells), self.gains.shape[-1]
        identity = backend.identity(p)
        toward_one = CERTAIN * identity[:1, :]
        precisions = backend.xp.reshape(seen @ self.precisions, (-1, p, p))
        precisions += identity * (1 + toward_one)
        covariances = linalg.inv(precisions)
        return covariances @ (cells @ self.gains + toward_one)[:, :, None], covariances

    def cut(self) -> Cut:
        d, p = self.gains.shape
        return Cut(ROWS, self.gains.dtype, 64, d * p * p, max(d, p * p))


class Completed(NamedTuple):
    """What the complete columns are expected to have, each as a row (1, d)."""

    mean: Array
    squares: Array
    own_variance: Array  # the part of `squares` in the holes that no factor shares


class Factors(NamedTuple):
    """An estimate, with a row for each column of the data."""

    loadings: Array  # (d, p)
    noise: Array  # (d, 1)
    uncertainty: Array  # (d, p, p), the covariance of each column's loadings
    completed: Completed
    kept: int  # how many of the factors become components
    share_missing: float

    def posterior(self) -> Posterior:
        squares = self.loadings[:, :, None] * self.loadings[:, None, :]
        squares += self.uncertainty
        squares = namespace(squares).reshape(squares, (squares.shape[0], -1))
        squares /= self.noise
        return Posterior(squares, self.loadings / self.noise)

    def strengths(self) -> Array:
        """Each factor's variance over the noise, largest first."""
        loadings = self.loadings[:, 1:]
        return eigh(loadings.mT @ (loadings / (self.noise + SMALL_NOISE))).values

    def have_room(self) -> bool:
        """Whether some factor has faded below the noise, so that none is lacking."""
        return surely(self.strengths()[-1, 0] < 1)

    def coordinates(self) -> Array:
        xp = namespace(self.noise)
        columns = xp.concat([self.loadings, xp.sqrt(self.noise)], axis=-1)
        return xp.reshape(columns, (1, -1))

    def moved_to(self, coordinates: Array) -> Factors:
        xp = namespace(coordinates)
        columns = xp.reshape(coordinates, (self.noise.shape[0], -1))
        noise = xp.clip(columns[:, -1:] ** 2, min=FLOOR)
        return self._replace(loadings=columns[:, :-1], noise=noise)

    def distance_to(self, other: Factors) -> Array:
        xp, ours, theirs = namespace(self.noise), self.completed, other.completed
        size = xp.clip(ours.squares, min=1.0)
        moments = (ours.mean - theirs.mean) ** 2 / size
        moments = moments + ((ours.squares - theirs.squares) / size) ** 2
        noise = xp.log((self.noise + SMALL_NOISE) / (other.noise + SMALL_NOISE))
        factors = xp.log(
            (1 + root(self.strengths()) ** 2) / (1 + root(other.strengths()) ** 2)
        )
        factors = factors[: max(self.kept, 1), :] * self.share_missing
        distances = [
            xp.sqrt(xp.mean(moments)) / MOMENT_TOLERANCE,
            xp.max(xp.abs(factors)) / FACTOR_TOLERANCE,
            xp.mean(xp.abs(noise)) / NOISE_TOLERANCE,
        ]
        return max_across(xp.stack(distances)[None, :])


def fit_factors(
    source: Source, observed: Observed, count: int, kept: int, seed: int
) -> Factors:
    def em_step(now: Factors) -> Factors:
        posterior = now.posterior()
        sums = total(source, partial(_score_sums, observed, posterior), posterior.cut())
        return _updated(observed, trend, now, *sums)

    trend, (loadings, noise) = _trend(observed), _start(source, observed, count, seed)
    zeros, certain = 0 * noise.mT, source.backend.full((1, 1, 1), 0.0)
    completed = Completed(zeros, zeros, zeros)
    start = Factors(loadings, noise, certain, completed, kept, 1 - observed.share_seen)
    return fixed_point(em_step, start, least_slowness=4 / observed.share_seen**2)


def _start(
    source: Source, observed: Observed, count: int, seed: int
) -> tuple[Array, Array]:
    """Loadings and noise: roughly, the PCA of the data with 0 in its holes."""
    backend, d = source.backend, source.shape[-1]
    xp, axes = backend.xp, gaussian(backend, (d, count), seed)

    def products(block: Block) -> list[Array]:
        cells, _, weights = observed.read(block)
        return [cells.mT @ (cells @ axes * weights)]

    for _ in range(POWER_STEPS):
        axes, _ = linalg.qr(axes)
        axes = total(source, products, Cut(ROWS, backend.wide, 4 * count, d * count))[0]
    values, rotation = eigh(axes.mT @ axes)
    loadings = divide(axes @ rotation.mT, root(root(values.mT) * observed.rows))
    loadings = xp.concat([backend.full((d, 1), 0.0), loadings], axis=-1)
    return loadings, xp.clip(1 - sum_across(loadings**2), min=0.01)


def _trend(observed: Observed) -> Array:
    """Orthonormal columns for a line through the log noise against the log spread.

    Noise may be alike in all columns, or in proportion to each: a line allows both.
    """
    xp, varies = namespace(observed.spread), observed.spread.mT > 0
    sizes = xp.log(xp.where(varies, (observed.spread * observed.unit).mT, 1.0))
    level = divide(ones_where(varies), root(sum_down(ones_where(varies))))
    slope = sizes - level @ (level.mT @ sizes)
    # The 1 keeps columns of nearly one size from setting a slope.
    return xp.concat([level, slope / xp.sqrt(sum_down(slope**2) + 1)], axis=-1)


def _score_sums(observed: Observed, posterior: Posterior, block: Block) -> list[Array]:
    """E[zzᵀ] over each column's seen rows and over all rows, and the cells times z."""
    cells, seen, weights = observed.read(block)
    means, squares = posterior.scores(cells, seen)
    squares += means * means.mT
    squares = namespace(cells).reshape(squares, (-1, means.shape[1] ** 2)) * weights
    return [seen.mT @ squares, sum_down(squares), cells.mT @ (means[:, :, 0] * weights)]


def _updated(
    observed: Observed,
    trend: Array,
    factors: Factors,
    seen: Array,
    overall: Array,
    products: Array,
) -> Factors:
    """Each column's regression on the scores, which are then standardised."""
    backend, (d, p) = backend_of(seen), factors.loadings.shape
    xp, counts, identity = backend.xp, observed.counts.mT, backend.identity(p)
    seen, overall = xp.reshape(seen, (d, p, p)), xp.reshape(overall, (p, p))
    prior = factors.loadings.mT @ factors.loadings + xp.sum(factors.uncertainty, axis=0)
    # The start has no spread to learn the prior from.
    prior = prior / d + (FLOOR if factors.uncertainty.shape[-1] > 1 else 1.0) * identity
    uncertainty = seen / factors.noise[:, :, None]
    uncertainty += linalg.inv(prior)
    uncertainty = linalg.inv(uncertainty)
    loadings = (uncertainty @ (products / factors.noise)[:, :, None])[:, :, 0]

    explained = sum_across((seen @ loadings[:, :, None])[:, :, 0] * loadings)
    doubt = xp.reshape(seen, (d, 1, -1)) @ xp.reshape(uncertainty, (d, -1, 1))
    live = ones_where(observed.spread.mT > 0)
    errors = counts * live - 2 * sum_across(loadings * products) + explained
    errors = errors + doubt[:, :, 0]
    logs = xp.log(xp.clip(errors / counts, min=FLOOR))
    typical = live * xp.exp(trend @ (trend.mT @ logs))
    noise = xp.clip((errors + PRIOR_ROWS * typical) / (counts + PRIOR_ROWS), min=FLOOR)

    completed = _completed(observed, loadings, noise, overall - seen)
    lower = linalg.cholesky((overall + overall.mT) / (2 * observed.rows))
    return factors._replace(
        loadings=loadings @ lower,
        noise=noise,
        uncertainty=lower.mT @ uncertainty @ lower,
        completed=completed,
    )


def _completed(
    observed: Observed, loadings: Array, noise: Array, in_holes: Array
) -> Completed:
    """`in_holes` is E[zzᵀ], summed over the rows that lack each column.

    The loadings' uncertainty is left out, as it is no part of the noise.
    """
    n, counts, holes = (
        observed.rows,
        observed.counts.mT,
        in_holes @ loadings[:, :, None],
    )
    shared, mean = sum_across(holes[:, :, 0] * loadings), holes[:, 0, :] / n
    own = (1 - counts / n) * noise
    return Completed(mean.mT, ((counts + shared) / n + own - mean**2).mT, own.mT)
