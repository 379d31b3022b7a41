"""Three ways to sum a slab's shifted rows and their outer products, in one pass.

`plain_sums` is the usual one. `low_rank_split_sums` keeps float32 accurate on a steep
spectrum, and `exact_sums` is for 8-bit integers.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from ..._platform.backend import backend_of, cast, namespace, widen
from ..._platform.jit import jittable
from ..._platform.standard import Array
from ..arithmetic import column_sums, diagonal, product_over_rows, safe_divide
from ..precision import REPEATED_ERROR, SCATTERED_ERROR
from ..source import ROWS, Block, BlockHint, Source, sum_over_blocks
from ..step1_centre.moments import WeightSums
from .dither import (
    OFFSET_SHARE,
    ColumnSpread,
    dither_offsets,
    dither_pattern,
    rounding_multiplicity,
)
from .sampling import RowSample

# Products of bytes add up exactly in float32 over this many rows.
EXACT_RUN = 2**24 // 128**2
DITHER = 0.02  # The dither is this share of what the split leaves of each column.


class Sums(NamedTuple):
    """Weighted sums of the rows, and of their outer products, about an origin."""

    origin: Array  # The rows were shifted by this.
    first: Array  # (..., 1, d)
    second: Array  # This is (..., d, d), or only its diagonal as a row.
    # This is each column's rounding sensitivity. None means the diagonal of `second`.
    sensitivity: Array | None = None


def plain_sums(
    slab: Source,
    hint: BlockHint,
    weight_sums: WeightSums,
    origin: Array,
    unit: Array | None,
    scatter: bool,
) -> Sums:
    """Shift each block before its product, which keeps the digits whatever the mean."""
    spread = None
    if scatter and origin.dtype == slab.backend.xp.float32:
        origin, spread = _dithered(slab.sample(), weight_sums, origin, unit)
    first, second = sum_over_blocks(
        slab, partial(_plain, weight_sums, origin, unit, scatter), hint
    )
    sensitivity = (
        None
        if spread is None
        else _rounding_sensitivity(second, weight_sums, spread, origin)
    )
    return Sums(origin, first, second, sensitivity)


@jittable
def _dithered(
    sample: Block, weight_sums: WeightSums, origin: Array, unit: Array | None
) -> tuple[Array, ColumnSpread]:
    """Dither the origin.

    A column that is constant in the sample keeps its exact one.
    """
    sqrt_weights, rows = _weighted(sample, weight_sums, origin, unit)
    spread = ColumnSpread.of(rows, sqrt_weights)
    return origin + cast(dither_offsets(spread.mean_magnitude), origin.dtype), spread


@jittable
def _rounding_sensitivity(
    second: Array, weight_sums: WeightSums, spread: ColumnSpread, origin: Array
) -> Array:
    dither_range = 2 * OFFSET_SHARE * spread.mean_magnitude
    arguments = (weight_sums.rows, spread, dither_range, origin)
    return diagonal(second) * rounding_multiplicity(second, *arguments)


def _weighted(
    block: Block, weight_sums: WeightSums, origin: Array, unit: Array | None = None
) -> tuple[Array, Array]:
    """Return the weights' square roots, and the shifted rows times those."""
    backend, shifted = backend_of(origin), block.shifted(origin, unit)
    if block.weights is None:
        return backend.full((block.values.shape[ROWS], 1), 1.0, origin.dtype), shifted
    sqrt_weights = cast(
        backend.xp.sqrt(weight_sums.normalised(block.weights)), origin.dtype
    )
    return sqrt_weights, shifted * sqrt_weights


@jittable
def _plain(
    weight_sums: WeightSums,
    origin: Array,
    unit: Array | None,
    scatter: bool,
    block: Block,
) -> list[Array]:
    sqrt_weights, rows = _weighted(block, weight_sums, origin, unit)
    if scatter:
        return [block.product(sqrt_weights, rows), block.product(rows, rows)]
    ones = sqrt_weights if block.weights is None else sqrt_weights**0
    return [block.product(sqrt_weights, rows), block.column_squares(rows, ones)]


def low_rank_split_sums(
    slab: Source,
    hint: BlockHint,
    weight_sums: WeightSums,
    origin: Array,
    sample: RowSample,
) -> Sums:
    """Split off the strong directions, so that float32 rounds only a small remainder.

    Each block is written as R + T @ back, where T is thin. Only RᵀR is a large product.
    T holds the scores on the strong directions and a dither, which keeps values in R
    from repeating, so that their rounding errors cancel.
    """
    take, back, spread = _directions(sample, origin)
    # Smaller blocks stay in the cache, since each is walked over four times.
    hint = hint._replace(min_lines=hint.min_lines // 3)
    kernel = partial(_low_rank_split, weight_sums, origin, take, back)
    return _rebuilt(
        origin, back, weight_sums, spread, *sum_over_blocks(slab, kernel, hint)
    )


@jittable
def _directions(sample: RowSample, origin: Array) -> tuple[Array, Array, ColumnSpread]:
    """Return `take`, which maps rows to scores, `back`, and the spread of R."""
    (m, d), backend = sample.rows.shape, backend_of(origin)
    left = sample.rows - (sample.rows @ sample.axes) @ sample.axes.mT
    # Uneven sizes make equal columns differ.
    uneven = 2 + dither_pattern(backend, d).mT
    dither = DITHER * uneven * backend.xp.sqrt(column_sums(left * left) / m)
    back = backend.xp.concat([dither, sample.axes.mT], axis=0) * sample.lengths
    take = safe_divide(sample.axes, sample.lengths.mT)
    spread = ColumnSpread.of(left * sample.lengths, backend.full((m, 1), 1.0))
    return cast(take, origin.dtype), cast(back, origin.dtype), spread


@jittable
def _low_rank_split(
    weight_sums: WeightSums, origin: Array, take: Array, back: Array, block: Block
) -> list[Array]:
    """Return one block's TᵀT, TᵀR and RᵀR. A column of ones in T gives the sums."""
    backend = backend_of(origin)
    sqrt_weights, rows = _weighted(block, weight_sums, origin)
    dither = cast(dither_pattern(backend, rows.shape[ROWS]), rows.dtype)
    thin = backend.xp.concat(
        [sqrt_weights, dither * sqrt_weights, rows @ take], axis=-1
    )
    rows -= thin[:, 1:] @ back
    wide = widen(thin)
    return [
        wide.mT @ wide,
        product_over_rows(thin, rows),
        product_over_rows(rows, rows),
    ]


@jittable
def _rebuilt(
    origin: Array,
    back: Array,
    weight_sums: WeightSums,
    spread: ColumnSpread,
    thin: Array,
    cross: Array,
    second: Array,
) -> Sums:
    """Expand (R + T @ back)ᵀ (R + T @ back) in float64, from the three products."""
    xp, back, left = namespace(back), widen(back), diagonal(second)
    # Where the sample understated a column, its dither is too small to rely on.
    dithered = back[:1, :] ** 2 * weight_sums.rows > 1e-6 * left
    share = SCATTERED_ERROR / (SCATTERED_ERROR + REPEATED_ERROR)
    sensitivity = xp.where(dithered, share * left, left)
    sensitivity = sensitivity * rounding_multiplicity(
        second, weight_sums.rows, spread, back[:1, :], 0 * left
    )
    half = back.mT @ (cross[1:, :] + thin[1:, 1:] @ back / 2)
    return Sums(
        origin,
        cross[:1, :] + thin[:1, 1:] @ back,
        second + (half + half.mT),
        sensitivity,
    )


def exact_sums(slab: Source, hint: BlockHint, n: int, middle: int) -> Sums:
    """Sum 8-bit integers, which lie within 128 of `middle`, with no rounding at all."""
    backend = slab.backend
    origin = backend.full((1, slab.shape[-1]), middle, backend.xp.float32)
    first, second = sum_over_blocks(
        slab, partial(_exact, origin), hint._replace(dtype=origin.dtype)
    )
    # Move the origin to the whole number nearest each mean, which is exact too.
    step = backend.xp.round(first / n)
    half = step.mT * (first - n / 2 * step)
    return Sums(widen(origin) + step, first - n * step, second - (half + half.mT))


@jittable
def _exact(origin: Array, block: Block) -> list[Array]:
    rows = block.dense(origin.dtype)
    rows -= origin
    ones = backend_of(rows).full((rows.shape[ROWS], 1), 1.0, rows.dtype)
    return [product_over_rows(ones, rows), product_over_rows(rows, rows, EXACT_RUN)]
