"""Moments from a fixed sequence of operations, for callers that must never read a value.

`measure` guesses, checks and tries again. This pays at once for what no input can spoil: the true
mean as the origin, the widest float, and a unit for each column wherever squares could overflow.
"""

from __future__ import annotations

import math

from ..._platform.backend import backend_of, namespace
from ..._platform.buffers import subtract_row
from ..._platform.linalg import linalg
from ..._platform.standard import Array, DType
from ..arithmetic import column_sums, diagonal, power_of_two, safe_divide, two_sum
from ..methods import Method, fixed_method
from ..products import SHORT_RUN, product_over_rows, runs_of
from ..source import ROWS, Block
from .moments import Moments, WeightSums


def unchecked_moments(block: Block, dtype: DType) -> Moments:
    """Measure rows that are treated as this float type. Each weight sum is an array (..., 1, 1).

    Without float64 the result has a square root of the scatter, (..., d, d), and no scatter.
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

    scatter = root = None
    if fixed_method(backend) is Method.FLOAT64:
        rows = rows if sqrt_shares is None else rows * sqrt_shares
        scatter = product_over_rows(rows, rows)
        scatter = (scatter / max(n, 1) if shares is None else scatter) - offset.mT * offset
    else:
        factors = 1 / math.sqrt(max(n, 1)) if sqrt_shares is None else sqrt_shares
        root = triangular_root((rows - offset) * factors)
    epsilon = backend.full((*stack, 1, d), backend.epsilon(dtype))
    bits = 8 * backend.itemsize(dtype)
    return moments_of(weight_sums, bits, *two_sum(origin, offset), epsilon, unit, scatter, root)


def moments_of(
    weight_sums: WeightSums,
    bits: int,
    mean: Array,
    mean_low: Array,
    epsilon: Array,
    unit: Array | None,
    scatter: Array | None,
    root: Array | None,
) -> Moments:
    """Complete the moments of exact products, from their scatter or its square root."""
    if scatter is not None:
        squares = namespace(mean).abs(diagonal(scatter))
    else:
        assert root is not None
        squares = column_sums(root * root)
    return Moments(
        weight_sums, bits, mean, mean_low, squares, 0 * squares, epsilon, unit, scatter, root
    )


def triangular_root(rows: Array) -> Array:
    """Return R, (..., d, d), with the same RᵀR as the rows.

    Short runs of rows are factorised apart, and then their factors together, so that no float32 sum
    is long. This is the tall and skinny QR of Demmel, Grigori, Hoemmen and Langou.
    """
    backend, (*stack, height, d) = backend_of(rows), rows.shape
    xp, longest = backend.xp, max(SHORT_RUN, 4 * d)
    if height <= d:  # These rows are a square root already.
        return xp.concat([rows, backend.full((*stack, d - height, d), 0.0, rows.dtype)], axis=ROWS)
    factors = [linalg.qr(runs)[1] for runs in runs_of(rows, longest, d * d)]
    flat = [xp.reshape(x, (*stack, x.shape[-3] * x.shape[-2], d)) for x in factors]
    return triangular_root(xp.concat(flat, axis=ROWS))
