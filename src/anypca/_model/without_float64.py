"""Moments that are kept after their rows are gone, on a device without float64.

A float32 scatter cannot resolve a standard deviation below a thousandth of the largest.
So on the device such moments also keep a square root of the scatter, and they are
merged on the host, in float64.
"""

from __future__ import annotations

from dataclasses import replace

from .._platform.backend import backend_of
from .._platform.host import host_float64
from .._platform.jit import jittable
from .._platform.standard import Array
from .._platform.tracing import PassCount, count_passed, read_count
from .._solve.arithmetic import diagonal, safe_divide, two_sum
from .._solve.eigensolvers.dense import float32_resolution, solve_by_eigh, square_root
from .._solve.eigensolvers.eigenpairs import Eigenpairs
from .._solve.moments.moments import Moments
from .._solve.moments.standardise import Standardised, standardise
from .._solve.operators.covariance import Covariance
from .._solve.precision import FLOAT32_EPSILON, REPEATED_ERROR, Precision, precision_for
from .._solve.settings import Settings
from .._solve.source import Source
from .._solve.two_floats import square


def with_square_root(source: Source, moments: Moments, settings: Settings) -> Moments:
    """Add a square root to the moments, if the scatter alone would lose digits."""
    backend = source.backend
    if backend_of(moments.mean).has_float64 or moments.scatter is None:
        return moments
    data = standardise(moments, replace(settings, center=True, scale=True))
    precision = precision_for(backend, source.dtype, backend.widest_float)
    operator = Covariance(source, precision, data)
    pairs = solve_by_eigh(operator).pairs
    if read_count(_scatter_suffices(pairs, data, precision), if_traced=0):
        return moments
    vectors, dual = _with_dual_basis(pairs.vectors)
    _, inner, mean_error = operator.projected_with_mean(vectors, vectors.dtype)
    # In a merge, the errors of two means would pass for variance along a null direction.
    return moments._replace(
        mean_low=moments.mean_low + safe_divide(mean_error @ vectors, data.factor),
        sqrt_scatter=safe_divide(square_root(inner, dual), data.factor),
        rounding_sensitivity=0 * moments.squares,
    )


@jittable
def _with_dual_basis(vectors: Array) -> tuple[Array, Array]:
    """Return nearly these rows, and the rows that rebuild data from its scores on them.

    The vectors of a float32 `eigh` are orthonormal only to about 7 ε. As their own dual, they
    would turn each batch's null directions by that much, which in a merge passes for variance.
    """
    overlaps, columns = square(vectors.mT)
    excess = overlaps.high - backend_of(vectors).identity(vectors.shape[-2]) + overlaps.low
    return columns.mT, columns.mT - excess @ columns.mT


@jittable
def _scatter_suffices(pairs: Eigenpairs, data: Standardised, precision: Precision) -> PassCount:
    sensitivity = data.moments.rounding_sensitivity * data.factor * data.factor
    least = REPEATED_ERROR * FLOAT32_EPSILON / precision.rtol
    return count_passed(pairs.values > least + float32_resolution(pairs.vectors, sensitivity))


def on_host(moments: Moments) -> Moments:
    """Move moments to the host's float64, where the scatter needs no square root."""
    moments = moments.map(host_float64)
    mean, mean_low = two_sum(moments.mean, moments.mean_low)
    moments = moments._replace(mean=mean, mean_low=mean_low)
    if moments.sqrt_scatter is None:
        return moments
    scatter = moments.sqrt_scatter.mT @ moments.sqrt_scatter
    return moments._replace(squares=diagonal(scatter) + 0, scatter=scatter, sqrt_scatter=None)
