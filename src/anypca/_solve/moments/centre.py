"""The mean of dense rows, from one pass that reads no value and forms no matrix."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..._platform.backend import cast, namespace, widen
from ..._platform.standard import Array, DType
from ..arithmetic import column_maxima, safe_divide
from ..blocks import DenseSource
from ..products import product_over_rows
from ..source import ROWS, Block, BlockHint, sum_over_blocks
from .moments import WeightSums


def bessel_correction(sums: Any) -> Array:
    """Return the factor that makes a weighted mean square a variance, or 0 for a single row."""
    divisor = (total := sums.total) - sums.row_weight_in(total)
    return namespace(total).where(divisor > 0, total / divisor, sums.others)


def with_shares(source: DenseSource, dtype: DType) -> tuple[DenseSource, Any]:
    """Make any weights add up to 1. Also return what turns a sum of squares into a variance."""
    *stack, n, _ = source.shape
    if source.weights is None:
        return source, 1 / (n - 1) if n > 1 else 0.0
    sums: Any = WeightSums.as_arrays(source.weights, source.backend, (*stack, n, 1))
    shares = cast(safe_divide(source.weights, sums.total), dtype)
    return replace(source, weights=shares), bessel_correction(sums)


def mean_and_unit(source: DenseSource, hint: BlockHint, center: bool) -> tuple[Array, Any, Any]:
    """Return the mean in two parts, and a unit that keeps each column's squares in range.

    The source is from `with_shares`. In a wider type than its own, the last two are None.
    """
    backend, (*stack, n, d), dtype = source.backend, source.shape, hint.dtype
    xp, weights, is_wider = backend.xp, source.weights, dtype != source.dtype

    def plain_mean(block: Block) -> list[Array]:
        if block.weights is None:
            return [xp.sum(block.values, axis=ROWS, dtype=dtype, keepdims=True) / n]
        return [product_over_rows(block.weights, block.dense(dtype))]

    if is_wider and center:
        return sum_over_blocks(source, plain_mean, hint)[0], None, None
    if not center:
        first = backend.full((*stack, 1, d), 0.0, dtype)
        if is_wider:
            return first, None, None
    elif weights is None:  # About one of the rows, the mean of a constant column is exact.
        first = cast(source.storage[..., :1, :], dtype)
    else:
        heaviest = xp.broadcast_to(xp.argmax(weights, axis=ROWS, keepdims=True), (*stack, 1, d))
        row = xp.take_along_axis(source.storage, heaviest, axis=ROWS)
        first = Block(row, column_maxima(weights)).dense(dtype)

    def measured(block: Block) -> tuple[Array, Array]:
        rows, shares = block.shifted(first), block.weights
        sizes = xp.abs(rows if shares is None else rows * xp.sqrt(shares))
        shares = backend.full((rows.shape[ROWS], 1), 1 / n, dtype) if shares is None else shares
        return widen(product_over_rows(shares, rows)), column_maxima(sizes)

    offset, size = source.fold(measured, lambda a, b: (a[0] + b[0], xp.maximum(a[1], b[1])), hint)
    unit = widen(xp.clip(size, min=backend.smallest_normal(dtype)))
    if not center:
        return first, None, unit
    mean = cast(first + offset, dtype)
    return mean, (first - mean) + offset, unit
