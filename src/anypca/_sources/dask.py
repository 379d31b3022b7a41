"""Dask arrays and frames. Each pass is one graph: a task per strip, then a tree."""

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

from .._platform.ambient import computing_on
from .._platform.compressed import is_sparse
from .._platform.host import to_host
from .._platform.standard import Array, Shape
from .._solve.source import COLUMNS, ROWS, Cut, Source, T
from .base import UNKNOWN, Axes, BaseSource, Columns, spans
from .frames import frame_source
from .memory import in_memory
from .values import as_array, is_dask, rearranged
from .weights import checked_weights

MERGED_AT_ONCE = 4
STRIP_BYTES = 2**27  # Dask's own default for a chunk


def dask_source(given: Any, *, masks_allowed: bool = False) -> DaskSource:
    if hasattr(given, "to_dask_array") and (given.ndim == 2 or given.dtype.kind == "O"):
        kinds = (
            {dtype.kind for dtype in getattr(given._meta, "dtypes", [])}
            if given.ndim == 2
            else {"O"}
        )
        # Only a row can tell whether objects are vectors, and how long.
        meta = frame_source(
            given.head(1, npartitions=-1) if "O" in kinds else given._meta, dense=True
        )
        width, arrays = meta.shape[COLUMNS], import_module("dask.array")
        to_cells = sys.modules["dask"].delayed(_frame_cells)
        strips = [
            arrays.from_delayed(
                to_cells(part, meta.vector_lengths), (math.nan, width), meta.dtype
            )
            for part in given.to_delayed()
        ]
        given = arrays.concatenate(strips)
    else:
        given = _as_dask_array(given)
        meta = in_memory(given._meta)
    if math.isnan(given.shape[-1] if given.ndim > 1 else 0):
        raise ValueError(
            "The Dask array has an unknown number of columns. Call "
            "X.compute_chunk_sizes() first."
        )
    shared = (meta.dtype, meta.backend, meta.stored_epsilons)
    return DaskSource(
        given, *shared, vector_lengths=meta.vector_lengths, masks_allowed=masks_allowed
    )


def _frame_cells(frame: Any, vector_lengths: tuple[int | None, ...]) -> Any:
    return frame_source(frame, dense=True, vector_lengths=vector_lengths).cells


def _as_dask_array(given: Any) -> Any:
    return given.to_dask_array() if hasattr(given, "to_dask_array") else given


@dataclass(eq=False)
class DaskSource(BaseSource):
    lazy_weights: Any = None  # as given: they are checked by the tasks that read them
    masks_allowed: bool = False
    whole_stack: bool = False

    @property
    def read_once(self) -> bool:
        return True

    @property
    def shape(self) -> Shape:
        return tuple(UNKNOWN if math.isnan(n) else n for n in self.cells.shape)

    @property
    def density(self) -> float | None:
        """Only a read could tell. A tenth is usual, and steers only the cost model."""
        return 0.1 if is_sparse(self.cells._meta) else None

    def counted(self) -> Self:
        cells, weights = self.cells, self.lazy_weights
        if UNKNOWN in self.shape:
            cells = cells.copy().compute_chunk_sizes()
        whole = checked_weights(weights, cells.shape, self.backend)
        known = weights if whole is None else to_host(whole[..., 0])
        return replace(self, cells=cells, weights=whole, lazy_weights=known)

    def flattened(self, axes: Axes) -> Self:
        shape = axes.flat_shape(self.shape)
        return replace(self, cells=rearranged(self.cells, axes.order, shape))

    def stacked(self) -> Self:
        whole = dict.fromkeys(range(self.cells.ndim - 2), -1)
        return replace(self, cells=self.cells.rechunk(whole), whole_stack=True)

    def member(self, index: int) -> Self:
        """Only after `counted`."""
        one = super().member(index)
        return (
            one if one.weights is None else one.weighted(one.weights[..., 0]).counted()
        )

    def weighted(self, given: Any) -> Self:
        if is_dask(given):
            given = _as_dask_array(given)
        elif given is not None:
            given = to_host(as_array(given, "sample_weight"))
        source = replace(self, lazy_weights=None, weights=None)
        # Weights of a known number can only be cut to fit blocks of known heights.
        if given is not None and given.ndim and not math.isnan(given.shape[0]):
            source = source.counted()
        return replace(source, lazy_weights=given)

    def fold_parts(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], cut: Cut
    ) -> T:
        delayed, strips = sys.modules["dask"].delayed, self._strips(cut.axis)
        run = delayed(self._on_parts(kernel), traverse=False)
        if cut.axis == ROWS:
            extras = [(weights, 0) for weights in self._weights_by(strips)]
        else:
            starts = accumulate(strips.chunks[COLUMNS][:-1], initial=0)
            extras = [(self.lazy_weights, start) for start in starts]
        blocks = strips.to_delayed().ravel()
        tasks = [run(b, *extra) for b, extra in zip(blocks, extras, strict=True)]
        combine = delayed(partial(_merged, merge), traverse=False)
        while len(tasks) > 1:
            groups = spans(len(tasks), MERGED_AT_ONCE)
            tasks = [combine(*tasks[group]) for group in groups]
        result: T = tasks[0].compute()
        return result

    def map_parts(self, function: Callable[[Source], Array]) -> Array:
        strips, backend = self._strips(ROWS), self.backend
        run = self._on_parts(function)
        # No rows, to learn the result's type and width.
        stack = [length * self.whole_stack for length in self.shape[:ROWS]]
        meta = run(backend.full((*stack, 0, self.shape[COLUMNS]), 0.0, self.dtype))
        chunks = (*strips.chunks[:-1], (meta.shape[-1],))
        operands = [strips]
        if self.lazy_weights is not None and self.lazy_weights.ndim:
            operands.append(self._aligned_weights(strips)[..., None])
            run = partial(_with_column, run)
        mapped = sys.modules["dask.array"].map_blocks
        result: Array = mapped(run, *operands, chunks=chunks, meta=meta[..., :0])
        return result

    def _on_parts(self, kernel: Callable[[Source], T]) -> Callable[..., T]:
        return partial(_on_part, kernel, self.columns, self.masks_allowed)

    def _strips(self, axis: int) -> Any:
        """The array in blocks that span the other axis."""
        X, other = self.cells, ROWS + COLUMNS - axis
        if X.numblocks[other] == 1:
            return X
        chunks = {X.ndim + other: -1}
        most = max(STRIP_BYTES // max(X.shape[other] * X.dtype.itemsize, 1), 1)
        if max(X.chunks[axis]) > most and self.density is None:
            chunks[X.ndim + axis] = most
        return X.rechunk(chunks)

    def _weights_by(self, strips: Any) -> list[Any]:
        if self.lazy_weights is None or self.lazy_weights.ndim == 0:
            return [self.lazy_weights] * int(strips.numblocks[0])
        return list(self._aligned_weights(strips).to_delayed().ravel())

    def _aligned_weights(self, strips: Any) -> Any:
        arrays, rows = sys.modules["dask.array"], strips.shape[:-1]
        weights = arrays.asarray(self.lazy_weights)
        if UNKNOWN not in self.shape and weights.shape in (rows, rows[-1:]):
            weights = arrays.broadcast_to(weights, rows).rechunk(strips.chunks[:-1])
        elif (
            not math.isnan(weights.shape[0])
            or weights.numblocks != strips.numblocks[:1]
        ):
            raise ValueError(
                f"sample_weight has shape {weights.shape}; X of shape {strips.shape} "
                "needs one weight per row. With unknown row counts, they need the same "
                "blocks of rows."
            )
        return weights


def _on_part(
    kernel: Callable[[Source], T],
    columns: Columns,
    masks_allowed: bool,
    cells: Any,
    weights: Any = None,
    first_column: int = 0,
) -> T:
    part = in_memory(cells, masks_allowed=masks_allowed).weighted(weights)
    columns.put_on(part, first_column)
    part.most_workers = 1  # Dask supplies the threads
    with computing_on(part.backend):  # A worker is outside the caller's context.
        return kernel(part)


def _with_column(run: Callable[..., T], cells: Any, weights: Any) -> T:
    return run(cells, weights[..., 0])


def _merged(merge: Callable[[T, T], T], first: T, *others: T) -> T:
    # A task may run again after a worker is lost, so its inputs must stay whole.
    with np.errstate(all="ignore"):
        return reduce(merge, others, copy.deepcopy(first))
