"""Whether a solver's result keeps the accuracy promise, in one look at the device."""

from __future__ import annotations

from enum import Enum

from .._platform.backend import backend_of
from .._platform.standard import Array
from .._platform.tracing import count_holding
from .arithmetic import ones_where, sum_across, sum_down
from .dense import eigh_failure, is_finite
from .operators import Operator
from .pairs import Found, Pairs
from .precision import FLOAT32_EPSILON, REPEATED_ERROR, SCATTERED_ERROR, within_promise
from .rank import reported
from .settings import Settings


class Verdict(Enum):
    ACCURATE = "every reported variance has its digits"
    COARSE = "one lost them in float32 products"
    UNCONVERGED = "Krylov cannot vouch for its pairs"
    BLURRED = "one may be too small for a single eigh, or only rounding"


def judge(operator: Operator, found: Found, settings: Settings) -> Verdict:
    """While tracing, each check that applies counts as failed."""
    pairs, checks = found.pairs, {}
    if operator.precision.coarse:
        checks[Verdict.COARSE] = _products_suffice(operator, pairs, settings)
    if found.beyond is None:
        checks[Verdict.BLURRED] = _plainly_sharp(operator, pairs.values)
    held = count_holding(is_finite(pairs), *checks.values(), hidden=1)
    if held == 0:
        raise eigh_failure(pairs)
    otherwise = Verdict.ACCURATE if found.converged else Verdict.UNCONVERGED
    return [*checks, otherwise][held - 1]


def _products_suffice(operator: Operator, pairs: Pairs, settings: Settings) -> Array:
    """Whether the reported variances, and the mean of all others, kept their digits."""
    (values, vectors), rank = pairs, operator.data.rank
    backend, diagonal = backend_of(values), operator.diagonal()
    errors = (SCATTERED_ERROR + REPEATED_ERROR) * FLOAT32_EPSILON * diagonal
    own_errors = (vectors * vectors) @ errors.mT
    kept = reported(values, settings) & (backend.positions(values.shape[-2]) < rank)

    taken = ones_where(kept)
    others = rank - sum_down(taken)
    mean = (sum_across(diagonal) - taken.mT @ values) / others
    mean_error = (sum_across(errors) - taken.mT @ own_errors) / others
    largest = values[..., :1, :]
    kept_pass = within_promise(own_errors, values, largest) | ~kept
    return kept_pass & (within_promise(mean_error, mean, largest) | (others == 0))


def _plainly_sharp(operator: Operator, values: Array) -> Array:
    backend, precision = backend_of(values), operator.precision
    share = max(precision.blurred_below, precision.floor)
    least = share * values[..., :1, :] + operator.highest_rounding()
    return (values > least) | (backend.positions(operator.order) >= operator.data.rank)
