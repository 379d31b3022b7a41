"""Variational EM for factor analysis with missing values (Ilin and Raiko, 2010).

The model is xⱼ = wⱼᵀz + noise, with a noise variance for each column j, so it needs no
d×d matrix. The scores z and the loadings w each have a Gaussian posterior. The
loadings' prior is learnt, so factors beyond the data's rank fade away. After each round
the scores are brought back to mean 0 and covariance I, which speeds EM up and keeps its
matrices well conditioned (parameter expansion).

The first score is held at 1, which makes the first loading the mean. It is held there
by a huge precision, and comes first so that this is pivoted out before it can swamp the
others.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from ..._platform.backend import backend_of, namespace
from ..._platform.host import random_normal
from ..._platform.linalg import linalg
from ..._platform.standard import Array
from ..._platform.tracing import known_true
from ..._solve.arithmetic import (
    column_sums,
    indicator,
    row_maxima,
    row_sums,
    safe_divide,
    safe_sqrt,
)
from ..._solve.eigensolvers.eigenpairs import eigh
from ..._solve.source import ROWS, Block, BlockHint, Source, sum_over_blocks
from .observed import ObservedColumns
from .squarem import fixed_point

POWER_STEPS = 3
# A prior with the weight of this many rows draws each column's noise toward the trend.
PRIOR_ROWS = 2.0
FLOOR, CERTAIN = 1e-12, 1e30

# EM stops within these relative distances of its limit: in the columns' means and
# variances, in the imputed part of the kept factors' variances, and in the noise. Those
# of the columns are averages over all columns.
MOMENT_TOLERANCE, FACTOR_TOLERANCE, NOISE_TOLERANCE = 1e-3, 2e-3, 5e-3

# A noise below this is compared by its difference, since its ratio is only rounding.
SMALL_NOISE = 1e-9


class Posterior(NamedTuple):
    """The E step, which finds each row's scores. The mean is one of the p factors."""

    # An observed column adds E[wwᵀ] / noise to the scores' precision, (d, p²).
    precisions: Array
    gains: Array  # These are the loadings divided by the noise, (d, p).

    def scores(self, values: Array, observed: Array) -> tuple[Array, Array]:
        """Return the mean (m, p, 1) and the covariance (m, p, p) of the scores."""
        backend, p = backend_of(values), self.gains.shape[-1]
        identity = backend.identity(p)
        toward_one = CERTAIN * identity[:1, :]
        precisions = backend.xp.reshape(observed @ self.precisions, (-1, p, p))
        precisions += identity * (1 + toward_one)
        covariances = linalg.inv(precisions)
        return covariances @ (values @ self.gains + toward_one)[:, :, None], covariances

    def hint(self) -> BlockHint:
        d, p = self.gains.shape
        return BlockHint(ROWS, self.gains.dtype, 64, d * p * p, max(d, p * p))


class Completed(NamedTuple):
    """The expected moments of the complete columns, each as a row (1, d)."""

    mean: Array
    squares: Array
    # This is the part of `squares` that is the noise of the missing values.
    own_variance: Array


class Factors(NamedTuple):
    """The current estimate, with a row for each column of the data."""

    loadings: Array  # (d, p)
    noise: Array  # (d, 1)
    uncertainty: Array  # This is the covariance of each column's loadings, (d, p, p).
    completed: Completed
    kept: int  # This many of the factors will become components.
    missing_fraction: float

    def posterior(self) -> Posterior:
        squares = self.loadings[:, :, None] * self.loadings[:, None, :]
        squares += self.uncertainty
        squares = namespace(squares).reshape(squares, (squares.shape[0], -1))
        squares /= self.noise
        return Posterior(squares, self.loadings / self.noise)

    def strengths(self) -> Array:
        """Return each factor's variance divided by the noise, largest first."""
        loadings = self.loadings[:, 1:]
        return eigh(loadings.mT @ (loadings / (self.noise + SMALL_NOISE))).values

    def has_spare_factor(self) -> bool:
        """Tell whether a factor has faded below the noise, so that none is lacking."""
        return known_true(self.strengths()[-1, 0] < 1)

    def coordinates(self) -> Array:
        xp = namespace(self.noise)
        columns = xp.concat([self.loadings, xp.sqrt(self.noise)], axis=-1)
        return xp.reshape(columns, (1, -1))

    def moved_to(self, coordinates: Array) -> Factors:
        xp = namespace(coordinates)
        columns = xp.reshape(coordinates, (self.noise.shape[0], -1))
        noise = xp.clip(columns[:, -1:] ** 2, min=FLOOR)
        return self._replace(loadings=columns[:, :-1], noise=noise)

    def changes_by_column(self, other: Factors) -> Array:
        xp, ours, theirs = namespace(self.noise), self.completed, other.completed
        noise = xp.log((self.noise + SMALL_NOISE) / (other.noise + SMALL_NOISE)).mT
        return (
            xp.abs(ours.mean - theirs.mean) + xp.abs(ours.squares - theirs.squares) + xp.abs(noise)
        )

    def distance_to(self, other: Factors) -> Array:
        xp, ours, theirs = namespace(self.noise), self.completed, other.completed
        size = xp.clip(ours.squares, min=1.0)
        moments = (ours.mean - theirs.mean) ** 2 / size
        moments = moments + ((ours.squares - theirs.squares) / size) ** 2
        noise = xp.log((self.noise + SMALL_NOISE) / (other.noise + SMALL_NOISE))
        factors = xp.log(
            (1 + safe_sqrt(self.strengths()) ** 2) / (1 + safe_sqrt(other.strengths()) ** 2)
        )
        factors = factors[: max(self.kept, 1), :] * self.missing_fraction
        distances = [
            xp.sqrt(xp.mean(moments)) / MOMENT_TOLERANCE,
            xp.max(xp.abs(factors)) / FACTOR_TOLERANCE,
            xp.mean(xp.abs(noise)) / NOISE_TOLERANCE,
        ]
        return row_maxima(xp.stack(distances)[None, :])


def fit_factors(
    source: Source, columns: ObservedColumns, count: int, kept: int, seed: int
) -> Factors:
    """Fit `count` factors and a mean, by EM run to convergence."""

    def em_step(now: Factors) -> Factors:
        posterior = now.posterior()
        sums = sum_over_blocks(source, partial(_score_sums, columns, posterior), posterior.hint())
        return _updated(columns, trend, now, *sums)

    trend = _trend(columns)
    loadings, noise = _start(source, columns, count, seed)
    zeros, certain = 0 * noise.mT, source.backend.full((1, 1, 1), 0.0)
    completed = Completed(zeros, zeros, zeros)
    start = Factors(loadings, noise, certain, completed, kept, 1 - columns.observed_fraction)
    return fixed_point(em_step, start, 4 / columns.observed_fraction**2, source.describe)


def _start(source: Source, columns: ObservedColumns, count: int, seed: int) -> tuple[Array, Array]:
    """Start from a rough PCA of the data with 0 in place of its missing values."""
    backend, d = source.backend, source.shape[-1]
    xp, axes = backend.xp, random_normal(backend, (d, count), seed)

    def products(block: Block) -> list[Array]:
        values, _, weights = columns.read(block)
        return [values.mT @ (values @ axes * weights)]

    for _ in range(POWER_STEPS):
        axes, _ = linalg.qr(axes)
        axes = sum_over_blocks(
            source, products, BlockHint(ROWS, backend.widest_float, 4 * count, d * count)
        )[0]
    eigenvalues, rotation = eigh(axes.mT @ axes)
    loadings = safe_divide(axes @ rotation.mT, safe_sqrt(safe_sqrt(eigenvalues.mT) * columns.rows))
    loadings = xp.concat([backend.full((d, 1), 0.0), loadings], axis=-1)
    return loadings, xp.clip(1 - row_sums(loadings**2), min=0.01)


def _trend(columns: ObservedColumns) -> Array:
    """Return an orthonormal basis for regressing log noise on each column's log spread.

    The noise may be equal in all columns, or proportional to each one's spread. A
    straight line allows both.
    """
    xp, varies = namespace(columns.spread), columns.spread.mT > 0
    sizes = xp.log(xp.where(varies, (columns.spread * columns.unit).mT, 1.0))
    level = safe_divide(indicator(varies), safe_sqrt(column_sums(indicator(varies))))
    slope = sizes - level @ (level.mT @ sizes)
    # Adding 1 keeps columns of nearly equal size from setting a steep slope.
    return xp.concat([level, slope / xp.sqrt(column_sums(slope**2) + 1)], axis=-1)


def _score_sums(columns: ObservedColumns, posterior: Posterior, block: Block) -> list[Array]:
    """Sum E[zzᵀ] over each column's observed rows and over all rows, and sum x E[z]."""
    values, observed, weights = columns.read(block)
    means, squares = posterior.scores(values, observed)
    squares += means * means.mT
    squares = namespace(values).reshape(squares, (-1, means.shape[1] ** 2)) * weights
    return [observed.mT @ squares, column_sums(squares), values.mT @ (means[:, :, 0] * weights)]


def _updated(
    columns: ObservedColumns,
    trend: Array,
    factors: Factors,
    where_observed: Array,
    overall: Array,
    products: Array,
) -> Factors:
    """Take the M step: regress each column on the scores, then standardise those."""
    backend, (d, p) = backend_of(where_observed), factors.loadings.shape
    xp, counts, identity = backend.xp, columns.counts.mT, backend.identity(p)
    where_observed = xp.reshape(where_observed, (d, p, p))
    overall = xp.reshape(overall, (p, p))
    prior = factors.loadings.mT @ factors.loadings + xp.sum(factors.uncertainty, axis=0)
    # The starting loadings have no uncertainty yet, so the first prior is wide.
    prior = prior / d + (FLOOR if factors.uncertainty.shape[-1] > 1 else 1.0) * identity
    uncertainty = where_observed / factors.noise[:, :, None]
    uncertainty += linalg.inv(prior)
    uncertainty = linalg.inv(uncertainty)
    loadings = (uncertainty @ (products / factors.noise)[:, :, None])[:, :, 0]

    explained = row_sums((where_observed @ loadings[:, :, None])[:, :, 0] * loadings)
    from_uncertainty = xp.reshape(where_observed, (d, 1, -1)) @ xp.reshape(uncertainty, (d, -1, 1))
    live = indicator(columns.spread.mT > 0)
    errors = counts * live - 2 * row_sums(loadings * products) + explained
    errors = errors + from_uncertainty[:, :, 0]
    logs = xp.log(xp.clip(errors / counts, min=FLOOR))
    typical = live * xp.exp(trend @ (trend.mT @ logs))
    noise = xp.clip((errors + PRIOR_ROWS * typical) / (counts + PRIOR_ROWS), min=FLOOR)

    completed = _completed(columns, loadings, noise, overall - where_observed)
    lower = linalg.cholesky((overall + overall.mT) / (2 * columns.rows))
    return factors._replace(
        loadings=loadings @ lower,
        noise=noise,
        uncertainty=lower.mT @ uncertainty @ lower,
        completed=completed,
    )


def _completed(
    columns: ObservedColumns, loadings: Array, noise: Array, where_missing: Array
) -> Completed:
    """Add the missing values' expected moments to those of the observed values.

    `where_missing` is E[zzᵀ], summed over the rows that lack each column. The loadings'
    uncertainty is left out, as it is no part of the noise.
    """
    n = columns.rows
    counts = columns.counts.mT
    missing = where_missing @ loadings[:, :, None]
    shared = row_sums(missing[:, :, 0] * loadings)
    mean = missing[:, 0, :] / n
    own = (1 - counts / n) * noise
    return Completed(mean.mT, ((counts + shared) / n + own - mean**2).mT, own.mT)
