"""Sources that are read one slab at a time, either by index or from start to end."""

from __future__ import annotations

import math
import operator
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np

from .._platform.buffers import join_rows
from .._platform.sparse import is_sparse
from .._platform.standard import Array, Shape
from .._solve.source import COLUMNS, ROWS, BlockHint, Source, T, spans
from .base import AxisRoles, BaseSource
from .memory import in_memory
from .rereading import Reads, stride_for
from .values import rearranged

# Reading part of a file's chunk unpacks all of it, so a slab grows from the first size
# toward the second to hold whole chunks.
FILE_SLAB_BYTES, MAX_SLAB_BYTES = 2**20, 2**26

# Up to this many values, a whole copy is quicker than slabs and too small to matter.
MAX_COPIED_WHOLE = 2**20


class SlabWish(NamedTuple):
    """How many lines, and bytes, a pass would like to read from a file at a time."""

    lines: int = 1
    result_bytes: int = 0

    @classmethod
    def of(cls, hint: BlockHint) -> SlabWish:
        return cls(hint.min_lines, 8 * hint.result_size)

    @property
    def size(self) -> int:
        """Each slab pays for adding its result to the total, and so may be as large as that."""
        return min(max(self.result_bytes, FILE_SLAB_BYTES), MAX_SLAB_BYTES)


def slab_bytes(whole_bytes: int) -> int:
    """Size a slab of data in memory: a sixteenth of it, up to where threads pay off."""
    return min(max(whole_bytes // 16, FILE_SLAB_BYTES), 2**25)


def slab_length(length: int, line_bytes: int, wanted: int, min_lines: int, chunk: int = 1) -> int:
    """Choose how many lines to read at once: whole chunks, unless too large."""
    step = max(wanted // max(line_bytes, 1), min(min_lines, length // 64), 1)
    if chunk <= step:
        return step - step % chunk
    reads = math.ceil(chunk / max(MAX_SLAB_BYTES // max(line_bytes, 1), step))
    return math.ceil(chunk / reads)


@dataclass(eq=False, repr=False)
class SlabSource(BaseSource):
    masks_allowed: bool = False
    reads: Reads = field(default_factory=Reads)

    @abstractmethod
    def read_arrays(self, axis: int, wish: SlabWish) -> Iterator[Any]:
        """Yield whole rows or columns in order, if possible as many at a time as wished."""

    def fold_slabs(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], hint: BlockHint
    ) -> T:
        return reduce(merge, map(kernel, self._slabs(hint.axis, SlabWish.of(hint))))

    def map_slabs(self, function: Callable[[Source], Array]) -> Array:
        return join_rows(map(function, self._slabs(ROWS, SlabWish())), self.shape[ROWS])

    def _slabs(self, axis: int, wish: SlabWish) -> Iterator[Source]:
        """Wrap each array as a source, with its weights and its columns' names."""
        stop = 0
        for array in self.read_arrays(axis, wish):
            slab = in_memory(array, masks_allowed=self.masks_allowed)
            start, stop = stop, stop + slab.shape[axis]
            if stop > self.shape[axis]:
                break
            rows = slice(start, stop) if axis == ROWS else slice(None)
            slab.weights = None if self.weights is None else self.weights[..., rows, :]
            yield self.columns.put_on(slab, start if axis == COLUMNS else 0)
        if stop != self.shape[axis]:
            raise ValueError("X changed its length while it was being read.")


@dataclass(eq=False, repr=False)
class IndexedSource(SlabSource):
    """A file, or an array that would take a whole copy to flatten or to unmask."""

    chunks: Shape | None = None  # Only a file has chunks.
    axes: AxisRoles | None = None
    # After `member`, this indexes the first axes of the stack.
    member_index: tuple[int, ...] = ()

    @property
    def shape(self) -> Shape:
        if self.axes is None:
            return tuple(self.storage.shape)
        return self.axes.flat_shape(self.storage.shape)[len(self.member_index) :]

    @property
    def in_memory(self) -> bool:
        return self.chunks is None

    def flattened(self, axes: AxisRoles) -> Self:
        return replace(self, axes=axes, reads=Reads())

    def member(self, index: int) -> Self:
        indices, weights = (*self.member_index, index), self._weights_of(index)
        return replace(self, axes=self._axes, member_index=indices, weights=weights, reads=Reads())

    @property
    def _axes(self) -> AxisRoles:
        return self.axes or AxisRoles.in_order(len(self.shape) - 2, 1, 1)

    def read_arrays(self, axis: int, wish: SlabWish) -> Iterator[Any]:
        arrays, stride = self._pieces(axis, wish), stride_for(self.shape[ROWS])
        return arrays if self.in_memory else self.reads.checked(self, arrays, axis, stride, True)

    def _pieces(self, axis: int, wish: SlabWish) -> Iterator[Any]:
        shape, flat, axes = self.storage.shape, list(self.shape), self._axes
        size = math.prod(flat) * self.backend.itemsize(self.dtype)
        wanted = slab_bytes(size) if self.in_memory else wish.size
        if not (group := axes.samples if axis == ROWS else axes.features):
            # The input is a single row or column.
            whole = self.storage[(slice(None),) * len(shape)]
            yield rearranged(whole, axes.order, tuple(flat))
            return
        # Split the first axis whose steps are small enough, and loop over the axes
        # before it.
        counts = list(accumulate((shape[i] for i in group), operator.mul))
        depth = sum(size > 2 * wanted * count for count in counts[:-1])
        *outer, split_axis = group[: depth + 1]
        lines = max(counts[depth], 1)
        chunk = self.chunks[split_axis] if self.chunks else 1
        inner = math.prod(shape[i] for i in group[depth + 1 :])
        step = slab_length(
            shape[split_axis], size // lines, wanted, wish.lines // max(inner, 1), chunk
        )

        index = [slice(None)] * len(shape)
        for position in np.ndindex(*(shape[i] for i in outer)):
            fixed = zip([*outer, *axes.stack], position + self.member_index, strict=False)
            for i, at in fixed:
                index[i] = slice(at, at + 1)
            for span in spans(shape[split_axis], step):
                index[split_axis], flat[axis] = span, (span.stop - span.start) * inner
                yield rearranged(self.storage[tuple(index)], axes.order, tuple(flat))


@dataclass(eq=False, repr=False)
class ScannedSource(SlabSource):
    """A table that can be read only in order, along one axis.

    `storage` is a function that starts a scan, given a `SlabWish`.
    Each slab along the other axis takes a whole scan.
    """

    size: Shape = (0, 0)
    major_axis: int = ROWS
    stored_share: float | None = None
    costly: bool = False  # Reading it again is costly, as for a query.
    transposed: bool = False

    @property
    def shape(self) -> Shape:
        return self.size

    @property
    def density(self) -> float | None:
        return self.stored_share

    @property
    def read_once(self) -> bool:
        return self.costly and self.major_axis == ROWS

    def flattened(self, axes: AxisRoles) -> Self:
        return replace(
            self, size=self.size[::-1], major_axis=ROWS + COLUMNS - self.major_axis, transposed=True
        )

    def read_arrays(self, axis: int, wish: SlabWish) -> Iterator[Any]:
        if axis == self.major_axis:
            yield from self._scan(wish, self.transposed or self.weights is not None)
            return
        # A stored value of a sparse matrix takes a float and an index.
        value_bytes = 8 if self.density is None else 12 * self.density
        line = int(value_bytes * self.size[self.major_axis])
        for span in spans(self.size[axis], max(MAX_SLAB_BYTES // max(line, 1), 1)):
            index = (span,) if axis == ROWS else (slice(None), span)
            pieces = [x[index].copy() for x in self._scan(SlabWish(), by_position=True)]
            library = sys.modules["scipy.sparse"] if is_sparse(pieces[0]) else np
            yield (library.hstack if axis == ROWS else library.vstack)(pieces)

    def _scan(self, wish: SlabWish, by_position: bool) -> Iterator[Any]:
        axis = ROWS + COLUMNS - self.major_axis if self.transposed else self.major_axis
        stride = 1 if self.costly else stride_for(min(self.size))
        arrays = self.reads.checked(self, self.storage(wish), axis, stride, by_position)
        return (x.T if self.transposed else x for x in arrays)


class SideBySide:
    """Indexes arrays as if they were flattened and concatenated along a last axis."""

    def __init__(self, arrays: Sequence[Any], leading: int) -> None:
        self.arrays, self.leading = arrays, leading
        self.widths = [math.prod(array.shape[leading:]) for array in arrays]
        self.shape = (*arrays[0].shape[:leading], sum(self.widths))

    def __getitem__(self, index: tuple[slice, ...]) -> Any:
        (start, stop, _), pieces = index[-1].indices(self.shape[-1]), []
        for array, width in zip(self.arrays, self.widths, strict=True):
            rows = array[(*index[:-1], ...)]
            wanted = range(max(start, 0), min(stop, width))
            if len(wanted) == width:
                pieces.append(rows.reshape(*rows.shape[: self.leading], width))
            elif wanted:
                places = np.unravel_index(wanted, array.shape[self.leading :])
                pieces.append(rows[(..., *places)])
            start, stop = start - width, stop - width
        return np.concatenate(pieces, axis=-1)
