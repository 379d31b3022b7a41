"""Copies of a stream's small batches, which wait until there are enough to measure at once."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, fields, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np

from .._platform.buffers import packed_copy
from .._platform.standard import Shape
from .._platform.tracing import known_true, read_scalar
from .._solve.moments.magnitudes import column_magnitudes
from .._solve.source import ROWS, Block
from .._sources.arrays import ArraySource
from .._sources.base import BaseSource

# Checking and adding a d×d matrix takes as long as multiplying about 5d rows, and starting a pass
# as long as 2¹⁸ values. The buffer holds several times as much, unless that is over the most values
# or, for wide rows, over three quarters of the matrix's own memory.
ROWS_PER_COLUMN, LEAST_VALUES = 24, 2**23
MOST_VALUES, LEAST_ROWS_PER_COLUMN = 2**24, 1.5
# This many small batches are joined into one, so that adding the next stays quick.
JOINED_AT_ONCE = 32


def capacity(width: int) -> int:
    """Return the number of rows at which the buffer is full."""
    wanted = max(ROWS_PER_COLUMN * width, LEAST_VALUES // width)
    return min(wanted, max(MOST_VALUES // width, int(LEAST_ROWS_PER_COLUMN * width)))


def can_wait(source: BaseSource) -> bool:
    """Tell whether a batch may be buffered.

    JAX's never are, since it would compile anew for each length of the buffer.
    """
    if not isinstance(source, ArraySource) or source.backend.uses_jit:
        return False
    height, width = source.shape
    if 4 * height >= 3 * capacity(width):
        return False
    return source.weights is None or known_true(source.backend.xp.max(source.weights) > 0)


def checked_copy(source: ArraySource) -> ArraySource:
    """Copy a batch, so that the caller may overwrite theirs, and check that it is finite."""
    xp, weights = source.backend.xp, source.weights
    if source.density is not None:
        block = source.as_block()
        storage: Any = block.stored.stacked([block.stored])  # type: ignore[attr-defined]
        values = storage.values
    elif weights is None:
        storage = values = packed_copy(source.storage)
    else:
        storage = values = source.as_block().dense(source.dtype)
    if not math.isfinite(read_scalar(xp.sum(values, dtype=source.dtype), 0.0)):
        column_magnitudes(source)
    weights = None if weights is None else xp.astype(weights, weights.dtype, copy=True)
    kind = ArraySource if source.density is None else type(source)
    return kind(storage, source.dtype, source.backend, source.stored_epsilons, weights)


def go_together(a: ArraySource, b: ArraySource) -> bool:
    epsilons: Any = (a.stored_epsilons, b.stored_epsilons)
    alike = epsilons[0] is epsilons[1] or np.array_equal(*epsilons)
    return bool(type(a) is type(b) and a.storage.dtype == b.storage.dtype and alike)


def with_another(batches: tuple[ArraySource, ...], batch: ArraySource) -> tuple[ArraySource, ...]:
    """Add a batch. Many small ones are joined, as the digits of a counter carry."""
    batches = (*batches, batch)
    while len(batches) >= JOINED_AT_ONCE:
        last = batches[-JOINED_AT_ONCE:]
        (height, width), oldest = last[-1].shape, last[0].shape[ROWS]
        is_small = 8 * JOINED_AT_ONCE * max(height, oldest) <= capacity(width)
        if oldest > 4 * height or not is_small:
            break
        batches = (*batches[:-JOINED_AT_ONCE], joined(last))
    return batches


def joined(batches: tuple[ArraySource, ...], *, lazily: bool = False) -> ArraySource:
    """Join the rows of some batches: at once, or on a CPU `lazily`, a block at a time."""
    first, weights = batches[0], None
    backend, parts = first.backend, [x.storage for x in batches]
    if any(batch.weights is not None for batch in batches):
        each = [
            backend.full((x.shape[ROWS], 1), 1.0) if x.weights is None else x.weights
            for x in batches
        ]
        weights = backend.xp.concat(each, axis=ROWS)
    if len(batches) == 1:
        return first
    if first.density is not None:
        return replace(first, storage=first.storage.stacked(parts), weights=weights)
    if not lazily or backend.is_gpu or not backend.has_float64:
        return replace(first, storage=backend.xp.concat(parts, axis=ROWS), weights=weights)
    shared: dict[str, Any] = {x.name: getattr(first, x.name) for x in fields(first)}
    edges = list(accumulate((x.shape[ROWS] for x in batches), initial=0))
    shared["weights"] = weights
    return JoinedRows(**shared, parts=parts, edges=edges)


@dataclass(eq=False, repr=False, kw_only=True)
class JoinedRows(ArraySource):
    """The rows of several arrays, for passes over rows. `storage` is the first of them."""

    parts: list[Any]
    edges: list[int]

    @property
    def shape(self) -> Shape:
        return (self.edges[-1], self.storage.shape[-1])

    def without_ignored_rows(self) -> Self:
        return self

    def _block(self, axis: int, span: slice) -> Block:
        start, stop, step, pieces = span.start, span.stop, span.step or 1, []
        for i in range(bisect_right(self.edges, start) - 1, bisect_left(self.edges, stop)):
            low, high = self.edges[i], min(self.edges[i + 1], stop)
            first = start if start >= low else low + (start - low) % step
            if first < high:
                pieces.append(self.parts[i][first - low : high - low : step, :])
        values = pieces[0] if len(pieces) == 1 else self.backend.xp.concat(pieces, axis=ROWS)
        return Block(values, None if self.weights is None else self.weights[span, :])
