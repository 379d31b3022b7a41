"""Measuring the moments of a source, in one pass.

The rows are shifted by a guess at the mean before they are multiplied, which avoids the
cancellation in E[x²] - E[x]². A slab is read again only if the guess was far off, or if
its squares overflow or underflow.
"""

from __future__ import annotations

from functools import partial

from ..._platform.backend import HOST, Backend, backend_of, cast
from ..._platform.standard import Array
from ..._platform.tracing import known_true, read_count
from ..._platform.vectors import backend_for_vectors, record_brought
from ..arithmetic import power_of_two
from ..blocks import DenseSource
from ..methods import usual_method
from ..source import ROWS, Source
from .from_sums import in_range, is_near, moments_from_sums
from .magnitudes import column_magnitudes
from .moments import Moments
from .passes import first_sums, rough_mean, sums_by
from .request import FLOAT32_RANGE, MomentsRequest


def moments_for_solving(
    source: Source | Moments, request: MomentsRequest, axis: int
) -> tuple[Moments, Backend]:
    """Return the moments and their device. Their vectors are on the host if that is quicker."""
    if isinstance(source, Moments):
        moments = source
        backend = backend_of(source.mean if source.scatter is None else source.scatter)
    elif isinstance(source, DenseSource):  # This is one slab, so there is nothing to merge.
        # A stack's weight sums are arrays, which must stay beside the vectors until those leave.
        may_use_host = source.weights is None or len(source.shape) == 2
        moments, backend = _measure_slab(request, source, may_use_host), source.backend
    else:
        moments = measure_moments(source, request, axis)
        backend = backend_of(moments.mean)
    if backend_of(moments.mean) is HOST or backend_for_vectors(moments.mean) is not HOST:
        return moments, backend
    vectors = record_brought(moments._replace(scatter=None), HOST)
    return vectors._replace(scatter=moments.scatter), backend


def measure_moments(source: Source, request: MomentsRequest, axis: int = ROWS) -> Moments:
    """Measure each slab along the axis, and merge them.

    NaN and infinity are refused.
    """
    merge = Moments.merge if axis == ROWS else Moments.concat_columns
    kernel = partial(_measure_slab, request)
    return source.fold_slabs(kernel, merge, request.hint(source, axis))


def _measure_slab(request: MomentsRequest, slab: Source, may_use_host: bool = False) -> Moments:
    """Measure one slab, and repeat that if the first pass fails its checks."""
    slab = slab.without_ignored_rows()
    backend, d = slab.backend, slab.shape[-1]
    if (weight_sums := slab.weight_sums()).rows == 0:
        zeros, bits = backend.full((1, d), 0.0), 8 * backend.itemsize(slab.dtype)
        return Moments(weight_sums, bits, zeros, zeros, zeros, zeros, slab.epsilons())

    sums = first_sums(slab, weight_sums, request)
    moments, checks = moments_from_sums(sums, slab, weight_sums, None, request, may_use_host)
    if (passed := read_count(checks, if_traced=0)) < 2:
        return measured_again(slab, request, moments, sums.origin, passed)
    return moments


def measured_again(
    slab: Source, request: MomentsRequest, moments: Moments, origin: Array, passed: int
) -> Moments:
    """Mend moments about this origin, which passed only so many of their two checks."""
    moments, largest = record_brought(moments, slab.backend), request.largest
    weight_sums = moments.weight_sums

    def about(origin: Array, unit: Array | None) -> Moments:
        origin = cast(origin, request.product_dtype)
        sums = sums_by(
            usual_method(slab, request.precision), slab, weight_sums, request, origin, unit
        )
        return moments_from_sums(sums, slab, weight_sums, unit, request)[0]

    if passed == 0:
        sizes = column_magnitudes(slab)
        # Weights can put a column's mean square far below its largest value's square.
        weighted = moments.magnitudes() if largest == FLOAT32_RANGE else sizes
        if not known_true((in_range(sizes, largest) & in_range(weighted, largest)) | (sizes == 0)):
            # Dividing each column by a power of two brings its squares into range.
            unit = power_of_two(sizes)
            moments = about(
                rough_mean(slab.sample(), weight_sums, unit, request.product_dtype), unit
            )
        if known_true(is_near(moments, origin)):
            return moments
    # The guess was far off, so centre on the mean that was just measured.
    return about(moments.mean, moments.unit)
