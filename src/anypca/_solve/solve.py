"""The steps of `ordinary`, for any data and by any route: centre, multiply, solve, sort.

The cheapest attempt comes first. On ordinary data its result is clearly accurate, and that is the
end. Otherwise the result is checked in full, and more precision is paid for only if that fails.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from .._platform.backend import HOST, backend_of, cast
from .._platform.standard import Array
from .._platform.tracing import read_count
from .._platform.vectors import brought, record_brought
from .arithmetic import column_sums
from .blocks import DenseSource
from .eigensolvers.accuracy import Verdict, check_accuracy, count_if_clearly_accurate
from .eigensolvers.contract import SolverResult
from .eigensolvers.deflation import finish_at_low_rank
from .eigensolvers.dense import eigh_failure, refine, within_rank
from .eigensolvers.eigenpairs import eigh
from .eigensolvers.orthonormal import completed
from .eigensolvers.probe import passes, probed
from .eigensolvers.weak_pairs import remeasure_weak_pairs
from .model import Model
from .moments.measure import moments_for_solving
from .moments.moments import Moments
from .moments.standardise import Standardised, standardise
from .operators import matrix_free, operator_for
from .operators.base import Operator, moments_rounding_bound
from .operators.covariance import Covariance
from .operators.gram import Gram
from .plan import Attempt, plan
from .rank import count_kept
from .settings import Settings
from .size_limits import MAX_ORDER
from .source import Source
from .spectrum import Spectrum, fix_signs, leading_spectrum, variances_of


class Solution(NamedTuple):
    """What `solve` found. The components are on the data's device, and the vectors may not be."""

    data: Standardised
    spectrum: Spectrum
    moments: Moments

    def finished(self, settings: Settings, keeps_moments: bool) -> tuple[Model, Moments | None]:
        """Return the model and perhaps the moments, with all their arrays on the device."""
        model = Model.of(self.data, self.spectrum, settings)
        moments = self.moments if keeps_moments else None
        if type(model.mean) is type(model.components):
            return model, moments
        arrays = brought([*model, *(moments or ())], backend_of(model.components))
        return Model._make(arrays[: len(model)]), moments and Moments._make(arrays[len(model) :])

    def model(self, settings: Settings) -> Model:
        return self.finished(settings, keeps_moments=False)[0]

    def on_device(self) -> tuple[Standardised, Spectrum]:
        return record_brought(self, backend_of(self.spectrum.axes))[:2]


class Begun(NamedTuple):
    """The attempt that `solve_ordinary` left unfinished, with what it had found."""

    attempt: Attempt
    moments: Moments
    result: SolverResult | None = None


def solve(
    source: Source | Moments,
    settings: Settings,
    sqrt_feature_weights: Array | None = None,
    spare: int = 0,
    begun: Begun | None = None,
) -> Solution:
    """Find the components of some rows, or of the moments that a stream kept of them.

    Up to `spare` further components are kept too, which are not held to the accuracy.
    """
    float32_failed = False
    for attempt in [begun.attempt] if begun else plan(source, settings, spare):
        if (precision := attempt.precision).is_mixed and float32_failed:
            continue
        with attempt.threads(source):
            # Step 1: measure the columns, and work out how to centre and scale them.
            moments, backend = moments_for_solving(
                begun.moments if begun else source, attempt.request, attempt.axis
            )
            if not isinstance(source, DenseSource):  # Only now may its rows have been counted.
                settings.require_fittable(moments.weight_sums.most_rows, moments.width)
            if sqrt_feature_weights is not None:
                (sqrt_feature_weights,) = brought([sqrt_feature_weights], backend_of(moments.mean))
            data = standardise(moments, settings, sqrt_feature_weights)
            on_device = data if backend is HOST else record_brought(data, backend)

            # Step 2: set up the covariance or the Gram matrix.
            operator = operator_for(source, on_device, precision, attempt.gram, attempt.explicit)

            # Step 3: find its eigenpairs, and check them.
            for result in _results(attempt, operator, begun.result if begun else None):
                variances, _ = variances_of(result, data)
                k = count_if_clearly_accurate(result, variances, data, precision, settings)
                if spare or not k:  # Only the full check finds the nulls among spare components.
                    asked = replace(settings, n_components=result.kept) if result.kept else settings
                    verdict, result = _checked(operator, result, asked)
                    if verdict is Verdict.NEEDS_FLOAT64:
                        float32_failed = True
                        break
                    if verdict is Verdict.NOT_CONVERGED:
                        continue
                    variances, _ = variances_of(result, data)
                    k = count_kept(variances.values, data, asked)

                # Step 4: keep the leading ones, fix their signs and test them. Step 5 is `project`.
                probe = _probed(operator, result, k)
                if spare:
                    k = min(k + spare, moments.weight_sums.most_rows, moments.width)
                axes = operator.axes(result.pairs.leading(min(k, variances.values.shape[-2])))
                if data.hides_rounding and not result.is_whole:
                    axes = _outside_constant_columns(axes, result, on_device)
                axes, *probe = fix_signs(variances.values, axes, *probe)
                facts = variances.values, data, precision, settings.tol
                if not probe or read_count(passes(probe, *facts, moments_rounding_bound(data)), 1):
                    null_share = operator.null_share(data)
                    spectrum = leading_spectrum(variances, axes, result.solver, null_share)
                    return Solution(data, spectrum, on_device.moments)
                if result.is_whole and not precision.is_mixed:
                    raise eigh_failure(result.pairs)

    raise ValueError(
        "The Krylov route did not converge to full accuracy, and a dense route is past "
        f"the limit of {MAX_ORDER:,} rows or columns. Raise n_oversamples or tol. "
        "If this is under jit or vmap, fit outside it: Krylov cannot be traced."
    )


def _probed(operator: Operator, result: SolverResult, k: int) -> list[Array]:
    if k == 0:
        return []
    pairs, image = result.pairs.leading(k), result.image
    if image is None and not result.is_whole:
        image = operator.times(column_sums(pairs.vectors))
    return probed(pairs, operator.matrix if image is None else None, image)


def _outside_constant_columns(axes: Array, result: SolverResult, data: Standardised) -> Array:
    """Remove what a search left of its start there, which their rounding would make large."""
    varies = cast(data.factor > 0, axes.dtype)
    return completed(axes * varies, result.pairs.leading(axes.shape[-2]).values)


def _results(
    attempt: Attempt, operator: Operator, earlier: SolverResult | None
) -> Iterator[SolverResult]:
    """Run the attempt's solvers one after another. Each is slower and surer than the last."""
    if earlier:
        yield earlier
    for search in attempt.searches:
        if result := search.run(operator):
            yield result
    if attempt.explicit and operator.order <= MAX_ORDER:
        yield SolverResult(eigh(operator.matrix), operator.name)


def _checked(
    operator: Operator, result: SolverResult, settings: Settings
) -> tuple[Verdict, SolverResult]:
    """Check a result in full, and mend it where that costs less than a new attempt."""
    if result.is_whole:
        result = replace(result, pairs=within_rank(result.pairs, operator.data.rank))
    verdict, mended = check_accuracy(operator, result, settings), None
    if verdict is Verdict.NEEDS_REFINEMENT:
        mended = refine(operator, result, settings)
    elif verdict is Verdict.NEEDS_FLOAT64 and result.is_whole:
        mended = remeasure_weak_pairs(operator, result, settings)
    elif verdict is not Verdict.ACCURATE and isinstance(operator, Covariance | Gram):
        mended = finish_at_low_rank(operator, result, settings, partial(matrix_free, operator))
    return (Verdict.ACCURATE, mended) if mended else (verdict, result)
