"""Checking that a source which is read several times gives the same rows each time.

Each read is reduced to a *fingerprint*: four weighted sums of each column. The first has equal
weights, and shows other rows. The others have random weights that go by a row's position, and show
another order. Sums do not depend on how a read is cut up, and can allow for rounding, which a
query that adds on several threads does not repeat.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._platform.backend import cast, namespace
from .._platform.host import move, to_host
from .._platform.sparse import Compressed
from .._solve.products import product_over_rows
from .._solve.source import COLUMNS, ROWS, Source
from .memory import in_memory

Fingerprint = NDArray[np.float64]  # (4, d)

PERIOD = 8191  # The weights repeat after this many rows. A prime lines up with no batch size.
# Two sums may differ by this many ε of their size. By chance a size is now and then far too small,
# so some share of the columns must differ.
ROUNDINGS, CHANGED_SHARE = 1000, 0.01
# Files and arrays have an order of their own, and are quick to read. So only one row in so many is
# summed, as long as that leaves enough of them.
STRIDE, LEAST_ROWS = 64, 16


def stride_for(rows: int) -> int:
    return max(min(STRIDE, rows // LEAST_ROWS), 1)


@dataclass
class Reads:
    """What the reads of one source have shown so far."""

    first: Fingerprint | None = None
    order_varies: bool = False
    order_matters: bool = False

    def checked(
        self, source: Source, arrays: Iterable[Any], axis: int, stride: int, by_position: bool
    ) -> Iterator[Any]:
        """Pass on the slabs of one read along an axis, and `add` it at the end."""
        prints: list[Fingerprint] = []
        start = 0
        for array in arrays:
            slab = in_memory(array, masks_allowed=True)
            own = fingerprint(slab, start, stride)
            prints = [prints[0] + own] if prints and axis == ROWS else [*prints, own]
            start += slab.shape[ROWS] * (axis == ROWS)
            yield array
        if prints:
            self.add(source, np.concatenate(prints, axis=COLUMNS), by_position)

    def add(self, source: Source, found: Fingerprint, by_position: bool) -> None:
        """Compare a read with the first. `by_position` says that it matched rows by position."""
        first = self.first = found if self.first is None else self.first
        epsilon = float(source.backend.xp.max(source.epsilons()))
        sizes = abs(first[1:]).sum(axis=0) + abs(first) * [[1], [0], [0], [0]]
        differ = abs(found - first) > ROUNDINGS * max(epsilon, 1e-12) * sizes
        other_rows, other_order = (
            x.any(axis=0).mean() > CHANGED_SHARE for x in np.split(differ, [1])
        )
        self.order_varies |= bool(other_order)
        self.order_matters |= by_position
        if other_rows or (self.order_varies and self.order_matters):
            what = "other values, or its rows in another order" if other_rows else "another order"
            raise ValueError(
                f"This call reads X more than once, and a later read gave {what}. That happens to "
                "a query that groups, joins, shuffles or samples, and to a file that is being "
                "written. Sort the query or fix its seed, or collect or persist it first."
            )


def fingerprint(slab: Source, first_row: int, stride: int) -> Fingerprint:
    """Return a slab's terms of the sums, over all matrices of a stack. NaN counts as 0."""
    backend, values, (*_, m, d) = slab.backend, slab.storage, slab.shape
    rows = range(-first_row % stride, m, stride)
    if not (rows and d):
        return np.zeros((4, d))
    start, table = (first_row + rows[0]) // stride % PERIOD, _weights(backend.itemsize(slab.dtype))
    if start + len(rows) > len(table):
        table = np.tile(table, (len(rows) // len(table) + 2, 1))
    weights = move(table[start : start + len(rows)], backend, slab.dtype)
    if isinstance(values, Compressed):
        values = values.take(np.array(rows), ROWS).astype(slab.dtype)
        return to_host(values.with_values(_finite(values.values)).mT @ weights).T.astype(float)
    values = cast(values[..., rows[0] :: stride, :], slab.dtype)
    sums = to_host(product_over_rows(values, weights))
    if np.isnan(sums).any():
        sums = to_host(product_over_rows(_finite(values), weights))
    return sums.reshape(-1, d, 4).sum(axis=0, dtype=float).T  # type: ignore[no-any-return]


def _finite(values: Any) -> Any:
    return namespace(values).where(namespace(values).isfinite(values), values, 0.0)


@cache
def _weights(itemsize: int) -> NDArray[Any]:
    period = np.c_[np.ones(PERIOD), np.random.default_rng(0).normal(size=(PERIOD, 3))]
    return np.tile(period, (5, 1)).astype(f"f{itemsize}", order="F")  # Products take half as long.
