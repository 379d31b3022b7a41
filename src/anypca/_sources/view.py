"""One wrapper that selects, fills or otherwise changes the values of any source."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple, Self

from .._platform.buffers import join_rows
from .._platform.standard import Array, Shape
from .._platform.tracing import is_recorded
from .._solve.source import COLUMNS, ROWS, Cut, Source, T
from . import slabs
from .arrays import ArraySource
from .base import UNKNOWN, BaseSource, Columns, spans
from .slabs import slab_bytes, slab_length
from .values import Indices, take

# From a part that holds whole rows or whole columns, as the axis says, to a new part.
Change = Callable[[ArraySource, int], ArraySource]


def view(source: BaseSource, change: Change, **facts: Any) -> BaseSource:
    """`facts` are the fields of `View` that differ from the source's."""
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
        **own | facts,
    )
    small = math.prod(lazy.shape) <= slabs.COPIED_WHOLE or lazy.density is not None
    if isinstance(source, ArraySource) and (small or is_recorded(source.cells)):
        return lazy.columns.put_on(change(source, ROWS), 0)
    return lazy


def selected(source: BaseSource, kept: Indices) -> BaseSource:
    """Only these columns, which are in rising order."""
    known = source.stored_epsilons
    epsilons = None if known is None else take(known, kept)
    return view(
        source, partial(_selected, kept), width=len(kept), stored_epsilons=epsilons
    )


def _selected(kept: Indices, part: ArraySource, axis: int) -> ArraySource:
    start = part.first_column
    first, last = kept.searchsorted([start, start + part.shape[COLUMNS]]).tolist()
    return replace(
        part, cells=take(part.cells, kept[first:last] - start), first_column=first
    )


def mapped(
    source: BaseSource, function: Callable[[Source, int], Array], **facts: Any
) -> BaseSource:
    """Dense values that are computed from each part, as it is read."""
    return view(source, partial(_mapped, function), stored_share=None, **facts)


def _mapped(
    function: Callable[[Source, int], Array], part: ArraySource, axis: int
) -> ArraySource:
    return ArraySource(
        function(part, axis),
        part.dtype,
        part.backend,
        weights=part.weights,
        first_column=part.first_column,
        ranks=part.ranks,
        most_workers=part.most_workers,
    )


@dataclass(eq=False, kw_only=True)
class View(BaseSource):
    """`cells` is the source beneath, which holds the weights and does the reading."""

    change: Change
    width: int
    stored_share: float | None

    @property
    def shape(self) -> Shape:
        return (*self.cells.shape[:COLUMNS], self.width)

    @property
    def density(self) -> float | None:
        return self.stored_share

    @property
    def read_once(self) -> bool:
        return bool(self.cells.read_once)

    @property
    def gives_columns(self) -> bool:
        return bool(self.cells.gives_columns)

    def beside_parts(self, x: Array) -> Array:
        return self.cells.beside_parts(x)  # type: ignore[no-any-return]

    def weighted(self, given: Any) -> Self:
        return self._over(self.cells.weighted(given))

    def counted(self) -> Self:
        return self._over(self.cells.counted())

    def stacked(self) -> Self:
        return self._over(self.cells.stacked())

    def member(self, index: int) -> Self:
        return self._over(self.cells.member(index))

    def detached(self) -> Self:
        return self._over(self.cells.detached())

    def on_host(self) -> Self:
        return self._over(self.cells.on_host())

    def _over(self, source: BaseSource) -> Self:
        shared: dict[str, Any] = {
            "dtype": source.dtype,
            "backend": source.backend,
            "weights": source.weights,
        }
        return replace(self, cells=source, **shared)

    def fold_parts(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], cut: Cut
    ) -> T:
        # A part gives a list, which is empty if none of its columns is selected.
        on_part = partial(self._reader(cut.axis, cut.least).fold, kernel, merge)
        results: list[T] = self.cells.fold_parts(on_part, partial(_merged, merge), cut)
        return results[0]

    def map_parts(self, function: Callable[[Source], Array]) -> Array:
        result: Array = self.cells.map_parts(
            partial(self._reader(ROWS, 1).map, function)
        )
        return result

    def _reader(self, axis: int, least: int) -> _Reader:
        size = math.prod(self.shape) * self.backend.itemsize(self.dtype)
        wanted = slab_bytes(size) if self.density is None else UNKNOWN
        return _Reader(self.change, self.columns, axis, wanted, least)


class _Reader(NamedTuple):
    """Changes a part one slab at a time. It holds no data, so it can be sent off."""

    change: Change
    columns: Columns
    axis: int
    wanted_bytes: int
    least: int

    def slabs(self, part: ArraySource) -> Iterator[ArraySource]:
        length, size = (
            part.shape[self.axis],
            math.prod(part.shape) * part.backend.itemsize(part.dtype),
        )
        step = slab_length(
            length, size // max(length, 1), self.wanted_bytes, self.least
        )
        for span in spans(length, step if size > 2 * self.wanted_bytes else length + 1):
            slab = self.change(part.piece(self.axis, span), self.axis)
            if slab.shape[COLUMNS]:
                yield self.columns.put_on(slab, slab.first_column)

    def fold(
        self,
        kernel: Callable[[Source], T],
        merge: Callable[[T, T], T],
        part: ArraySource,
    ) -> list[T]:
        results: Iterator[list[T]] = ([kernel(slab)] for slab in self.slabs(part))
        return reduce(partial(_merged, merge), results, [])

    def map(self, function: Callable[[Source], Array], part: ArraySource) -> Array:
        return join_rows(map(function, self.slabs(part)), part.shape[ROWS])


def _merged(merge: Callable[[T, T], T], first: list[T], second: list[T]) -> list[T]:
    return [merge(first[0], second[0])] if first and second else first or second
