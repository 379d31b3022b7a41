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
from .precision import Precision, precision_of_moments, precisions
from .route import MAX_ORDER, Route, choose_route
from .settings import Settings
from .source import COLUMNS, ROWS, BlockHint, Source
from .step1_centre.measure import MomentsRequest, measure_moments
from .step1_centre.moments import Moments
from .step1_centre.standardise import Standardised, standardise
from .step2_multiply.covariance import Covariance, ExplicitCovariance
from .step2_multiply.gram import Gram
from .step2_multiply.operators import Operator
from .step3_solve import warm_start
from .step3_solve.accuracy import Verdict, check_accuracy, remeasure_weak_pairs
from .step3_solve.deflation import solve_by_deflation
from .step3_solve.dense import refine, solve_by_eigh
from .step3_solve.eigenpairs import SolverResult
from .step3_solve.krylov import KrylovSearch, solve_by_krylov
from .step4_sort.spectrum import Spectrum, select_components


def solve(
    source: Source | Moments,
    settings: Settings,
    sqrt_feature_weights: Array | None = None,
    spare: int = 0,
) -> tuple[Standardised, Spectrum]:
    """Find the components of some rows, or of the moments that a stream kept of them.

    Up to `spare` further components are kept too, which are not held to the accuracy.
    """
    too_imprecise = None
    for attempt in plan(source, settings, sqrt_feature_weights):
        if attempt.precision is too_imprecise:
            continue

        # Step 1: measure the columns, and work out how to centre and scale them.
        moments = attempt.measure()
        settings.require_fittable(moments.weight_sums.rows, moments.width)
        data = standardise(moments, settings, sqrt_feature_weights)

        # Step 2: set up the covariance or the Gram matrix.
        operator = attempt.operator(data)

        for solver in attempt.solvers:
            # Step 3: find its eigenpairs, and check them.
            result = solver(operator)
            match check_accuracy(operator, result, settings):
                case Verdict.NEEDS_FLOAT64:
                    repaired = remeasure_weak_pairs(operator, result, settings)
                    if repaired is None:
                        too_imprecise = attempt.precision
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
        "This route cannot be traced."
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
        shape, backend = (
            (source.weight_sums.rows, source.width),
            backend_of(source.mean),
        )
        yield _from_moments(lambda: source, *shape, backend, settings)
        return

    backend, (n, d) = source.backend, source.shape[-2:]
    if reads_once(source, settings):
        read = partial(
            measure_moments,
            source,
            MomentsRequest(backend.widest_float, True, settings),
        )
        yield _from_moments(read, n, d, backend, settings)
        return

    start = None
    if warm_start.applies(source, settings):
        with source.repeated_passes(BlockHint(ROWS, source.dtype)):
            start = warm_start.axes_of_sample(source, settings, sqrt_feature_weights)
    for precision in precisions(source):
        if start is not None and isinstance(k := settings.n_components, int):
            block, steps = warm_start.BLOCK, warm_start.MAX_STEPS
            search = KrylovSearch(k, block, block, steps, settings.tol, settings.seed)
            solvers: list[Solver] = [partial(solve_by_krylov, search, start=start)]
            yield _from_rows(
                source, precision, Route(False, True), settings, solvers, matrix=False
            )
        route = _route(source, settings, precision.product_dtype != backend.xp.float32)
        attempt = partial(_from_rows, source, precision, route, settings)
        # Sparse sums are too long for the float32 error bound, so they take float32
        # only where Krylov can measure the error.
        unchecked = precision.is_mixed and source.density is not None
        if route.matrix_free:
            yield attempt(
                _krylov(route, settings, precision.is_mixed, unchecked), matrix=False
            )
        if route.dense_fits and not unchecked:
            first = [] if route.matrix_free else _krylov(route, settings)
            yield attempt([*first, solve_by_eigh], matrix=True)


def reads_once(source: Source, settings: Settings) -> bool:
    """Tell whether to take a single pass, in float64, as another would be costly."""
    n, d = source.shape[-2:]
    tall = d <= min(n, MAX_ORDER) and settings.svd_solver != "gram_eigh"
    if not (source.read_once and tall and source.backend.has_float64):
        return False
    return source.density is None or not _route(source, settings, True).matrix_free


def _route(source: Source, settings: Settings, float64: bool) -> Route:
    (n, d), is_gpu = source.shape[-2:], source.backend.is_gpu
    arguments = (source.density, settings.keeps_moments(n, d), source.in_memory)
    return choose_route(
        n, d, settings, float64, is_gpu, *arguments, source.has_whole_columns
    )


def _from_moments(
    read: Callable[[], Moments], n: int, d: int, backend: Backend, settings: Settings
) -> Attempt:
    """Plan to solve from the scatter matrix alone."""
    arguments = (backend.has_float64, backend.is_gpu)
    route = choose_route(n, d, settings, *arguments, explicit=True)
    precision, solvers = precision_of_moments(backend), _krylov(route, settings)
    return Attempt(
        precision,
        read,
        partial(ExplicitCovariance, precision),
        [*solvers, solve_by_eigh],
    )


def _from_rows(
    source: Source,
    precision: Precision,
    route: Route,
    settings: Settings,
    solvers: list[Solver],
    *,
    matrix: bool,
) -> Attempt:
    """Plan to solve with rows that can be read again. `matrix` says to form it."""
    scatter = settings.keeps_moments(*source.shape[-2:]) or (matrix and not route.gram)
    product_dtype = (
        precision.product_dtype
        if source.density is None
        else source.backend.widest_float
    )
    request = MomentsRequest(product_dtype, scatter, settings)
    axis = COLUMNS if route.gram and not request.scatter else ROWS
    read = partial(measure_moments, source, request, axis)
    operator = (
        partial(Gram, source, matrix) if route.gram else partial(Covariance, source)
    )
    return Attempt(precision, read, partial(operator, precision), solvers)


def _krylov(
    route: Route,
    settings: Settings,
    is_mixed: bool = False,
    measures_noise: bool = False,
) -> list[Solver]:
    """List the Krylov solvers that the route calls for, if any."""
    k = settings.n_components
    if not (route.pairs and isinstance(k, int)):
        return []
    search = KrylovSearch(
        k,
        route.pairs,
        route.block,
        route.max_steps,
        settings.tol,
        settings.seed,
        measures_noise=measures_noise,
    )
    solvers = (
        [solve_by_krylov]
        if route.dense_fits or is_mixed
        else [solve_by_krylov, solve_by_deflation]
    )
    return [partial(solver, search) for solver in solvers]
