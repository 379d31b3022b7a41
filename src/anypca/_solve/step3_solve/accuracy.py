"""Checking a solver's result against the promised accuracy, and cheap repairs."""

from __future__ import annotations

from enum import Enum

from ..._platform.backend import backend_of, namespace
from ..._platform.jit import jittable
from ..._platform.standard import Array
from ..._platform.tracing import (
    PassCount,
    count_passed,
    known_true,
    read_count,
    read_scalar,
)
from ..arithmetic import indicator, row_sums, safe_divide, safe_sqrt
from ..precision import (
    FLOAT32_EPSILON,
    REPEATED_ERROR,
    SCATTERED_ERROR,
    Precision,
    allowed_error,
)
from ..settings import Settings
from ..step2_multiply.operators import Operator
from ..step4_sort.rank import is_reported
from .dense import eigh_failure, is_finite, zero_null_variances
from .eigenpairs import Eigenpairs, SolverResult, eigh


class Verdict(Enum):
    """What `solve` must do next."""

    ACCURATE = "every reported variance is within the promised error"
    NEEDS_FLOAT64 = "float32 products were too imprecise for one of them"
    NOT_CONVERGED = "Krylov did not reach the promised residuals"
    NEEDS_REFINEMENT = "one may be too small for a single eigh, or may be null"


def check_accuracy(
    operator: Operator, result: SolverResult, settings: Settings
) -> Verdict:
    """Make all the checks, in one host synchronisation.

    While tracing, the result is taken to be finite, and every other check counts as
    failed, which leads to the safe path.
    """
    precision, data = operator.precision, operator.data
    sensitivity = operator.rounding_sensitivity() if precision.is_mixed else None
    rounding = operator.rounding_bound() if result.tail is None else None
    arguments = (data.rank, data.variances, sensitivity, rounding, precision, settings)
    held = read_count(_checks(result.pairs, *arguments), if_traced=1)
    if held == 0:
        raise eigh_failure(result.pairs)
    verdicts = [Verdict.NEEDS_FLOAT64] * precision.is_mixed
    verdicts += [Verdict.NEEDS_REFINEMENT] * (result.tail is None)
    verdicts += [Verdict.ACCURATE if result.converged else Verdict.NOT_CONVERGED]
    return verdicts[held - 1]


@jittable
def _checks(
    pairs: Eigenpairs,
    rank: Array,
    variances: Array,
    sensitivity: Array | None,
    rounding: Array | None,
    precision: Precision,
    settings: Settings,
) -> PassCount:
    """Count how many hold, in order: finite, accurate products, resolved by `eigh`."""
    values, checks = pairs.values, [is_finite(pairs)]
    impossible = backend_of(values).index_column(values.shape[-2]) >= rank
    if sensitivity is not None:
        checks.append(
            _within_error_bound(pairs, rank, variances, sensitivity, settings)
        )
    if rounding is not None:
        share = max(precision.refine_below, precision.floor)
        checks.append((values > share * values[..., :1, :] + rounding) | impossible)
    return count_passed(*checks)


def are_accurate(operator: Operator, pairs: Eigenpairs, settings: Settings) -> Array:
    """Flag each pair that float32 products served well enough.

    One more flag at the end is for the mean of the variances that are not reported.
    """
    data = operator.data
    return _within_error_bound(
        pairs, data.rank, data.variances, operator.rounding_sensitivity(), settings
    )


def _within_error_bound(
    pairs: Eigenpairs,
    rank: Array,
    variances: Array,
    sensitivity: Array,
    settings: Settings,
) -> Array:
    """Compare the rounding error 54 ε Σ vⱼ²sⱼ of each variance with `allowed_error`."""
    (values, vectors), backend = pairs, backend_of(rank)
    xp, possible = backend.xp, backend.index_column(values.shape[-2]) < rank
    kept = is_reported(values, settings) & possible
    # The table's columns are the variance, its sensitivity and a count. It has a row
    # for each reported pair, and a last row with the totals of all others.
    own = [values, (vectors * vectors) @ sensitivity.mT, xp.ones_like(values)]
    each = xp.concat(own, axis=-1) * indicator(kept)
    whole = xp.concat([row_sums(variances), row_sums(sensitivity), rank], axis=-1)
    table = xp.concat([each, whole - xp.sum(each, axis=-2, keepdims=True)], axis=-2)
    sums, sensitivities, counts = (table[..., i : i + 1] for i in range(3))
    errors = (SCATTERED_ERROR + REPEATED_ERROR) * FLOAT32_EPSILON * sensitivities
    return (errors <= allowed_error(sums, counts * values[..., :1, :])) | (counts == 0)


# A pass for some pairs takes 4 operations for each pair, and a full pass 1 for each
# column. So it pays only up to this share of the pairs.
MAX_REMEASURED_SHARE = 1 / 5

# The coupling to a variance this many times larger is removed by second-order
# perturbation theory. What remains comes from that variance's own relative error.
FAR_APART, ERROR_OF_OTHERS = 100.0, 1e-4


def remeasure_weak_pairs(
    operator: Operator, result: SolverResult, settings: Settings
) -> SolverResult | None:
    """Repair the few eigenpairs that float32 products left inaccurate.

    The rows are projected on just those vectors in float64, which is much cheaper than
    the whole matrix. That gives their variances (Rayleigh-Ritz), and their coupling to
    the other pairs, which shows whether this is enough. If not, it returns None.
    """
    moments, (values, vectors) = operator.data.moments, result.pairs
    keeps_moments = settings.keeps_moments(moments.weight_sums.rows, moments.width)
    if (
        keeps_moments
        or moments.scatter is None
        or result.tail is not None
        or values.ndim > 2
    ):
        return None
    xp = namespace(values)
    flags = are_accurate(operator, result.pairs, settings)
    accurate, discarded_are_accurate = flags[:-1, 0], flags[-1:, :]
    count = int(read_scalar(xp.count_nonzero(~accurate), 0))
    if not (
        0 < count <= MAX_REMEASURED_SHARE * operator.order
        and known_true(discarded_are_accurate)
    ):
        return None
    order = xp.argsort(xp.astype(accurate, xp.int8), axis=0, stable=True)
    weak, others = (
        Eigenpairs(xp.take(values, each, axis=0), xp.take(vectors, each, axis=0))
        for each in (order[:count], order[count:])
    )

    image, inner = operator.projected(weak.vectors)
    coupling = image @ others.vectors.mT
    gaps = xp.abs(others.values.mT - weak.values)
    far = others.values.mT > FAR_APART * xp.abs(weak.values)
    angles = safe_divide(coupling, gaps)
    second_order = xp.where(far, angles, 0.0) @ coupling.mT
    shifts = xp.where(gaps > xp.abs(coupling), coupling * angles, xp.abs(coupling))
    neglected = row_sums(xp.where(far, ERROR_OF_OTHERS * shifts, shifts))

    largest, sizes = values[:1, :], xp.clip(weak.values, min=0.0)
    allowed = (
        allowed_error(sizes, largest) / 4 + operator.rounding_along(weak.vectors) / 4
    )
    residuals = safe_sqrt(row_sums(coupling * coupling))
    if not known_true(
        (neglected <= allowed) & (residuals <= 5e-5 * sizes + 5e-7 * largest)
    ):
        return None
    new_values, rotation = eigh(inner - (second_order + second_order.mT) / 2)
    remeasured_pairs = Eigenpairs(xp.clip(new_values, min=0.0), rotation @ weak.vectors)
    pairs = others.followed_by(remeasured_pairs).sorted()
    return result._replace(
        pairs=zero_null_variances(operator, pairs, operator.precision.floor)
    )
