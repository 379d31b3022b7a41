"""Sparse matrices, which are centred without being made dense or copied.

Where a fifth of a column is zeros, its mean is at most twice its deviation, and can be
taken off after a product at little cost in digits. The few fuller columns are held as a
dense matrix and centred before. Each block decides for itself.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from .._platform.backend import backend_of, cast, namespace, widen
from .._platform.compressed import Compressed, compressed
from .._platform.host import to_host
from .._platform.standard import Array, DType
from .._platform.tracing import stop_gradient
from .._solve.arithmetic import ones_where, sum_down
from .._solve.source import COLUMNS, ROWS, Block, Cut
from .arrays import ArraySource
from .base import Axes, spans
from .values import float_type_on

FULL_SHARE = 0.8
STORED_PER_BLOCK = 2**19

# Past this share of stored values, BLAS on dense strips beats the sparse product.
DENSE_PRODUCTS_FROM = 0.1
STRIP_VALUES = 2**19


def sparse_source(given: Any) -> SparseSource:
    if len(given.shape) != 2:
        raise ValueError(
            f"X is sparse with shape {tuple(given.shape)}, and must have two axes."
        )
    matrix = compressed(given)
    backend = backend_of(matrix.values)
    return SparseSource(matrix, float_type_on(backend, matrix.dtype, "X"), backend)


@dataclass(frozen=True, eq=False)
class Centred:
    """A sparse block less its origin, with the operators that the solver uses.

    It is `row_factors * (cells - origin) * column_factors`. In the `full` columns,
    where the column factors are 0, `dense` takes the place of the last two terms.
    """

    block: SparseBlock
    cells: Compressed
    origin: Any
    row_factors: Any
    column_factors: Any
    dense: Any
    transposed: bool = False

    __array_ufunc__ = None  # so that `ndarray @ block` comes here

    @property
    def mT(self) -> Centred:
        return replace(self, transposed=not self.transposed)

    def __mul__(self, factors: Any) -> Centred:
        """Scale the rows by a column of factors, or the columns by a row of them."""
        if tuple(factors.shape) != (1, self.cells.shape[COLUMNS]):
            return replace(self, row_factors=self.row_factors * factors)
        dense = self.dense * factors[:, self.block.full]
        return replace(self, column_factors=self.column_factors * factors, dense=dense)

    def __truediv__(self, divisors: Any) -> Centred:
        """Divide the columns. The reciprocal of a tiny divisor would overflow."""
        cells = self.cells.with_values(
            self.cells.values / self.cells.at_values(divisors)
        )
        dense = self.dense / divisors[:, self.block.full]
        return replace(self, cells=cells, origin=self.origin / divisors, dense=dense)

    def __matmul__(self, other: Any) -> Any:
        full = self.block.full
        if not self.transposed:
            scaled = other * self.column_factors.mT
            product = self.cells @ scaled
            product -= self.origin @ scaled
            if len(full):
                product += self.dense @ other[full, :]
            product *= self.row_factors
            return product
        scaled, stored = other * self.row_factors, self.block.stored
        product = (
            self.block.transposed if self.cells is stored else self.cells.mT
        ) @ scaled
        product -= self.origin.mT @ (self.row_factors.mT @ other)
        product *= self.column_factors.mT
        product[full, :] = self.dense.mT @ scaled
        return product

    def __rmatmul__(self, other: Any) -> Any:
        return (self.mT @ other.mT).mT

    def square(self) -> Any:
        """`self.mT @ self`, dense."""
        cells, full, dense = self.cells, self.block.full, self.dense * self.row_factors
        factors = cells.at_values(self.row_factors) * cells.at_values(
            self.column_factors
        )
        cells, left, right = (
            cells.with_values(cells.values * factors),
            self.row_factors,
            self.origin * self.column_factors,
        )
        if self.transposed:
            square = _square_less_rank_one(cells.mT, right.mT, left.mT)
            return square + dense @ dense.mT if len(full) else square
        square, border = (
            _square_less_rank_one(cells, left, right),
            self.mT @ dense if len(full) else None,
        )
        if border is not None:
            square[:, full], square[full, :] = border, border.mT
        return square

    def column_squares(self) -> Any:
        cells, weights = self.cells, self.row_factors**2
        first, second = (
            (x.mT @ weights).mT for x in (cells, cells.with_values(cells.values**2))
        )
        squares = second - self.origin * (2 * first - self.origin * sum_down(weights))
        squares *= self.column_factors**2
        squares[:, self.block.full] = weights.mT @ self.dense**2
        return squares

    def columns(self, indices: Any) -> Any:
        """Some columns, dense. The indices are on the host."""
        values = self.cells.take(indices, COLUMNS).dense() - self.origin[:, indices]
        values *= self.column_factors[:, indices]
        _, own, of_full = np.intersect1d(indices, self.block.full, return_indices=True)
        values[:, own] = self.dense[:, of_full]
        return values * self.row_factors


def _square_less_rank_one(cells: Compressed, left: Any, right: Any) -> Any:
    """`A.mT @ A` for `A = cells - left @ right`."""
    sparse = cells.stored <= DENSE_PRODUCTS_FROM * math.prod(cells.shape)
    square: Any = cells.sparse_square() if sparse else None
    if square is None:
        square = sum(strip.mT @ strip for strip in _strips(cells))
    xp, half = namespace(square), (cells.mT @ left).mT - (left.mT @ left) / 2 * right
    square -= xp.concat([half, right], axis=0).mT @ xp.concat([right, half], axis=0)
    return square


def _strips(cells: Compressed) -> Iterator[Array]:
    (height, width), cells = (
        cells.shape,
        cells if cells.by_rows else cells.stored_the_other_way(),
    )
    for span in spans(height, max(STRIP_VALUES // width, 256)):
        yield cells.lines(span).dense()


class SparseBlock(Block):
    """A source keeps its blocks, so what they work out serves every pass."""

    @cached_property
    def stored(self) -> Compressed:
        """Without the values in rows of weight 0, which then cost no products."""
        cells: Compressed = self.cells
        if self.weights is None or namespace(self.weights).all(self.weights > 0):
            return cells
        return cells.where(cells.at_values(self.weights > 0))

    @cached_property
    def transposed(self) -> Compressed:
        return self.stored.mT

    @cached_property
    def full(self) -> Any:
        """The columns whose stored values have most of the weight."""
        cells, backend = self.stored, backend_of(self.cells.values)
        weights = (
            backend.full((cells.shape[ROWS], 1), 1.0)
            if self.weights is None
            else self.weights
        )
        pattern = cells.with_values(backend.full((cells.stored,), 1.0))
        return np.flatnonzero(
            to_host(pattern.mT @ weights > FULL_SHARE * sum_down(weights))
        )

    @cached_property
    def _full_columns(self) -> Array:
        cells, backend = self.stored, backend_of(self.cells.values)
        if not len(self.full):
            return backend.full((cells.shape[ROWS], 0), 0.0)
        return cells.take(self.full, COLUMNS).dense()

    def first_row(self) -> Block:
        weights = None if self.weights is None else self.weights[:1, :]
        return SparseBlock(self.cells.take(np.arange(1), ROWS), weights)

    def dense(self, dtype: DType) -> Array:
        return self.stored.astype(dtype).dense()

    def shifted(self, origin: Array, unit: Array | None = None) -> Any:
        backend, dtype, full = backend_of(origin), origin.dtype, self.full
        own: Any = self.own(origin)
        cells, dense = self.stored, self._full_columns
        if unit is not None:
            units: Any = self.own(unit)
            cells = cells.with_values(cells.values / cells.at_values(units))
            dense = dense / units[:, full]
        ones, factors = (
            backend.full((cells.shape[ROWS], 1), 1.0, dtype),
            backend.full(own.shape, 1.0, dtype),
        )
        factors[:, full] = backend.full((), 0.0, dtype)
        centred = cast(dense, dtype) - own[:, full]
        return Centred(self, cells.astype(dtype), own, ones, factors, centred)

    def sizes(self, dtype: DType, holes: bool = False) -> Array:
        values = widen(self.stored.values)
        xp, for_nan = namespace(values), 0.0 if holes else math.inf
        sizes = xp.where(xp.isnan(values), for_nan, xp.abs(values))
        return self.stored.with_values(sizes).column_maxima()

    def missing_counts(self, dtype: DType) -> tuple[Array, Array]:
        cells, backend = self.stored, backend_of(self.cells.values)
        missing = cells.with_values(ones_where(backend.xp.isnan(cells.values)))
        by_row, by_column = (
            x @ backend.full((x.shape[COLUMNS], 1), 1.0) for x in (missing, missing.mT)
        )
        return by_row, by_column.mT

    def product(self, left: Any, right: Any) -> Any:
        return left.square() if right is left else (right.mT @ left).mT

    def column_squares(self, shifted: Any, ones: Any) -> Any:
        return shifted.column_squares()

    def residual_squares(self, shifted: Any, left: Any, right: Any) -> Any:
        whole = shifted.column_squares()
        cross = 2 * (shifted.mT @ left).mT - (left.mT @ left) @ right
        squares = whole - sum_down(cross * right)
        # Where that difference has lost four digits, the column is made dense.
        cancelled = np.flatnonzero(to_host(squares < 1e-4 * whole))
        for span in spans(len(cancelled), max(STRIP_VALUES // len(left), 1)):
            some = cancelled[span]
            squares[:, some] = sum_down(
                (shifted.columns(some) - left @ right[:, some]) ** 2
            )
        return squares


@dataclass(eq=False)
class SparseSource(ArraySource):
    _blocks: dict[Any, SparseBlock] = field(default_factory=dict, init=False)

    @property
    def density(self) -> float:
        return float(self.cells.stored / max(math.prod(self.shape), 1))

    def flattened(self, axes: Axes) -> SparseSource:
        return replace(self, cells=self.cells.mT)

    def detached(self) -> Self:
        cells = self.cells.with_values(stop_gradient(self.cells.values))
        return replace(self, cells=cells, weights=stop_gradient(self.weights))

    def without_ignored_rows(self) -> Self:
        return self

    @cached_property
    def _stored_the_other_way(self) -> Any:
        return self.cells.stored_the_other_way()

    def _stored_along(self, axis: int) -> Any:
        return (
            self.cells
            if self.cells.by_rows == (axis == ROWS)
            else self._stored_the_other_way
        )

    def sample(self, count: int = 0) -> Block:
        rows = self._sampled_rows(count)
        cells = self._stored_along(ROWS).take(np.arange(self.shape[ROWS])[rows], ROWS)
        return SparseBlock(
            cells, None if self.weights is None else self.weights[rows, :]
        )

    def _block(self, axis: int, span: slice) -> Block:
        if (key := (axis, span.start, span.stop)) not in self._blocks:
            cells, weights = self._stored_along(axis).lines(span), self.weights
            if axis == COLUMNS:
                self._blocks[key] = SparseBlock(
                    cells, weights, self.first_column + span.start
                )
            else:
                self._blocks[key] = SparseBlock(
                    cells, None if weights is None else weights[span, :]
                )
        return self._blocks[key]

    def _schedule(self, cut: Cut) -> tuple[list[slice], int]:
        self._stored_along(cut.axis)  # before any threads would each make that copy
        # scipy's products have no threads of their own, so only memory limits ours.
        large = cut.result_cells > 2**24
        return super()._schedule(
            cut._replace(result_cells=8 * cut.result_cells * large)
        )

    def _step(self, cut: Cut) -> int:
        if cut.dense_width:
            return super()._step(cut)
        # Each block pays for a result as long as the other axis.
        most = max(STORED_PER_BLOCK, 64 * self.shape[ROWS + COLUMNS - cut.axis]) * (
            64 if self.backend.accelerated else 1
        )
        length, count = self.shape[cut.axis], math.ceil(self.cells.stored / most)
        count += count % 2 * (count > 1)  # to keep two threads level
        return max(math.ceil(length / max(count, 1)), cut.least, 1)
