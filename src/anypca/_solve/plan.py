"""The attempts that `solve` makes, cheapest first. Planning reads no data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from .._platform.backend import Backend, backend_of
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
from .source import COLUMNS, ROWS, Source
from .standardise import Standardised

Solver = Callable[[Operator], Found]


class Attempt(NamedTuple):
    precision: Precision
    measure: Callable[[], Moments]
    operator: Callable[[Standardised], Operator]
    solvers: list[Solver]  # which share the operator, and so its matrix


def plan(source: Source | Moments, settings: Settings) -> Iterator[Attempt]:
    if isinstance(source, Moments):
        shape, backend = (source.mass.rows, source.width), backend_of(source.mean)
        yield _from_moments(lambda: source, *shape, backend, settings)
        return

    backend, (n, d) = source.backend, source.shape[-2:]
    if reads_once(source, settings):
        read = partial(measure, source, Request(backend.wide, True, settings))
        yield _from_moments(read, n, d, backend, settings)
        return

    formed = settings.keeps_moments(n, d)
    for precision in precisions(source):
        float64 = precision.products != backend.xp.float32
        facts = (float64, backend.accelerated, source.density, formed)
        route = choose_route(n, d, settings, *facts)
        attempt = partial(_from_rows, source, precision, route, settings)
        if route.matrix_free:
            yield attempt(_krylov(route, settings, precision.coarse), matrix=False)
        if route.dense_fits:
            first = [] if route.matrix_free else _krylov(route, settings)
            yield attempt([*first, by_eigh], matrix=True)


def reads_once(source: Source, settings: Settings) -> bool:
    n, d = source.shape[-2:]
    tall = d <= min(n, LARGEST_ORDER) and settings.svd_solver != "gram_eigh"
    return source.read_once and tall and source.backend.has_float64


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
    request = Request(precision.products, scatter, settings)
    axis = COLUMNS if route.gram and not request.scatter else ROWS
    read = partial(measure, source, request, axis)
    operator = (
        partial(Gram, source, matrix) if route.gram else partial(Covariance, source)
    )
    return Attempt(precision, read, partial(operator, precision), solvers)


def _krylov(route: Route, settings: Settings, coarse: bool = False) -> list[Solver]:
    k = settings.n_components
    if not (route.block and isinstance(k, int)):
        return []
    search = Search(k, route.block, route.most_steps, settings.tol, settings.seed)
    solvers = [by_krylov] if route.dense_fits or coarse else [by_krylov, by_deflation]
    return [partial(solver, search) for solver in solvers]
