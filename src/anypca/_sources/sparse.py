"""scipy.sparse matrices, which are centred without being made dense.

Where a column is at least half zeros, its mean is no larger than its deviation, and
can be taken off after a product at no cost in digits. Fuller columns are centred
before, which at most doubles what they store. Each block decides for itself.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._platform.backend import NUMPY
from .._platform.standard import DType
from .._solve.source import COLUMNS, ROWS, Block, Cut
from .arrays import ArraySource
from .base import Axes
from .values import float_type

STORED_CELLS_PER_BLOCK = 2**19

# Past this share of stored cells, BLAS on dense strips beats the sparse product.
DENSE_PRODUCTS_FROM = 0.1
STRIP_CELLS = 2**19


def is_sparse(given: object) -> bool:
    module = sys.modules.get("scipy.sparse")
    return module is not None and bool(module.issparse(given))


def sparse_source(given: Any) -> SparseSource:
    matrix = sys.modules["scipy.sparse"].csr_array(given)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return SparseSource(matrix, float_type(matrix.dtype, "X"), NUMPY)


@dataclass(frozen=True, eq=False)
class Shifted:
    """The matrix `cells - left @ right`, with the operators that the core uses."""

    cells: Any
    left: Any  # a column, or a few
    right: Any  # as many rows

    __array_ufunc__ = None  # so that `ndarray @ block` comes here

    @property
    def mT(self) -> Shifted:
        return Shifted(self.cells.T, self.right.T, self.left.T)

    def __mul__(self, factors: Any) -> Shifted:
        """Scale the rows by a column of factors, or the columns by a row of them."""
        diagonal = sys.modules["scipy.sparse"].diags_array(factors.ravel())
        if factors.shape == self.right.shape:
            return Shifted(self.cells @ diagonal, self.left, self.right * factors)
        return Shifted(diagonal @ self.cells, self.left * factors, self.right)

    def __truediv__(self, divisors: Any) -> Shifted:
        """Divide the columns. The reciprocal of a tiny divisor would overflow."""
        cells = _with_values(
            self.cells, self.cells.data / divisors[0, self.cells.indices]
        )
        return Shifted(cells, self.left, self.right / divisors)

    def __matmul__(self, dense: Any) -> Any:
        return self.cells @ dense - self.left @ (self.right @ dense)

    def __rmatmul__(self, dense: Any) -> Any:
        return (self.mT @ dense.T).T

    def square(self) -> Any:
        """`self.mT @ self`, dense."""
        height, width = self.cells.shape
        if self.cells.nnz > DENSE_PRODUCTS_FROM * height * width:
            cells, step = self.cells.tocsr(), max(STRIP_CELLS // width, 256)
            strips = (cells[i : i + step].toarray() for i in range(0, height, step))
            square = sum(strip.T @ strip for strip in strips)
        else:
            square = _sparse_square(self.cells)
        half = (self.left.T @ self.cells) - (self.left.T @ self.left) / 2 * self.right
        square -= np.concat([half, self.right]).T @ np.concat([self.right, half])
        return square

    def column_squares(self) -> Any:
        cross = 2 * (self.left.T @ self.cells) - (self.left.T @ self.left) @ self.right
        shifts = np.sum(cross * self.right, axis=0, keepdims=True)
        return (self.cells * self.cells).sum(axis=0) - shifts


def _sparse_square(cells: Any, panels: int = 4) -> Any:
    """`cells.T @ cells`, from its upper block triangle."""
    width, by_column = cells.shape[1], cells.tocsc()
    square, step = np.empty((width, width)), -(-width // panels)
    for start in range(0, width, step):
        panel, later = slice(start, start + step), slice(start, None)
        part = (by_column[:, panel].T @ by_column[:, later].tocsr()).toarray()
        square[panel, later], square[later, panel] = part, part.T
    return square


class SparseBlock(Block):
    def stored(self) -> Any:
        """The cells in float64, with zeros in the rows of weight 0."""
        cells = self.cells.astype(np.float64, copy=False)
        if self.weights is None:
            return cells
        return _with_values(cells, np.where(self._cell_weights() > 0, cells.data, 0.0))

    def _cell_weights(self) -> Any:
        weights: Any = self.weights
        return np.repeat(weights[:, 0], np.diff(self.cells.indptr))

    def dense(self, dtype: DType) -> Any:
        return self.stored().toarray().astype(dtype, copy=False)

    def shifted(self, origin: Any, unit: Any = None) -> Any:
        cells, (height, width) = self.stored(), self.cells.shape
        if unit is not None:
            units: Any = self.own(unit)
            cells = _with_values(cells, cells.data / units[0][cells.indices])
        weights = None if self.weights is None else self._cell_weights()
        total = height if self.weights is None else NUMPY.xp.sum(self.weights)
        full = np.bincount(cells.indices, weights, minlength=width) > float(total) / 2
        origin, ones = self.own(origin), np.ones((height, 1))
        if np.any(full):
            csr_array = type(cells)
            cells = cells - csr_array(ones) @ csr_array(np.where(full, origin, 0.0))
        return Shifted(cells, ones, np.where(full, 0.0, origin))

    def sizes(self, dtype: DType, holes: bool = False) -> Any:
        cells = self.stored()
        sizes = np.zeros((1, cells.shape[COLUMNS]))
        (np.fmax if holes else np.maximum).at(sizes[0], cells.indices, abs(cells.data))
        return sizes

    def missing_counts(self, dtype: DType) -> tuple[Any, Any]:
        cells = self.stored()
        missing = _with_values(cells, np.isnan(cells.data).astype(float))
        return missing.sum(axis=1)[:, None], missing.sum(axis=0)[None, :]

    def product(self, left: Any, right: Any) -> Any:
        return left.square() if right is left else left.mT @ right

    def column_squares(self, shifted: Any, ones: Any) -> Any:
        return shifted.column_squares()

    def residual_squares(self, shifted: Any, left: Any, right: Any) -> Any:
        left, right = np.hstack([shifted.left, left]), np.vstack([shifted.right, right])
        squares = Shifted(shifted.cells, left, right).column_squares()
        # Where that difference has lost four digits, the column is made dense.
        cancelled = np.flatnonzero(squares < 1e-4 * shifted.column_squares())
        cells, step = shifted.cells.tocsc(), max(STRIP_CELLS // len(left), 1)
        for start in range(0, len(cancelled), step):
            some = cancelled[start : start + step]
            residuals = cells[:, some].toarray() - left @ right[:, some]
            squares[0, some] = np.sum(residuals**2, axis=0)
        return squares


@dataclass(eq=False)
class SparseSource(ArraySource):
    @property
    def density(self) -> float:
        return float(self.cells.nnz / max(self.shape[ROWS] * self.shape[COLUMNS], 1))

    def flattened(self, axes: Axes) -> SparseSource:
        return sparse_source(self.cells.T)

    @cached_property
    def _by_column(self) -> Any:
        return self.cells.tocsc()

    def _block(self, axis: int, span: slice) -> Block:
        if axis == COLUMNS:
            first = self.first_column + span.start
            return SparseBlock(self._by_column[:, span].tocsr(), self.weights, first)
        weights = None if self.weights is None else self.weights[span, :]
        return SparseBlock(self.cells[span], weights)

    def _schedule(self, cut: Cut) -> tuple[list[slice], int]:
        # Sparse products have no threads of their own, so only memory limits ours.
        large = cut.result_cells > 2**24
        return super()._schedule(
            cut._replace(result_cells=8 * cut.result_cells * large)
        )

    def _step(self, cut: Cut) -> int:
        if cut.dense_width:
            return super()._step(cut)
        step = self.shape[cut.axis] * STORED_CELLS_PER_BLOCK // max(self.cells.nnz, 1)
        return int(max(step, cut.least, 1))


def _with_values(cells: Any, values: Any) -> Any:
    return type(cells)((values, cells.indices, cells.indptr), shape=cells.shape)
