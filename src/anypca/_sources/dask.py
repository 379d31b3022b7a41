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
from itertools import accumulate
from typing import Any, Self

import numpy as np

from .._platform.context import computing_on
from .._platform.host import to_host
from .._platform.sparse import is_sparse
from .._platform.standard import Array, Shape
from .._solve.source import COLUMNS, ROWS, BlockHint, Source, T, spans
from .base import UNKNOWN_LENGTH, Axes, BaseSource, Columns, checked_weights
from .frames import frame_source
from .memory import in_memory
from .values import as_array, is_dask, rearranged

MERGED_AT_ONCE = 4
SLAB_BYTES = 2**27  # This is Dask's own default size for a chunk.


def dask_source(given: Any, *, masks_allowed: bool = False) -> DaskSource:
    """Wrap a Dask array, or turn a Dask frame into one without computing it."""
    if hasattr(given, "to_dask_array") and (given.ndim == 2 or given.dtype.kind == "O"):
        kinds = (
            {dtype.kind for dtype in getattr(given._meta, "dtypes", [])}
            if given.ndim == 2
            else {"O"}
        )
        # Only a real row can tell whether objects are vectors, and how long those are.
        meta = frame_source(
            given.head(1, npartitions=-1) if "O" in kinds else given._meta, dense=True
        )
        width, arrays = meta.shape[COLUMNS], import_module("dask.array")
        to_values = sys.modules["dask"].delayed(_frame_values)
        partitions = [
            arrays.from_delayed(
                to_values(partition, meta.vector_lengths), (math.nan, width), meta.dtype
            )
            for partition in given.to_delayed()
        ]
        given = arrays.concatenate(partitions)
    else:
        given = _as_dask_array(given)
        meta = in_memory(given._meta)
    if math.isnan(given.shape[-1] if given.ndim > 1 else 0):
        raise ValueError(
            "The Dask array has an unknown number of columns. Call X.compute_chunk_sizes() first."
        )
    shared = (meta.dtype, meta.backend, meta.stored_epsilons)
    return DaskSource(
        given, *shared, vector_lengths=meta.vector_lengths, masks_allowed=masks_allowed
    )


def _frame_values(frame: Any, vector_lengths: tuple[int | None, ...]) -> Any:
    return frame_source(frame, dense=True, vector_lengths=vector_lengths).storage


def _as_dask_array(given: Any) -> Any:
    return given.to_dask_array() if hasattr(given, "to_dask_array") else given


@dataclass(eq=False, repr=False)
class DaskSource(BaseSource):
    # These are as the user gave them. The tasks that read them check them.
    lazy_weights: Any = None
    masks_allowed: bool = False
    whole_stack: bool = False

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
        return replace(self, storage=values, weights=whole, lazy_weights=known)

    def flattened(self, axes: Axes) -> Self:
        shape = axes.flat_shape(self.shape)
        return replace(self, storage=rearranged(self.storage, axes.order, shape))

    def with_whole_stack(self) -> Self:
        whole = dict.fromkeys(range(self.storage.ndim - 2), -1)
        return replace(self, storage=self.storage.rechunk(whole), whole_stack=True)

    def member(self, index: int) -> Self:
        """Select one matrix of a stack. `with_row_count` must have been called."""
        one = super().member(index)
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
        delayed, slabs = sys.modules["dask"].delayed, self._slabs(hint.axis)
        run = delayed(self._on_slabs(kernel), traverse=False)
        if hint.axis == ROWS:
            extras = [(weights, 0) for weights in self._weights_by(slabs)]
        else:
            starts = accumulate(slabs.chunks[COLUMNS][:-1], initial=0)
            extras = [(self.lazy_weights, start) for start in starts]
        blocks = slabs.to_delayed().ravel()
        tasks = [run(b, *extra) for b, extra in zip(blocks, extras, strict=True)]
        combine = delayed(partial(_merged, merge), traverse=False)
        while len(tasks) > 1:
            groups = spans(len(tasks), MERGED_AT_ONCE)
            tasks = [combine(*tasks[group]) for group in groups]
        result: T = tasks[0].compute()
        return result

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
            return [self.lazy_weights] * int(slabs.numblocks[0])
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


def _merged(merge: Callable[[T, T], T], first: T, *others: T) -> T:
    # A task may run again after a worker is lost, so its inputs must not be changed.
    with np.errstate(all="ignore"):
        return reduce(merge, others, copy.deepcopy(first))
