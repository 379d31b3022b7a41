"""Arrays in memory, cut into blocks that suit the device."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from .._platform import buffers, threads
from .._platform.standard import Array, Shape
from .._platform.tracing import is_recorded, value
from .._solve.arithmetic import LONG_RUN
from .._solve.source import FEW_CELLS, ROWS, Block, Cut, Source, T
from .base import Axes, BaseSource, spans
from .values import rearranged

# A block stays in cache where one thread works on it. Libraries that thread every
# operation pay more per call, and a GPU needs enough to fill it.
THREAD_BLOCK_BYTES, CPU_BLOCK_BYTES, GPU_BLOCK_BYTES = 2**20, 2**23, 2**29
FUSED_BLOCK_BYTES = 2**25  # each further block would be another program to compile

THREADED_FROM = 2**22  # cells; starting threads takes as long as a pass over fewer
# Gathering rows costs about a tenth of a pass.
DROPPED_BELOW = 0.9

LEAST_ROWS = 64  # for a product to run at speed


@dataclass(eq=False)
class ArraySource(BaseSource):
    most_workers: int = sys.maxsize

    @property
    def in_memory(self) -> bool:
        return True

    def flattened(self, axes: Axes) -> BaseSource:
        shape = axes.flat_shape(self.shape)
        return replace(self, cells=rearranged(self.cells, axes.order, shape))

    def piece(self, axis: int, span: slice) -> Self:
        """Some whole rows or whole columns."""
        if span.stop - span.start == self.shape[axis]:
            return self
        cells, weights, first_column = self._block(axis, span)
        return replace(self, cells=cells, weights=weights, first_column=first_column)

    @property
    def has_sample(self) -> bool:
        return True

    def sample(self, count: int = 0) -> Block:
        return self._block(ROWS, self._sampled_rows(count))

    def _sampled_rows(self, count: int) -> slice:
        n = self.shape[ROWS]
        return slice(0, n, max(1, n // count if count else math.isqrt(n) // 2))

    def as_block(self) -> Block:
        return self._block(ROWS, slice(0, self.shape[ROWS]))

    def without_ignored_rows(self) -> BaseSource:
        weights: Any = self.weights
        *stack, n, d = self.shape
        if weights is None or stack or n * d <= FEW_CELLS or not self.backend.mutable:
            return self
        xp: Any = self.backend.xp
        if not 0 < value(xp.count_nonzero(weights), 0) < DROPPED_BELOW * n:
            return self
        rows = xp.nonzero(weights[:, 0])[0]
        shared: dict[str, Any] = {
            x.name: getattr(self, x.name) for x in fields(ArraySource)
        }
        return ChosenRows(**shared | {"weights": weights[rows]}, rows=rows)

    def fold_parts(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], cut: Cut
    ) -> T:
        return kernel(self)

    def map_parts(self, function: Callable[[Source], Array]) -> Array:
        return function(self)

    def fold(
        self, kernel: Callable[[Block], T], merge: Callable[[T, T], T], cut: Cut
    ) -> T:
        cuts, workers = self._schedule(cut)
        return threads.fold(
            lambda span: kernel(self._block(cut.axis, span)), cuts, merge, workers
        )

    def map(self, kernel: Callable[[Block], Array], cut: Cut) -> Array:
        cuts, workers = self._schedule(cut)
        return buffers.join(
            lambda span: kernel(self._block(cut.axis, span)), cuts, cut.axis, workers
        )

    def passes(self, cut: Cut) -> AbstractContextManager[None]:
        """BLAS threads spin for a while after each call, and would slow a next pass."""
        _, workers = self._schedule(cut)
        return threads.single_threaded_blas() if workers > 1 else nullcontext()

    def _block(self, axis: int, span: slice) -> Block:
        if span.step in (None, 1) and span.stop - span.start == self.cells.shape[axis]:
            return Block(self.cells, self.weights, self.first_column * (axis != ROWS))
        if axis != ROWS:
            first = self.first_column + span.start
            return Block(self.cells[..., span], self.weights, first)
        weights = None if self.weights is None else self.weights[..., span, :]
        return Block(self.cells[..., span, :], weights)

    def _schedule(self, cut: Cut) -> tuple[list[slice], int]:
        """The spans of the blocks, and how many threads to share them among."""
        cells, length = math.prod(self.shape), self.shape[cut.axis]
        few = cells <= FEW_CELLS and cut.dense_width * length <= FEW_CELLS
        if few or is_recorded(self.cells):  # a graph is best kept short
            return [slice(0, length)], 1
        cuts = spans(length, self._step(cut))
        if len(cuts) < 4 or cells < THREADED_FROM or not self.backend.serial:
            return cuts, 1
        allowed = min(threads.allowed_threads(), self.most_workers)
        # Each worker holds a result of its own, and BLAS threads large ones well.
        if 8 * allowed * cut.result_cells > cells:
            return cuts, 1
        return cuts, min(allowed, len(cuts) // 2)

    def _step(self, cut: Cut) -> int:
        backend, length = self.backend, self.shape[cut.axis]
        size = FUSED_BLOCK_BYTES if backend.compiles else CPU_BLOCK_BYTES
        size = GPU_BLOCK_BYTES if backend.accelerated else size
        threaded = backend.serial and math.prod(self.shape) >= THREADED_FROM
        size = (
            THREAD_BLOCK_BYTES
            if threaded or (backend.serial and cut.dense_width)
            else size
        )
        line = math.prod(self.shape[:ROWS]) * cut.dense_width
        line = line or math.prod(self.shape) // max(length, 1)
        lines = size // max(line * backend.itemsize(cut.dtype), 1)
        step = max(lines, min(cut.least, LONG_RUN), 1)
        if LONG_RUN / 4 < step < 2 * LONG_RUN and not cut.dense_width:
            step = LONG_RUN  # exactly one product
        if not backend.strided and line >= 128:
            step = min(step, LONG_RUN)  # so that no block is split into a stack of runs
        if step >= length:
            return step
        # Equal blocks in an even number keep threads level, and sizes with many
        # factors of two split into runs without a remainder.
        count = 2 * math.ceil(length / step / 2)
        grain = 1 << max((length // count).bit_length() - 7, 3 * (step > 16))
        return grain * math.ceil(length / count / grain)


@dataclass(eq=False)
class MappedSource(ArraySource):
    """A memmap, whose blocks must stay a small part of it on any machine."""

    most_workers: int = 2

    def _step(self, cut: Cut) -> int:
        least = min(cut.least, self.shape[cut.axis] // 64)
        return super()._step(cut._replace(least=least))


@dataclass(eq=False, kw_only=True)
class ChosenRows(ArraySource):
    """Some rows of an array, which are gathered a block at a time."""

    rows: Array

    @property
    def shape(self) -> Shape:
        return (self.rows.shape[0], self.cells.shape[-1])

    def without_ignored_rows(self) -> BaseSource:
        return self

    def _block(self, axis: int, span: slice) -> Block:
        weights = self.weights
        if axis != ROWS:
            return Block(
                self.cells[self.rows, span], weights, self.first_column + span.start
            )
        return Block(
            self.cells[self.rows[span]], None if weights is None else weights[span, :]
        )
