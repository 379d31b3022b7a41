"""Operations whose fast form depends on how memory is laid out."""

from __future__ import annotations

import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

import numpy as np

from .backend import backend_of, cast, instance_of, is_tensor, namespace
from .namespaces import NUMPY_TYPES, is_compiling
from .standard import Array
from .threads import fold, single_threaded_blas
from .tracing import is_one_of_a_batch

# numpy broadcasts over one row at a time, which is slow for short rows. Up to this
# width, 64 rows are treated as one long row. At 16 columns that is four times faster.
SHORT_ROW, FOLDED_ROWS = 256, 64

PACKED_BYTES = 2**23
STRIP_BYTES = 2**19  # A temporary array of this size stays in the cache.
_packing = threading.local()


def subtract_row(block: Any, row: Any, *, overwrite: bool = False) -> Array:
    """Return `block - row`. With `overwrite`, it may reuse the block's memory."""
    if type(block) is not np.ndarray or block.size < 2**14 or not block.flags.c_contiguous:
        return block - row  # type: ignore[no-any-return]
    *stack, height, width = shape = block.shape
    folded = math.gcd(height, FOLDED_ROWS)
    if width <= SHORT_ROW and folded > 1:
        block = block.reshape(*stack, -1, folded * width)
        row = row.repeat(folded, -2).reshape(*row.shape[:-1], -1)
    return np.subtract(block, row, block if overwrite else None).reshape(shape)  # type: ignore[no-any-return]


def shifted_beside_ones(block: Any, row: Any) -> Array:
    """Return `block - row` with ones after it, up to an even width. The library must take `out`."""
    backend, (*leading, width) = backend_of(row), block.shape
    xp: Any = backend.xp
    result = xp.empty((*leading, width + 2 - width % 2), dtype=row.dtype, device=backend.device)
    result[..., width:] = 1
    sys.modules[backend.library].subtract(block, row, out=result[..., :width])
    return result  # type: ignore[no-any-return]


def add_to_diagonal(matrix: Any, amount: float) -> Array:
    """Return `matrix + amount * I`. It may reuse the matrix's memory."""
    if is_tensor(matrix):
        matrix.diagonal(0, -2, -1).add_(amount)
    elif instance_of(matrix, "cupy", "ndarray"):
        view = matrix.diagonal(0, -2, -1)
        view += amount
    else:
        matrix += amount * backend_of(matrix).identity(matrix.shape[-1])
    return matrix  # type: ignore[no-any-return]


def add_product(total: Any, matrix: Any, factor: Any, by_row: Any = None) -> Array:
    """Add `matrix * factor * by_row` to the total, in its own memory if that can be written to."""
    if by_row is None and is_tensor(total) and (is_compiling() or not is_one_of_a_batch(total)):
        is_number = isinstance(factor, float)
        return total.add_(matrix, alpha=factor) if is_number else total.addcmul_(matrix, factor)  # type: ignore[no-any-return]
    height = step = total.shape[-2]
    if type(total) is np.ndarray and total.nbytes > STRIP_BYTES:
        step = max(STRIP_BYTES * height // total.nbytes, 1)
    for start in range(0, height, max(step, 1)):
        rows = (..., slice(start, min(start + step, height)), slice(None))
        term = matrix[rows] * factor
        if by_row is not None:
            term *= by_row[rows]
        if step < height:
            total[rows] += term
        else:
            total += term
    return total  # type: ignore[no-any-return]


def times_row(matrix: Any, row: Any) -> Array:
    """Return `matrix @ row.mT`. On a GPU, torch starts two small kernels sooner than a product."""
    if type(matrix) is not np.ndarray and is_tensor(matrix) and matrix.device.type != "cpu":
        return (matrix * row).sum(-1, keepdim=True)  # type: ignore[no-any-return]
    return matrix @ row.mT  # type: ignore[no-any-return]


def is_contiguous(x: Any) -> bool:
    """Tell whether reshaping x is known to make no copy."""
    if is_tensor(x):
        return bool(x.is_contiguous())
    return bool(getattr(getattr(x, "flags", None), "c_contiguous", False))


def compact(x: Any, dtype: Any, *, copy: bool = False) -> Array:
    """Return x as a C-contiguous array that keeps no larger buffer alive."""
    if isinstance(x, NUMPY_TYPES):
        return np.array(x, dtype, order="C", copy=copy or x.base is not None or None)  # type: ignore[return-value]
    if is_tensor(x):
        return x.to(dtype, copy=True, memory_format=sys.modules["torch"].contiguous_format)  # type: ignore[no-any-return]
    if instance_of(x, "cupy", "ndarray"):
        return x.astype(dtype, order="C")  # type: ignore[no-any-return]
    xp = namespace(x)
    if backend_of(x).uses_jit:  # Its arrays are never views, and cannot be written to.
        return cast(x, dtype)
    return xp.reshape(xp.astype(xp.reshape(x, (-1,)), dtype, copy=True), x.shape)


def packed_copy(x: Any) -> Any:
    """Copy an array that will be kept for a while, beside many others like it.

    Fresh memory takes longer to map than to fill, unless it comes in huge pages. numpy asks for
    those only for large arrays, so its middling ones are cut from a large one.
    """
    if is_tensor(x):
        return x.clone()
    if type(x) is not np.ndarray or not PACKED_BYTES // 256 <= x.nbytes <= PACKED_BYTES // 4:
        return namespace(x).astype(x, x.dtype, copy=True)
    last, start = getattr(_packing, "place", (lambda: None, 0))
    if (room := last()) is None or start + x.nbytes > PACKED_BYTES:
        room, start = np.empty(PACKED_BYTES, np.uint8), 0
    _packing.place = weakref.ref(room), start + -(-x.nbytes // 64) * 64
    copy = room[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def join(
    function: Callable[[slice], Array], spans: Sequence[slice], axis: int, workers: int
) -> Array:
    """Concatenate `function(span)` over all spans, along axis -2 or -1.

    Where arrays are mutable, each piece is written straight into the result, so that
    the memory is not needed twice.
    """
    if len(spans) == 1:
        return function(spans[0])
    with single_threaded_blas() if workers > 1 else nullcontext():
        # This shows the result's type and size. Other threads would idle during a whole piece.
        first = function(slice(0, 1) if workers > 1 else spans[0])
        if not backend_of(first).is_mutable:
            return namespace(first).concat([first, *map(function, spans[1:])], axis=axis)
        joined = _empty_like(first, axis, spans[-1].stop)

        def write(span: slice) -> None:
            where = (..., span) if axis == -1 else (..., span, slice(None))
            joined[where] = first if span is spans[0] and workers == 1 else function(span)

        fold(write, spans, lambda *_: None, workers)
    return joined


def join_rows(pieces: Iterator[Array], length: int) -> Array:
    """Concatenate pieces of unknown heights, which add up to `length` rows."""
    first = next(pieces)
    if first.shape[-2] == length:
        # The iterator is run to its end, since it may have a last check to make.
        return [first, *pieces][0]
    if not backend_of(first).is_mutable:
        return namespace(first).concat([first, *pieces], axis=-2)
    joined, start = _empty_like(first, -2, length), 0
    for piece in chain([first], pieces):
        joined[..., start : (start := start + piece.shape[-2]), :] = piece
    return joined


def _empty_like(x: Array, axis: int, length: int) -> Array:
    backend, shape = backend_of(x), list(x.shape)
    shape[axis] = length
    if is_tensor(x):  # Under vmap, only `new_empty` gives a tensor with the batch axis.
        return x.new_empty(shape)  # type: ignore[attr-defined,no-any-return]
    return backend.xp.empty((*shape,), dtype=x.dtype, device=backend.device)


class GrowingRows:
    """A matrix that gains rows, up to a limit. Mutable arrays grow without a copy."""

    def __init__(self, rows: Array, most: int) -> None:
        is_mutable = backend_of(rows).is_mutable
        self._room = _empty_like(rows, -2, most) if is_mutable else None
        self.replace(rows)

    def replace(self, rows: Array) -> None:
        self.array = rows
        if self._room is not None:
            self.array = self._room[:0, :]
            self.append(rows)

    def append(self, rows: Array) -> None:
        if self._room is None:
            self.array = namespace(rows).concat([self.array, rows], axis=0)
            return
        stop = self.array.shape[0] + rows.shape[0]
        self._room[self.array.shape[0] : stop, :] = rows
        self.array = self._room[:stop, :]
