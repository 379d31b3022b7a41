"""Dense arrays in memory, cut into blocks that suit the device."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self

from .._platform import buffers, threads
from .._platform.backend import backend_of, is_array
from .._platform.context import gathered
from .._platform.dtypes import float_type_on
from .._platform.host import to_host
from .._platform.standard import Array, DType, Shape
from .._platform.tracing import is_in_graph, read_scalar, stop_gradient
from .checks import require_training_shape, require_two_axes
from .products import LONG_RUN
from .source import FEW_VALUES, ROWS, Block, BlockHint, Source, T, sample_step, spans
from .weights import weights_column

# A block that one thread works on should fit in its cache. Libraries that thread every
# operation pay more for each call, and a GPU needs enough work to fill it.
THREAD_BLOCK_BYTES, CPU_BLOCK_BYTES, GPU_BLOCK_BYTES = 2**21, 2**22, 2**29
# Under a compiler, each block of another size is another program to compile.
FUSED_BLOCK_BYTES = 2**25

THREADED_FROM = 2**22  # With fewer bytes, starting threads on idle cores costs more than it saves.
# Rows of weight 0 are dropped if fewer than this share of the rows remain, since
# gathering the others costs about a tenth of a pass.
DROPPED_BELOW = 0.9

SMALL_RESULT = 2**20  # A result of this many values is too small to matter.

MIN_ROWS = 64  # A product needs this many rows to run at full speed.


@dataclass(eq=False, repr=False)
class DenseSource(Source):
    """A dense array in memory, which is a single slab."""

    max_workers: int = sys.maxsize

    def __post_init__(self) -> None:
        self._shape = tuple(self.storage.shape)

    if not TYPE_CHECKING:  # Every step reads the shape, and this way takes no Python call.
        shape = property(attrgetter("_shape"))

    @property
    def in_memory(self) -> bool:
        return True

    def piece(self, axis: int, span: slice) -> Self:
        """Return a source of some whole rows or whole columns."""
        if span.stop - span.start == self.shape[axis]:
            return self
        values, weights, first_column = self._block(axis, span)
        return replace(self, storage=values, weights=weights, first_column=first_column)

    @property
    def has_sample(self) -> bool:
        return True

    def sample(self, count: int = 0) -> Block:
        return self._block(ROWS, self._sampled_rows(count))

    def _sampled_rows(self, count: int) -> slice:
        n = self.shape[ROWS]
        return slice(0, n, sample_step(n, count))

    def as_block(self) -> Block:
        return self._block(ROWS, slice(0, self.shape[ROWS]))

    def is_one_block(self) -> bool:
        """Tell whether all the rows in the widest float take no more memory than a block."""
        return 8 * math.prod(self.shape) <= self._block_bytes()

    def _block_bytes(self) -> int:
        if self.backend.is_gpu:
            return GPU_BLOCK_BYTES
        return FUSED_BLOCK_BYTES if self.backend.uses_jit else CPU_BLOCK_BYTES

    def without_ignored_rows(self) -> Source:
        weights: Any = self.weights
        if weights is None:
            return self
        *stack, n, d = self.shape
        if stack or n * d <= FEW_VALUES or not self.backend.is_mutable:
            return self
        xp: Any = self.backend.xp
        if not 0 < read_scalar(xp.count_nonzero(weights), 0) < DROPPED_BELOW * n:
            return self
        rows = xp.nonzero(weights[:, 0])[0]
        shared: dict[str, Any] = {x.name: getattr(self, x.name) for x in fields(DenseSource)}
        return ChosenRows(**shared | {"weights": weights[rows]}, rows=rows)

    def fold_slabs(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], hint: BlockHint
    ) -> T:
        return kernel(self)

    def map_slabs(self, function: Callable[[Source], Array]) -> Array:
        return function(self)

    def fold(self, kernel: Callable[[Block], T], merge: Callable[[T, T], T], hint: BlockHint) -> T:
        block_spans, workers = self._schedule(hint)
        if len(block_spans) == 1:
            return kernel(self._block(hint.axis, block_spans[0]))
        return threads.fold(
            lambda span: kernel(self._block(hint.axis, span)), block_spans, merge, workers
        )

    def map(self, kernel: Callable[[Block], Array], hint: BlockHint) -> Array:
        block_spans, workers = self._schedule(hint)
        if len(block_spans) == 1:
            return kernel(self._block(hint.axis, block_spans[0]))
        return buffers.join(
            lambda span: kernel(self._block(hint.axis, span)), block_spans, hint.axis, workers
        )

    def may_use_threads(self) -> bool:
        return self.backend.threads_only_in_blas and math.prod(self.shape) > FEW_VALUES

    def repeated_passes(self, hint: BlockHint) -> AbstractContextManager[object]:
        """Hold BLAS to one thread, since its idle threads spin and would slow ours."""
        workers = self._schedule(hint)[1] if self.may_use_threads() else 1
        return threads.single_threaded_blas() if workers > 1 else nullcontext()

    def _block(self, axis: int, span: slice) -> Block:
        if span.step in (None, 1) and span.stop - span.start == self.storage.shape[axis]:
            return Block(self.storage, self.weights, self.first_column * (axis != ROWS))
        if axis != ROWS:
            first = self.first_column + span.start
            return Block(self.storage[..., span], self.weights, first)
        weights = None if self.weights is None else self.weights[..., span, :]
        return Block(self.storage[..., span, :], weights)

    def _schedule(self, hint: BlockHint) -> tuple[list[slice], int]:
        """Return the spans of the blocks, and how many threads to share them among."""
        size, length = math.prod(shape := self.shape), shape[hint.axis]
        most = GPU_BLOCK_BYTES // 8 if self.backend.is_gpu else FEW_VALUES
        few = size <= most and hint.dense_width * length * math.prod(shape[:ROWS]) <= most
        # Under autograd or tracing, each block would lengthen the graph.
        if few or is_in_graph(self.storage):
            return [slice(0, length)], 1
        block_spans = spans(length, self._step(hint))
        if len(block_spans) < 2 or not self._has_own_threads(hint):
            return block_spans, 1
        allowed = min(threads.allowed_threads(), self.max_workers)
        # Each worker holds a result of its own, and these must not outweigh the data.
        room = max(size // 8, 2 * SMALL_RESULT) // max(hint.result_size, 1)
        return block_spans, min(allowed, max(len(block_spans) // 2, 2)) if room >= allowed else 1

    def _has_own_threads(self, hint: BlockHint) -> bool:
        """Tell whether the blocks may go to threads of ours. BLAS threads large products well."""
        size = math.prod(self.shape)
        is_large = hint.is_wide or hint.result_size > max(size // 16, SMALL_RESULT)
        if is_large or not self.backend.threads_only_in_blas:
            return False
        return size * self.backend.itemsize(hint.dtype) >= THREADED_FROM

    def _step(self, hint: BlockHint) -> int:
        """Choose the number of rows or columns in a block."""
        backend, length, values = self.backend, self.shape[hint.axis], math.prod(self.shape)
        itemsize, threaded = backend.itemsize(hint.dtype), self._has_own_threads(hint)
        size = self._block_bytes()
        if backend.threads_only_in_blas and hint.dense_width:
            size = THREAD_BLOCK_BYTES // 2
        elif threaded:
            size = min(THREAD_BLOCK_BYTES, values * itemsize // 8)
        line = math.prod(self.shape[:ROWS]) * hint.dense_width or values // max(length, 1)
        lines, least = size // max(line * itemsize, 1), min(hint.min_lines, LONG_RUN)
        if hint.dtype == backend.widest_float:
            # Beside a large result, a block takes at most a third as much memory.
            least = min(least, max(hint.result_size // 3, CPU_BLOCK_BYTES) // max(line, 1))
        step = max(lines, least, 1)
        if threaded:
            step = min(step, math.ceil(length / 2))
        elif LONG_RUN / 4 < lines == step < 2 * LONG_RUN and not hint.dense_width:
            step = LONG_RUN  # `product_over_rows` then makes exactly one product.
        if not backend.multiplies_views and line >= 128:
            # A longer block would be viewed as a stack of runs, which this library
            # would copy.
            step = min(step, LONG_RUN)
        if step >= length:
            return step
        # An even number of equal blocks keeps the threads equally busy. Sizes with many
        # factors of two split into runs without a remainder.
        count = 2 * math.ceil(length / step / 2)
        grain = 1 << max((length // count).bit_length() - 7, 3 * (step > 16))
        return grain * math.ceil(length / count / grain)


@dataclass(eq=False, repr=False, kw_only=True)
class ChosenRows(DenseSource):
    """Some rows of an array, which are gathered one block at a time."""

    rows: Array

    @property
    def shape(self) -> Shape:
        return (self.rows.shape[0], self.storage.shape[-1])

    def without_ignored_rows(self) -> Source:
        return self

    def _block(self, axis: int, span: slice) -> Block:
        weights = self.weights
        if axis != ROWS:
            return Block(self.storage[self.rows, span], weights, self.first_column + span.start)
        return Block(self.storage[self.rows[span]], None if weights is None else weights[span, :])


def checked_block(X: Array, weights: Any, *, reads_values: bool) -> tuple[Block, DType]:
    """Check an array (..., n, d) and its weights, and detach them from any gradients.

    Also return the float type that it is treated as.
    """
    shape, backend = tuple(X.shape), backend_of(X)
    require_two_axes(shape)
    require_training_shape(shape, batched=True)
    if weights is not None:
        weights = stop_gradient(weights) if is_array(weights) else to_host(weights)
        weights = weights_column(
            weights, shape, backend, reads_values=reads_values, broadcasts=True
        )
    return Block(gathered(stop_gradient(X)), weights), float_type_on(backend, X.dtype, "X")


def dense_source(X: Array, weights: Any, *, reads_values: bool = True) -> DenseSource:
    block, dtype = checked_block(X, weights, reads_values=reads_values)
    return DenseSource(block.values, dtype, backend_of(block.values), weights=block.weights)
