"""Moments from a fixed sequence of operations, for callers that must never read a value.

`measure` guesses, checks and tries again. This pays at once for what no input can spoil: the true
mean as the origin, the widest float, and a unit for each column wherever squares could overflow.
"""

from __future__ import annotations

import math
from typing import Any

from ..._platform.backend import backend_of, namespace
from ..._platform.buffers import subtract_row
from ..._platform.linalg import linalg
from ..._platform.standard import Array, DType
from ..arithmetic import column_sums, diagonal, power_of_two, safe_divide, safe_sqrt, two_sum
from ..eigensolvers.dense import square_root
from ..eigensolvers.eigenpairs import eigh
from ..methods import Method, fixed_method
from ..precision import FLOAT32_EPSILON
from ..products import SHORT_RUN, SLICED_RUN, product_over_rows, runs_of
from ..source import ROWS, Block
from ..two_floats import TwoFloats, square
from .moments import Moments, WeightSums


def unchecked_moments(block: Block, dtype: DType) -> Moments:
    """Measure rows that are treated as this float type. Each weight sum is an array (..., 1, 1).

    Without float64 the scatter is in `TwoFloats`, so that no length of stream wears it down.
    """
    backend, (*stack, n, d) = backend_of(block.values), block.values.shape
    xp, wide = backend.xp, backend.widest_float
    weight_sums = WeightSums.as_arrays(block.weights, backend, (*stack, n, 1))
    rows, unit = block.dense(wide), None
    if dtype == wide and n:
        unit = power_of_two(Block(rows, None).magnitudes(wide))
        rows = rows / unit

    if block.weights is None:
        shares = sqrt_shares = None
        origin = column_sums(rows) / max(n, 1)
    else:
        shares = safe_divide(block.weights, weight_sums.total)  # type: ignore[arg-type]
        origin, sqrt_shares = product_over_rows(shares, rows), xp.sqrt(shares)
    rows = subtract_row(rows, origin, overwrite=rows is not block.values)
    # What rounding left in the first mean is measured from the shifted rows.
    offset = column_sums(rows) / max(n, 1) if shares is None else product_over_rows(shares, rows)

    scatter: Any
    if fixed_method(backend) is Method.FLOAT64:
        rows = rows if sqrt_shares is None else rows * sqrt_shares
        scatter = product_over_rows(rows, rows)
        scatter = (scatter / max(n, 1) if shares is None else scatter) - offset.mT * offset
    else:
        factors = 1 / math.sqrt(max(n, 1)) if sqrt_shares is None else sqrt_shares
        scatter = square(_short_root((rows - offset) * factors))[0]
    epsilon = backend.full((*stack, 1, d), backend.epsilon(dtype))
    bits = 8 * backend.itemsize(dtype)
    return moments_of(weight_sums, bits, *two_sum(origin, offset), epsilon, unit, scatter)


def moments_of(
    weight_sums: WeightSums,
    bits: int,
    mean: Array,
    mean_low: Array,
    epsilon: Array,
    unit: Array | None,
    scatter: Any,
) -> Moments:
    """Complete the moments of exact products."""
    squares = namespace(mean).abs(
        diagonal(scatter.high if isinstance(scatter, TwoFloats) else scatter)
    )
    return Moments(weight_sums, bits, mean, mean_low, squares, 0 * squares, epsilon, unit, scatter)


def with_square_root(moments: Moments) -> Moments:
    """Turn a scatter in two floats into one in float32, and a square root that keeps its digits."""
    scatter: Any = moments.scatter
    sizes = power_of_two(safe_sqrt(moments.squares))
    scaled = TwoFloats._make(x / sizes / sizes.mT for x in scatter)
    values, vectors = eigh(scaled.high)
    # What this first root misses is so small that float32 can multiply it.
    rough, root = square(safe_sqrt(values) * vectors)
    scores = root @ vectors.mT
    inner = scores.mT @ scores + vectors @ (scaled - rough).high @ vectors.mT
    root = square_root(inner, vectors, least=4 * FLOAT32_EPSILON)
    return moments._replace(scatter=scatter.high, sqrt_scatter=root * sizes)


def _short_root(rows: Array) -> Array:
    """Return R with the same RᵀR as the rows, and few rows of its own.

    Short runs of rows are factorised apart, and then their factors together, so that no float32 sum
    is long. This is the tall and skinny QR of Demmel, Grigori, Hoemmen and Langou.
    """
    backend, (*stack, height, d) = backend_of(rows), rows.shape
    xp, longest = backend.xp, max(SHORT_RUN, 4 * d)
    if height <= max(d, SLICED_RUN):
        return rows
    factors = [linalg.qr(runs)[1] for runs in runs_of(rows, longest, d * d)]
    flat = [xp.reshape(x, (*stack, x.shape[-3] * x.shape[-2], d)) for x in factors]
    return _short_root(xp.concat(flat, axis=ROWS))
