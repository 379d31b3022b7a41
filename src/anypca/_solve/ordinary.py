"""PCA as the textbook has it, for a plain, tall matrix and float64 products. Start here.

Two guards ask whether the data is ordinary. If one fails, `solve` goes on from the products that
were taken here. It follows the same steps, for any data and by any route.
"""

from __future__ import annotations

from .._platform.backend import namespace
from .._platform.jit import jittable
from .._platform.standard import Array, DType
from .._platform.tracing import is_one_of_a_batch, read_count
from .blocks import DenseSource
from .eigensolvers.accuracy import count_if_clearly_accurate
from .eigensolvers.contract import SolverResult
from .eigensolvers.eigenpairs import Eigenpairs, eigh
from .eigensolvers.probe import passes, probed
from .moments.from_sums import moments_from_sums
from .moments.measure import measured_again
from .moments.moments import WeightSums
from .moments.passes import first_sums, rough_mean
from .moments.request import MomentsRequest
from .moments.scatter import Sums, sums_about
from .moments.standardise import standardise
from .operators.base import NULL_DEVIATION, FormedMatrix
from .plan import Attempt, searches_on_matrix
from .precision import GPU_DITHERS_FROM, precision_for, prefers_float64
from .settings import Settings
from .solve import Begun, Solution, solve
from .source import Block, sample_step
from .spectrum import leading_spectrum, signed_by_largest, variances_of, with_ties_settled

# Up to these widths, forming the covariance takes no longer than the dozen passes of a search.
ALWAYS_FORMED, ALWAYS_FORMED_ON_A_CPU = 3000, 1000


def is_ordinary(source: DenseSource, settings: Settings) -> bool:
    """Tell whether the best route is sure to begin with a plain float64 covariance matrix."""
    *stack, n, d = source.shape
    if (
        stack
        or d > min(n, ALWAYS_FORMED if source.backend.is_gpu else ALWAYS_FORMED_ON_A_CPU)
        or settings.svd_solver == "gram_eigh"
    ):
        return False
    if source.density is not None or source.weights is not None:
        return False
    # All the variances of wide float64 rows seldom come out of one `eigh`, and want a dither.
    if (
        d >= GPU_DITHERS_FROM
        and source.dtype == source.backend.widest_float
        and not settings.n_components
    ):
        return False
    return prefers_float64(source) and not is_one_of_a_batch(source.storage)


def solve_ordinary(source: DenseSource, settings: Settings) -> Solution:
    backend, (n, d) = source.backend, source.shape
    precision = precision_for(backend, source.dtype, backend.widest_float)
    weight_sums = WeightSums.of(None, n)
    request = MomentsRequest(precision, backend.widest_float, scatter=True, settings=settings)

    # Steps 1 and 2: centre the rows and multiply them, a block at a time if they are many.
    if source.is_one_block():
        sums = _centred_sums(source.storage, weight_sums, backend.widest_float)
    else:
        sums = first_sums(source, weight_sums, request)
    searches = searches_on_matrix(backend, n, d, precision, settings)  # A GPU is busy meanwhile.
    moments, checks = moments_from_sums(sums, source, weight_sums, None, request, may_use_host=True)
    if (passed := read_count(checks, if_traced=0)) < 2:  # The units are extreme, or a value is NaN.
        moments = measured_again(source, request, moments, sums.origin, passed)
        return solve(
            source, settings, begun=Begun(Attempt(precision, request, searches=searches), moments)
        )
    data = standardise(moments, settings)
    matrix = data.covariance()

    # Step 3: find its eigenpairs, or only the leading ones if that is quicker.
    result, pairs = None, None
    for search in () if data.hides_rounding else searches:
        if not result and (result := search.run(FormedMatrix(matrix, precision))):
            pairs = result.pairs.leading(max(result.kept or search.search.k, 1))
    if not (result and pairs):
        result = SolverResult(pairs := eigh(matrix, is_scaled=True), "covariance_eigh")

    # Step 4: test them, fix their signs, and keep the leading ones. Step 5 is `maps.project`.
    axes, *vectors = _signed_and_probed(pairs, matrix, result.image)
    variances, (above, below, *probe) = variances_of(result, data, *vectors)
    k = count_if_clearly_accurate(result, variances, data, precision, settings)
    if not (k and read_count(passes(probe, variances.values, data, precision, settings.tol), 1)):
        return solve(source, settings, begun=Begun(Attempt(precision, request), moments, result))
    axes = with_ties_settled(variances.values, axes[:k, :], above, below)
    spectrum = leading_spectrum(variances, axes, result.solver, NULL_DEVIATION)
    return Solution(data, spectrum, moments)


@jittable
def _signed_and_probed(pairs: Eigenpairs, matrix: Array, image: Array | None) -> list[Array]:
    probe = probed(pairs, matrix, image)
    return [*signed_by_largest(pairs.vectors), *probe]


@jittable
def _centred_sums(X: Array, weight_sums: WeightSums, dtype: DType) -> Sums:
    """Shift the rows by the mean of a sample, which is near enough to keep all their digits."""
    xp, sample = namespace(X), X[:: sample_step(X.shape[0]), :]
    if X.dtype == xp.float32:  # Equal values add up exactly, so a constant column stays constant.
        origin = xp.sum(sample, axis=0, dtype=dtype, keepdims=True) / sample.shape[0]
    else:
        origin = rough_mean(Block(sample, None), weight_sums, None, dtype)
    return Sums(origin, *sums_about(origin, Block(X, None)))
