"""The attempts that `solve` works through, cheapest first. Planning reads at most a sample."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from .._platform.backend import Backend, backend_of
from .._platform.tracing import is_one_of_a_batch
from .eigensolvers.deflation import solve_by_deflation
from .moments.moments import Moments
from .moments.request import MomentsRequest
from .power_law import USUAL_DENSE, PowerLaw, guess_power_law
from .precision import (
    Precision,
    accurate_precision,
    precision_of_moments,
    precisions,
    product_costs,
)
from .prices import CPU, GPU, prices_on
from .route import SMALL_ORDER, Route, choose_route
from .searches import Problem, Solver
from .settings import Settings
from .size_limits import MAX_ORDER, require_streamable_width
from .source import COLUMNS, ROWS, Source


class Attempt(NamedTuple):
    """One way to get the eigenpairs."""

    precision: Precision
    request: MomentsRequest
    # The operator is the Gram matrix or else the covariance. It is formed if `explicit`, and
    # otherwise each product with it is a pass over the rows.
    gram: bool = False
    explicit: bool = True
    searches: tuple[Solver, ...] = ()  # These are tried in order, and then `eigh` if it is formed.

    @property
    def axis(self) -> int:
        """The data is cut into blocks along this axis."""
        return COLUMNS if self.gram and not self.request.scatter else ROWS

    def threads(self, source: Source | Moments) -> AbstractContextManager[object]:
        """Set up threads once for all its passes, unless its `eigh` needs BLAS's.

        Those spin for a tenth of a second after their work, which slows the passes that follow on
        ours. So they are woken only where they gain more than that.
        """
        if isinstance(source, Moments) or not source.may_use_threads():
            return nullcontext()
        order = source.shape[ROWS if self.gram else COLUMNS] * self.explicit
        if order > SMALL_ORDER * (3 if self.searches else 1):
            return nullcontext()
        hint = self.request.hint(source, self.axis)
        return source.repeated_passes(hint._replace(result_size=order**2))


def plan(source: Source | Moments, settings: Settings, spare: int = 0) -> Iterator[Attempt]:
    """Yield the attempts. `spare` is as in `solve`."""
    if isinstance(source, Moments) or takes_single_pass(source, settings):
        yield _from_moments(source, settings)
        return

    spectrum, options = guess_power_law(source, settings), precisions(source)
    routes = []
    for precision in options:
        routes.append(
            choose_route(_problem(source, settings, precision, spectrum, spare), settings)
        )
    for precision, route in zip(options, routes, strict=True):
        if spectrum.is_measured and route.cost > routes[-1].cost:
            continue
        if searches := route.on_data:
            # Deflation is the last resort, where neither `eigh` nor float64 can follow.
            if not (route.dense_fits or precision.is_mixed):
                searches += (searches[-1]._replace(method=solve_by_deflation),)
            yield _from_rows(source, settings, precision, route, spectrum, searches, explicit=False)
        # Sparse sums are too long for the error bound of a float32 matrix.
        if route.dense_fits and not (precision.is_mixed and source.density is not None):
            yield _from_rows(
                source, settings, precision, route, spectrum, route.on_matrix, explicit=True
            )


def takes_single_pass(source: Source, settings: Settings) -> bool:
    """Tell whether to take a single pass, in float64, as another would be costly."""
    if not (source.read_once and source.backend.has_float64):
        return False
    n, d = source.shape[-2:]
    if d > min(n, MAX_ORDER) or settings.svd_solver == "gram_eigh":
        return False
    if source.density is None:
        return True
    spectrum = guess_power_law(source, settings)
    problem = _problem(source, settings, accurate_precision(source), spectrum)
    return not choose_route(problem, settings).on_data


def _problem(
    source: Source, settings: Settings, precision: Precision, spectrum: PowerLaw, spare: int = 0
) -> Problem:
    backend, (*stack, n, d) = source.backend, source.shape
    costs = product_costs(backend, precision)
    return Problem(
        n,
        d,
        spectrum,
        precision.rtol,
        prices_on(backend, costs[2]),
        math.prod(stack),
        costs,
        precision.is_mixed,
        source.density,
        source.values_read,
        settings.keeps_moments(n, d),
        source.has_whole_columns,
        is_traced=is_one_of_a_batch(source.storage),
        needs_quadrature=spare > 0,
    )


def _from_moments(source: Source | Moments, settings: Settings) -> Attempt:
    """Plan to solve from the scatter matrix alone."""
    if isinstance(source, Moments):
        backend, n = backend_of(source.mean), source.weight_sums.most_rows
        *stack, _, d = source.mean.shape
    else:
        backend, (*stack, n, d) = source.backend, source.shape
    precision = precision_of_moments(backend)
    request = MomentsRequest(precision, backend.widest_float, True, settings)
    require_streamable_width(d, settings)
    searches = searches_on_matrix(backend, n, d, precision, settings, math.prod(stack))
    if d > MAX_ORDER:
        searches += (searches[-1]._replace(method=solve_by_deflation),)
    return Attempt(precision, request, searches=searches)


def searches_on_matrix(
    backend: Backend, n: int, d: int, precision: Precision, settings: Settings, matrices: int = 1
) -> tuple[Solver, ...]:
    """Return the searches that should beat `eigh` on covariance matrices that are formed anyway."""
    is_small = d < (GPU if backend.is_gpu else CPU).searched_from and matrices == 1
    if settings.n_components is None or (is_small and settings.svd_solver != "krylov"):
        return ()
    costs = product_costs(backend, precision)
    facts = (precision.rtol, prices_on(backend, costs[2]), matrices, costs)
    problem = Problem(n, d, PowerLaw(USUAL_DENSE, d), *facts, is_formed=True)
    route = choose_route(problem, settings)
    return route.on_matrix if route.dense_fits else route.on_data


def _from_rows(
    source: Source,
    settings: Settings,
    precision: Precision,
    route: Route,
    spectrum: PowerLaw,
    searches: tuple[Solver, ...],
    *,
    explicit: bool,
) -> Attempt:
    """Plan to solve with rows that can be read again."""
    gram = route.gram if explicit else route.on_data_gram
    if searches and source.backend.is_gpu:  # A search seldom hands over to `eigh`.
        precision = precision._replace(is_dithered=False)
    scatter = (explicit and not gram) or settings.keeps_moments(*source.shape[-2:])
    request = MomentsRequest.of(source, precision, scatter, settings, spectrum)
    return Attempt(precision, request, gram, explicit, searches)
