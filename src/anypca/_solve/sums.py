"""Three ways to sum a part's shifted rows and their products, in one pass."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from .._platform.backend import backend_of, cast, namespace, widen
from .._platform.stages import stage
from .._platform.standard import Array
from .arithmetic import diagonal, divide, product_over_rows, sum_down
from .dither import OFFSET_SHARE, Spread, offsets, pattern, rounding_multiplicity
from .forecast import Sampled
from .precision import REPEATED_ERROR, SCATTERED_ERROR
from .source import ROWS, Block, Cut, Source, total
from .weights import Mass

EXACT_RUN = 2**24 // 128**2  # rows of bytes whose products add up exactly in float32
DITHER = 0.02  # of what deflating leaves of each column


class Sums(NamedTuple):
    origin: Array  # that the rows were shifted by
    first: Array  # (..., 1, d)
    second: Array  # (..., d, d), or its diagonal as a row
    coarse: Array | None = None  # the exposure to float32's errors, if not the diagonal


def plain_sums(
    part: Source, cut: Cut, mass: Mass, origin: Array, unit: Array | None, scatter: bool
) -> Sums:
    """Shifting each block before its product keeps the digits, whatever the mean."""
    spread = None
    if scatter and origin.dtype == part.backend.xp.float32:
        origin, spread = _dithered(part.sample(), mass, origin, unit)
    first, second = total(part, partial(_plain, mass, origin, unit, scatter), cut)
    coarse = None if spread is None else _exposure(second, mass, spread, origin)
    return Sums(origin, first, second, coarse)


@stage
def _dithered(
    sample: Block, mass: Mass, origin: Array, unit: Array | None
) -> tuple[Array, Spread]:
    """A column that is constant in the sample keeps its origin, and so stays exact."""
    roots, rows = _weighted(sample, mass, origin, unit)
    spread = Spread.of(rows, roots)
    return origin + cast(offsets(spread.mean_magnitude), origin.dtype), spread


@stage
def _exposure(second: Array, mass: Mass, spread: Spread, origin: Array) -> Array:
    dither_range = 2 * OFFSET_SHARE * spread.mean_magnitude
    facts = (mass.rows, spread, dither_range, origin)
    return diagonal(second) * rounding_multiplicity(second, *facts)


def _weighted(
    block: Block, mass: Mass, origin: Array, unit: Array | None = None
) -> tuple[Array, Array]:
    """The roots of the rows' weights, and the shifted rows times them."""
    backend, shifted = backend_of(origin), block.shifted(origin, unit)
    if block.weights is None:
        return backend.full((block.cells.shape[ROWS], 1), 1.0, origin.dtype), shifted
    roots = cast(backend.xp.sqrt(mass.relative(block.weights)), origin.dtype)
    return roots, shifted * roots


@stage
def _plain(
    mass: Mass, origin: Array, unit: Array | None, scatter: bool, block: Block
) -> list[Array]:
    roots, rows = _weighted(block, mass, origin, unit)
    if scatter:
        return [block.product(roots, rows), block.product(rows, rows)]
    ones = roots if block.weights is None else roots**0
    return [block.product(roots, rows), block.column_squares(rows, ones)]


def deflated_sums(
    part: Source, cut: Cut, mass: Mass, origin: Array, sample: Sampled
) -> Sums:
    """Rows B as R + T·back, for a thin T, so that float32 rounds only the faint R.

    T holds the scores on the strongest directions, and a dither. That keeps values in
    R from repeating, so their roundings cancel.
    """
    take, back, spread = _directions(sample, origin)
    cut = cut._replace(least=cut.least // 3)  # a block is walked over four times
    kernel = partial(_deflated, mass, origin, take, back)
    return _rebuilt(origin, back, mass, spread, *total(part, kernel, cut))


@stage
def _directions(sample: Sampled, origin: Array) -> tuple[Array, Array, Spread]:
    (m, d), backend = sample.cells.shape, backend_of(origin)
    left = sample.cells - (sample.cells @ sample.axes) @ sample.axes.mT
    uneven = 2 + pattern(backend, d).mT  # so that twin columns part
    dither = DITHER * uneven * backend.xp.sqrt(sum_down(left * left) / m)
    back = backend.xp.concat([dither, sample.axes.mT], axis=0) * sample.lengths
    take = divide(sample.axes, sample.lengths.mT)
    spread = Spread.of(left * sample.lengths, backend.full((m, 1), 1.0))
    return cast(take, origin.dtype), cast(back, origin.dtype), spread


@stage
def _deflated(
    mass: Mass, origin: Array, take: Array, back: Array, block: Block
) -> list[Array]:
    backend, (roots, rows) = backend_of(origin), _weighted(block, mass, origin)
    dither = cast(pattern(backend, rows.shape[ROWS]), rows.dtype)
    thin = backend.xp.concat([roots, dither * roots, rows @ take], axis=-1)
    rows -= thin[:, 1:] @ back
    wide = widen(thin)
    return [
        wide.mT @ wide,
        product_over_rows(thin, rows),
        product_over_rows(rows, rows),
    ]


@stage
def _rebuilt(
    origin: Array,
    back: Array,
    mass: Mass,
    spread: Spread,
    thin: Array,
    cross: Array,
    second: Array,
) -> Sums:
    xp, back, left = namespace(back), widen(back), diagonal(second)
    # Where the sample understated a column, its dither is too faint to count on.
    dithered = back[:1, :] ** 2 * mass.rows > 1e-6 * left
    share = SCATTERED_ERROR / (SCATTERED_ERROR + REPEATED_ERROR)
    coarse = xp.where(dithered, share * left, left)
    coarse = coarse * rounding_multiplicity(
        second, mass.rows, spread, back[:1, :], 0 * left
    )
    half = back.mT @ (cross[1:, :] + thin[1:, 1:] @ back / 2)
    return Sums(
        origin, cross[:1, :] + thin[:1, 1:] @ back, second + (half + half.mT), coarse
    )


def exact_sums(part: Source, cut: Cut, n: int, middle: int) -> Sums:
    """Of bytes, which lie within 128 of `middle`. Nothing here rounds."""
    backend = part.backend
    origin = backend.full((1, part.shape[-1]), middle, backend.xp.float32)
    first, second = total(
        part, partial(_exact, origin), cut._replace(dtype=origin.dtype)
    )
    # Move to the whole number that is nearest each mean.
    step = backend.xp.round(first / n)
    half = step.mT * (first - n / 2 * step)
    return Sums(widen(origin) + step, first - n * step, second - (half + half.mT))


@stage
def _exact(origin: Array, block: Block) -> list[Array]:
    rows = block.dense(origin.dtype)
    rows -= origin
    ones = backend_of(rows).full((rows.shape[ROWS], 1), 1.0, rows.dtype)
    return [product_over_rows(ones, rows), product_over_rows(rows, rows, EXACT_RUN)]
