"""Dask arrays and frames.

Each pass is one graph, with a task for each slab and a tree that merges their results.
"""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from importlib import import_module
from itertools import accumulate, cycle
from typing import Any, Self

import numpy as np

from .._platform.context import computing_on
from .._platform.host import to_host
from .._platform.sparse import is_sparse
from .._platform.standard import Array, Shape
from .._solve.source import COLUMNS, ROWS, BlockHint, Source, T, spans
from .base import UNKNOWN_LENGTH, AxisRoles, BaseSource, Columns, checked_weights
from .frames import frame_source, listed
from .memory import in_memory
from .rereading import Reads, fingerprint, stride_for
from .values import as_array, is_dask, rearranged

MERGED_AT_ONCE = 4
SLAB_BYTES = 2**27  # This is Dask's own default size for a chunk.


def dask_source(given: Any, *, masks_allowed: bool = False) -> DaskSource:
    """Wrap a Dask array, or turn a Dask frame into one without computing it."""
    is_frame = hasattr(given, "to_dask_array") and (given.ndim == 2 or given.dtype.kind == "O")
    if is_frame:
        names, head = given.columns if given.ndim == 2 else None, given._meta
        delayed, partitions = sys.modules["dask"].delayed, given.to_delayed()
        # Only real values can tell whether objects are vectors, and how long those are.
        if names is None or any(dtype.kind == "O" for dtype in head.dtypes):
            heads = [delayed(_first_values)(x, names) for x in partitions]
            head = import_module("pandas").concat(delayed(_not_empty)(heads, head).compute())
        meta = frame_source(head, dense=True)
        shape, arrays = (math.nan, meta.shape[COLUMNS]), import_module("dask.array")
        values = (delayed(_frame_values)(x, names, meta.vector_lengths) for x in partitions)
        given = arrays.concatenate([arrays.from_delayed(x, shape, meta.dtype) for x in values])
    else:
        given = _as_dask_array(given)
        meta = in_memory(given._meta)
    if math.isnan(given.shape[-1] if given.ndim > 1 else 0):
        raise ValueError(
            "The Dask array has an unknown number of columns. Call X.compute_chunk_sizes() first."
        )
    shared = (meta.dtype, meta.backend, meta.stored_epsilons)
    return DaskSource(
        given,
        *shared,
        vector_lengths=meta.vector_lengths,
        masks_allowed=masks_allowed,
        is_frame=is_frame,
    )


def _matched(partition: Any, names: Any) -> Any:
    """Put a partition's columns in the frame's order. Dask takes it on trust that they are."""
    if names is None or partition.columns.equals(names):
        return partition
    if len(odd := names.symmetric_difference(partition.columns, sort=False)):
        raise ValueError(
            f"The partitions of X differ in these columns: {listed(list(map(repr, odd)))}. Select "
            "the columns that all have as you read them."
        )
    return partition[names]


def _first_values(partition: Any, names: Any) -> Any:
    """Keep the rows in which some column has its first value."""
    if not len(partition := _matched(partition, names)):
        return partition
    return partition.iloc[np.unique(partition.notna().to_numpy().argmax(axis=0))]


def _not_empty(heads: list[Any], empty: Any) -> list[Any]:
    return [head for head in heads if len(head)] or [empty]


def _frame_values(partition: Any, names: Any, vector_lengths: tuple[int | None, ...]) -> Any:
    matched = _matched(partition, names)
    return frame_source(matched, dense=True, vector_lengths=vector_lengths).storage


def _as_dask_array(given: Any) -> Any:
    return given.to_dask_array() if hasattr(given, "to_dask_array") else given


@dataclass(eq=False, repr=False)
class DaskSource(BaseSource):
    # These are as the user gave them. The tasks that read them check them.
    lazy_weights: Any = None
    masks_allowed: bool = False
    whole_stack: bool = False
    is_frame: bool = False
    # Only a call that counts the rows reads them more than once, so that is where this starts.
    reads: Reads | None = None

    @property
    def read_once(self) -> bool:
        return True

    @property
    def shape(self) -> Shape:
        return tuple(UNKNOWN_LENGTH if math.isnan(n) else n for n in self.storage.shape)

    @property
    def density(self) -> float | None:
        """A guess, since only a read could tell. It affects only the cost model."""
        return 0.1 if is_sparse(self.storage._meta) else None

    def with_row_count(self) -> Self:
        values, weights = self.storage, self.lazy_weights
        if UNKNOWN_LENGTH in self.shape:
            values = values.copy().compute_chunk_sizes()
        whole = checked_weights(weights, values.shape, self.backend)
        known = weights if whole is None else to_host(whole[..., 0])
        reads = self.reads or Reads()
        return replace(self, storage=values, weights=whole, lazy_weights=known, reads=reads)

    def flattened(self, axes: AxisRoles) -> Self:
        shape = axes.flat_shape(self.shape)
        flat = replace(self, storage=rearranged(self.storage, axes.order, shape), reads=None)
        return flat.with_row_count()

    def with_whole_stack(self) -> Self:
        whole = dict.fromkeys(range(self.storage.ndim - 2), -1)
        return replace(self, storage=self.storage.rechunk(whole), whole_stack=True)

    def member(self, index: int) -> Self:
        """Select one matrix of a stack. `with_row_count` must have been called."""
        one = replace(super().member(index), reads=Reads())
        return one if one.weights is None else one.weighted(one.weights[..., 0]).with_row_count()

    def weighted(self, given: Any) -> Self:
        if is_dask(given):
            given = _as_dask_array(given)
        elif given is not None:
            given = to_host(as_array(given, "sample_weight"))
        source = replace(self, lazy_weights=None, weights=None)
        # To cut weights of a known length to fit the blocks, their heights must be
        # known.
        if given is not None and given.ndim and not math.isnan(given.shape[0]):
            source = source.with_row_count()
        return replace(source, lazy_weights=given)

    def fold_slabs(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], hint: BlockHint
    ) -> T:
        delayed, slabs, reads = sys.modules["dask"].delayed, self._slabs(hint.axis), self.reads
        blocks, by_rows = slabs.to_delayed().ravel(), hint.axis == ROWS
        # The blocks of a stack come matrix by matrix.
        starts = cycle(accumulate(slabs.chunks[hint.axis][:-1], initial=0))
        weights = self._weights_by(slabs) if by_rows else [self.lazy_weights] * len(blocks)
        stride = None if reads is None else 1 if self.is_frame else stride_for(self.shape[ROWS])
        tasks = []
        for block, own, start in zip(blocks, weights, starts, strict=False):
            read = partial(_with_fingerprint, kernel, start if by_rows else 0, stride)
            run = delayed(self._on_slabs(read), traverse=False)
            tasks.append(run(block, own, 0 if by_rows else start))
        combine = delayed(partial(_merged, merge, np.add if by_rows else _joined), traverse=False)
        while len(tasks) > 1:
            groups = spans(len(tasks), MERGED_AT_ONCE)
            tasks = [combine(*tasks[group]) for group in groups]
        result, found = tasks[0].compute()
        if reads is not None:
            reads.add(self, found, by_position=not by_rows or self.lazy_weights is not None)
        return result  # type: ignore[no-any-return]

    def map_slabs(self, function: Callable[[Source], Array]) -> Array:
        slabs, backend = self._slabs(ROWS), self.backend
        run = self._on_slabs(function)
        # A run on no rows gives the result's type and width.
        stack = [length * self.whole_stack for length in self.shape[:ROWS]]
        meta = run(backend.full((*stack, 0, self.shape[COLUMNS]), 0.0, self.dtype))
        chunks = (*slabs.chunks[:-1], (meta.shape[-1],))
        operands = [slabs]
        if self.lazy_weights is not None and self.lazy_weights.ndim:
            operands.append(self._aligned_weights(slabs)[..., None])
            run = partial(_with_column, run)
        mapped = sys.modules["dask.array"].map_blocks
        result: Array = mapped(run, *operands, chunks=chunks, meta=meta[..., :0])
        return result

    def _on_slabs(self, kernel: Callable[[Source], T]) -> Callable[..., T]:
        return partial(_on_slab, kernel, self.columns, self.masks_allowed)

    def _slabs(self, axis: int) -> Any:
        """Rechunk the array, so that each block spans the whole of the other axis."""
        X, other = self.storage, ROWS + COLUMNS - axis
        if X.numblocks[other] == 1:
            return X
        chunks = {X.ndim + other: -1}
        most = max(SLAB_BYTES // max(X.shape[other] * X.dtype.itemsize, 1), 1)
        if max(X.chunks[axis]) > most and self.density is None:
            chunks[X.ndim + axis] = most
        return X.rechunk(chunks)

    def _weights_by(self, slabs: Any) -> list[Any]:
        if self.lazy_weights is None or self.lazy_weights.ndim == 0:
            return [self.lazy_weights] * math.prod(slabs.numblocks)
        return list(self._aligned_weights(slabs).to_delayed().ravel())

    def _aligned_weights(self, slabs: Any) -> Any:
        """Return the weights as a Dask array with the same blocks of rows."""
        arrays, rows = sys.modules["dask.array"], slabs.shape[:-1]
        weights = arrays.asarray(self.lazy_weights)
        if UNKNOWN_LENGTH not in self.shape and weights.shape in (rows, rows[-1:]):
            weights = arrays.broadcast_to(weights, rows).rechunk(slabs.chunks[:-1])
        elif not math.isnan(weights.shape[0]) or weights.numblocks != slabs.numblocks[:1]:
            raise ValueError(
                f"sample_weight has shape {weights.shape}; X of shape {slabs.shape} "
                "needs one weight per row. With unknown row counts, they need the same "
                "blocks of rows."
            )
        return weights


def _on_slab(
    kernel: Callable[[Source], T],
    columns: Columns,
    masks_allowed: bool,
    values: Any,
    weights: Any = None,
    first_column: int = 0,
) -> T:
    """Run a kernel on one block of the Dask array. This is what a worker executes."""
    slab = in_memory(values, masks_allowed=masks_allowed).weighted(weights)
    columns.put_on(slab, first_column)
    slab.max_workers = 1  # Dask supplies the threads.
    with computing_on(slab.backend):  # A worker is outside the caller's context.
        return kernel(slab)


def _with_column(run: Callable[..., T], values: Any, weights: Any) -> T:
    return run(values, weights[..., 0])


def _with_fingerprint(
    kernel: Callable[[Source], T], first_row: int, stride: int | None, slab: Source
) -> tuple[T, Any]:
    return kernel(slab), fingerprint(slab, first_row, stride) if stride else np.zeros((4, 0))


def _joined(first: Any, second: Any) -> Any:
    return np.concatenate([first, second], axis=COLUMNS)


def _merged(merge: Callable[[T, T], T], join: Any, *pairs: tuple[T, Any]) -> tuple[T, Any]:
    (first, *others), prints = zip(*pairs, strict=True)
    # A task may run again after a worker is lost, so its inputs must not be changed.
    with np.errstate(all="ignore"):
        return reduce(merge, others, copy.deepcopy(first)), reduce(join, prints)
