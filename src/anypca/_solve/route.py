"""The cost model, which picks the cheapest route for a shape, k, spectrum, type and device.

A dense route forms the covariance or the Gram matrix and calls `eigh`. The Krylov route
iterates, either on that matrix or matrix-free, on the data itself.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from .eigensolvers.contract import pair_count
from .eigensolvers.lanczos import lanczos
from .methods import MARGIN, directions_to_split, room_for_float32
from .prices import READ
from .searches import Problem, Product, Solver, priced_searches
from .settings import Settings
from .size_limits import MAX_ORDER, too_large

SMALL_ORDER = 400  # Up to here, BLAS's threads do not help `eigh`.
MIN_SEARCHED = 4 * pair_count(0, 0)  # A search needs an order of four times its pairs.
LAST_RESORT_STEPS = 2000  # So many full blocks are allowed when no dense route could take over.
FEWEST_PASSES = 6  # A search on the data costs at least as much as so many bare passes.

# Where forming the matrix costs under this share of `eigh`, float64 is a cheap insurance.
CHEAP_FORMING = 1 / 3
# Centring a sparse pass takes about so many more calls, and so many passes over its scores.
SPARSE_CALLS, SPARSE_SHIFTS = 10, 6
SPLIT = 1.3  # A low-rank split multiplies the cost of forming by this.


class Route(NamedTuple):
    """The cost model's choice. Any searches are tried in this order, and then `eigh`."""

    gram: bool  # The operator is the n×n Gram matrix, and not the d×d covariance.
    dense_fits: bool
    cost: float
    on_data: tuple[Solver, ...] = ()
    on_data_gram: bool = False
    on_matrix: tuple[Solver, ...] = ()


def choose_route(problem: Problem, settings: Settings) -> Route:
    """Return the cheapest route."""
    (n, d, spectrum, *_), solver, rule = problem, settings.svd_solver, settings.n_components
    gram = _prefers_gram(problem, settings)
    order, length = (n, d) if gram else (d, n)
    if order < MIN_SEARCHED and not spectrum.is_measured:  # There is nothing to choose.
        return Route(gram, True, 0.0)
    fits, dense = order <= MAX_ORDER, problem.prices.of_eigh(order, problem.matrices)
    one_pass = _product_with_data(problem, gram).fixed
    # The Gram route takes two more passes, for the mean and for the components.
    forming = _forming_cost(problem, gram) + (3 if gram else 1) * one_pass

    room = math.inf
    if problem.is_mixed and spectrum.is_measured:
        room = room_for_float32(spectrum, rule, order, length)
        # Only the covariance has a remedy short of float64, and even that may fail.
        count = (0 if room >= MARGIN else None) if gram else directions_to_split(spectrum, rule, n)
        if count is None or (count and rule is None and forming < CHEAP_FORMING * dense):
            forming = math.inf
        elif count:
            forming *= SPLIT

    # A share's count is a guess, so it is no way past the limit.
    k = spectrum.count_for(rule) if isinstance(rule, float) and fits else rule
    applies = solver in ("auto", "krylov") and not settings.differentiable
    is_small = order < problem.prices.searched_from and problem.matrices == 1
    applies = applies and not (is_small and solver == "auto")
    applies = applies and not (problem.is_traced if fits else settings.batched)
    if not (applies and isinstance(k, int) and 4 * pair_count(k, settings.n_oversamples) <= order):
        if not fits:
            raise ValueError(too_large(n, d, order, settings))
        return Route(gram, fits, forming + dense)

    named = solver == "krylov"
    if not fits:
        on_data = _searches_on_data(problem, settings, k, gram)
        cost = on_data[0].cost if room > 1 else math.inf
        return Route(gram, False, cost, _last_resorts(on_data), gram)

    formed: tuple[Solver, ...] = ()
    on_matrix = priced_searches(problem, settings, k, _product_with_matrix(problem, order))
    if on_matrix and (named or on_matrix[0].cost < dense):
        formed = _affordable(on_matrix, dense, named)
    route = Route(gram, True, forming + (formed[0].cost if formed else dense), (), gram, formed)
    if problem.is_formed or room < MARGIN or not on_matrix or route.cost < FEWEST_PASSES * one_pass:
        return route

    on_data = _searches_on_data(problem, settings, k, gram)
    # Blocks of rows are quicker to read, which can make up for longer vectors while those are few.
    if gram and spectrum.is_measured and 16 * on_data[0].steps * on_data[0].search.block < n:
        by_rows = _searches_on_data(problem, settings, k, False)
        on_data, gram = (by_rows, False) if by_rows[0].cost < on_data[0].cost else (on_data, gram)
    if (cost := on_data[0].cost) >= route.cost:
        return route
    searches = _affordable(on_data, min(route.cost, 4 * cost + dense), named)
    return route._replace(cost=cost, on_data=searches, on_data_gram=gram)


def _affordable(searches: list[Solver], otherwise: float, named: bool) -> tuple[Solver, ...]:
    """Take the cheapest search. If a search was asked for by name, Lanczos may follow it."""
    first, *others = searches
    if named and others and others[0].method is lanczos:
        return first.within(otherwise, named), others[0].within(otherwise, named)
    return (first.within(otherwise, named),)


def _last_resorts(searches: list[Solver]) -> tuple[Solver, ...]:
    """End with Lanczos, which needs no gap in the spectrum, and give it all the time it needs."""
    *first, last = _affordable(searches, 0.0, named=True)
    steps = LAST_RESORT_STEPS * last.search.n_pairs // last.search.block
    return (*first, last._replace(search=last.search._replace(max_steps=steps)))


def _prefers_gram(problem: Problem, settings: Settings) -> bool:
    (n, d, *_), solver = problem, settings.svd_solver
    if solver in ("covariance_eigh", "gram_eigh"):
        return solver == "gram_eigh"
    if d <= n or problem.is_formed or not problem.has_whole_columns:
        return False
    if solver == "auto" and settings.n_components is None and SMALL_ORDER < d <= MAX_ORDER:
        prices = problem.prices
        return prices.of_eigh(n) + prices.mapping_back * n * n * d < prices.of_eigh(d)
    return True


def _product_with_data(problem: Problem, gram: bool) -> Product:
    prices, order = problem.prices, problem.n if gram else problem.d
    size = problem.costs[0] * problem.matrices * problem.n * problem.d
    reading = prices.new_pass + READ * problem.values_read
    if problem.density is not None:  # Reading memory bounds it, so float64 takes twice as long.
        stored = problem.density * problem.n * problem.d * min(problem.costs[0], 2.0)
        reading += SPARSE_CALLS * prices.call
        scores = SPARSE_SHIFTS * prices.row_pass * (problem.d if gram else problem.n)
        per_vector = prices.sparse_product * stored + scores
        return Product(reading + prices.sparse_pass * stored, per_vector, order)
    shifting = prices.column_pass if gram else prices.row_pass
    return Product(reading + shifting * size, prices.thin_product * size, order)


def _product_with_matrix(problem: Problem, order: int) -> Product:
    prices, slowness = problem.prices, problem.costs[2]
    entries = problem.matrices * order**2
    reading = min(slowness, 2.0) * prices.matrix_read * entries
    return Product(reading, slowness * prices.matrix_product * entries, order, 1 / slowness)


def _forming_cost(problem: Problem, gram: bool) -> float:
    (n, d, *_), density, prices = problem, problem.density, problem.prices
    factor = problem.costs[1]
    if density is not None:
        factor = min(prices.dense_strips, prices.sparse_square * max(density, 1e-9) ** 2)
    return factor * problem.matrices * n * d * (n if gram else d)


def _searches_on_data(problem: Problem, settings: Settings, k: int, gram: bool) -> list[Solver]:
    """Add the pass for the mean, and on the Gram route that for the components."""
    product = _product_with_data(problem, gram)
    more = (2 if gram else 1) * product.fixed
    more += problem.prices.transposing * (problem.density or 0) * problem.n * problem.d
    return [x._replace(cost=x.cost + more) for x in priced_searches(problem, settings, k, product)]
