"""Measuring moments, in one pass about a guess at the mean."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

from .._platform.backend import backend_of, cast, namespace, widen
from .._platform.standard import Array, DType
from .._platform.tracing import count_holding, surely
from .arithmetic import diagonal, power_of_two, sum_across, sum_down, two_sum
from .moments import Moments
from .source import ROWS, Block, Cut, Source, total
from .weights import Mass

# Rows per column of the scatter, for a block's product to outweigh adding it up.
ROWS_PER_COLUMN = 8


class Request(NamedTuple):
    products: DType
    scatter: bool  # and not only its diagonal
    scaled: bool  # so that even the faintest column will count

    def cut(self, source: Source, axis: int = ROWS) -> Cut:
        *stack, n, d = source.shape
        least = ROWS_PER_COLUMN * d if self.scatter else min(32, n // 16)
        cells = math.prod(stack) * d * (d if self.scatter else 1)
        return Cut(axis, self.products, least, cells)


def measure(source: Source, request: Request, axis: int = ROWS) -> Moments:
    """Read each part along the axis once. Refuses NaN and infinity."""
    merge = Moments.merge if axis == ROWS else Moments.beside
    kernel = partial(_measure_part, request)
    return source.fold_parts(kernel, merge, request.cut(source, axis))


def column_sizes(source: Source, *, holes: bool = False) -> Array:
    """The largest magnitude in each column, which must be finite."""

    def sizes_in(block: Block) -> Array:
        return block.sizes(dtype, holes)

    dtype, largest = source.dtype, source.backend.xp.maximum
    sizes = widen(source.fold(sizes_in, largest, Cut(ROWS, dtype)))
    source.require_finite(sizes)
    return sizes


def _measure_part(request: Request, part: Source) -> Moments:
    backend, (n, d) = part.backend, part.shape[-2:]
    mass = Mass.of(part.row_weights(), n)
    bits, zeros = 8 * backend.itemsize(part.dtype), backend.full((1, d), 0.0)
    nothing = Moments(mass, bits, zeros, zeros, zeros, zeros, part.epsilons())
    if mass.rows == 0:
        return nothing

    def about(origin: Array, unit: Array | None) -> tuple[Moments, Array]:
        kernel = partial(_sums, origin, unit, mass, request)
        offset, second = total(part, kernel, request.cut(part))
        return _from_sums(nothing._replace(unit=unit), origin, offset, second, request)

    sample, zeros = part.sample(), cast(zeros, request.products)
    moments, near = about(_rough_mean(sample, mass, zeros, None), None)
    held = count_holding(_squares_in_range(moments, sample, request), near, hidden=0)
    if held == 0:
        sizes = column_sizes(part)
        if not surely(_in_range(sizes, request) | (sizes == 0)):
            unit = power_of_two(sizes)  # Measure each column in a unit of its own.
            moments, near = about(_rough_mean(sample, mass, zeros, unit), unit)
    if held < 2 and not surely(near):  # The sample misled: centre on the true mean.
        moments, _ = about(cast(moments.mean, request.products), moments.unit)
    return moments


def _rough_mean(sample: Block, mass: Mass, zeros: Array, unit: Array | None) -> Array:
    count = sample.cells.shape[ROWS]
    shares = backend_of(zeros).full((1, count), 1 / count, zeros.dtype)
    if sample.weights is not None:
        weights = mass.relative(sample.weights) + 1e-30  # the sample may weigh 0
        shares = cast(weights / sum_down(weights), zeros.dtype).mT
    mean = shares @ sample.shifted(zeros, unit)
    # The second step makes the mean of a constant column exact.
    return mean + shares @ sample.shifted(mean, unit)


def _sums(
    origin: Array, unit: Array | None, mass: Mass, request: Request, block: Block
) -> list[Array]:
    """Of the shifted rows, and of their products. Shifting first keeps the digits."""
    backend, shifted = backend_of(origin), block.shifted(origin, unit)
    roots = ones = backend.full((block.cells.shape[ROWS], 1), 1.0, origin.dtype)
    if block.weights is not None:
        roots = cast(backend.xp.sqrt(mass.relative(block.weights)), origin.dtype)
        shifted = shifted * roots
    if request.scatter:
        return [block.product(roots, shifted), block.product(shifted, shifted)]
    return [block.product(roots, shifted), block.column_squares(shifted, ones)]


def _from_sums(
    blank: Moments, origin: Array, offset: Array, second: Array, request: Request
) -> tuple[Moments, Array]:
    """The moments, and where the origin was near enough to cost no digits."""
    xp = namespace(offset)
    offset /= blank.mass.rows
    second /= blank.mass.rows
    second -= (offset.mT if request.scatter else offset) * offset
    squares = diagonal(second) if request.scatter else second
    squares = xp.where(squares < 0, 0.0, squares)
    mean, mean_low = two_sum(widen(origin), offset)
    moments = blank._replace(
        mean=mean,
        mean_low=mean_low,
        squares=squares,
        coarse_squares=squares if request.products == xp.float32 else 0 * squares,
        scatter=second if request.scatter else None,
    )
    return moments, offset * offset <= squares


def _squares_in_range(moments: Moments, sample: Block, request: Request) -> Array:
    xp = namespace(moments.mean)
    sizes = xp.maximum(moments.sizes(), widen(sample.sizes(request.products)))
    if request.scaled:
        return _in_range(sizes, request)
    # A size of 0 may be an underflow, which matters if no column is larger.
    return _in_range(sizes, request) | ((sizes == 0) & (sum_across(sizes) > 0))


def _in_range(sizes: Array, request: Request) -> Array:
    """Whether even the last digit of each column can be squared and summed."""
    limit = 1e12 if request.products == namespace(sizes).float32 else 1e135
    return (sizes < limit) & (sizes > 1 / limit)
