"""One pass over a slab, by the method that `choose_method` names."""

from __future__ import annotations

from ..._platform.backend import backend_of, cast, namespace, widen
from ..._platform.jit import jittable
from ..._platform.standard import Array, DType
from ..arithmetic import column_sums
from ..methods import Method, choose_method
from ..products import matmul
from ..source import ROWS, Block, Source
from .moments import WeightSums
from .request import MomentsRequest
from .sampling import leading_directions
from .scatter import Sums, exact_sums, plain_sums, sliced_sums
from .split import low_rank_split_sums, rebuilt


def first_sums(slab: Source, weight_sums: WeightSums, request: MomentsRequest) -> Sums:
    """Sum the rows about the mean of a sample."""
    backend, hint, sample = slab.backend, request.hint(slab), slab.sample()
    with slab.repeated_passes(hint):
        method, count = Method.FLOAT64, 0
        if request.scatter:
            method, count = choose_method(
                slab, request.precision, request.settings, request.spectrum
            )
        if method is Method.BYTES:
            middle = 128 * (sample.values.dtype == backend.xp.uint8)
            return exact_sums(slab, hint, slab.shape[ROWS], middle)

        origin = rough_mean(sample, weight_sums, None, request.product_dtype)
        if method is Method.SPLIT:
            directions = leading_directions(sample.shifted(origin), count)
            split = low_rank_split_sums(slab, hint, weight_sums, origin, directions)
            return rebuilt(split, weight_sums.rows)
        return sums_by(method, slab, weight_sums, request, origin, None)


def sums_by(
    method: Method,
    slab: Source,
    weight_sums: WeightSums,
    request: MomentsRequest,
    origin: Array,
    unit: Array | None,
) -> Sums:
    """Sum the rows about this origin. Without a scatter, the origin's type alone decides how."""
    hint = request.hint(slab)
    if request.scatter and method is Method.SLICES:
        return sliced_sums(slab, hint, weight_sums, origin, unit)
    if request.scatter and method is not Method.FLOAT32:
        origin, hint = widen(origin), hint._replace(dtype=slab.backend.widest_float)
    dithers = request.scatter and method in (Method.FLOAT32, Method.DITHERED_FLOAT64)
    return plain_sums(slab, hint, weight_sums, origin, unit, request.scatter, dithers)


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
