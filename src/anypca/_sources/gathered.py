"""Rows that are no view of their array: other axes, or only some of the columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._platform.backend import backend_of, namespace
from .._platform.buffers import is_contiguous, join
from .._platform.standard import Array, Shape
from .._platform.tracing import is_recorded
from .._solve.source import COLUMNS, ROWS, Cut, Source, T
from .arrays import ArraySource
from .cells import is_dask
from .files import SLAB_BYTES, FileSource, chunk_length, slab_length
from .memory import in_memory
from .sparse import is_sparse
from .table import Table, spans

Axes = tuple[int, ...]
Indices = NDArray[np.intp]

# Up to here a whole copy is cheaper than slabs, and too small to matter.
COPIED_WHOLE = 2**20
MEMORY_SLAB_BYTES = 2**25  # enough for threads to pay, or a sixteenth of the array


def rearranged(x: Any, order: Axes | None, shape: Shape | None = None) -> Any:
    """Permute, then reshape. Dask's arrays stay lazy."""
    if order is not None and order != tuple(range(x.ndim)):
        x = x.transpose(order) if is_dask(x) else namespace(x).permute_dims(x, order)
    if shape is None or shape == tuple(x.shape):
        return x
    return x.reshape(shape) if is_dask(x) else namespace(x).reshape(x, shape)


def columns_of(x: Any, indices: Indices, axis: int = COLUMNS) -> Array:
    if is_dask(x) or is_sparse(x):
        return x[(*[slice(None)] * (x.ndim - 1), indices)]  # type: ignore[no-any-return]
    xp = namespace(x)
    places = xp.asarray(indices, dtype=xp.int32, device=backend_of(x).device)
    return xp.take(x, places, axis=x.ndim + axis)


def flattened(source: Table, samples: Axes, features: Axes) -> Table:
    cells, order = source.cells, samples + features
    if order == (0, 1) and len(samples) == 1:
        return source
    n, d = (math.prod(cells.shape[i] for i in axes) for axes in (samples, features))
    if not isinstance(source, FileSource):
        view = rearranged(cells, order)
        if _is_taken_whole(source) or (n, d) == view.shape or is_contiguous(view):
            return replace(source, cells=rearranged(view, None, (n, d)))
    return _gathering(source, samples, features)


def selected(source: Table, kept: Indices) -> Table:
    epsilons = source.stored_epsilons
    source = replace(
        source, stored_epsilons=None if epsilons is None else columns_of(epsilons, kept)
    )
    if isinstance(source, Gathered):
        return replace(source, kept=kept if source.kept is None else source.kept[kept])
    if isinstance(source, FileSource) and (
        source.density is not None or len(source.shape) > 2
    ):
        raise TypeError(
            "Features cannot be skipped in a sparse file, or in a file with leading "
            "axes. Load it first."
        )
    if isinstance(source, FileSource) or not (
        _is_taken_whole(source) or len(source.shape) > 2
    ):
        return replace(_gathering(source, (0,), (1,)), kept=kept)
    return replace(source, cells=columns_of(source.cells, kept))


def _is_taken_whole(source: Table) -> bool:
    small = math.prod(source.shape) <= COPIED_WHOLE or source.density is not None
    return small or is_dask(source.cells) or is_recorded(source.cells)


def _gathering(source: Table, samples: Axes, features: Axes) -> Gathered:
    shared = {each.name: getattr(source, each.name) for each in fields(Table)}
    holes = isinstance(source, FileSource) and source.holes
    return Gathered(**shared, samples=samples, features=features, holes=holes)


@dataclass(eq=False)
class Gathered(Table):
    """An array or a file that is flattened a slab at a time."""

    samples: Axes = (0,)
    features: Axes = (1,)
    kept: Indices | None = None
    holes: bool = False

    @property
    def shape(self) -> Shape:
        d = self._count(self.features) if self.kept is None else len(self.kept)
        return (self._count(self.samples), d)

    def fold_parts(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], cut: Cut
    ) -> T:
        parts = (
            self._part(cut.axis, *each) for each in self._slabs(cut.axis, cut.least)
        )
        return reduce(merge, (kernel(part) for part in parts if part.shape[COLUMNS]))

    def map_parts(self, function: Callable[[Source], Array]) -> Array:
        slabs = {span.start: (index, span) for index, span in self._slabs(ROWS, 1)}
        rows = [span for _, span in slabs.values()]
        return join(
            lambda s: function(self._part(ROWS, *slabs[s.start])), rows, ROWS, 1
        )

    def whole(self) -> ArraySource:
        index = (slice(None),) * len(self.cells.shape)
        part = self._part(ROWS, index, slice(0, self.shape[ROWS]))
        assert isinstance(part, ArraySource)
        return part

    def _count(self, axes: Axes) -> int:
        return math.prod(self.cells.shape[axis] for axis in axes)

    def _slabs(
        self, along: int, least: int
    ) -> Iterator[tuple[tuple[slice, ...], slice]]:
        """Each slab's index into the cells, and its span of flat rows or columns."""
        shape, axes = self.cells.shape, self.samples if along == ROWS else self.features
        size = math.prod(shape) * self.backend.itemsize(self.dtype)
        wanted = min(max(size // 16, SLAB_BYTES), MEMORY_SLAB_BYTES)
        # Cut the first axis whose steps are small enough. Step through those before.
        depth = 0
        while depth < len(axes) - 1 and size > 2 * wanted * self._count(
            axes[: depth + 1]
        ):
            depth += 1
        axis, inner = axes[depth], self._count(axes[depth + 1 :])
        line = size // max(self._count(axes[: depth + 1]), 1)
        facts = (line, chunk_length(self.cells, axis), least // max(inner, 1), wanted)
        step = slab_length(shape[axis], *facts)
        index, start = [slice(None)] * len(shape), 0
        for outer in np.ndindex(*(shape[each] for each in axes[:depth])):
            for each, position in zip(axes, outer, strict=False):
                index[each] = slice(position, position + 1)
            for span in spans(shape[axis], step):
                index[axis], stop = span, start + (span.stop - span.start) * inner
                yield tuple(index), slice(start, stop)
                start = stop

    def _part(self, along: int, index: tuple[slice, ...], span: slice) -> Table:
        slab, kept = in_memory(self.cells[index], holes=self.holes), self.kept
        count = span.stop - span.start
        shape = (
            (count, self._count(self.features))
            if along == ROWS
            else (self.shape[ROWS], count)
        )
        slab.cells = rearranged(slab.cells, self.samples + self.features, shape)
        if kept is not None and along == COLUMNS:
            first, last = np.searchsorted(kept, [span.start, span.stop]).tolist()
            kept, span = kept[first:last] - span.start, slice(first, last)
        slab.cells = slab.cells if kept is None else columns_of(slab.cells, kept)
        return self.part(slab, along, span)
