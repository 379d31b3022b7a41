"""Choosing the limits of the outlier tests: those for new rows, or those for the fitted ones."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from .._labels.reading import Input
from .._platform.backend import widen
from .._platform.dtypes import is_flag
from .._platform.tracing import known_true
from .._solve.arithmetic import column_sums, indicator, row_maxima, safe_divide
from .._solve.checks import checked_level, raise_bad_parameter
from .._solve.precision import FLOAT32_EPSILON
from .._statistics.fitted_limits import FittedDistributions
from .._statistics.limits import NullDistributions
from .._statistics.outliers import Distributions, outlier_tests
from . import apply
from .fit import Fit
from .unknown import known

# The fitted rows' scores match the model's deviations to this share, plus the second of the
# largest. Those are ten and two times the loosest promised errors.
RELATIVE_MATCH, ABSOLUTE_MATCH = 1e-3, 2e-5


def with_limits(
    fit: Fit, alpha: float, fitted: bool = False, *, pvalues: bool = False
) -> apply.RowFunction:
    """Return the row function whose columns `outlier_tests` names."""

    def make() -> apply.RowFunction:
        prepare = partial(outlier_tests, distributions(fit, fitted), level, pvalues)
        return apply.RowFunction(prepare, is_statistic=True, takes_sparse=True, checked=2)

    level = checked_level(alpha)
    return apply.kept_in(fit.cache, (level, fitted, pvalues), make)


def is_outlier(found: Any) -> Any:
    """Flag the rows of those tests whose T² or Q is beyond its limit."""
    return (found[..., 0] > found[..., 2]) | (found[..., 1] > found[..., 3])


def distributions(fit: Fit, fitted: bool) -> Distributions:
    return FittedDistributions.of(fit.model, fit.settings.center) if fitted else on_new_rows(fit)


def on_new_rows(fit: Fit) -> NullDistributions:
    model = fit.model
    known(model.deviations)  # The error should name what can be assigned.
    if model.kish_size is None and fit.moments:  # An older file may have it here.
        model = model._replace(kish_size=fit.backend.full((), fit.moments.weight_sums.kish_size))  # type: ignore[arg-type]
    return NullDistributions.of(model)


def are_fitted(fit: Fit, data: Input, given: object) -> bool:
    """Check the parameter `fitted`, and decide None from the rows."""
    if not (given is None or is_flag(given)):
        raise_bad_parameter("fitted", given, "True, False or None")
    model = fit.whole_model
    is_plain = not fit.weighted and model.noise_shares is None and model.observed_fraction is None
    if given and not is_plain:
        raise ValueError(
            "fitted=True needs a model of complete rows without weights, and this one "
            f"{'has weights' if fit.weighted else 'imputed some values'}. Pass fitted=False."
        )
    if given is not None:
        return bool(given)
    return is_plain and isinstance(model.n_samples, int) and _is_the_fitted_table(fit, data)


def _is_the_fitted_table(fit: Fit, data: Input) -> bool:
    """Compare the count of the rows, and their scores' means and variances, with the model's."""
    source, model, xp = data.source, fit.whole_model, fit.backend.xp
    most, (*stack, k, _) = model.n_samples, model.components.shape
    count = math.prod(source.shape[len(stack) : -1])
    may_have_empty_rows = fit.settings.missing != "raise"
    if not (count == most or (count > most and may_have_empty_rows)):
        return False
    if source.read_once or not source.has_whole_columns:
        return False

    function, deviations = _SCORES, widen(known(model.deviations))[..., None, :]
    if k == 0:  # Without components, the residuals take their place.
        function, deviations = _RESIDUAL, widen(known(model.noise_deviation))[..., None, None]
    scores = widen(function.flat(fit.with_whitening(False, 0.0), data))
    scores = xp.reshape(scores, (*stack, count, max(k, 1)))
    has_values, largest = ~xp.isnan(scores), row_maxima(deviations)
    scores = safe_divide(xp.where(has_values, scores, 0.0), largest)
    expected, n = safe_divide(deviations, largest), widen(model.effective_rows)[..., None, None]
    errors = xp.abs(xp.sqrt(column_sums(scores * scores) / (n - 1)) - expected)
    if fit.settings.center and k:
        errors = xp.maximum(errors, xp.abs(column_sums(scores)) / n)
    agree = (errors < RELATIVE_MATCH * expected + ABSOLUTE_MATCH) | (expected == 0)
    # The model's count may be a float32, and may come from rounded sums of weights.
    surplus = xp.abs(column_sums(indicator(has_values)) - n)
    return known_true(agree & (surplus < 0.5 + 4 * FLOAT32_EPSILON * n))


def _residual(model: Any, rows: Any) -> apply.BlockFunction:
    q = apply.q_residuals.prepare(model, rows)
    return lambda X: (q(X) / model.mean.shape[-1]) ** 0.5


_SCORES = apply.component_scores._replace(is_statistic=True)
_RESIDUAL = apply.RowFunction(_residual, is_statistic=True)
