"""Variational EM for a few factors and a noise for each column (Ilin and Raiko).

It needs no d×d matrix. Scores z and loadings w each have a Gaussian posterior, and a
prior that is learnt, so factors beyond the rank fade. The first score is held at 1,
which makes the first loading the mean. Being first, its huge precision is pivoted out
before it can swamp the others.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from ..._platform.backend import backend_of, namespace
from ..._platform.host import gaussian, linalg
from ..._platform.standard import Array
from ..._platform.tracing import surely
from ..arithmetic import divide, ones_where, root, sum_across, sum_down
from ..pairs import eigh
from ..source import ROWS, Block, Cut, Source, total
from .observed import Observed, leniencies, not_settled

POWER_STEPS = 3
PRIOR_ROWS = 2.0  # that draw each column's noise toward the typical one
FLOOR, CERTAIN = 1e-12, 1e30
SETTLED = 7e-4  # the mean change in the log noise, which is the likelihood's per cell


class Factors(NamedTuple):
    """With p factors, the mean among them. Columns run down, and p×p is flattened."""

    loadings: Array  # (d, p)
    noise: Array  # (d, 1)
    weighted_squares: Array  # (d, p²), E[wwᵀ] over the noise
    loading_prior: Array  # (p, p), as precisions
    score_prior: Array
    score_pull: Array  # (1, p), toward a first score of 1

    def scores(self, cells: Array, seen: Array) -> tuple[Array, Array]:
        """The mean (m, p, 1) and the covariance (m, p, p) of each row's scores."""
        xp, p = namespace(cells), self.loadings.shape[-1]
        precisions = xp.reshape(seen @ self.weighted_squares, (-1, p, p))
        precisions += self.score_prior
        covariances = linalg.inv(precisions)
        pulls = cells @ (self.loadings / self.noise) + self.score_pull
        return covariances @ pulls[:, :, None], covariances

    def have_room(self) -> bool:
        """Whether some factor has faded below the noise, so that none is lacking."""
        spread = linalg.cholesky(linalg.inv(self.score_prior[1:, 1:]))
        loadings = self.loadings[:, 1:] @ spread
        return surely(eigh(loadings.mT @ (loadings / self.noise)).values[-1, 0] < 1)

    def cut(self) -> Cut:
        d, p = self.loadings.shape
        return Cut(ROWS, self.loadings.dtype, 64, d * p * p, max(d, p * p))


class Completed(NamedTuple):
    """What the complete columns are expected to have, each as a row (1, d)."""

    mean: Array
    squares: Array
    own_variance: Array  # the part of `squares` in the holes that no factor shares


def fit_factors(
    source: Source, observed: Observed, count: int, seed: int
) -> tuple[Factors, Completed]:
    factors, xp = _start(source, observed, count, seed), source.backend.xp
    trend = _trend(observed)
    for leniency in leniencies():
        sums = total(source, partial(_score_sums, observed, factors), factors.cut())
        earlier = factors.noise
        factors = _updated(observed, trend, factors, *sums)
        if surely(
            xp.mean(xp.abs(xp.log(factors.noise / earlier))) < SETTLED * leniency
        ):
            return factors, _completed(observed, factors, *sums[:2])
    raise not_settled()


def _start(source: Source, observed: Observed, count: int, seed: int) -> Factors:
    """The leading components of the data with 0 in its holes, roughly."""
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
    noise = xp.clip(1 - sum_across(loadings**2), min=0.01)
    squares = xp.reshape(loadings[:, :, None] * loadings[:, None, :], (d, -1))
    identity = backend.identity(count + 1)
    pull = CERTAIN * identity[:1, :]
    return Factors(
        loadings, noise, squares / noise, identity, identity * (1 + pull), pull
    )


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


def _score_sums(observed: Observed, factors: Factors, block: Block) -> list[Array]:
    """E[zzᵀ] over each column's seen rows and over all rows, and the cells times z."""
    cells, seen, weights = observed.read(block)
    means, squares = factors.scores(cells, seen)
    squares += means * means.mT
    squares = namespace(cells).reshape(squares, (cells.shape[0], -1)) * weights
    return [seen.mT @ squares, sum_down(squares), cells.mT @ (means[:, :, 0] * weights)]


def _updated(
    observed: Observed,
    trend: Array,
    factors: Factors,
    seen: Array,
    overall: Array,
    products: Array,
) -> Factors:
    """Each column's regression on the scores."""
    backend, (d, p) = backend_of(seen), factors.loadings.shape
    xp, counts, live = (
        backend.xp,
        observed.counts.mT,
        ones_where(observed.spread.mT > 0),
    )
    squares = xp.reshape(seen / factors.noise, (d, p, p))
    squares += factors.loading_prior
    squares = linalg.inv(squares)
    loadings = squares @ (products / factors.noise)[:, :, None]
    squares += loadings * loadings.mT
    squares, loadings = xp.reshape(squares, (d, -1)), loadings[:, :, 0]

    explained = (seen[:, None, :] @ squares[:, :, None])[:, :, 0]
    errors = counts * live - 2 * sum_across(loadings * products) + explained
    logs = xp.log(xp.clip(errors / counts, min=FLOOR))
    typical = live * xp.exp(trend @ (trend.mT @ logs))
    noise = xp.clip((errors + PRIOR_ROWS * typical) / (counts + PRIOR_ROWS), min=FLOOR)

    spreads = xp.concat([sum_down(squares) / d, overall / observed.rows], axis=0)
    identity = backend.identity(p)
    priors = linalg.inv(xp.reshape(spreads, (2, p, p)) + FLOOR * identity)
    held = priors[1, ...] + factors.score_pull * identity
    fields = (
        loadings,
        noise,
        squares / noise,
        priors[0, ...],
        held,
        factors.score_pull,
    )
    return Factors(*fields)


def _completed(
    observed: Observed, factors: Factors, seen: Array, overall: Array
) -> Completed:
    """The loadings' uncertainty is left out, as it is no part of the noise."""
    xp, (d, p), n = namespace(seen), factors.loadings.shape, observed.rows
    loadings, counts = factors.loadings, observed.counts.mT
    holes = xp.reshape(overall - seen, (d, p, p)) @ loadings[:, :, None]
    shared, mean = sum_across(holes[:, :, 0] * loadings), holes[:, 0, :] / n
    own = (1 - counts / n) * factors.noise
    return Completed(mean.mT, ((counts + shared) / n + own - mean**2).mT, own.mT)
