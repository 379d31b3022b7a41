"""The solver's main loop, and the plan of attempts that it works through.

The cheapest attempt comes first, usually with float32 products. Its result is checked
against the promised accuracy, and more precision is paid for only if the check fails.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace

from .._platform.standard import Array
from .arithmetic import row_sums
from .eigensolvers.accuracy import Verdict, check_accuracy
from .eigensolvers.contract import SolverResult
from .eigensolvers.dense import refine, solve_by_eigh
from .eigensolvers.weak_pairs import remeasure_weak_pairs
from .moments.measure import measure_moments
from .moments.moments import Moments
from .moments.standardise import Standardised, standardise
from .operators.base import Operator
from .operators.covariance import Covariance, ExplicitCovariance
from .operators.gram import Gram
from .plan import Attempt, plan
from .settings import Settings
from .size_limits import MAX_ORDER
from .source import Source
from .spectrum import Spectrum, select_components


def solve(
    source: Source | Moments,
    settings: Settings,
    sqrt_feature_weights: Array | None = None,
    spare: int = 0,
) -> tuple[Standardised, Spectrum]:
    """Find the components of some rows, or of the moments that a stream kept of them.

    Up to `spare` further components are kept too, which are not held to the accuracy.
    """
    failed_precision = None
    for attempt in plan(source, settings, spare):
        if attempt.precision is failed_precision:
            continue

        with nullcontext() if isinstance(source, Moments) else attempt.threads(source):
            # Step 1: measure the columns, and work out how to centre and scale them.
            moments = (
                source
                if isinstance(source, Moments)
                else measure_moments(source, attempt.request, attempt.axis)
            )
            settings.require_fittable(moments.weight_sums.most_rows, moments.width)
            data = standardise(moments, settings, sqrt_feature_weights)

            # Step 2: set up the covariance or the Gram matrix.
            operator = _operator(source, attempt, data)

            for result in _results(attempt, operator):
                # Step 3: find its eigenpairs, and check them.
                # Krylov has no whole spectrum to take a share of, so it counts by itself.
                asked = replace(settings, n_components=result.kept) if result.kept else settings
                match check_accuracy(operator, result, asked):
                    case Verdict.ACCURATE:
                        pass
                    case Verdict.NEEDS_FLOAT64:
                        repaired = remeasure_weak_pairs(operator, result, asked)
                        if repaired is None:
                            failed_precision = attempt.precision
                            break  # Start again, with float64 products.
                        result = repaired
                    case Verdict.NOT_CONVERGED:
                        continue  # The next solver is slower and surer.
                    case Verdict.NEEDS_REFINEMENT:
                        result = refine(operator, result, asked)

                # Step 4: keep the leading components. Step 5 is `Model.project`.
                return data, select_components(operator, result, asked, spare)

    raise ValueError(
        "The Krylov route did not converge to full accuracy, and a dense route is past "
        f"the limit of {MAX_ORDER:,} rows or columns. Raise n_oversamples or tol. "
        "If this is under jit or vmap, fit outside it: Krylov cannot be traced."
    )


def _operator(source: Source | Moments, attempt: Attempt, data: Standardised) -> Operator:
    if isinstance(source, Moments) or attempt.precision.scatter_only:
        return ExplicitCovariance(attempt.precision, data)
    if attempt.gram:
        return Gram(source, attempt.explicit, attempt.precision, data)
    return Covariance(source, attempt.precision, data)


def _results(attempt: Attempt, operator: Operator) -> Iterator[SolverResult]:
    """Run the attempt's solvers one after another. Each is slower and surer than the last."""
    for solver in attempt.searches:
        if result := solver.method(solver.search, operator, row_sums(operator.diagonal())):
            yield result
    if attempt.explicit:
        yield solve_by_eigh(operator)
