"""EM for the whole covariance (Dempster, Laird and Rubin), where rows are many."""

from __future__ import annotations

from functools import partial

from ..._platform.backend import backend_of, namespace
from ..._platform.host import add_at, linalg
from ..._platform.standard import Array
from ..._platform.tracing import surely, value
from ..arithmetic import diagonal, divide, sum_down
from ..measure import ROWS_PER_COLUMN
from ..moments import Moments
from ..pairs import eigh
from ..source import ROWS, Block, Cut, Source, total
from .observed import Observed, leniencies, not_settled

# The prior is one row, whose cells are independent and each have the variance that
# the other columns leave unexplained. The floor keeps exact dependence invertible.
PRIOR_ROWS, FLOOR = 1.0, 1e-10

# EM stops once a round moves no correlation by the first, and the unexplained
# variances by the second, relatively and on average.
SETTLED_CORRELATION, SETTLED_NOISE = 5e-4, 5e-3

CELLS_AT_ONCE = 2**17  # in the matrices that rows have for their holes


def expected_moments(source: Source, observed: Observed) -> Moments:
    backend, d, n = source.backend, source.shape[-1], observed.rows
    xp, identity = backend.xp, backend.identity(d)
    cut = Cut(ROWS, backend.wide, ROWS_PER_COLUMN * d, d * d)
    mean, scatter = 0 * observed.mean, _pairwise(source, observed, cut)
    precision = linalg.inv(scatter)
    for leniency in leniencies():
        kernel = partial(_expected_sums, observed, mean, precision)
        step, second = (sums / n for sums in total(source, kernel, cut))
        earlier, noise = scatter, 1 / diagonal(precision)
        mean, scatter = mean + step, (second + second.mT) / 2 - step.mT * step
        precision = linalg.inv(scatter + (PRIOR_ROWS / n * noise + FLOOR) * identity)

        noise_step = xp.mean(xp.abs(xp.log(noise * diagonal(precision))))
        moved, noise_step = xp.abs(scatter - earlier) / leniency, noise_step / leniency
        if surely((moved < SETTLED_CORRELATION) & (noise_step < SETTLED_NOISE)):
            moments = observed.moments(source, mean, diagonal(scatter))
            return moments._replace(
                scatter=scatter * observed.spread * observed.spread.mT
            )
    raise not_settled()


def _pairwise(source: Source, observed: Observed, cut: Cut) -> Array:
    """A start: each correlation from the rows that have both cells, made definite."""

    def sums(block: Block) -> list[Array]:
        cells, seen, weights = observed.read(block)
        return [(terms * weights).mT @ terms for terms in (cells, seen)]

    products, counts = total(source, sums, cut)
    values, vectors = eigh(divide(products, counts))
    xp = namespace(values)
    values = xp.maximum(values, xp.clip(-values[-1:, :], min=1e-3))
    return vectors.mT @ (values * vectors)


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
    filled = xp.concat([*parts, centred[start:, :]] if start < m else parts, axis=0)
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
