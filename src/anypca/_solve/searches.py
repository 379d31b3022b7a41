"""The cost of each search for a few leading pairs, and the block that makes it least."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from .._platform.standard import Array
from .arithmetic import row_sums
from .eigensolvers.contract import Search, SolverResult, pair_count
from .eigensolvers.lanczos import lanczos
from .eigensolvers.subspace import MAX_GROWTH, degree_for, growth_at, subspace_iteration
from .operators.base import FormedMatrix, Operator
from .power_law import PowerLaw
from .prices import CPU, Prices
from .settings import Settings

FLATTEST = 0.18  # Sampling error alone spreads equal variances as this power would.
# A search that was asked for by name may take so many products with all its pairs.
PATIENT_STEPS: dict[object, int] = {lanczos: 24, subspace_iteration: 96}
# Subspace iteration takes a block of about one of these times k, and the oversampling.
BLOCK_RATIOS = (1.0, 1.5, 2.0)


class Problem(NamedTuple):
    """What the cost model needs to know of the data and the device."""

    n: int
    d: int
    spectrum: PowerLaw
    residual: float = 7e-5  # A search must bring each residual below this share of its variance.
    prices: Prices = CPU
    matrices: int = 1  # A stack has so many.
    # These multiply the costs of a thin product, of forming the matrix, and of a product with it.
    costs: tuple[float, float, float] = (1.0, 1.0, 2.0)
    is_mixed: bool = False  # The products are float32, and may turn out too rough.
    density: float | None = None
    values_read: float = 0.0
    is_formed: bool = False  # The covariance matrix must be formed in any case.
    has_whole_columns: bool = True
    is_traced: bool = False  # No value can be read, so no search could tell when to stop.
    # The caller reshapes the tail, and so needs more of its shape than its sums can tell.
    needs_quadrature: bool = False


class Product(NamedTuple):
    """What a product with the operator costs in any case, and what for each vector."""

    fixed: float
    per_vector: float
    order: int
    in_float32: float = 1.0  # A filter could take it in float32, for this share of the cost.


class Solver(NamedTuple):
    """A search, with the number of products and the cost that are expected of it."""

    method: Callable[[Search, Any, Array], SolverResult | None]
    search: Search
    steps: float
    cost: float
    step_cost: float = 0.0  # Each further product costs this. Those of Lanczos cost ever more.

    def run(self, operator: Operator | FormedMatrix) -> SolverResult | None:
        return self.method(self.search, operator, row_sums(operator.diagonal()))

    def within(self, otherwise: float, is_patient: bool = False) -> Solver:
        """Let it go on until it has cost about what the next route would."""
        search = self.search
        steps = self.steps * max(otherwise / self.cost, 1.5) ** 0.8
        if self.step_cost:
            steps = max(otherwise / self.step_cost, 1.5 * self.steps)
        if is_patient:
            steps = max(steps, PATIENT_STEPS[self.method] * search.n_pairs / search.block)
        return self._replace(search=search._replace(max_steps=int(steps)))


def priced_searches(problem: Problem, settings: Settings, k: int, product: Product) -> list[Solver]:
    """Return the best search of each kind that applies, the cheaper first."""
    rule, n_pairs, prices = (
        settings.n_components,
        pair_count(k, settings.n_oversamples),
        problem.prices,
    )
    share = rule if isinstance(rule, float) else 0.0
    search, found = Search(k, n_pairs, n_pairs, 0, settings.tol, settings.seed, share), []
    has_few_rows = problem.n < 2 * problem.d and not problem.needs_quadrature
    search = search._replace(has_few_rows=has_few_rows)
    # Sparse sums are too long for the float32 error bound, and only Lanczos measures the error.
    if problem.is_mixed and problem.density is not None:
        search = search._replace(measures_rounding=True)
    elif not problem.needs_quadrature:
        blocks = set()
        for ratio in BLOCK_RATIOS:
            block = (
                math.ceil((ratio * k + max(settings.n_oversamples, 8)) / prices.tile) * prices.tile
            )
            blocks.add(block if 2 * block <= product.order else 0)
        priced = partial(_subspace, problem, search, product)
        found += sorted(map(priced, sorted(blocks - {0})), key=cost_of)[:1]
    if not settings.batched:
        priced = partial(_lanczos, problem, search, product)
        found.append(
            min(map(priced, [*filter(n_pairs.__gt__, prices.narrow_blocks), n_pairs]), key=cost_of)
        )
    return sorted(found, key=cost_of)


cost_of = attrgetter("cost")


def _lanczos(problem: Problem, search: Search, product: Product, block: int) -> Solver:
    # Fitted to Lanczos on power laws, with k to 100 and blocks from 8 to 32, to about a fifth.
    k, prices = search.k, problem.prices
    digits = math.log(min(max(problem.residual, search.tol), 0.3)) / math.log(7e-5)
    slowness = digits**0.8 / max(problem.spectrum.power, FLATTEST)
    steps = k * (1.35 + slowness) / block + 2.3 + (1.7 + 0.45 * math.log(k or 1)) * slowness
    size = min(steps * block, product.order)
    step = product.fixed + product.per_vector * block + prices.lanczos_step
    step += prices.orthogonalising * product.order * size * block + 2 * prices.eigh[0] * block
    check = prices.of_eigh(size) + prices.lanczos_step
    search = search._replace(
        block=block,
        # A check that is dear should come late, and then seldom.
        first_check=int(steps * (0.7 + 0.25 * min(4 * check / step, 1))),
        steps_per_check=check / step,
    )
    return Solver(lanczos, search, steps, steps * step + 1.7 * check)


def _subspace(problem: Problem, search: Search, product: Product, block: int) -> Solver:
    prices, count, power = problem.prices, problem.matrices, max(problem.spectrum.power, FLATTEST)
    # A share's count is a guess, which the block must allow for.
    weakest = (block / (max(search.k, 1) * (1.3 if search.share else 1))) ** power
    # The two power steps leave residuals of about a variance over the square of that ratio.
    excess = 1 / max(problem.residual, search.tol) / weakest**2
    degree = degree_for(excess, weakest)
    # Those and the first check take three products, which limits the degree of the next filter.
    rounds = 1 + degree / (3 * MAX_GROWTH)
    # `stops_for` lets the filter's logarithm grow by about 30 between two factorisations.
    stops = degree * growth_at(block**power) / 30
    exact = product.fixed + product.per_vector * block + prices.call
    # A float32 product takes a few more calls, and cannot reach the residuals of float64 data.
    saving = (exact - prices.call) * (1 - product.in_float32)
    in_float32 = saving > 4 * prices.call and problem.residual > 1e-6
    step = (exact - prices.call) * (product.in_float32 if in_float32 else 1) + 1.5 * prices.call
    # A factorisation, and the check of a round, are each about three products with the block.
    # Inverting a Cholesky factor of order 24 to 200 took 0.75 to 1.1 times `eigh`'s square term.
    small = (prices.orthogonalising * product.order + prices.eigh[1]) * block**2
    small = count * small + 4 * prices.call + prices.eigh[0] * block / 10
    check = exact + 3 * small + 3 * prices.call
    cost = (
        (1 + degree) * step
        + (2 + stops) * small
        + rounds * check
        + exact
        + prices.of_eigh(block, count)
    )
    search = search._replace(n_pairs=block, block=block, filters_in_float32=in_float32)
    return Solver(subspace_iteration, search, 2 + degree + rounds, cost, step + small / 4)
