"""The solver's main loop, and the plan of attempts that it works through.

The cheapest attempt comes first, usually with float32 products. Its result is checked
against the promised accuracy, and more precision is paid for only if the check fails.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from .._platform.backend import Backend, backend_of
from .._platform.standard import Array
from .eigensolvers import warm_start
from .eigensolvers.accuracy import Verdict, check_accuracy
from .eigensolvers.deflation import solve_by_deflation
from .eigensolvers.dense import refine, solve_by_eigh
from .eigensolvers.eigenpairs import SolverResult
from .eigensolvers.krylov import KrylovSearch, solve_by_krylov
from .eigensolvers.weak_pairs import remeasure_weak_pairs
from .moments.measure import MomentsRequest, measure_moments
from .moments.moments import Moments
from .moments.standardise import Standardised, standardise
from .operators.base import Operator
from .operators.covariance import Covariance, ExplicitCovariance
from .operators.gram import Gram
from .precision import (
    Precision,
    accurate_precision,
    precision_of_moments,
    precisions,
    product_costs,
)
from .route import MAX_ORDER, Route, choose_route
from .settings import Settings
from .source import COLUMNS, ROWS, BlockHint, Source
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

        # Step 1: measure the columns, and work out how to centre and scale them.
        moments = attempt.measure()
        settings.require_fittable(moments.weight_sums.most_rows, moments.width)
        data = standardise(moments, settings, sqrt_feature_weights)

        # Step 2: set up the covariance or the Gram matrix.
        operator = attempt.operator(data)

        for solver in attempt.solvers:
            # Step 3: find its eigenpairs, and check them.
            result = solver(operator)
            match check_accuracy(operator, result, settings):
                case Verdict.ACCURATE:
                    pass
                case Verdict.NEEDS_FLOAT64:
                    repaired = remeasure_weak_pairs(operator, result, settings)
                    if repaired is None:
                        failed_precision = attempt.precision
                        break  # Start again, with float64 products.
                    result = repaired
                case Verdict.NOT_CONVERGED:
                    continue  # The next solver is slower and surer.
                case Verdict.NEEDS_REFINEMENT:
                    result = refine(operator, result, settings)

            # Step 4: keep the leading components. Step 5 is `Model.project`.
            return data, select_components(operator, result, settings, spare)

    raise ValueError(
        "The Krylov route did not converge to full accuracy, and a dense route is past "
        f"the limit of {MAX_ORDER:,} rows or columns. Raise n_oversamples or tol. "
        "If this is under jit or vmap, fit outside it: Krylov cannot be traced."
    )


Solver = Callable[[Operator], SolverResult]


class Attempt(NamedTuple):
    """One way to get the eigenpairs.

    Nothing is computed until its fields are called.
    """

    precision: Precision
    measure: Callable[[], Moments]
    operator: Callable[[Standardised], Operator]
    # These are tried in order. They share the operator, and so its matrix.
    solvers: list[Solver]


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

    start = None
    if warm_start.applies(source, settings):
        with source.repeated_passes(BlockHint(ROWS, source.dtype)):
            start = warm_start.axes_of_sample(source, settings, sqrt_feature_weights)

    for precision in precisions(source):
        make_attempt = partial(_from_rows, source, precision, settings)
        if start is not None and isinstance(k := settings.n_components, int):
            block, steps = warm_start.BLOCK, warm_start.MAX_STEPS
            search = KrylovSearch(k, block, block, steps, settings.tol, settings.seed)
            solvers: list[Solver] = [partial(solve_by_krylov, search, start=start)]
            yield make_attempt(solvers, gram=False, explicit=False)

        route = _route(source, settings, precision)
        # Sparse sums are too long for the float32 error bound, so they take float32
        # only where Krylov can measure the error.
        must_measure_rounding = precision.is_mixed and source.density is not None
        if route.matrix_free:
            solvers = _krylov(route, settings, precision.is_mixed, must_measure_rounding)
            yield make_attempt(solvers, gram=route.gram, explicit=False)
        if route.dense_fits and not must_measure_rounding:
            solvers = [] if route.matrix_free else _krylov(route, settings)
            yield make_attempt([*solvers, solve_by_eigh], gram=route.gram, explicit=True)


def takes_single_pass(source: Source, settings: Settings) -> bool:
    """Tell whether to take a single pass, in float64, as another would be costly."""
    n, d = source.shape[-2:]
    tall = d <= min(n, MAX_ORDER) and settings.svd_solver != "gram_eigh"
    if not (source.read_once and tall and source.backend.has_float64):
        return False
    if source.density is None:
        return True
    return not _route(source, settings, accurate_precision(source)).matrix_free


def _route(source: Source, settings: Settings, precision: Precision) -> Route:
    n, d = source.shape[-2:]
    return choose_route(
        n,
        d,
        settings,
        float64=precision.product_dtype != source.backend.xp.float32,
        costs=product_costs(source.backend, precision),
        is_gpu=source.backend.is_gpu,
        density=source.density,
        explicit=settings.keeps_moments(n, d),
        in_memory=source.in_memory,
        has_whole_columns=source.has_whole_columns,
    )


def _from_moments(
    read: Callable[[], Moments], n: int, d: int, backend: Backend, settings: Settings
) -> Attempt:
    """Plan to solve from the scatter matrix alone."""
    route = choose_route(n, d, settings, backend.has_float64, backend.is_gpu, explicit=True)
    precision = precision_of_moments(backend)
    solvers = _krylov(route, settings)
    return Attempt(
        precision, read, partial(ExplicitCovariance, precision), [*solvers, solve_by_eigh]
    )


def _from_rows(
    source: Source,
    precision: Precision,
    settings: Settings,
    solvers: list[Solver],
    *,
    gram: bool,
    explicit: bool,
) -> Attempt:
    """Plan to solve with rows that can be read again.

    The operator is the Gram matrix or else the covariance. It is formed if `explicit`,
    and otherwise each product with it is a pass over the rows.
    """
    scatter = settings.keeps_moments(*source.shape[-2:]) or (explicit and not gram)
    request = MomentsRequest.of(source, precision, scatter, settings)
    axis = COLUMNS if gram and not request.scatter else ROWS
    read = partial(measure_moments, source, request, axis)
    operator = partial(Gram, source, explicit) if gram else partial(Covariance, source)
    return Attempt(precision, read, partial(operator, precision), solvers)


def _krylov(
    route: Route, settings: Settings, is_mixed: bool = False, measures_rounding: bool = False
) -> list[Solver]:
    """List the Krylov solvers that the route calls for, if any."""
    k = settings.n_components
    if not (route.n_pairs and isinstance(k, int)):
        return []
    search = KrylovSearch(
        k,
        route.n_pairs,
        route.block,
        route.max_steps,
        settings.tol,
        settings.seed,
        measures_rounding=measures_rounding,
    )
    solvers: list[Solver] = [partial(solve_by_krylov, search)]
    # Deflation is the last resort, where neither `eigh` nor float64 can follow.
    if not (route.dense_fits or is_mixed):
        solvers.append(partial(solve_by_deflation, search))
    return solvers
