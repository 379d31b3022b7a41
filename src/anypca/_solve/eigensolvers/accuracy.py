"""Checking a solver's result against the promised accuracy."""

from __future__ import annotations

from enum import Enum

from ..._platform.backend import backend_of, namespace
from ..._platform.jit import jittable
from ..._platform.standard import Array
from ..._platform.tracing import PassCount, count_passed, known_true, read_count
from ..arithmetic import column_sums, indicator, row_sums
from ..moments.standardise import Standardised
from ..operators.base import Operator, moments_rounding_bound, storage_rounding_bound
from ..precision import PRODUCT_ERROR, Precision, allowed_error
from ..rank import count_kept, is_reported
from ..settings import Settings
from .contract import SolverResult
from .dense import eigh_failure, float32_resolution, is_finite, sensitivity_of
from .eigenpairs import Eigenpairs
from .tail import Variances


class Verdict(Enum):
    """What `solve` must do next."""

    ACCURATE = "every reported variance is within the promised error"
    NEEDS_FLOAT64 = "float32 products were too imprecise for one of them"
    NOT_CONVERGED = "a search missed the promised residuals, or found values that may be rounding"
    NEEDS_REFINEMENT = "one may be too small for a single eigh, or may be null"


def count_if_clearly_accurate(
    result: SolverResult,
    variances: Variances,
    data: Standardised,
    precision: Precision,
    settings: Settings,
) -> int:
    """Return k if the variances alone show that they need no further check, and otherwise 0.

    After float64 products, it is enough that the kept variances and the mean of the others are well
    above what one `eigh` resolves, and above the rounding of the data.
    """
    if precision.in_float32 or not result.converged:
        return 0
    values, is_rule = variances.values, isinstance(settings.n_components, str)
    # A rule for k examines every variance.
    k = values.shape[-2] if is_rule else result.kept or count_kept(values, data, settings)
    if not (0 < k <= values.shape[-2] and known_true(_are_clear(variances, data, precision, k))):
        return 0
    return count_kept(values, data, settings) if is_rule else k


@jittable
def _are_clear(variances: Variances, data: Standardised, precision: Precision, k: int) -> Array:
    (values, beyond), xp = variances, namespace(data.rank)
    rounding = (
        moments_rounding_bound(data) if precision.scatter_only else storage_rounding_bound(data)
    )
    resolved = precision.refine_below * values[..., :1, :]
    rest = xp.sum(values[..., k:, :], axis=-2, keepdims=True) + (beyond.total if beyond else 0.0)
    # Any nulls stay among the rest, so their rounding must not show in its sum.
    of_rest = (rest > (data.rank - k) * resolved + rounding / precision.rtol) | (data.rank == k)
    return (values[..., k - 1 : k, :] > resolved + rounding) & of_rest


def check_accuracy(operator: Operator, result: SolverResult, settings: Settings) -> Verdict:
    """Make all the checks. Those of a whole spectrum take one host synchronisation.

    While tracing, the result is taken to be finite, and every other check counts as
    failed, which leads to the safe path.
    """
    precision, data = operator.precision, operator.data
    sensitivity = sensitivity_of(operator)
    rounding = operator.rounding_bound() if result.is_whole else None
    arguments = (data.rank, data.variances, sensitivity, rounding, precision, settings)
    held = read_count(_checks(result.pairs, *arguments), if_traced=1)
    if held == 0:
        raise eigh_failure(result.pairs)
    if precision.is_mixed and held == 1:
        return Verdict.NEEDS_FLOAT64
    if result.is_whole:
        return Verdict.ACCURATE if held == 2 + precision.is_mixed else Verdict.NEEDS_REFINEMENT
    assert isinstance(settings.n_components, int)
    stands = result.converged and (
        result.is_refined or _is_above_rounding(settings.n_components, operator, result.pairs)
    )
    return Verdict.ACCURATE if stands else Verdict.NOT_CONVERGED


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
    if sensitivity is not None and precision.is_mixed:
        checks.append(_within_error_bound(pairs, rank, variances, sensitivity, settings))
    if rounding is not None:
        share = max(precision.refine_below, precision.floor)
        rounding = rounding + float32_resolution(pairs.vectors, sensitivity)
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
    pairs: Eigenpairs, rank: Array, variances: Array, sensitivity: Array, settings: Settings
) -> Array:
    """Compare the rounding error 54 ε Σ vⱼ²sⱼ of each variance with `allowed_error`."""
    (values, vectors), backend = pairs, backend_of(rank)
    xp, possible = backend.xp, backend.index_column(values.shape[-2]) < rank
    kept = is_reported(values, settings) & possible
    # The table's columns are the variance, its sensitivity and a count. It has a row
    # for each reported pair, and a last row with the totals of all d - k others.
    own = [values, (vectors * vectors) @ sensitivity.mT, xp.ones_like(values)]
    each = xp.concat(own, axis=-1) * indicator(kept)
    whole = xp.concat(
        [row_sums(variances), row_sums(sensitivity), 0 * rank + variances.shape[-1]], axis=-1
    )
    table = xp.concat([each, whole - xp.sum(each, axis=-2, keepdims=True)], axis=-2)
    sums, sensitivities, counts = (table[..., i : i + 1] for i in range(3))
    errors = PRODUCT_ERROR * sensitivities
    # Exact products pass whatever the variance, even a null that came out negative.
    allowed = allowed_error(xp.clip(sums, min=0.0), counts * values[..., :1, :])
    none_left = xp.concat([~kept, xp.sum(indicator(kept), axis=-2, keepdims=True) == rank], axis=-2)
    return (errors <= allowed) | none_left


def _is_above_rounding(k: int, operator: Operator, pairs: Eigenpairs) -> bool:
    """Tell whether a search's k leading pairs can be reported as they are.

    None may be null, and the tail's sum must be accurate. That sum is the trace minus the kept
    variances, which can cancel.
    """
    trace = row_sums(operator.diagonal())
    arguments = (sensitivity_of(operator), k, pairs, trace, operator.data, operator.precision)
    if read_count(_check_above_rounding(None, *arguments), if_traced=0):
        return True
    along = operator.rounding_along(pairs.leading(max(k, 1)).vectors)
    return read_count(_check_above_rounding(along, *arguments), if_traced=0) == 1


@jittable
def _check_above_rounding(
    along: Array | None,
    sensitivity: Array | None,
    k: int,
    pairs: Eigenpairs,
    trace: Array,
    data: Standardised,
    precision: Precision,
) -> PassCount:
    """Make those checks, given the rounding `along` each vector or None for a bound."""
    backend, (values, vectors) = backend_of(trace), pairs.leading(max(k, 1))
    xp, epsilon = backend.xp, backend.epsilon(backend.widest_float)
    tail, error = trace - column_sums(values[..., :k, :]), 8 * epsilon * trace
    # Above `min_tail`, that error is within the relative or the absolute tolerance.
    largest_tail = (data.moments.width - k) * values[..., :1, :]
    min_tail = xp.minimum(error / precision.rtol, (error / precision.atol / 2) ** 2 / largest_tail)
    rounding = row_sums(data.rounding**2)
    if along is None:
        along = storage_rounding_bound(data)
    else:
        rounding = xp.clip(rounding - column_sums(along[..., :k, :]), min=0.0)
    along = along + float32_resolution(vectors, sensitivity)
    # A Ritz value below `error` may be nothing but the rounding of the products.
    not_null = values > xp.maximum(along + precision.floor * values[..., :1, :], error)
    return count_passed(not_null & (tail > min_tail + rounding))
