"""The attempts that `solve` makes, cheapest first. Planning reads only a sample."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from .._platform.backend import Backend, backend_of
from .._platform.standard import Array
from . import warm_start
from .covariance import Covariance, Formed
from .deflation import by_deflation
from .dense import by_eigh
from .gram import Gram
from .krylov import Search, by_krylov
from .measure import Request, measure
from .moments import Moments
from .operators import Operator
from .pairs import Found
from .precision import Precision, precision_of_moments, precisions
from .route import LARGEST_ORDER, Route, choose_route
from .settings import Settings
from .source import COLUMNS, ROWS, Cut, Source
from .standardise import Standardised

Solver = Callable[[Operator], Found]


class Attempt(NamedTuple):
    precision: Precision
    measure: Callable[[], Moments]
    operator: Callable[[Standardised], Operator]
    solvers: list[Solver]  # which share the operator, and so its matrix


def plan(
    source: Source | Moments, settings: Settings, roots: Array | None
) -> Iterator[Attempt]:
    if isinstance(source, Moments):
        shape, backend = (source.mass.rows, source.width), backend_of(source.mean)
        yield _from_moments(lambda: source, *shape, backend, settings)
        return

    backend, (n, d) = source.backend, source.shape[-2:]
    if reads_once(source, settings):
        read = partial(measure, source, Request(backend.wide, True, settings))
        yield _from_moments(read, n, d, backend, settings)
        return

    start = None
    if warm_start.applies(source, settings):
        with source.passes(Cut(ROWS, source.dtype)):
            start = warm_start.axes_of_sample(source, settings, roots)
    for precision in precisions(source):
        if start is not None and isinstance(k := settings.n_components, int):
            block, steps = warm_start.BLOCK, warm_start.MOST_STEPS
            search = Search(k, block, block, steps, settings.tol, settings.seed)
            solvers: list[Solver] = [partial(by_krylov, search, start=start)]
            yield _from_rows(
                source, precision, Route(False, True), settings, solvers, matrix=False
            )
        route = _route(source, settings, precision.products != backend.xp.float32)
        attempt = partial(_from_rows, source, precision, route, settings)
        # Sparse sums are long, so they are float32 only where Krylov can check them.
        unchecked = precision.coarse and source.density is not None
        if route.matrix_free:
            yield attempt(
                _krylov(route, settings, precision.coarse, unchecked), matrix=False
            )
        if route.dense_fits and not unchecked:
            first = [] if route.matrix_free else _krylov(route, settings)
            yield attempt([*first, by_eigh], matrix=True)


def reads_once(source: Source, settings: Settings) -> bool:
    n, d = source.shape[-2:]
    tall = d <= min(n, LARGEST_ORDER) and settings.svd_solver != "gram_eigh"
    if not (source.read_once and tall and source.backend.has_float64):
        return False
    return source.density is None or not _route(source, settings, True).matrix_free


def _route(source: Source, settings: Settings, float64: bool) -> Route:
    (n, d), accelerated = source.shape[-2:], source.backend.accelerated
    facts = (source.density, settings.keeps_moments(n, d), source.in_memory)
    return choose_route(
        n, d, settings, float64, accelerated, *facts, source.gives_columns
    )


def _from_moments(
    read: Callable[[], Moments], n: int, d: int, backend: Backend, settings: Settings
) -> Attempt:
    facts = (backend.has_float64, backend.accelerated)
    route = choose_route(n, d, settings, *facts, formed=True)
    precision, solvers = precision_of_moments(backend), _krylov(route, settings)
    return Attempt(precision, read, partial(Formed, precision), [*solvers, by_eigh])


def _from_rows(
    source: Source,
    precision: Precision,
    route: Route,
    settings: Settings,
    solvers: list[Solver],
    *,
    matrix: bool,
) -> Attempt:
    scatter = settings.keeps_moments(*source.shape[-2:]) or (matrix and not route.gram)
    products = precision.products if source.density is None else source.backend.wide
    request = Request(products, scatter, settings)
    axis = COLUMNS if route.gram and not request.scatter else ROWS
    read = partial(measure, source, request, axis)
    operator = (
        partial(Gram, source, matrix) if route.gram else partial(Covariance, source)
    )
    return Attempt(precision, read, partial(operator, precision), solvers)


def _krylov(
    route: Route, settings: Settings, coarse: bool = False, measures_noise: bool = False
) -> list[Solver]:
    k = settings.n_components
    if not (route.pairs and isinstance(k, int)):
        return []
    search = Search(
        k,
        route.pairs,
        route.block,
        route.most_steps,
        settings.tol,
        settings.seed,
        measures_noise=measures_noise,
    )
    solvers = [by_krylov] if route.dense_fits or coarse else [by_krylov, by_deflation]
    return [partial(solver, search) for solver in solvers]
