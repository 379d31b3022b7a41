"""The cost model, which picks the cheapest route for a shape, k, spectrum, type and device.

A dense route forms the covariance or the Gram matrix and calls `eigh`. The Krylov route
iterates, either on that matrix or matrix-free, on the data itself.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from .eigensolvers.contract import Search, pair_count
from .moments.dither import ALIKE_WITHIN, OFFSET_SHARE
from .moments.sampling import STRONG_COUNTS
from .power_law import PowerLaw
from .precision import DITHERED_SHARE, PRODUCT_ERROR, allowed_error
from .settings import Settings

# A dense route forms no matrix of a higher order. This one takes 3.2 GB in float64, and
# `eigh` holds about five of that size.
MAX_ORDER = 20_000

# Costs are counted in float32 operations at the speed of a large matrix product. The
# constants are measured ratios of times on a CPU, and estimates for a GPU.
EIGH, EIGH_OVERHEAD = 18.0, 8000.0  # `eigh` costs these times the order cubed, and squared.
SMALL_ORDER = 400  # Up to here, the second term leads, and BLAS's threads do not help.
# For each value, a pass costs one of the first two for shifting it, and the last for each vector.
ROW_PASS, COLUMN_PASS, THIN_PRODUCT = 85.0, 160.0, 4.2
PASS = 1.5e8  # This is for starting any pass.
SPARSE_PASS, SPARSE_PRODUCT = 400.0, 32.0  # These are the same for each stored value.
# A sparse XᵀX costs this for each pair of stored values that share a row, until strips that are
# made dense cost less, at the second for each pair of any values.
SPARSE_SQUARE, DENSE_STRIPS = 400.0, 4.0
READ = 500.0  # This is for each value that a pass takes from a file or a lazy collection.
# For each entry, a product with the matrix costs the first, and the second for each vector.
MATRIX_READ, MATRIX_PRODUCT = 25.0, 2.2
MAPPING_BACK = 15.0  # This is for n² d, to turn all the Gram matrix's vectors into components.
ORTHOGONALISING = 7.0  # This is for the order times the square of the basis's size.
# This is the overhead of one Krylov step, in calls and synchronisations.
STEP_CPU, STEP_GPU = 1e8, 3e10

# A narrow block needs fewer vectors in all, and a wide one fewer steps.
BLOCKS = (8, 16, 32, 64)
FLATTEST = 0.18  # Sampling error alone spreads equal variances as this power would.
PATIENT_STEPS = 24  # This many full blocks are allowed when the user asked for Krylov by name.
LAST_RESORT_STEPS = 2000  # This many are allowed when no dense route could take over.

# Where forming the matrix costs under this share of `eigh`, float64 is a cheap insurance.
CHEAP_FORMING = 1 / 3
MARGIN = 1.3  # The guessed spectrum may be too flat by this factor.
SPLIT_MARGIN = 4.0  # A sample's directions leave more behind than the true ones would.
SPLIT = 1.3  # A low-rank split multiplies the cost of forming by this.


class Problem(NamedTuple):
    """What the cost model needs to know of the data and the device."""

    n: int
    d: int
    spectrum: PowerLaw
    residual: float = 7e-5  # Krylov must bring each residual below this share of its variance.
    # These multiply the costs of a thin product and of forming the matrix. Float32's are 1.
    costs: tuple[float, float] = (1.0, 1.0)
    is_mixed: bool = False  # The products are float32, and may turn out too rough.
    is_gpu: bool = False
    # A GPU wants few steps, and a compiler would compile each step anew.
    full_blocks: bool = False
    density: float | None = None
    values_read: float = 0.0
    is_formed: bool = False  # The covariance matrix must be formed in any case.
    has_whole_columns: bool = True
    is_traced: bool = False  # No value can be read, so no search could tell when to stop.


class Route(NamedTuple):
    """The cost model's choice. Any searches are tried in this order, and then `eigh`."""

    gram: bool  # The operator is the n×n Gram matrix, and not the d×d covariance.
    dense_fits: bool
    cost: float
    # Float32 products would probably be too rough, unless so many directions are split off first.
    strong: int
    on_data: Search | None = None
    on_data_gram: bool = False
    on_matrix: Search | None = None


def choose_route(problem: Problem, settings: Settings) -> Route:
    """Return the cheapest route."""
    (n, d, spectrum, *_), solver, rule = problem, settings.svd_solver, settings.n_components
    gram = _prefers_gram(problem, settings)
    order, length = (n, d) if gram else (d, n)
    if order < 4 * pair_count(0, 0) and not spectrum.is_measured:  # There is nothing to choose.
        return Route(gram, True, 0.0, 0)
    fits, dense = order <= MAX_ORDER, eigh_cost(order)
    forming = _forming_cost(problem, gram)

    room = math.inf
    if problem.is_mixed and spectrum.is_measured:
        room = _room_for_float32(spectrum, rule, order, length)
    # This estimates `rounding_multiplicity`, whose correlations are mostly the first component's.
    multiplicity = 1 if gram else 1 + ALIKE_WITHIN / (2 * OFFSET_SHARE) * d / spectrum.total()
    if strong := _strong_count(spectrum, room) if room < MARGIN * multiplicity else 0:
        # Only the covariance has a remedy short of float64, and even that may fail.
        insured = rule is None and forming < CHEAP_FORMING * dense
        forming = math.inf if gram or insured else SPLIT * forming

    # A share's count is a guess, so it is no way past the limit.
    k = spectrum.count_for(rule) if isinstance(rule, float) and fits else rule
    applies = solver in ("auto", "krylov") and not (settings.batched or settings.differentiable)
    applies = applies and not (problem.is_traced and fits)
    if not (applies and isinstance(k, int) and 4 * pair_count(k, settings.n_oversamples) <= order):
        if not fits:
            raise ValueError(_too_large(n, d, order, settings))
        return Route(gram, fits, forming + dense, strong)

    free = _search_on_data(problem, settings, k, gram)
    # Blocks of rows are quicker to read, which can make up for longer vectors while those are few.
    if gram and fits and spectrum.is_measured and 16 * free.steps * free.search.block < n:
        free = min(free, _search_on_data(problem, settings, k, False), key=lambda x: x.cost)
    free_cost = free.cost if room > 1 else math.inf
    if not fits:
        return Route(gram, False, free_cost, strong, free.within(0.0, LAST_RESORT_STEPS), gram)

    entries = min(problem.costs[0], 2.0) * order**2
    formed = _cheapest(problem, settings, k, gram, entries * MATRIX_READ, entries * MATRIX_PRODUCT)
    patient = PATIENT_STEPS * (solver == "krylov")
    on_matrix = formed.within(dense, patient) if patient or formed.cost < dense else None
    otherwise = forming + (formed.cost if on_matrix else dense)
    if problem.is_formed or free_cost >= otherwise:
        return Route(gram, True, otherwise, strong, on_matrix=on_matrix)
    on_data = free.within(min(otherwise, 4 * free.cost + dense), patient)
    return Route(gram, True, free_cost, strong, on_data, free.gram, on_matrix)


def _prefers_gram(problem: Problem, settings: Settings) -> bool:
    (n, d, *_), solver = problem, settings.svd_solver
    if solver in ("covariance_eigh", "gram_eigh"):
        return solver == "gram_eigh"
    if d <= n or problem.is_formed or not problem.has_whole_columns:
        return False
    if solver == "auto" and settings.n_components is None and SMALL_ORDER < d <= MAX_ORDER:
        return eigh_cost(n) + MAPPING_BACK * n * n * d < eigh_cost(d)
    return True


def _pass_costs(problem: Problem, gram: bool) -> tuple[float, float]:
    """Return what a pass with a block costs in any case, and what for each vector."""
    size, reading = problem.costs[0] * problem.n * problem.d, PASS + READ * problem.values_read
    if problem.density is not None:
        return (
            reading + SPARSE_PASS * problem.density * size,
            SPARSE_PRODUCT * problem.density * size,
        )
    return reading + (COLUMN_PASS if gram else ROW_PASS) * size, THIN_PRODUCT * size


def _forming_cost(problem: Problem, gram: bool) -> float:
    """The Gram route takes two more passes, for the mean and for the components."""
    (n, d, *_), density = problem, problem.density
    factor = problem.costs[1] if density is None else min(DENSE_STRIPS, SPARSE_SQUARE * density**2)
    return factor * n * d * (n if gram else d) + (3 if gram else 1) * _pass_costs(problem, gram)[0]


def eigh_cost(order: float) -> float:
    return (EIGH * order + EIGH_OVERHEAD) * order**2


class PricedSearch(NamedTuple):
    search: Search
    gram: bool
    steps: float
    cost: float

    def within(self, otherwise: float, full_blocks: int) -> Search:
        """Let it go on until it has cost what the next route would, or for so many blocks."""
        search = self.search
        affordable = self.steps * max(otherwise / self.cost, 1.5) ** 0.8
        return search._replace(
            max_steps=int(max(affordable, full_blocks * search.n_pairs / search.block))
        )


def _search_on_data(problem: Problem, settings: Settings, k: int, gram: bool) -> PricedSearch:
    """Add the pass for the mean, and on the Gram route that for the components."""
    per_step, per_vector = _pass_costs(problem, gram)
    found = _cheapest(problem, settings, k, gram, per_step, per_vector)
    return found._replace(cost=found.cost + (2 if gram else 1) * per_step)


def _cheapest(
    problem: Problem, settings: Settings, k: int, gram: bool, per_step: float, per_vector: float
) -> PricedSearch:
    """Choose the block for a Krylov search whose products have these costs."""
    n_pairs, order = pair_count(k, settings.n_oversamples), problem.n if gram else problem.d
    # Fitted to Lanczos on power laws, with k to 100 and blocks from 8 to 32, to about a fifth.
    digits = math.log(min(max(problem.residual, settings.tol), 0.3)) / math.log(7e-5)
    slowness = digits**0.8 / max(problem.spectrum.power, FLATTEST)
    rule, calls = settings.n_components, STEP_GPU if problem.is_gpu else STEP_CPU

    def priced(block: int) -> PricedSearch:
        steps = k * (1.35 + slowness) / block + 2.3 + (1.7 + 0.45 * math.log(k or 1)) * slowness
        size = min(steps * block, order)
        step = per_step + per_vector * block + calls + ORTHOGONALISING * order * size * block
        check = eigh_cost(size) + calls
        search = Search(
            k,
            n_pairs,
            block,
            0,
            settings.tol,
            settings.seed,
            # A check that is dear should come late, and then seldom.
            first_check=int(steps * (0.7 + 0.25 * min(4 * check / step, 1))),
            steps_per_check=check / step,
            share=rule if isinstance(rule, float) else 0.0,
        )
        return PricedSearch(search, gram, steps, steps * step + 1.7 * check)

    blocks = [] if problem.full_blocks else [x for x in BLOCKS if x < n_pairs]
    return min(map(priced, [*blocks, n_pairs]), key=lambda x: x.cost)


def _room_for_float32(spectrum: PowerLaw, rule: object, order: int, length: int) -> float:
    """Guess how many times the error of plain float32 products `check_accuracy` would allow."""
    k = spectrum.count_for(rule) if isinstance(rule, float) else rule
    k = min(k, order) if isinstance(k, int) else order
    # The last variances of a sample fall short of the law's (Marchenko and Pastur).
    last = max(k, 1) ** -spectrum.power * (1 - math.sqrt(k / max(order, length))) ** 2
    of_tail = allowed_error(spectrum.total(k + 1), float(spectrum.width - k))
    allowed = min(order * allowed_error(last, 1.0), of_tail if k < order else math.inf)
    return allowed / (PRODUCT_ERROR * spectrum.total())


def _strong_count(spectrum: PowerLaw, room: float) -> int:
    """Choose the fewest directions whose split should leave float32 enough room."""
    room *= spectrum.total() / DITHERED_SHARE / SPLIT_MARGIN
    *fewer, most = STRONG_COUNTS[:3]
    return next((x for x in fewer if room > spectrum.total(x + 1)), most)


def _too_large(n: int, d: int, order: int, settings: Settings) -> str:
    if min(n, d) <= MAX_ORDER:
        advice = f'svd_solver="auto" would use a matrix of order {min(n, d):,}'
    else:
        advice = (
            'Ask for a few components with an int n_components and svd_solver="auto" '
            'or "krylov" (not batched or differentiable), which forms no such matrix'
        )
    return (
        f"{n:,}×{d:,} data with n_components={settings.n_components!r} and "
        f"svd_solver={settings.svd_solver!r} needs a {order:,}×{order:,} matrix; the "
        f"limit is {MAX_ORDER:,}×{MAX_ORDER:,}. {advice}."
    )


def require_square_fits(d: int) -> None:
    if d > MAX_ORDER:
        raise ValueError(
            f"A d×d matrix with d = {d:,} is past the limit of {MAX_ORDER:,}. "
            "score, score_samples and hotelling_t2 form no such matrix."
        )


def require_streamable_width(d: int) -> None:
    if d > MAX_ORDER:
        raise ValueError(
            f"Data that is read once needs a d×d matrix, and d = {d:,} is past the "
            f"limit of {MAX_ORDER:,}. Call fit on an array, a memmap or a sparse "
            'matrix with an int n_components: its "gram_eigh" and "krylov" routes '
            "form no such matrix."
        )
