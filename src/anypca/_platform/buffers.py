"""Operations whose fast form depends on how memory is laid out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .backend import NUMPY, backend_of, is_tensor, namespace
from .standard import Array, DType
from .threads import fold

# numpy broadcasts one row at a time. Up to this width, seeing 64 rows as one is faster:
# by four times at 16 columns.
SHORT_ROW, FOLDED_ROWS = 256, 64


def subtract_row(block: Array, row: Array) -> Array:
    """`block - row`."""
    cells: Any = block
    if type(cells) is not np.ndarray or not cells.flags.c_contiguous:
        return block - row
    *stack, height, width = block.shape
    if stack or height < 8 * FOLDED_ROWS or not 0 < width <= SHORT_ROW:
        return block - row
    xp, folded = namespace(block), math.gcd(height, FOLDED_ROWS)
    long_row = xp.reshape(xp.broadcast_to(row, (folded, width)), (-1,))
    return xp.reshape(xp.reshape(block, (-1, folded * width)) - long_row, block.shape)


def compact(x: Array, dtype: DType) -> Array:
    """A C-contiguous array that keeps no larger buffer alive."""
    if (xp := namespace(x)) is not NUMPY.xp:
        return xp.reshape(xp.astype(xp.reshape(x, (-1,)), dtype, copy=True), x.shape)
    view = getattr(x, "base", None) is not None
    return np.array(x, dtype, order="C", copy=view or None)  # type: ignore[call-overload,no-any-return]


def join(
    function: Callable[[slice], Array], spans: Sequence[slice], axis: int, workers: int
) -> Array:
    """Concatenate `function(span)` along axis -2 or -1, without holding it twice."""
    first = function(spans[0])
    if len(spans) == 1:
        return first
    backend, shape = backend_of(first), list(first.shape)
    if not backend.mutable:
        return backend.xp.concat([first, *map(function, spans[1:])], axis=axis)

    shape[axis] = spans[-1].stop
    if is_tensor(first):  # only this kind stays batched under vmap
        joined: Array = first.new_empty(shape)  # type: ignore[attr-defined]
    else:
        joined = backend.xp.empty((*shape,), dtype=first.dtype, device=backend.device)

    def write(span: slice) -> None:
        where = (..., span) if axis == -1 else (..., span, slice(None))
        joined[where] = first if span is spans[0] else function(span)

    fold(write, spans, lambda *_: None, workers)
    return joined
