"""Measuring the moments of a source, in one pass.

The rows are shifted by a guess at the mean before they are multiplied, which avoids the
cancellation in E[x²] - E[x]². A slab is read again only if the guess was far off, or if
its squares overflow or underflow.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

from ..._platform.backend import HOST, Backend, backend_of, cast, namespace, widen
from ..._platform.jit import jittable
from ..._platform.standard import Array, DType
from ..._platform.tracing import PassCount, count_passed, known_true, read_count
from ..._platform.vectors import backend_for_vectors, brought, record_brought
from ..arithmetic import column_sums, diagonal, power_of_two, two_sum
from ..blocks import DenseSource
from ..precision import Precision, float64_cost, prefers_slices
from ..products import matmul
from ..settings import Settings
from ..source import FEW_VALUES, ROWS, Block, BlockHint, Source
from .moments import Moments, WeightSums
from .sampling import STRONG, ProductMethod, choose_method, summarise_sample
from .scatter import Sums, exact_sums, plain_sums, sliced_sums
from .split import low_rank_split_sums, rebuilt

# A block needs this many rows for each column, for its product to outweigh the cost of
# adding a d×d matrix to the total.
ROWS_PER_COLUMN = 8

# Below this many operations, choosing the precision from a sample costs more than
# repeating the product would.
WORTH_SAMPLING = 2**26

REMEDY_IN_A_FIT = (
    "Drop or fill those values, or have `fit` estimate the NaN ones with "
    'missing="impute". missing="skip" leaves out only rows and features that are NaN '
    "throughout."
)


class MomentsRequest(NamedTuple):
    """What to measure, and in which float type."""

    product_dtype: DType
    scatter: bool  # Whether to form the d×d scatter matrix, or only its diagonal.
    settings: Settings
    # The matrix, be it this scatter or a later Gram matrix, is formed from float32 slices.
    in_slices: bool = False
    is_narrow: bool = False  # The values are squared in float32, be it here or later.
    dithers: bool = False  # Float64 products are dithered too.
    strong: int = 0  # The plan expects float32 to need a split of so many directions.

    @classmethod
    def of(
        cls,
        source: Source,
        precision: Precision,
        scatter: bool,
        settings: Settings,
        strong: int = 0,
    ) -> MomentsRequest:
        if scatter and precision.in_slices:
            return cls(source.dtype, scatter, settings, True, True, False, strong)
        # Sparse sums are too long for float32.
        dense = source.density is None
        dtype = precision.product_dtype if dense else source.backend.widest_float
        is_narrow = precision.in_slices or dtype == source.backend.xp.float32
        return cls(
            dtype, scatter, settings, precision.in_slices, is_narrow, precision.is_dithered, strong
        )

    def hint(self, source: Source, axis: int = ROWS) -> BlockHint:
        *stack, n, d = source.shape
        min_lines = ROWS_PER_COLUMN * d if self.scatter else min(32, n // 16)
        size = math.prod(stack) * d * (d if self.scatter else 1)
        return BlockHint(axis, self.product_dtype, min_lines, size)


def moments_for_solving(
    source: Source | Moments, request: MomentsRequest, axis: int
) -> tuple[Moments, Backend]:
    """Return the moments and their device. Their vectors are on the host if that is quicker."""
    if isinstance(source, Moments):
        moments, backend = (
            source,
            backend_of(source.mean if source.scatter is None else source.scatter),
        )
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


def column_magnitudes(
    source: Source, *, allow_nan: bool = False, remedy: str = REMEDY_IN_A_FIT
) -> Array:
    """Return each column's largest magnitude, and raise if one is not finite."""

    kernel = partial(_magnitudes, source.dtype, allow_nan)
    largest = source.backend.xp.maximum
    sizes = widen(source.fold(kernel, largest, BlockHint(ROWS, source.dtype)))
    source.require_finite(sizes, remedy)
    return sizes


def _magnitudes(dtype: DType, allow_nan: bool, block: Block) -> Array:
    # An empty block has no maximum, and its sum is the 0 that is needed.
    if block.values.shape[ROWS] == 0:
        return column_sums(block.dense(dtype))
    return block.magnitudes(dtype, allow_nan)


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
    moments, hint = record_brought(moments, slab.backend), request.hint(slab)
    weight_sums = moments.weight_sums

    def about(origin: Array, unit: Array | None) -> Moments:
        origin = cast(origin, request.product_dtype)
        if request.in_slices and request.scatter:
            sums = sliced_sums(slab, hint, weight_sums, origin, unit)
        else:
            sums = plain_sums(
                slab, hint, weight_sums, origin, unit, request.scatter, request.dithers
            )
        return moments_from_sums(sums, slab, weight_sums, unit, request)[0]

    if passed == 0:
        sizes = column_magnitudes(slab)
        # Weights can put a column's mean square far below its largest value's square.
        weighted = moments.magnitudes() if request.is_narrow else sizes
        if not known_true((in_range(sizes, request) & in_range(weighted, request)) | (sizes == 0)):
            # Dividing each column by a power of two brings its squares into range.
            unit = power_of_two(sizes)
            moments = about(
                rough_mean(slab.sample(), weight_sums, unit, request.product_dtype), unit
            )
        if known_true(is_near(moments, origin)):
            return moments
    # The guess was far off, so centre on the mean that was just measured.
    return about(moments.mean, moments.unit)


def first_sums(slab: Source, weight_sums: WeightSums, request: MomentsRequest) -> Sums:
    hint = request.hint(slab)
    with slab.repeated_passes(hint):
        return _cheapest_sums(slab, slab.sample(), weight_sums, request, hint)


def _cheapest_sums(
    slab: Source, sample: Block, weight_sums: WeightSums, request: MomentsRequest, hint: BlockHint
) -> Sums:
    """Pick among the kinds of pass in `scatter` and `split`, and run it."""
    backend, (*stack, n, d) = slab.backend, slab.shape
    xp, kind = backend.xp, sample.values.dtype
    large = request.scatter and not stack and slab.density is None and n * d > FEW_VALUES
    in_bytes = large and sample.weights is None and kind in (xp.uint8, xp.int8, xp.bool)
    if in_bytes and 1 < float64_cost(backend) < math.inf:
        return exact_sums(slab, hint, n, middle=128 * (kind == xp.uint8))

    origin = rough_mean(sample, weight_sums, None, request.product_dtype)
    if request.in_slices and request.scatter:
        return sliced_sums(slab, hint, weight_sums, origin, None)
    if large and origin.dtype != backend.widest_float and n * d * d > WORTH_SAMPLING:
        row_sample, strengths = summarise_sample(sample.shifted(origin), request.strong or STRONG)
        match choose_method(strengths, n, d, request.settings.n_components, request.strong > 0):
            case ProductMethod.LOW_RANK_SPLIT:
                split = low_rank_split_sums(slab, hint, weight_sums, origin, row_sample)
                return rebuilt(split, weight_sums.rows)
            case ProductMethod.FLOAT64 if prefers_slices(backend):
                return sliced_sums(slab, hint, weight_sums, origin, None)
            case ProductMethod.FLOAT64:
                origin = widen(origin)
                hint = hint._replace(dtype=backend.widest_float)
    return plain_sums(slab, hint, weight_sums, origin, None, request.scatter, request.dithers)


@jittable
def rough_mean(sample: Block, weight_sums: WeightSums, unit: Array | None, dtype: DType) -> Array:
    """Average a sample about its first row, which is exact for a constant column."""
    first = sample.first_row().dense(dtype if unit is None else unit.dtype)
    first = first if unit is None else cast(first / unit, dtype)
    rows = sample.shifted(first, unit)
    if sample.weights is None and hasattr(rows, "dtype"):
        return first + namespace(first).mean(rows, axis=ROWS, keepdims=True)
    weights = backend_of(first).full((sample.values.shape[ROWS], 1), 1.0)
    if sample.weights is not None:  # The small term is for a sample whose weights are all 0.
        weights = weight_sums.normalised(sample.weights) + 1e-30
    return first + matmul(cast(weights / column_sums(weights), dtype).mT, rows)


def moments_from_sums(
    sums: Sums,
    slab: Source,
    weight_sums: WeightSums,
    unit: Array | None,
    request: MomentsRequest,
    may_use_host: bool = False,
) -> tuple[Moments, PassCount]:
    """Also count two checks: the squares are in range, and the origin was near the mean."""
    vectors, scatter = _averaged(sums, weight_sums, request.scatter)
    backend = (backend_for_vectors if may_use_host else backend_of)(vectors[0])
    bits, epsilons = 8 * slab.backend.itemsize(slab.dtype), slab.epsilons(backend)
    return _moments_of(
        brought(vectors, backend), scatter, weight_sums, bits, epsilons, unit, request
    )


@jittable
def _averaged(sums: Sums, weight_sums: WeightSums, scatter: bool) -> tuple[list[Any], Array | None]:
    """Turn sums about an origin into averages about the mean. It may overwrite them.

    With m = E[x - origin], the scatter is E[(x - origin)(x - origin)ᵀ] - m mᵀ. Before it come four
    rows: the origin, m, the scatter's diagonal, and any rounding sensitivity.
    """
    origin, offset, second, sensitivity = sums
    xp = namespace(offset)
    offset /= weight_sums.rows
    second /= weight_sums.rows
    second -= (offset.mT if scatter else offset) * offset
    squares = xp.abs(diagonal(second) if scatter else second)
    if sensitivity is not None:
        sensitivity = sensitivity / weight_sums.rows
    if origin.dtype == xp.float32:
        origin, sensitivity = widen(origin), squares if sensitivity is None else sensitivity
    return [origin, offset, squares, sensitivity], second if scatter else None


@jittable
def _moments_of(
    vectors: list[Any],
    scatter: Array | None,
    weight_sums: WeightSums,
    bits: int,
    epsilons: Array,
    unit: Array | None,
    request: MomentsRequest,
) -> tuple[Moments, PassCount]:
    origin, offset, squares, sensitivity = vectors
    xp, (mean, mean_low) = namespace(offset), two_sum(origin, offset)
    sensitivity = 0 * squares if sensitivity is None else sensitivity
    moments = Moments(
        weight_sums, bits, mean, mean_low, squares, sensitivity, epsilons, unit, scatter
    )

    sizes = xp.abs(mean) + xp.sqrt(squares)
    sound = in_range(sizes, request)
    if not (request.settings.scale or request.in_slices):
        # A size of 0 may be an underflow. Unscaled, that matters only if all columns
        # are 0, but the moments from slices must serve any later scaling.
        sound = sound | ((sizes == 0) & (xp.sum(sizes, axis=-1, keepdims=True) > 0))
    return moments, count_passed(sound, offset * offset <= squares)


def is_near(moments: Moments, origin: Array) -> Array:
    """Tell whether the origin was within one standard deviation of the mean."""
    return ((moments.mean - origin) ** 2 <= moments.squares) & (moments.unit is None)


def in_range(sizes: Array, request: MomentsRequest) -> Array:
    """Tell whether even the last digit of each column can be squared and summed."""
    limit = 1e12 if request.is_narrow else 1e135
    return (sizes < limit) & (sizes > 1 / limit)
