"""Step 3 by one `eigh`, and further passes for what it leaves blurred."""

from __future__ import annotations

from .._platform.backend import backend_of, namespace
from .._platform.standard import Array
from .._platform.tracing import fails, surely, value
from .arithmetic import divide, ones_where, sum_down
from .operators import Operator
from .pairs import Found, Pairs, eigh
from .rank import reported
from .root import singular_pairs
from .settings import Settings


def by_eigh(operator: Operator) -> Found:
    values, vectors = eigh(operator.matrix)
    backend = backend_of(values)
    possible = backend.positions(operator.order) < operator.data.rank
    return Found(Pairs(backend.xp.where(possible, values, 0.0), vectors), operator.name)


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
    pairs, start, floor = found.pairs, 0, operator.precision.floor
    while start < operator.order:
        start = int(value(_first_blurred(operator, pairs, start, settings), -1))
        if start < 0:  # tracing: there is no telling what to refine
            pairs, start = singular_pairs(operator, pairs.vectors), operator.order
            floor = max(floor, operator.precision.svd_floor)
        elif start < operator.order:
            pairs = _solve_again_from(operator, pairs, start)
    return found._replace(pairs=without_rounding(operator, pairs, floor))


def _first_blurred(
    operator: Operator, pairs: Pairs, start: int, settings: Settings
) -> Array:
    """Of the values from the last `eigh`, which began at `start`. Else the order."""
    values, precision = pairs.values, operator.precision
    backend = backend_of(values)
    position, top = backend.positions(operator.order), values[..., start : start + 1, :]
    limit = precision.blurred_below * top
    possible, kept = position < operator.data.rank, reported(values, settings)
    # Discarded variances are reported only through their mean.
    discarded = ones_where(possible & ~kept)
    mean = divide(sum_down(values * discarded), sum_down(discarded))
    blurred = (values < limit) & (kept | (mean < limit)) & possible & (position > start)
    error = 16 * backend.epsilon(backend.wide) * top
    blurred = blurred & (error > precision.floor * values[..., :1, :])
    return backend.xp.min(backend.xp.where(blurred, position, operator.order))


def _solve_again_from(operator: Operator, pairs: Pairs, start: int) -> Pairs:
    backend = backend_of(pairs.values)
    large_values, large = pairs.leading(start)
    small = pairs.vectors[..., start:, :]
    image, inner = operator.projected(small)

    # The small vectors are off toward the large ones by a few epsilon, which would pass
    # for variance. Turn both back, to first order; a larger angle is between two nulls.
    coupling = image @ large.mT
    angles = divide(coupling, large_values.mT)
    slight = 8 * (backend.epsilon(backend.wide) / operator.order) ** 0.5
    angles = backend.xp.where(backend.xp.abs(angles) < slight, angles, 0.0)
    small, large = small - angles @ large, large + angles.mT @ small

    values, rotation = solved = eigh(inner - angles @ coupling.mT)
    if fails(is_finite(solved)):
        raise eigh_failure(solved)
    return Pairs(large_values, large).then(Pairs(values, rotation @ small))


def without_rounding(operator: Operator, pairs: Pairs, floor: float) -> Pairs:
    """Set each variance that is only rounding to 0, and move it to the end."""
    values, vectors = pairs
    backend = backend_of(values)
    possible = backend.positions(values.shape[-2]) < operator.data.rank
    null = (values <= floor * values[..., :1, :]) | ~possible
    if not surely(null | (values > operator.highest_rounding())):
        null = null | (values <= operator.rounding(vectors))
    return Pairs(backend.xp.where(null, 0.0, values), vectors).sorted()
