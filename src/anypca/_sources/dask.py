"""Dask arrays and frames. Each pass is one graph: a task per strip, then a tree."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from importlib import import_module
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self

import numpy as np

from .._platform.ambient import computing_on
from .._platform.backend import instance_of
from .._platform.host import to_host
from .._platform.standard import Array, Shape
from .._solve.source import COLUMNS, ROWS, Cut, Source, T
from .cells import as_array, is_dask
from .frames import frame_source
from .memory import in_memory
from .sparse import is_sparse
from .table import Names, Table
from .weights import checked_weights

MERGED_AT_ONCE = 4
STRIP_BYTES = 2**27  # Dask's own default for a chunk
UNKNOWN = sys.maxsize  # stands for a length that only a read can tell


def dask_source(given: Any, *, holes: bool = False) -> DaskSource:
    if instance_of(given, "dask.dataframe", "DataFrame"):
        meta = frame_source(given._meta, holes=True)
        width, arrays = meta.shape[COLUMNS], import_module("dask.array")
        to_cells = sys.modules["dask"].delayed(_frame_cells)
        strips = [
            arrays.from_delayed(to_cells(part), (math.nan, width), meta.cells.dtype)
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
    shared = (meta.dtype, meta.backend, meta.names, meta.stored_epsilons)
    return DaskSource(given, *shared, holes=holes)


def _frame_cells(frame: Any) -> Any:
    return frame_source(frame, holes=True).cells


def _as_dask_array(given: Any) -> Any:
    return given.to_dask_array() if hasattr(given, "to_dask_array") else given


@dataclass(eq=False)
class DaskSource(Table):
    lazy_weights: Any = None  # as given: they are checked by the tasks that read them
    holes: bool = False
    read_once: ClassVar[bool] = True

    @property
    def shape(self) -> Shape:
        return tuple(UNKNOWN if math.isnan(n) else n for n in self.cells.shape)

    @property
    def density(self) -> float | None:
        """Only a read could tell. A tenth is usual, and steers only the cost model."""
        return 0.1 if is_sparse(self.cells._meta) else None

    def counted(self) -> Self:
        """With a known number of rows, which may take a read."""
        cells, weights = self.cells, self.lazy_weights
        if UNKNOWN in self.shape:
            cells = cells.copy().compute_chunk_sizes()
        whole = checked_weights(weights, cells.shape, self.backend)
        known = weights if whole is None else to_host(whole[:, 0])
        return replace(self, cells=cells, weights=whole, lazy_weights=known)

    def weighted(self, given: Any) -> Self:
        if is_dask(given):
            given = _as_dask_array(given)
        elif given is not None:
            given = to_host(as_array(given, "sample_weight"))
        return replace(self, lazy_weights=given, weights=None)

    def fold_parts(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], cut: Cut
    ) -> T:
        delayed, strips = sys.modules["dask"].delayed, self._strips(cut.axis)
        run = delayed(self._on_parts(kernel), traverse=False)
        edges = pairwise(accumulate(strips.chunks[COLUMNS], initial=0))
        if cut.axis == ROWS:
            extras = [(w, self.stored_epsilons, 0) for w in self._weights_by(strips)]
        else:
            known, weights = self.stored_epsilons, self.lazy_weights
            extras = [
                (weights, known if known is None else known[:, a:b], a)
                for a, b in edges
            ]
        blocks = strips.to_delayed().ravel()
        tasks = [run(b, *extra) for b, extra in zip(blocks, extras, strict=True)]
        combine = delayed(partial(_merged, merge), traverse=False)
        while len(tasks) > 1:
            starts = range(0, len(tasks), MERGED_AT_ONCE)
            tasks = [combine(*tasks[i : i + MERGED_AT_ONCE]) for i in starts]
        result: T = tasks[0].compute()
        return result

    def map_parts(self, function: Callable[[Source], Array]) -> Array:
        strips, backend = self._strips(ROWS), self.backend
        run = self._on_parts(function)
        # No rows, to learn the result's type and width.
        shape = (*[0] * (strips.ndim - 1), self.shape[COLUMNS])
        meta = run(backend.full(shape, 0.0, self.dtype))
        chunks = (*strips.chunks[:-1], (meta.shape[-1],))
        operands = [strips]
        if self.lazy_weights is not None and self.lazy_weights.ndim:
            operands.append(self._aligned_weights(strips)[:, None])
            run = partial(_with_column, run)
        mapped = sys.modules["dask.array"].map_blocks
        result: Array = mapped(run, *operands, chunks=chunks, meta=meta[..., :0])
        return result

    def _on_parts(self, kernel: Callable[[Source], T]) -> Callable[..., T]:
        return partial(_on_part, kernel, self.names, self.describe, self.holes)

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
        return list(self._aligned_weights(strips).to_delayed())

    def _aligned_weights(self, strips: Any) -> Any:
        weights, n = (
            sys.modules["dask.array"].asarray(self.lazy_weights),
            strips.shape[0],
        )
        if weights.shape == (n,) and not math.isnan(n):
            weights = weights.rechunk(strips.chunks[:1])
        elif (
            not math.isnan(weights.shape[0])
            or weights.numblocks != strips.numblocks[:1]
        ):
            raise ValueError(
                f"sample_weight has shape {weights.shape}; X of shape {strips.shape} "
                "needs one weight per row. With unknown row counts, pass a Dask array "
                "with the same blocks of rows."
            )
        return weights


def _on_part(
    kernel: Callable[[Source], T],
    names: Names | None,
    describe: Callable[[int], str] | None,
    holes: bool,
    cells: Any,
    weights: Any = None,
    epsilons: Array | None = None,
    first_column: int = 0,
) -> T:
    part = in_memory(cells, holes=holes).weighted(weights)
    part.names, part.stored_epsilons, part.first_column = names, epsilons, first_column
    part.describe = describe
    part.most_workers = 1  # Dask supplies the threads
    with computing_on(part.backend):  # A worker is outside the caller's context.
        return kernel(part)


def _with_column(run: Callable[..., T], cells: Any, weights: Any) -> T:
    return run(cells, weights[:, 0])


def _merged(merge: Callable[[T, T], T], first: T, *others: T) -> T:
    # A task may run again after a worker is lost, so its inputs must stay whole.
    with np.errstate(all="ignore"):
        return reduce(merge, others, copy.deepcopy(first))
