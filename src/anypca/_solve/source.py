"""What the solver asks of any input: to run a function over its blocks."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

from .._platform.backend import Backend, cast, namespace, widen
from .._platform.buffers import subtract_row
from .._platform.standard import Array, DType, Shape
from .arithmetic import max_down, product_over_rows, sum_down
from .weights import Mass

T = TypeVar("T")
ROWS, COLUMNS = -2, -1

# With fewer cells, the time goes to calls and not to arithmetic.
FEW_CELLS = 2**16


class Block(NamedTuple):
    """Some whole rows or some whole columns. Sparse blocks override the methods."""

    cells: Any
    weights: Array | None  # of its rows, (..., m, 1), in the widest float
    first_column: int = 0

    def own(self, per_column: Array) -> Array:
        """This block's part of a value for each column of the source."""
        first, width = self.first_column, self.cells.shape[COLUMNS]
        whole = width == per_column.shape[COLUMNS]
        return per_column if whole else per_column[..., first : first + width]

    def first_row(self) -> Block:
        weights = None if self.weights is None else self.weights[..., :1, :]
        return self._replace(cells=self.cells[..., :1, :], weights=weights)

    def dense(self, dtype: DType) -> Array:
        cells = cast(self.cells, dtype)
        if self.weights is None:
            return cells
        # A row of weight 0 is dropped, whatever it holds.
        return namespace(cells).where(self.weights > 0, cells, 0.0)

    def shifted(self, origin: Array, unit: Array | None = None) -> Array:
        """`cells / unit - origin`, in the type of the origin."""
        if unit is not None:
            scaled = self.dense(unit.dtype) / self.own(unit)
            return cast(scaled - self.own(origin), origin.dtype)
        cells = self.dense(origin.dtype)
        return subtract_row(cells, self.own(origin), overwrite=cells is not self.cells)

    def sizes(self, dtype: DType, holes: bool = False) -> Array:
        """The largest magnitude in each column. NaN is infinite, or 0 with `holes`."""
        cells = self.dense(dtype)
        xp, for_nan = namespace(cells), 0.0 if holes else math.inf
        return max_down(xp.where(xp.isnan(cells), for_nan, xp.abs(cells)))

    def missing_counts(self, dtype: DType) -> tuple[Array, Array]:
        """How many NaN each row and each column has, among rows of positive weight."""
        cells = self.dense(dtype)
        xp = namespace(cells)
        missing = xp.isnan(cells)
        by_row, by_column = (
            xp.count_nonzero(missing, axis=i, keepdims=True) for i in (COLUMNS, ROWS)
        )
        return widen(by_row), widen(by_column)

    def product(self, left: Array, right: Array) -> Array:
        """`left.mT @ right`, where either may be a shifted block."""
        return product_over_rows(left, right)

    def column_squares(self, shifted: Array, ones: Array) -> Array:
        return product_over_rows(ones, shifted * shifted)

    def residual_squares(self, shifted: Array, left: Array, right: Array) -> Array:
        """The column sums of `(shifted - left @ right) ** 2`."""
        return sum_down((shifted - left @ right) ** 2)


class Cut(NamedTuple):
    """How a kernel would like the data cut up. The source has the last word."""

    axis: int
    dtype: DType  # of the work
    least: int = 1  # lines in a block, for its product to outweigh adding it up
    result_cells: int = 0  # that each thread would hold
    dense_width: int = 0  # of the work, where that is dense whatever the source is


class Source(Protocol):
    """Rows of any kind. It owns block sizes, threads and clusters.

    A *part* is a source in memory, and so is cheap to read again. Kernels and merges
    must pickle, and a merge may write into its first argument.
    """

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType:
        """The float that the cells count as."""

    @property
    def backend(self) -> Backend: ...
    @property
    def read_once(self) -> bool:
        """Whether a fit of tall data has promised to take a single pass."""

    @property
    def in_memory(self) -> bool:
        """Whether a pass costs nothing but its arithmetic."""

    @property
    def density(self) -> float | None:
        """The share of cells that are stored, if they are sparse."""

    def epsilons(self) -> Array:
        """Of the float that each column was stored in, (1, d)."""

    @property
    def gives_columns(self) -> bool:
        """Whether a block can hold whole columns, as the Gram route needs."""

    def row_weights(self) -> Array | None: ...
    def mass(self) -> Mass: ...
    def without_ignored_rows(self) -> Source:
        """The same sums, without products for rows of weight 0, where that is cheap."""

    @property
    def has_sample(self) -> bool:
        """Whether it is a part."""

    def sample(self, count: int = 0) -> Block:
        """Evenly spaced rows of a part: about so many, or else 2√n."""

    def require_finite(self, sizes: Array, remedy: str) -> None:
        """Name the first column whose size is not finite."""

    def fold(
        self, kernel: Callable[[Block], T], merge: Callable[[T, T], T], cut: Cut
    ) -> T: ...
    def fold_parts(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], cut: Cut
    ) -> T: ...
    def map(self, kernel: Callable[[Block], Array], cut: Cut) -> Array:
        """The results of the kernel, joined along the axis of the cut."""

    def map_parts(self, function: Callable[[Source], Array]) -> Array:
        """A function of whole rows, joined: lazily, if the source is lazy."""

    def passes(self, cut: Cut) -> AbstractContextManager[None]:
        """Surrounds several folds that have only small products in between."""


def total(
    source: Source, kernel: Callable[[Block], list[Array]], cut: Cut
) -> list[Array]:
    """The sums over all blocks, in the widest float, of the arrays returned."""
    return [widen(each) for each in source.fold(kernel, added, cut)]


def added(totals: list[Array], terms: list[Array]) -> list[Array]:
    for index, term in enumerate(terms):
        totals[index] = widen(totals[index])
        totals[index] += term
    return totals
