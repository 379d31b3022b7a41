"""Three ways to sum a slab's shifted rows and their outer products, in one pass.

`plain_sums` is the usual one. `sliced_sums` gets float64's digits from float32
products, and `exact_sums` is for 8-bit integers.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from ..._platform.backend import backend_of, cast, widen
from ..._platform.buffers import shifted_beside_ones
from ..._platform.jit import jittable
from ..._platform.standard import Array
from ..._platform.tracing import is_one_of_a_batch
from ..arithmetic import column_sums, diagonal
from ..prices import GPU
from ..products import PANEL, product_over_rows, square_in_slices
from ..source import ROWS, Block, BlockHint, Source, sum_over_blocks
from .dither import (
    OFFSET_SHARE,
    ColumnSpread,
    dither_offsets,
    dither_pattern,
    rounding_multiplicity,
)
from .moments import WeightSums

# Products of bytes add up exactly in float32 over this many rows.
EXACT_RUN = 2**24 // 128**2
SLIGHT_DITHER = 2**-14  # This is a share of the first row's distance from the origin.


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
    dithers: bool,
) -> Sums:
    """Shift each block before its product, which keeps the digits whatever the mean."""
    spread = sensitivity = None
    if dithers:
        origin, spread = _dithered(slab.sample(), weight_sums, origin, unit)
    first, second = sum_over_blocks(slab, partial(_plain, weight_sums, origin, unit, scatter), hint)
    if spread and origin.dtype == slab.backend.xp.float32:
        sensitivity = _rounding_sensitivity(second, weight_sums, spread, origin)
    return Sums(origin, first, second, sensitivity)


@jittable
def _dithered(
    sample: Block, weight_sums: WeightSums, origin: Array, unit: Array | None
) -> tuple[Array, ColumnSpread]:
    """Dither the origin.

    A column that is constant in the sample keeps its exact one.
    """
    sqrt_weights, rows = weighted_rows(sample, weight_sums, origin, unit)
    spread = ColumnSpread.of(rows, sqrt_weights)
    return origin + cast(dither_offsets(spread.mean_magnitude), origin.dtype), spread


@jittable
def _rounding_sensitivity(
    second: Array, weight_sums: WeightSums, spread: ColumnSpread, origin: Array
) -> Array:
    dither_range = 2 * OFFSET_SHARE * spread.mean_magnitude
    arguments = (weight_sums.rows, spread, dither_range, origin)
    return diagonal(second) * rounding_multiplicity(second, *arguments)


def weighted_rows(
    block: Block, weight_sums: WeightSums, origin: Array, unit: Array | None = None
) -> tuple[Array, Array]:
    """Return the weights' square roots, and the shifted rows times those."""
    backend, shifted = backend_of(origin), block.shifted(origin, unit)
    if block.weights is None:
        return backend.full((block.values.shape[ROWS], 1), 1.0, origin.dtype), shifted
    sqrt_weights = cast(backend.xp.sqrt(weight_sums.normalised(block.weights)), origin.dtype)
    return sqrt_weights, shifted * sqrt_weights


@jittable
def _plain(
    weight_sums: WeightSums, origin: Array, unit: Array | None, scatter: bool, block: Block
) -> list[Array]:
    if scatter and unit is None and type(block) is Block and block.weights is None:
        return sums_about(origin, block)
    sqrt_weights, rows = weighted_rows(block, weight_sums, origin, unit)
    if scatter:
        return [block.product(sqrt_weights, rows), block.product(rows, rows)]
    ones = sqrt_weights if block.weights is None else sqrt_weights**0
    return [block.product(sqrt_weights, rows), block.column_squares(rows, ones)]


def sums_about(origin: Array, block: Block) -> list[Array]:
    """Shift dense rows without weights, and sum them and their outer products."""
    backend, (n, d) = backend_of(origin), block.values.shape[-2:]
    # A GPU multiplies in whole tiles. Where the last has room, a column of ones there gives the
    # plain sums for nothing, which saves one of the three passes over a narrow block.
    has_room = backend.is_gpu and backend.is_mutable and d % GPU.tile
    in_float64 = origin.dtype != backend.xp.float32 and block.values.dtype in (
        backend.xp.float32,
        origin.dtype,
    )
    if has_room and in_float64 and d < 2 * PANEL and not is_one_of_a_batch(block.values):
        rows = shifted_beside_ones(block.values, origin)
        products = product_over_rows(rows, rows)
        return [products[..., d : d + 1, :d], products[..., :d, :d]]
    rows, ones = block.shifted(origin), backend.full((n, 1), 1.0, origin.dtype)
    return [product_over_rows(ones, rows), product_over_rows(rows, rows)]


def sliced_sums(
    slab: Source, hint: BlockHint, weight_sums: WeightSums, origin: Array, unit: Array | None
) -> Sums:
    """Shift each block in float32, and multiply it with no further rounding."""
    origin = _slightly_dithered(slab.sample(), origin, unit)
    kernel = partial(_sliced, weight_sums, origin, unit)
    first, second = sum_over_blocks(slab, kernel, hint)
    return Sums(widen(origin), first, second)


@jittable
def _sliced(
    weight_sums: WeightSums, origin: Array, unit: Array | None, block: Block
) -> list[Array]:
    sqrt_weights, rows = weighted_rows(block, weight_sums, origin, unit)
    # A value that repeats loses the same digits each time, and the mean must lose them too.
    square, held = square_in_slices(rows)
    terms = widen(held) if block.weights is None else widen(held) * widen(sqrt_weights)
    return [column_sums(terms), square]


@jittable
def _slightly_dithered(sample: Block, origin: Array, unit: Array | None) -> Array:
    """Move the origin by far more than slices leave out, so that no two columns round alike."""
    pattern = dither_pattern(backend_of(origin), origin.shape[-1]).mT
    return origin + cast(SLIGHT_DITHER * pattern, origin.dtype) * sample.first_row().shifted(
        origin, unit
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
