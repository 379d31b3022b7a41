"""Step 3 by one `eigh`, and further passes for what it leaves blurred."""

from __future__ import annotations

from .._platform.backend import backend_of, namespace
from .._platform.stages import stage
from .._platform.standard import Array
from .._platform.tracing import Tally, counted, fails, tally, value
from .arithmetic import divide, ones_where, sum_down
from .graded import graded_pairs
from .operators import Operator
from .pairs import Found, Pairs, eigh
from .precision import Precision
from .rank import reported
from .root import singular_pairs
from .settings import Settings


def by_eigh(operator: Operator) -> Found:
    return Found(_possible_pairs(operator.matrix, operator.data.rank), operator.name)


@stage
def _possible_pairs(matrix: Array, rank: Array) -> Pairs:
    backend, (values, vectors) = backend_of(matrix), eigh(matrix)
    possible = backend.positions(matrix.shape[-1]) < rank
    return Pairs(backend.xp.where(possible, values, 0.0), vectors)


@stage
def is_finite(pairs: Pairs) -> Array:
    """Some libraries report that `eigh` did not converge only through NaN."""
    return namespace(pairs.values).isfinite(pairs.vectors[..., :1] + pairs.values)


def eigh_failure(pairs: Pairs) -> ValueError:
    return ValueError(
        f"{backend_of(pairs.values).library}'s eigh did not converge on a matrix of "
        f"order {pairs.vectors.shape[-1]}. Try float64 data, scale=True or another "
        "library."
    )


def refine(operator: Operator, found: Found, settings: Settings) -> Found:
    """Undo the squared condition number, where a reported variance suffers from it.

    `eigh` errs by epsilon times its largest value. Projecting the data on the
    vectors of the small values gives a matrix whose largest value is small too.
    """
    pairs, start, precision = found.pairs, 0, operator.precision
    floor, facts = precision.floor, (precision, settings)
    while start < operator.order:
        first = _first_blurred(pairs.values, operator.data.rank, start, *facts)
        start = int(value(first, -1))  # While tracing, there is no telling.
        if start < operator.order and precision.scatter_only:
            pairs, start = graded_pairs(operator.matrix), operator.order
        elif start < 0:
            pairs, start = singular_pairs(operator, pairs.vectors), operator.order
            floor = max(floor, precision.svd_floor)
        elif start < operator.order:
            pairs = _solve_again_from(operator, pairs, start)
    return found._replace(pairs=without_rounding(operator, pairs, floor))


@stage
def _first_blurred(
    values: Array, rank: Array, start: int, precision: Precision, settings: Settings
) -> Array:
    """Of the values from the last `eigh`, which began at `start`. Else the order."""
    backend, order = backend_of(values), values.shape[-2]
    position, top = backend.positions(order), values[..., start : start + 1, :]
    limit = precision.blurred_below * top
    possible, kept = position < rank, reported(values, settings)
    # Discarded variances are reported only through their mean.
    discarded = ones_where(possible & ~kept)
    mean = divide(sum_down(values * discarded), sum_down(discarded))
    blurred = (values < limit) & (kept | (mean < limit)) & possible & (position > start)
    error = 16 * backend.epsilon(backend.wide) * top
    blurred = blurred & (error > precision.floor * values[..., :1, :])
    return backend.xp.min(backend.xp.where(blurred, position, order))


def _solve_again_from(operator: Operator, pairs: Pairs, start: int) -> Pairs:
    pairs = _resolved(pairs, *operator.projected(pairs.vectors[..., start:, :]))
    if fails(is_finite(pairs)):
        raise eigh_failure(pairs)
    return pairs


@stage
def _resolved(pairs: Pairs, image: Array, inner: Array) -> Pairs:
    backend, order = backend_of(image), image.shape[-1]
    start = order - image.shape[-2]
    (large_values, large), small = pairs.leading(start), pairs.vectors[..., start:, :]
    # The small vectors are off toward the large ones by a few epsilon, which would pass
    # for variance. Turn both back, to first order; a larger angle is between two nulls.
    coupling = image @ large.mT
    angles = divide(coupling, large_values.mT)
    slight = 8 * (backend.epsilon(backend.wide) / order) ** 0.5
    angles = backend.xp.where(backend.xp.abs(angles) < slight, angles, 0.0)
    small, large = small - angles @ large, large + angles.mT @ small
    values, rotation = eigh(inner - angles @ coupling.mT)
    return Pairs(large_values, large).then(Pairs(values, rotation @ small))


def without_rounding(operator: Operator, pairs: Pairs, floor: float) -> Pairs:
    """Set each variance that is only rounding to 0, and move it to the end."""
    rank, highest = operator.data.rank, operator.highest_rounding()
    facts = (pairs, rank, floor, operator.precision.coarse)
    cleared, clear = _above(*facts, 0.0 * rank, highest)
    if counted(clear, hidden=0):
        return cleared
    return _above(*facts, operator.rounding(pairs.vectors), highest)[0]


@stage
def _above(
    pairs: Pairs,
    rank: Array,
    floor: float,
    coarse: bool,
    rounding: Array,
    highest: Array,
) -> tuple[Pairs, Tally]:
    """Also says if those that are left stand above even the highest rounding."""
    (values, vectors), backend = pairs, backend_of(rank)
    # Float32 products scatter discarded nulls to both sides of 0. To clear only the
    # negative ones would raise the noise variance.
    sizes = backend.xp.abs(values) if coarse else values
    null = sizes <= backend.xp.maximum(floor * values[..., :1, :], rounding)
    null = null | (backend.positions(values.shape[-2]) >= rank)
    cleared = Pairs(backend.xp.where(null, 0.0, values), vectors).sorted()
    return cleared, tally(null | (sizes > highest))
