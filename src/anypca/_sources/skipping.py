"""missing="skip": finding the columns and the rows that are wholly NaN."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from .._platform.backend import cast, namespace
from .._platform.host import to_host
from .._platform.standard import Array, DType
from .._platform.tracing import is_recorded, needed_value
from .._solve.source import COLUMNS, ROWS, Block, Cut, Source
from .dask import DaskSource
from .gathered import selected
from .layout import Layout
from .table import Table

Seen = tuple[list[Array], Array]  # rows with values, by block; columns with values


def without_empty(source: Table, layout: Layout) -> tuple[Table, Layout]:
    """Takes one read of the features of positive weight, and drops the empty ones."""
    if is_recorded(source.cells):
        needed_value(source.backend.xp.sum(source.cells), 'missing="skip"')
    weighed = replace(layout, empty=None)
    source = source.counted() if isinstance(source, DaskSource) else source
    cut = Cut(ROWS, source.dtype, dense_width=source.shape[COLUMNS])
    rows, columns = source.fold(partial(_seen, source.dtype), _merged, cut)
    counted = cast(source.backend.xp.concat(rows, axis=ROWS), source.backend.wide)
    given = source.row_weights()
    source = source.weighted((counted if given is None else counted * given)[:, 0])

    seen, empty = to_host(columns)[0], np.zeros(layout.width, bool)
    if not seen.any():
        return source, layout
    empty[weighed.kept] = ~seen
    if layout.empty is not None:
        if (filled := layout.empty & ~empty).any():
            raise ValueError(
                f"X has values at {layout.name(int(filled.argmax()))}, which the "
                'stream\'s first rows lack. missing="skip" takes only features that '
                "are NaN in every row."
            )
        empty = layout.empty
    kept = ~empty[weighed.kept].ravel()
    layout = replace(layout, empty=empty)
    source = source if kept.all() else selected(source, np.flatnonzero(kept))
    return replace(source, describe=layout.describe), layout


def without_empty_rows(part: Source) -> Source:
    """A part in memory, with weight 0 on the rows that have no values."""
    assert isinstance(part, Table)
    cut = Cut(ROWS, part.dtype, dense_width=part.shape[COLUMNS])
    flags = part.map(lambda block: _seen(part.dtype, block)[0][0], cut)
    return replace(part, weights=cast(flags, part.backend.wide))


def _seen(dtype: DType, block: Block) -> Seen:
    cells = block.dense(dtype)
    xp = namespace(cells)
    seen = ~xp.isnan(cells)
    seen = seen if block.weights is None else seen & (block.weights > 0)
    return [xp.any(seen, axis=COLUMNS, keepdims=True)], xp.any(
        seen, axis=ROWS, keepdims=True
    )


def _merged(first: Seen, second: Seen) -> Seen:
    return first[0] + second[0], first[1] | second[1]
