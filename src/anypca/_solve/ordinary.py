"""PCA as the textbook has it, for a plain matrix that is tall and not large. Start here.

Two guards ask whether the data is ordinary. If one fails, `solve` goes on from the products that
were taken here. It follows the same steps, for any data and by any route.
"""

from __future__ import annotations

from .._platform.backend import NUMPY, backend_of
from .._platform.jit import jittable
from .._platform.standard import Array
from .._platform.tracing import is_one_of_a_batch, read_count
from .._platform.vectors import record_brought
from .blocks import DenseSource
from .eigensolvers.accuracy import count_if_clearly_accurate
from .eigensolvers.eigenpairs import eigh
from .moments.measure import MomentsRequest, measured_again, moments_from_sums, rough_mean
from .moments.moments import WeightSums
from .moments.scatter import Sums
from .moments.standardise import standardise
from .operators.base import NULL_DEVIATION
from .precision import precision_for, prefers_float64
from .prices import CPU, GPU
from .products import product_over_rows
from .settings import Settings
from .solve import Solution, solve
from .source import Block, Source, sample_step
from .spectrum import leading_spectrum, variances_of


def is_ordinary(source: Source, settings: Settings) -> bool:
    """Tell whether the best route is sure to be one float64 product and `eigh`."""
    backend, (*stack, n, d) = source.backend, source.shape
    if (
        stack
        or d > n
        or source.weights is not None
        or settings.svd_solver in ("gram_eigh", "krylov")
    ):
        return False
    if not (isinstance(source, DenseSource) and source.density is None and source.is_one_block()):
        return False
    is_narrow = d < (GPU if backend.is_gpu else CPU).searched_from
    return is_narrow and prefers_float64(source) and not is_one_of_a_batch(source.storage)


def solve_ordinary(source: Source, settings: Settings) -> Solution:
    backend, weight_sums = source.backend, WeightSums.of(None, source.shape[0])
    request = MomentsRequest(backend.widest_float, True, settings)
    precision = precision_for(backend, source.dtype, backend.widest_float)

    # Steps 1 and 2: centre the rows, and multiply them.
    sums = _centred_sums(source.storage, weight_sums)
    moments, checks = moments_from_sums(sums, source, weight_sums, None, request, may_use_host=True)
    if (passed := read_count(checks, if_traced=0)) < 2:  # The units are extreme, or a value is NaN.
        moments = measured_again(source, request, moments, sums.origin, passed)
        return solve(source, settings, known=(moments, None))
    data = standardise(moments, settings)
    on_device = data if backend is NUMPY else record_brought(data, backend)

    # Step 3: find the eigenpairs of the covariance matrix.
    pairs = eigh(on_device.covariance())
    variances = variances_of(pairs.values, None, data)
    if not (k := count_if_clearly_accurate(variances, data, precision, settings)):
        return solve(source, settings, known=(moments, pairs))  # A variance is tiny, or null.

    # Step 4: keep the leading ones, and fix their signs. Step 5 is `Model.project`.
    spectrum = leading_spectrum(variances, pairs.vectors[:k, :], "covariance_eigh", NULL_DEVIATION)
    return Solution(data, spectrum, on_device.moments)


@jittable
def _centred_sums(X: Array, weight_sums: WeightSums) -> Sums:
    """Shift the rows by the mean of a sample, which is near enough to keep all their digits."""
    backend, n = backend_of(X), X.shape[0]
    sample = Block(X[:: sample_step(n), :], None)
    origin = rough_mean(sample, weight_sums, None, backend.widest_float)
    rows, ones = Block(X, None).shifted(origin), backend.full((n, 1), 1.0)
    return Sums(origin, product_over_rows(ones, rows), product_over_rows(rows, rows))
