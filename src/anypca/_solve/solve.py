"""The steps of `ordinary`, for any data and by any route: centre, multiply, solve, sort.

The cheapest attempt comes first. On ordinary data its result is clearly accurate, and that is the
end. Otherwise the result is checked in full, and more precision is paid for only if that fails.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from .._platform.backend import NUMPY, backend_of
from .._platform.standard import Array
from .._platform.vectors import brought, record_brought
from .arithmetic import row_sums
from .blocks import DenseSource
from .eigensolvers.accuracy import Verdict, check_accuracy, count_if_clearly_accurate
from .eigensolvers.contract import SolverResult
from .eigensolvers.dense import refine, within_rank
from .eigensolvers.eigenpairs import Eigenpairs, eigh
from .eigensolvers.weak_pairs import remeasure_weak_pairs
from .model import N_SCALAR_FIELDS, Model
from .moments.measure import moments_for_solving
from .moments.moments import Moments
from .moments.standardise import Standardised, standardise
from .operators import operator_for
from .operators.base import Operator
from .plan import Attempt, plan
from .rank import count_kept
from .settings import Settings
from .size_limits import MAX_ORDER
from .source import Source
from .spectrum import Spectrum, leading_spectrum, variances_of


class Solution(NamedTuple):
    """What `solve` found. The components are on the data's device, and the vectors may not be."""

    data: Standardised
    spectrum: Spectrum
    moments: Moments  # These are all on the device.

    def model(self, settings: Settings) -> Model:
        model = Model.of(self.data, self.spectrum, settings)
        if type(model.mean) is type(model.components):
            return model
        arrays = brought(list(model[N_SCALAR_FIELDS:]), backend_of(model.components))
        return Model._make([*model[:N_SCALAR_FIELDS], *arrays])

    def on_device(self) -> tuple[Standardised, Spectrum]:
        return record_brought(self, backend_of(self.spectrum.axes))[:2]


def solve(
    source: Source | Moments,
    settings: Settings,
    sqrt_feature_weights: Array | None = None,
    spare: int = 0,
    known: tuple[Moments | None, Eigenpairs | None] = (None, None),
) -> Solution:
    """Find the components of some rows, or of the moments that a stream kept of them.

    Up to `spare` further components are kept too, which are not held to the accuracy. `known` is
    what `solve_ordinary` found before it gave up: the moments, and perhaps their eigenpairs.
    """
    too_coarse, (measured, pairs) = None, known
    for attempt in plan(source, settings, spare):
        if (precision := attempt.precision) is too_coarse:
            continue
        with attempt.threads(source):
            # Step 1: measure the columns, and work out how to centre and scale them.
            moments, backend = moments_for_solving(
                measured or source, attempt.request, attempt.axis
            )
            if not isinstance(source, DenseSource):  # Only now may its rows have been counted.
                settings.require_fittable(moments.weight_sums.most_rows, moments.width)
            if sqrt_feature_weights is not None:
                (sqrt_feature_weights,) = brought([sqrt_feature_weights], backend_of(moments.mean))
            data = standardise(moments, settings, sqrt_feature_weights)
            on_device = data if backend is NUMPY else record_brought(data, backend)

            # Step 2: set up the covariance or the Gram matrix.
            operator = operator_for(source, on_device, precision, attempt.gram, attempt.explicit)

            # Step 3: find its eigenpairs, and check them.
            for result in _results(attempt, operator, pairs):
                # A search has no whole spectrum to take a share of, so it counts by itself.
                asked = replace(settings, n_components=result.kept) if result.kept else settings
                variances = variances_of(result.pairs.values, result.tail, data)
                k = 0  # Spare components may be null, which only the full check finds out.
                if result.converged and not spare:
                    k = count_if_clearly_accurate(variances, data, precision, asked)
                if not k:
                    verdict, result = _checked(operator, result, asked)
                    if verdict is Verdict.NEEDS_FLOAT64:
                        too_coarse = precision
                        break
                    if verdict is Verdict.NOT_CONVERGED:
                        continue
                    variances = variances_of(result.pairs.values, result.tail, data)
                    k = count_kept(variances.values, data, asked)

                # Step 4: keep the leading ones, and fix their signs. Step 5 is `Model.project`.
                if spare:
                    k = min(k + spare, moments.weight_sums.most_rows, moments.width)
                axes = operator.axes(result.pairs.leading(min(k, variances.values.shape[-2])))
                spectrum = leading_spectrum(
                    variances, axes, result.solver, operator.null_share(data)
                )
                return Solution(data, spectrum, on_device.moments)

    raise ValueError(
        "The Krylov route did not converge to full accuracy, and a dense route is past "
        f"the limit of {MAX_ORDER:,} rows or columns. Raise n_oversamples or tol. "
        "If this is under jit or vmap, fit outside it: Krylov cannot be traced."
    )


def _results(
    attempt: Attempt, operator: Operator, known: Eigenpairs | None
) -> Iterator[SolverResult]:
    """Run the attempt's solvers one after another. Each is slower and surer than the last."""
    for solver in attempt.searches:
        if result := solver.method(solver.search, operator, row_sums(operator.diagonal())):
            yield result
    if attempt.explicit:
        yield SolverResult(known or eigh(operator.matrix), operator.name)


def _checked(
    operator: Operator, result: SolverResult, settings: Settings
) -> tuple[Verdict, SolverResult]:
    """Check a result in full, and mend it where that costs less than a new attempt."""
    if result.is_whole:
        result = replace(result, pairs=within_rank(result.pairs, operator.data.rank))
    verdict = check_accuracy(operator, result, settings)
    if verdict is Verdict.NEEDS_REFINEMENT:
        return Verdict.ACCURATE, refine(operator, result, settings)
    if verdict is Verdict.NEEDS_FLOAT64 and (
        mended := remeasure_weak_pairs(operator, result, settings)
    ):
        return Verdict.ACCURATE, mended
    return verdict, result
