"""The solver's main loop, and the plan of attempts that it works through.

The cheapest attempt comes first, usually with float32 products. Its result is checked
against the promised accuracy, and more precision is paid for only if the check fails.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from .._platform.backend import Backend, backend_of
from .._platform.standard import Array
from .._platform.tracing import is_one_of_a_batch
from .arithmetic import row_sums
from .eigensolvers.accuracy import Verdict, check_accuracy
from .eigensolvers.contract import SolverResult
from .eigensolvers.deflation import solve_by_deflation
from .eigensolvers.dense import refine, solve_by_eigh
from .eigensolvers.lanczos import lanczos
from .eigensolvers.weak_pairs import remeasure_weak_pairs
from .moments.measure import MomentsRequest, measure_moments
from .moments.moments import Moments
from .moments.standardise import Standardised, standardise
from .operators.base import Operator
from .operators.covariance import Covariance, ExplicitCovariance
from .operators.gram import Gram
from .power_law import USUAL_DENSE, PowerLaw, guess_power_law
from .precision import (
    Precision,
    accurate_precision,
    precision_of_moments,
    precisions,
    product_costs,
)
from .route import MAX_ORDER, SMALL_ORDER, Problem, Route, choose_route
from .settings import Settings
from .source import COLUMNS, ROWS, Source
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
    for attempt in plan(source, settings, sqrt_feature_weights):
        if attempt.precision is failed_precision:
            continue

        with attempt.threads():
            # Step 1: measure the columns, and work out how to centre and scale them.
            moments = attempt.measure()
            settings.require_fittable(moments.weight_sums.most_rows, moments.width)
            data = standardise(moments, settings, sqrt_feature_weights)

            # Step 2: set up the covariance or the Gram matrix.
            operator = attempt.operator(data)

            for solver in attempt.solvers:
                # Step 3: find its eigenpairs, and check them.
                if (result := solver(operator)) is None:
                    continue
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


Solver = Callable[[Operator], SolverResult | None]


def _with_trace(
    method: Callable[..., SolverResult | None], search: object, operator: Operator
) -> SolverResult | None:
    return method(search, operator, row_sums(operator.diagonal()))


class Attempt(NamedTuple):
    """One way to get the eigenpairs.

    Nothing is computed until its fields are called.
    """

    precision: Precision
    measure: Callable[[], Moments]
    operator: Callable[[Standardised], Operator]
    # These are tried in order. They share the operator, and so its matrix.
    solvers: list[Solver]
    threads: Callable[[], AbstractContextManager[object]] = nullcontext


def plan(
    source: Source | Moments, settings: Settings, sqrt_feature_weights: Array | None
) -> Iterator[Attempt]:
    """Yield the attempts, cheapest first.

    Planning reads at most a sample of the rows.
    """
    if isinstance(source, Moments):
        n, d = source.weight_sums.most_rows, source.width
        yield _from_moments(lambda: source, n, d, backend_of(source.mean), settings)
        return

    backend, (n, d) = source.backend, source.shape[-2:]
    if takes_single_pass(source, settings):
        request = MomentsRequest(backend.widest_float, scatter=True, settings=settings)
        yield _from_moments(partial(measure_moments, source, request), n, d, backend, settings)
        return

    spectrum = guess_power_law(source, settings)
    options = precisions(source)
    routes = [choose_route(_problem(source, settings, x, spectrum), settings) for x in options]
    for precision, route in zip(options, routes, strict=True):
        if spectrum.is_measured and route.cost > routes[-1].cost:
            continue
        make_attempt = partial(_from_rows, source, precision, settings, route)
        # Sparse sums are too long for the float32 error bound, so they take float32
        # only where Krylov can measure the error.
        must_measure_rounding = precision.is_mixed and source.density is not None
        if search := route.on_data:
            search = search._replace(measures_rounding=must_measure_rounding)
            solvers: list[Solver] = [partial(_with_trace, lanczos, search)]
            # Deflation is the last resort, where neither `eigh` nor float64 can follow.
            if not (route.dense_fits or precision.is_mixed):
                solvers.append(partial(_with_trace, solve_by_deflation, search))
            yield make_attempt(solvers, explicit=False)
        if route.dense_fits and not must_measure_rounding:
            yield make_attempt(_on_matrix(route), explicit=True)


def takes_single_pass(source: Source, settings: Settings) -> bool:
    """Tell whether to take a single pass, in float64, as another would be costly."""
    n, d = source.shape[-2:]
    tall = d <= min(n, MAX_ORDER) and settings.svd_solver != "gram_eigh"
    if not (source.read_once and tall and source.backend.has_float64):
        return False
    if source.density is None:
        return True
    spectrum = guess_power_law(source, settings)
    problem = _problem(source, settings, accurate_precision(source), spectrum)
    return choose_route(problem, settings).on_data is None


def _problem(
    source: Source, settings: Settings, precision: Precision, spectrum: PowerLaw
) -> Problem:
    backend, (n, d) = source.backend, source.shape[-2:]
    return Problem(
        n,
        d,
        spectrum,
        precision.rtol,
        product_costs(backend, precision),
        precision.is_mixed,
        backend.is_gpu,
        backend.is_gpu or backend.uses_jit,
        source.density,
        source.values_read,
        settings.keeps_moments(n, d),
        source.has_whole_columns,
        is_traced=is_one_of_a_batch(source.storage),
    )


def _from_moments(
    read: Callable[[], Moments], n: int, d: int, backend: Backend, settings: Settings
) -> Attempt:
    """Plan to solve from the scatter matrix alone."""
    precision, full_blocks = precision_of_moments(backend), backend.is_gpu or backend.uses_jit
    costs = product_costs(backend, precision)
    problem = Problem(n, d, PowerLaw(USUAL_DENSE, d), precision.rtol, costs, is_gpu=backend.is_gpu)
    route = choose_route(problem._replace(full_blocks=full_blocks, is_formed=True), settings)
    return Attempt(precision, read, partial(ExplicitCovariance, precision), _on_matrix(route))


def _on_matrix(route: Route) -> list[Solver]:
    searches = [partial(_with_trace, lanczos, route.on_matrix)] if route.on_matrix else []
    return [*searches, solve_by_eigh]


def _from_rows(
    source: Source,
    precision: Precision,
    settings: Settings,
    route: Route,
    solvers: list[Solver],
    *,
    explicit: bool,
) -> Attempt:
    """Plan to solve with rows that can be read again.

    The operator is the Gram matrix or else the covariance. It is formed if `explicit`,
    and otherwise each product with it is a pass over the rows.
    """
    gram = route.gram if explicit else route.on_data_gram
    scatter = settings.keeps_moments(*source.shape[-2:]) or (explicit and not gram)
    request = MomentsRequest.of(source, precision, scatter, settings)._replace(strong=route.strong)
    axis = COLUMNS if gram and not request.scatter else ROWS
    read = partial(measure_moments, source, request, axis)
    operator = partial(Gram, source, explicit) if gram else partial(Covariance, source)
    # BLAS's threads spin for a tenth of a second after their work, which slows the passes that
    # follow on ours. So they are woken only where they gain more than that.
    order = source.shape[ROWS if gram else COLUMNS]
    is_light = not explicit or order <= SMALL_ORDER * (3 if route.on_matrix else 1)
    hint = request.hint(source, axis)._replace(result_size=order**2 * explicit)
    threads = partial(source.repeated_passes, hint) if is_light else nullcontext
    return Attempt(precision, read, partial(operator, precision), solvers, threads)
