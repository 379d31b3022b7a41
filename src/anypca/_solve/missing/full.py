"""EM for the whole covariance (Dempster, Laird and Rubin), where rows are many."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from ..._platform.backend import backend_of, namespace
from ..._platform.host import add_at, linalg, values
from ..._platform.standard import Array
from ..._platform.tracing import value
from ..arithmetic import diagonal, divide, max_across, max_down, root, sum_down
from ..measure import ROWS_PER_COLUMN
from ..moments import Moments
from ..pairs import eigh
from ..source import ROWS, Block, Cut, Source, total
from .observed import Observed
from .squarem import fixed_point

# The prior is one row, whose cells are independent and each have the variance that
# the other columns leave unexplained. The floor keeps exact dependence invertible.
PRIOR_ROWS, FLOOR = 1.0, 1e-10

# EM stops within this distance of its limit, in the means (as deviations) and in the
# logarithm of the covariance, which makes it a relative error in each variance.
TOLERANCE = 1e-3

# Variances below this are compared by their difference, since their ratio is rounding.
# With the tolerance, that still follows a null down to 1e-9.
SMALL_VARIANCE = 1e-6

CELLS_AT_ONCE = 2**17  # in the matrices that rows have for their holes


class Gaussian(NamedTuple):
    """An estimate of the standardised columns' distribution."""

    mean: Array  # (1, d)
    covariance: Array
    square_root: Array  # of that matrix. Any symmetric one stands for a covariance
    logarithm: Array

    @classmethod
    def of(cls, mean: Array, covariance: Array) -> Gaussian:
        xp, (variances, vectors) = namespace(mean), eigh(covariance)
        logs = xp.log(xp.clip(variances, min=0.0) + SMALL_VARIANCE)
        functions = (vectors.mT @ (each * vectors) for each in (root(variances), logs))
        return cls(mean, covariance, *functions)

    def coordinates(self) -> Array:
        xp = namespace(self.mean)
        return xp.concat([self.mean, xp.reshape(self.square_root, (1, -1))], axis=-1)

    def moved_to(self, coordinates: Array) -> Gaussian:
        d = self.mean.shape[-1]
        square_root = namespace(self.mean).reshape(coordinates[:, d:], (d, d))
        return Gaussian.of(coordinates[:, :d], square_root.mT @ square_root)

    def distance_to(self, other: Gaussian) -> Array:
        xp = namespace(self.mean)
        changes = [self.mean - other.mean, self.logarithm - other.logarithm]
        return max_down(max_across(xp.abs(xp.concat(changes, axis=0)))) / TOLERANCE

    def precision(self, rows: float) -> Array:
        """With the prior, for an estimate from this many rows."""
        identity = backend_of(self.mean).identity(self.mean.shape[-1])
        floored = self.covariance + FLOOR * identity
        unexplained = 1 / namespace(floored).abs(diagonal(linalg.inv(floored)))
        return linalg.inv(floored + PRIOR_ROWS / rows * unexplained * identity)


def expected_moments(source: Source, observed: Observed) -> Moments:
    d, n = source.shape[-1], observed.rows
    cut = Cut(ROWS, source.backend.wide, ROWS_PER_COLUMN * d, d * d)
    correlations, shared_rows = _pairwise(source, observed, cut)
    xp, paired = namespace(shared_rows), shared_rows > 0
    fewest_by_column = values(xp.min(shared_rows, axis=0, keepdims=True))
    unpaired = [j for j, count in enumerate(fewest_by_column) if count == 0]

    def em_step(now: Gaussian) -> Gaussian:
        kernel = partial(_expected_sums, observed, now.mean, now.precision(n))
        shift, second = (sums / n for sums in total(source, kernel, cut))
        covariance = (second + second.mT) / 2 - shift.mT * shift
        for column in unpaired:
            covariance = _completed(covariance, paired, column)
        return Gaussian.of(now.mean + shift, covariance)

    fewest = float(xp.min(xp.where(paired, shared_rows, n)))
    # If two columns are seen together in a share s of the rows, the slowness is 1 / s
    # where those are random. Where they are a Gaussian's tail, it stays under 1 / s³.
    slowness = (n / max(fewest, 1.0)) ** 3
    start = Gaussian.of(0 * observed.mean, correlations)
    mean, covariance, *_ = fixed_point(em_step, start, slowness)
    moments = observed.moments(source, mean, diagonal(covariance))
    return moments._replace(scatter=covariance * observed.spread * observed.spread.mT)


def _pairwise(source: Source, observed: Observed, cut: Cut) -> tuple[Array, Array]:
    """A start: each correlation from the rows that have both cells, made definite.

    Also gives the number of rows that each two columns share.
    """

    def sums(block: Block) -> list[Array]:
        cells, seen, weights = observed.read(block)
        return [(terms * weights).mT @ terms for terms in (cells, seen)]

    products, counts = total(source, sums, cut)
    variances, vectors = eigh(divide(products, counts))
    xp = namespace(variances)
    variances = xp.maximum(variances, xp.clip(-variances[-1:, :], min=1e-3))
    return vectors.mT @ (variances * vectors), counts


def _completed(covariance: Array, paired: Array, column: int) -> Array:
    """Make a column conditionally independent of those that it shares no row with.

    The likelihood is flat in those covariances, so EM would take about n rounds to move
    them. This is a step of Dempster's (1972) completion of the largest determinant.
    """
    backend, d = backend_of(covariance), covariance.shape[-1]
    xp, identity, own = backend.xp, backend.identity(d), slice(column, column + 1)
    is_own = identity[:, own] > 0
    given = paired[:, own] & ~is_own
    among_given = xp.where(given & given.mT, covariance + FLOOR * identity, identity)
    slopes = linalg.solve(among_given, xp.where(given, covariance[:, own], 0.0))
    new = xp.where(paired[:, own], covariance[:, own], covariance @ slopes)
    return xp.where(is_own, new.mT, xp.where(is_own.mT, new, covariance))


def _expected_sums(
    observed: Observed, mean: Array, precision: Array, block: Block
) -> list[Array]:
    """Of the rows about the mean, and of their products, given the seen cells."""
    cells, seen, weights = observed.read(block)
    backend, (m, d) = backend_of(cells), cells.shape
    xp = backend.xp
    # Rows with about as many holes go together, so that little padding is needed.
    counts = d - xp.sum(seen, axis=-1)
    order = xp.argsort(-counts, axis=0, stable=True)
    centred, seen, weights, counts = (
        xp.take(x, order, axis=0)
        for x in ((cells - mean) * seen, seen, weights, counts)
    )
    parts, left, start = [], backend.full((d, d), 0.0), 0
    while start < m and (most := int(value(counts[start], 0))):
        group = slice(start, min(start + max(CELLS_AT_ONCE // most**2, 1), m))
        own = (x[group, :] for x in (centred, seen, weights))
        filled, covariance = _conditional(precision, most, *own)
        parts.append(filled)
        left, start = left + covariance, group.stop
    filled = xp.concat(
        [*parts, centred[start:, :]] if start < m else parts or [centred], axis=0
    )
    weighted = filled * weights
    return [sum_down(weighted), weighted.mT @ filled + left]


def _conditional(
    precision: Array, most: int, centred: Array, seen: Array, weights: Array
) -> tuple[Array, Array]:
    """The rows with their holes' means, and the sum of their holes' covariances.

    The covariance of a row's holes is the inverse of their part of the precision.
    """
    backend, (m, d) = backend_of(centred), centred.shape
    xp = backend.xp
    holes = xp.argsort(seen, axis=-1, stable=True)[:, :most]  # then seen cells, to pad
    real = 1 - xp.take_along_axis(seen, holes, axis=-1)[:, :, None]
    pairs = xp.reshape(holes[:, :, None] * d + holes[:, None, :], (-1,))
    own = xp.take(xp.reshape(precision, (-1,)), pairs, axis=0)
    own = xp.reshape(own, (m, most, most)) * real * real.mT
    covariances = linalg.inv(own + (1 - real) * backend.identity(most)) * real
    pulls = xp.take_along_axis(centred @ precision, holes, axis=-1)[:, :, None]

    rows = xp.arange(m, dtype=holes.dtype, device=backend.device)[:, None]
    means = add_at((m, d), rows * d + holes, covariances @ pulls)
    return centred - means, add_at((d, d), pairs, covariances * weights[:, :, None])
