"""Whether a solver's result keeps the accuracy promise, in one look at the device."""

from __future__ import annotations

from enum import Enum

from .._platform.backend import backend_of
from .._platform.stages import stage
from .._platform.standard import Array
from .._platform.tracing import Tally, counted, tally
from .arithmetic import ones_where, sum_across
from .dense import eigh_failure, is_finite
from .operators import Operator
from .pairs import Found, Pairs
from .precision import (
    FLOAT32_EPSILON,
    REPEATED_ERROR,
    SCATTERED_ERROR,
    Precision,
    allowed_error,
)
from .rank import reported
from .settings import Settings


class Verdict(Enum):
    ACCURATE = "every reported variance has its digits"
    COARSE = "one lost them in float32 products"
    UNCONVERGED = "Krylov cannot vouch for its pairs"
    BLURRED = "one may be too small for a single eigh, or only rounding"


def judge(operator: Operator, found: Found, settings: Settings) -> Verdict:
    """While tracing, each check that applies counts as failed."""
    precision, data = operator.precision, operator.data
    exposure = operator.exposure() if precision.coarse else None
    rounding = operator.highest_rounding() if found.beyond is None else None
    facts = (data.rank, data.variances, exposure, rounding, precision, settings)
    held = counted(_checks(found.pairs, *facts), hidden=1)
    if held == 0:
        raise eigh_failure(found.pairs)
    verdicts = [Verdict.COARSE] * precision.coarse
    verdicts += [Verdict.BLURRED] * (found.beyond is None)
    verdicts += [Verdict.ACCURATE if found.converged else Verdict.UNCONVERGED]
    return verdicts[held - 1]


@stage
def _checks(
    pairs: Pairs,
    rank: Array,
    variances: Array,
    exposure: Array | None,
    rounding: Array | None,
    precision: Precision,
    settings: Settings,
) -> Tally:
    values, checks = pairs.values, [is_finite(pairs)]
    impossible = backend_of(values).positions(values.shape[-2]) >= rank
    if exposure is not None:
        checks.append(_products_suffice(pairs, rank, variances, exposure, settings))
    if rounding is not None:
        share = max(precision.blurred_below, precision.floor)
        checks.append((values > share * values[..., :1, :] + rounding) | impossible)
    return tally(*checks)


def have_their_digits(operator: Operator, pairs: Pairs, settings: Settings) -> Array:
    """A flag for each pair, and a last one for the mean of those not reported."""
    data = operator.data
    return _products_suffice(
        pairs, data.rank, data.variances, operator.exposure(), settings
    )


def _products_suffice(
    pairs: Pairs, rank: Array, variances: Array, exposure: Array, settings: Settings
) -> Array:
    (values, vectors), backend = pairs, backend_of(rank)
    xp, possible = backend.xp, backend.positions(values.shape[-2]) < rank
    kept = reported(values, settings) & possible
    # Columns of variances, their exposures and their number; then a row for the others.
    own = [values, (vectors * vectors) @ exposure.mT, xp.ones_like(values)]
    each = xp.concat(own, axis=-1) * ones_where(kept)
    whole = xp.concat([sum_across(variances), sum_across(exposure), rank], axis=-1)
    table = xp.concat([each, whole - xp.sum(each, axis=-2, keepdims=True)], axis=-2)
    sums, exposures, counts = (table[..., i : i + 1] for i in range(3))
    errors = (SCATTERED_ERROR + REPEATED_ERROR) * FLOAT32_EPSILON * exposures
    return (errors <= allowed_error(sums, counts * values[..., :1, :])) | (counts == 0)
