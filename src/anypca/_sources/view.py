"""One wrapper that selects, fills or otherwise changes the values of any source.

Options such as skipping features and imputing are written once, as views, and so work
on every kind of storage.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple, Self

from .._platform.buffers import join_rows
from .._platform.standard import Array, Shape
from .._platform.tracing import is_in_graph
from .._solve.source import COLUMNS, ROWS, BlockHint, Source, T, spans
from . import slabs
from .arrays import ArraySource
from .base import UNKNOWN_LENGTH, BaseSource, Columns
from .slabs import slab_bytes, slab_length
from .values import Indices, take

# A change maps a slab to a new slab. The axis says if it holds whole rows or columns.
Change = Callable[[ArraySource, int], ArraySource]


def view(source: BaseSource, change: Change, **fields: Any) -> BaseSource:
    """Apply a change to a source: at once if it is small, and otherwise as it is read.

    `fields` are those of `View` that differ from the source's.
    """
    own: dict[str, Any] = {
        "width": source.shape[COLUMNS],
        "stored_share": source.density,
        "stored_epsilons": source.stored_epsilons,
        "describe": source.describe,
    }
    lazy = View(
        source,
        source.dtype,
        source.backend,
        weights=source.weights,
        ranks=source.ranks,
        change=change,
        **own | fields,
    )
    small = math.prod(lazy.shape) <= slabs.MAX_COPIED_WHOLE or lazy.density is not None
    if isinstance(source, ArraySource) and (small or is_in_graph(source.storage)):
        return lazy.columns.put_on(change(source, ROWS), 0)
    return lazy


def selected(source: BaseSource, kept: Indices) -> BaseSource:
    """Keep only these columns, whose indices must be in rising order."""
    known = source.stored_epsilons
    epsilons = None if known is None else take(known, kept)
    return view(source, partial(_selected, kept), width=len(kept), stored_epsilons=epsilons)


def _selected(kept: Indices, slab: ArraySource, axis: int) -> ArraySource:
    start = slab.first_column
    first, last = kept.searchsorted([start, start + slab.shape[COLUMNS]]).tolist()
    return replace(slab, storage=take(slab.storage, kept[first:last] - start), first_column=first)


def mapped(
    source: BaseSource, function: Callable[[Source, int], Array], **fields: Any
) -> BaseSource:
    """Replace each slab by the dense values that a function computes from it."""
    return view(source, partial(_mapped, function), stored_share=None, **fields)


def _mapped(function: Callable[[Source, int], Array], slab: ArraySource, axis: int) -> ArraySource:
    return ArraySource(
        function(slab, axis),
        slab.dtype,
        slab.backend,
        weights=slab.weights,
        first_column=slab.first_column,
        ranks=slab.ranks,
        max_workers=slab.max_workers,
    )


@dataclass(eq=False, repr=False, kw_only=True)
class View(BaseSource):
    """A source whose slabs are changed as they are read.

    `storage` is the source beneath, which holds the weights and does the reading.
    """

    change: Change
    width: int
    stored_share: float | None

    @property
    def shape(self) -> Shape:
        return (*self.storage.shape[:COLUMNS], self.width)

    @property
    def density(self) -> float | None:
        return self.stored_share

    @property
    def read_once(self) -> bool:
        return bool(self.storage.read_once)

    @property
    def values_read(self) -> float:
        return max(float(self.storage.values_read), super().values_read)

    @property
    def has_whole_columns(self) -> bool:
        return bool(self.storage.has_whole_columns)

    def replicated(self, x: Array) -> Array:
        return self.storage.replicated(x)  # type: ignore[no-any-return]

    def weighted(self, given: Any) -> Self:
        return self._over(self.storage.weighted(given))

    def with_row_count(self) -> Self:
        return self._over(self.storage.with_row_count())

    def with_whole_stack(self) -> Self:
        return self._over(self.storage.with_whole_stack())

    def member(self, index: int) -> Self:
        return self._over(self.storage.member(index))

    def detached(self) -> Self:
        return self._over(self.storage.detached())

    def on_host(self) -> Self:
        return self._over(self.storage.on_host())

    def _over(self, source: BaseSource) -> Self:
        shared: dict[str, Any] = {
            "dtype": source.dtype,
            "backend": source.backend,
            "weights": source.weights,
        }
        return replace(self, storage=source, **shared)

    def fold_slabs(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], hint: BlockHint
    ) -> T:
        # Each slab gives a list, which is empty if none of its columns is selected.
        on_slab = partial(self._reader(hint.axis, hint.min_lines).fold, kernel, merge)
        results: list[T] = self.storage.fold_slabs(on_slab, partial(_merged, merge), hint)
        return results[0]

    def map_slabs(self, function: Callable[[Source], Array]) -> Array:
        result: Array = self.storage.map_slabs(partial(self._reader(ROWS, 1).map, function))
        return result

    def _reader(self, axis: int, min_lines: int) -> _Reader:
        size = math.prod(self.shape) * self.backend.itemsize(self.dtype)
        wanted = slab_bytes(size) if self.density is None else UNKNOWN_LENGTH
        return _Reader(self.change, self.columns, axis, wanted, min_lines)


class _Reader(NamedTuple):
    """Changes a slab in pieces, to limit memory.

    It holds no data, so it pickles small.
    """

    change: Change
    columns: Columns
    axis: int
    wanted_bytes: int
    min_lines: int

    def pieces(self, slab: ArraySource) -> Iterator[ArraySource]:
        length = slab.shape[self.axis]
        size = math.prod(slab.shape) * slab.backend.itemsize(slab.dtype)
        step = slab_length(length, size // max(length, 1), self.wanted_bytes, self.min_lines)
        for span in spans(length, step if size > 2 * self.wanted_bytes else length + 1):
            piece = self.change(slab.piece(self.axis, span), self.axis)
            if piece.shape[COLUMNS]:
                yield self.columns.put_on(piece, piece.first_column)

    def fold(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], slab: ArraySource
    ) -> list[T]:
        results: Iterator[list[T]] = ([kernel(piece)] for piece in self.pieces(slab))
        return reduce(partial(_merged, merge), results, [])

    def map(self, function: Callable[[Source], Array], slab: ArraySource) -> Array:
        return join_rows(map(function, self.pieces(slab)), slab.shape[ROWS])


def _merged(merge: Callable[[T, T], T], first: list[T], second: list[T]) -> list[T]:
    return [merge(first[0], second[0])] if first and second else first or second
