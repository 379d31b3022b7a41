"""The low-rank split, which keeps float32 products accurate on a steep spectrum.

Each block is written as R + T @ back, where T is thin. Only RᵀR is a large product, and
float32 rounds only that faint remainder. T holds the scores on the leading directions
and a dither, which keeps values in R from repeating, so that their errors cancel.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from ..._platform.backend import backend_of, cast, namespace, widen
from ..._platform.host import move
from ..._platform.jit import jittable
from ..._platform.standard import Array
from ..arithmetic import column_sums, diagonal, safe_divide
from ..precision import DITHERED_SHARE
from ..products import matmul_in_runs, product_over_rows, symmetric_product
from ..source import ROWS, Block, BlockHint, Source, sum_over_blocks
from .dither import ColumnSpread, dither_pattern, rounding_multiplicity
from .moments import WeightSums
from .sampling import RowSample
from .scatter import Sums, weighted_rows

DITHER = 0.02  # The dither is this share of what the split leaves of each column.

# A score that adds this many columns in a row errs by at most 2.4 ε of their size, as a
# root mean square. That keeps a null below the 4 ε that counts as storage rounding.
SCORE_RUN = 128


class SplitSums(NamedTuple):
    """The products of a split, from which `rebuilt` gives those of the rows.

    The thin matrix is a column of ones, then T, then the scores on any weak axes.
    """

    origin: Array
    back: Array
    mean_magnitude: Array  # These two are the `ColumnSpread` of R.
    mean_square: Array
    thin: Array  # This is the thin matrix times itself.
    cross: Array  # This is the thin matrix times R.
    second: Array  # RᵀR


def low_rank_split_sums(
    slab: Source,
    hint: BlockHint,
    weight_sums: WeightSums,
    origin: Array,
    sample: RowSample,
    weak: Array | None = None,
) -> SplitSums:
    """Split off the sample's axes. Also score the rows on any `weak` ones, (d, w)."""
    take, back, spread = _directions(sample, origin)
    # Smaller blocks stay in the cache, since each is walked over four times.
    hint = hint._replace(min_lines=hint.min_lines // 3)
    on_weak = None
    if weak is not None:
        # This product cancels, so it is taken in the axes' float64, wherever they are.
        of_back = move(back, backend_of(weak), weak.dtype) @ weak
        on_weak = move(weak, slab.backend, back.dtype), move(of_back, slab.backend, back.dtype)
    kernel = partial(_low_rank_split, weight_sums, origin, take, back, on_weak)
    return SplitSums(origin, back, *spread, *sum_over_blocks(slab, kernel, hint))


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
    weight_sums: WeightSums,
    origin: Array,
    take: Array,
    back: Array,
    on_weak: tuple[Array, Array] | None,
    block: Block,
) -> list[Array]:
    """Return one block's terms of the three products in `SplitSums`."""
    backend = backend_of(origin)
    sqrt_weights, rows = weighted_rows(block, weight_sums, origin)
    dither = cast(dither_pattern(backend, rows.shape[ROWS]), rows.dtype)
    thin = backend.xp.concat([sqrt_weights, dither * sqrt_weights, rows @ take], axis=-1)
    rows -= thin[:, 1:] @ back
    if on_weak is not None:  # From R, less cancels in these scores than from the rows.
        weak, of_back = on_weak
        scores = matmul_in_runs(rows, weak, SCORE_RUN) + thin[:, 1:] @ of_back
        thin = backend.xp.concat([thin, scores], axis=-1)
    wide = widen(thin)
    return [
        product_over_rows(wide, wide),
        product_over_rows(thin, rows),
        product_over_rows(rows, rows),
    ]


@jittable
def rebuilt(split: SplitSums, rows: int) -> Sums:
    """Expand (R + T @ back)ᵀ (R + T @ back) in the widest float."""
    origin, back, *spread, thin, cross, second = split
    xp, back, left = namespace(back), widen(back), diagonal(second)
    # Where the sample understated a column, its dither is too small to rely on.
    dithered = back[:1, :] ** 2 * rows > 1e-6 * left
    sensitivity = xp.where(dithered, DITHERED_SHARE * left, left) * rounding_multiplicity(
        second, rows, ColumnSpread(*spread), back[:1, :], 0 * left
    )
    own = slice(1, 1 + back.shape[0])
    whole = symmetric_product(back, cross[own, :] + thin[own, own] @ back / 2)
    whole += second
    return Sums(origin, cross[:1, :] + thin[:1, own] @ back, whole, sensitivity)
