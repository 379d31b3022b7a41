"""Measuring moments, in one pass about a guess at the mean."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

from .._platform.ambient import float32_products_lowered
from .._platform.backend import backend_of, cast, namespace, widen
from .._platform.stages import stage
from .._platform.standard import Array, DType
from .._platform.tracing import Tally, counted, surely, tally
from .arithmetic import diagonal, power_of_two, sum_across, sum_down, two_sum
from .forecast import Need, forecast, sampled
from .moments import Moments
from .settings import Settings
from .source import FEW_CELLS, ROWS, Block, Cut, Source
from .sums import Sums, deflated_sums, exact_sums, plain_sums
from .weights import Mass

# Rows per column of the scatter, for a block's product to outweigh adding it up.
ROWS_PER_COLUMN = 8

# Below this many operations, a product that goes to waste costs less than a forecast.
WORTH_FORECASTING = 2**26

REMEDY_IN_A_FIT = (
    "Drop or fill those values, or have `fit` estimate the NaN ones with "
    'missing="impute". missing="skip" leaves out only rows and features that are NaN '
    "throughout."
)


class Request(NamedTuple):
    products: DType
    scatter: bool  # and not only its diagonal
    settings: Settings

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


def column_sizes(
    source: Source, *, holes: bool = False, remedy: str = REMEDY_IN_A_FIT
) -> Array:
    """The largest magnitude in each column, which must be finite."""

    kernel, largest = partial(_sizes, source.dtype, holes), source.backend.xp.maximum
    sizes = widen(source.fold(kernel, largest, Cut(ROWS, source.dtype)))
    source.require_finite(sizes, remedy)
    return sizes


def _sizes(dtype: DType, holes: bool, block: Block) -> Array:
    if block.cells.shape[ROWS] == 0:  # There is no largest of none.
        return sum_down(block.dense(dtype))
    return block.sizes(dtype, holes)


def _measure_part(request: Request, part: Source) -> Moments:
    part = part.without_ignored_rows()
    backend, d, epsilons = part.backend, part.shape[-1], part.epsilons()
    mass, bits = part.mass(), 8 * backend.itemsize(part.dtype)
    if mass.rows == 0:
        zeros = backend.full((1, d), 0.0)
        return Moments(mass, bits, zeros, zeros, zeros, zeros, epsilons)

    def about(origin: Array, unit: Array | None) -> Moments:
        origin = cast(origin, request.products)
        sums = plain_sums(part, cut, mass, origin, unit, request.scatter)
        return _from_sums(sums, mass, bits, epsilons, unit, request)[0]

    sample, cut = part.sample(), request.cut(part)
    with part.passes(cut):
        sums = _cheapest_sums(part, sample, mass, request, cut)
    moments, checks = _from_sums(sums, mass, bits, epsilons, None, request)
    held = counted(
        checks, hidden=0
    )  # 1 if squares are in range, 2 if the guess was near
    if held == 0:
        sizes = column_sizes(part)
        if not surely(_in_range(sizes, request) | (sizes == 0)):
            unit = power_of_two(sizes)  # Measure each column in a unit of its own.
            moments = about(_rough_mean(sample, mass, unit, request.products), unit)
        held = 2 * surely(_is_near(moments, sums.origin))
    if held < 2:  # The sample misled: centre on the true mean.
        moments = about(moments.mean, moments.unit)
    return moments


def _cheapest_sums(
    part: Source, sample: Block, mass: Mass, request: Request, cut: Cut
) -> Sums:
    backend, (*stack, n, d) = part.backend, part.shape
    xp, kind = backend.xp, sample.cells.dtype
    large = request.scatter and not stack and part.density is None and n * d > FEW_CELLS
    in_bytes = large and sample.weights is None and kind in (xp.uint8, xp.int8, xp.bool)
    if in_bytes and backend.has_float64 and not float32_products_lowered(backend):
        return exact_sums(part, cut, n, middle=128 * (kind == xp.uint8))

    origin = _rough_mean(sample, mass, None, request.products)
    if large and origin.dtype != backend.wide and n * d * d > WORTH_FORECASTING:
        seen = sampled(sample.shifted(origin))
        match forecast(seen, n, request.settings.n_components):
            case Need.DEFLATED:
                return deflated_sums(part, cut, mass, origin, seen)
            case Need.FLOAT64:
                origin, cut = widen(origin), cut._replace(dtype=backend.wide)
    return plain_sums(part, cut, mass, origin, None, request.scatter)


@stage
def _rough_mean(sample: Block, mass: Mass, unit: Array | None, dtype: DType) -> Array:
    """Taken about the first row, which makes it exact for a constant column."""
    first = sample.first_row().dense(dtype if unit is None else unit.dtype)
    first = first if unit is None else cast(first / unit, dtype)
    count = sample.cells.shape[ROWS]
    if sample.weights is None:
        shares = backend_of(first).full((1, count), 1 / count, dtype)
    else:
        weights = mass.relative(sample.weights) + 1e-30  # the sample may weigh 0
        shares = cast(weights / sum_down(weights), dtype).mT
    return first + shares @ sample.shifted(first, unit)


@stage
def _from_sums(
    sums: Sums,
    mass: Mass,
    bits: int,
    epsilons: Array,
    unit: Array | None,
    request: Request,
) -> tuple[Moments, Tally]:
    """The moments, and a tally of the two checks on them."""
    origin, offset, second, coarse = sums
    xp = namespace(offset)
    offset /= mass.rows
    second /= mass.rows
    excess = offset * offset
    second -= offset.mT * offset if request.scatter else excess
    squares = xp.abs(diagonal(second) if request.scatter else second)
    if coarse is not None:
        coarse = coarse / mass.rows
    else:
        coarse = squares if origin.dtype == xp.float32 else 0 * squares
    mean, mean_low = two_sum(widen(origin), offset)
    scatter = second if request.scatter else None
    moments = Moments(
        mass, bits, mean, mean_low, squares, coarse, epsilons, unit, scatter
    )

    sizes = xp.abs(mean) + xp.sqrt(squares)
    in_range = _in_range(sizes, request)
    if not request.settings.scale:
        # A size of 0 may be an underflow, which matters if no column is larger.
        in_range = in_range | ((sizes == 0) & (sum_across(sizes) > 0))
    return moments, tally(in_range, excess <= squares)


def _is_near(moments: Moments, origin: Array) -> Array:
    """Whether a pass about this origin lost no digits."""
    return ((moments.mean - origin) ** 2 <= moments.squares) & (moments.unit is None)


def _in_range(sizes: Array, request: Request) -> Array:
    """Whether even the last digit of each column can be squared and summed."""
    limit = 1e12 if request.products == namespace(sizes).float32 else 1e135
    return (sizes < limit) & (sizes > 1 / limit)
