"""Moments from a fixed sequence of operations, for callers that must never read a value.

`measure` guesses, checks and tries again. This pays at once for what no input can spoil: the true
mean as the origin, the widest float, and a unit for each column wherever squares could overflow.
"""

from __future__ import annotations

from typing import Any

from ..._platform.backend import backend_of, namespace, widen
from ..._platform.buffers import subtract_row
from ..._platform.linalg import linalg
from ..._platform.namespaces import is_compiling
from ..._platform.standard import Array, DType
from ..arithmetic import column_sums, power_of_two, safe_divide, safe_sqrt, two_sum
from ..eigensolvers.dense import square_root
from ..eigensolvers.eigenpairs import eigh
from ..methods import Method, fixed_method
from ..precision import FLOAT32_EPSILON
from ..products import SHORT_RUN, SLICED_RUN, product_over_rows, runs_of
from ..source import ROWS, Block
from ..two_floats import TwoFloats, square
from .moments import Moments, WeightSums, diagonal_of

NO_ROUNDING: Any = 0.0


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

    shares = None if block.weights is None else safe_divide(block.weights, weight_sums.total)  # type: ignore[arg-type]

    def average(x: Array) -> Array:
        if shares is None:
            return xp.mean(x, axis=ROWS, keepdims=True) if n else column_sums(x)
        return _product(shares, x)

    mean = average(rows)
    rows = subtract_row(rows, mean, overwrite=rows is not block.values)
    if dtype == wide:  # What rounding left in that mean is measured from the shifted rows.
        rows = subtract_row(rows, offset := average(rows), overwrite=True)
        mean, mean_low = two_sum(mean, offset)
    else:
        mean_low = xp.zeros_like(mean)

    # The divisor goes into the rows or into their product, whichever is smaller.
    in_two_floats = fixed_method(backend) is Method.TWO_FLOATS
    into_rows = in_two_floats or shares is not None or (not is_compiling() and n < d)
    if into_rows:
        rows = rows * (max(n, 1) ** -0.5 if shares is None else xp.sqrt(shares))
    scatter: Any = square(_short_root(rows))[0] if in_two_floats else _product(rows, rows)
    if not into_rows:
        scatter /= max(n, 1)
    epsilon = backend.full((*stack, 1, d), backend.epsilon(dtype), dtype)
    bits = 8 * backend.itemsize(dtype)
    return moments_of(weight_sums, bits, mean, mean_low, epsilon, unit, scatter)


def _product(left: Array, right: Array) -> Array:
    """A compiler would compile anew for each way of cutting the rows into runs."""
    return left.mT @ right if is_compiling() else product_over_rows(left, right)


def moments_of(
    weight_sums: WeightSums,
    bits: int,
    mean: Array,
    mean_low: Array,
    epsilon: Array,
    unit: Array | None,
    scatter: Any,
) -> Moments:
    """Gather the moments of exact products, at no cost. Only `completed` ones can be solved."""
    squares: Any = diagonal_of(scatter)
    return Moments(weight_sums, bits, mean, mean_low, squares, NO_ROUNDING, epsilon, unit, scatter)


def completed(moments: Moments) -> Moments:
    squares = namespace(moments.mean).abs(moments.squares)
    return moments._replace(
        squares=squares, rounding_sensitivity=0 * squares, epsilon=widen(moments.epsilon)
    )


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
