"""Sparse matrices, which are centred without being made dense or copied.

If at least a fifth of a column is zeros, its mean is at most twice its standard
deviation. It can then be subtracted after a product, with little cancellation. The few
fuller columns are held as a dense matrix and centred before the product. Each block
decides for itself which columns are full.

A GPU forms a covariance or Gram matrix from dense strips, as it does for any dense data. That is
quicker there than a product of two sparse matrices, which may also run out of memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from .._platform.backend import backend_of, cast, namespace, widen
from .._platform.dtypes import float_type_on
from .._platform.host import to_host
from .._platform.sparse import Compressed
from .._platform.sparse_on_device import compressed
from .._platform.standard import Array, DType
from .._platform.tracing import stop_gradient
from .._solve.arithmetic import column_sums, indicator, row_sums
from .._solve.products import product_over_rows, symmetric_product
from .._solve.source import COLUMNS, ROWS, Block, BlockHint, T, spans
from .arrays import ArraySource
from .base import AxisRoles
from .values import take

FULL_SHARE = 0.8
STORED_PER_BLOCK = 2**19

# Above this density, BLAS on dense strips of rows is faster than the sparse product.
DENSE_PRODUCTS_FROM = 0.1
STRIP_VALUES = 2**19


def sparse_source(given: Any) -> SparseSource:
    if len(given.shape) != 2:
        raise ValueError(f"X is sparse with shape {tuple(given.shape)}, and must have two axes.")
    matrix = compressed(given)
    backend = backend_of(matrix.values)
    return SparseSource(matrix, float_type_on(backend, matrix.dtype, "X"), backend)


@dataclass(frozen=True, eq=False, repr=False)
class SparseMinusRankOne:
    """A centred sparse block, which is never formed and only multiplied.

    It stands for `row_factors * (sparse - origin) * column_factors`. In the block's
    full columns the column factors are 0, and `row_factors * dense` takes their place.
    """

    block: SparseBlock
    sparse: Compressed
    origin: Any
    row_factors: Any
    column_factors: Any
    dense: Any
    transposed: bool = False

    ndim = 2
    __array_ufunc__ = None  # This makes numpy hand `ndarray @ self` to `__rmatmul__`.

    @property
    def mT(self) -> SparseMinusRankOne:
        return replace(self, transposed=not self.transposed)

    def __mul__(self, factors: Any) -> SparseMinusRankOne:
        """Scale the rows by a column of factors, or the columns by a row of them."""
        if tuple(factors.shape) != (1, self.sparse.shape[COLUMNS]):
            return replace(self, row_factors=self.row_factors * factors)
        dense = self.dense * factors[:, self.block.full]
        return replace(self, column_factors=self.column_factors * factors, dense=dense)

    def __truediv__(self, divisors: Any) -> SparseMinusRankOne:
        """Divide the columns directly, since a tiny divisor's reciprocal overflows."""
        sparse = self.sparse.with_values(self.sparse.values / self.sparse.at_values(divisors))
        dense = self.dense / divisors[:, self.block.full]
        return replace(self, sparse=sparse, origin=self.origin / divisors, dense=dense)

    def __matmul__(self, other: Any) -> Any:
        full = self.block.full
        if not self.transposed:
            scaled = other * self.column_factors.mT
            product = self.sparse @ scaled
            product -= self.origin @ scaled
            if len(full):
                product += self.dense @ other[full, :]
            product *= self.row_factors
            return product
        scaled, stored = other * self.row_factors, self.block.stored
        product = (self.block.transposed if self.sparse is stored else self.sparse.mT) @ scaled
        product -= self.origin.mT @ (self.row_factors.mT @ other)
        product *= self.column_factors.mT
        product[full, :] = self.dense.mT @ scaled
        return product

    def __rmatmul__(self, other: Any) -> Any:
        return (self.mT @ other.mT).mT

    def square(self) -> Any:
        """Return `self.mT @ self` as a dense matrix."""
        sparse = self.sparse
        full = self.block.full
        dense = self.dense * self.row_factors
        factors = sparse.at_values(self.row_factors) * sparse.at_values(self.column_factors)
        sparse = sparse.with_values(sparse.values * factors)
        left = self.row_factors
        right = self.origin * self.column_factors
        if self.transposed:
            square = _square_less_rank_one(sparse.mT, right.mT, left.mT)
            return square + dense @ dense.mT if len(full) else square
        square = _square_less_rank_one(sparse, left, right)
        border = self.mT @ dense if len(full) else None
        if border is not None:
            square[:, full], square[full, :] = border, border.mT
        return square

    def column_squares(self) -> Any:
        """Return each column's sum of squares, as Σx² - 2mΣx + nm²."""
        sparse, weights = self.sparse, self.row_factors**2
        first, second = (
            (x.mT @ weights).mT for x in (sparse, sparse.with_values(sparse.values**2))
        )
        squares = second - self.origin * (2 * first - self.origin * column_sums(weights))
        squares *= self.column_factors**2
        squares[:, self.block.full] = weights.mT @ self.dense**2
        return squares

    def columns(self, indices: Any) -> Any:
        """Return some columns as a dense matrix. The indices are on the host."""
        values = self.sparse.take(indices, COLUMNS).dense() - take(self.origin, indices)
        values *= take(self.column_factors, indices)
        _, own, of_full = np.intersect1d(indices, to_host(self.block.full), return_indices=True)
        values[:, _beside(values, own)] = take(self.dense, of_full)
        return values * self.row_factors

    def unexplained(self, scores: Any, axes: Any) -> Any:
        """Return each row's sum of `(self - scores @ axes) ** 2`. The row factors must be 1."""
        sparse, kept, width = self.sparse, self.column_factors**2, self.sparse.shape[COLUMNS]
        # A stored value takes the place of a zero, whose square is that of the origin.
        changes = sparse.values * (sparse.values - 2 * sparse.at_values(self.origin))
        whole = sparse.with_values(changes) @ kept.mT + self.origin**2 @ kept.mT
        whole += row_sums(self.dense**2)
        squares = whole - row_sums(scores * (2 * scores - scores @ (axes @ axes.mT)))
        # Where that difference has lost six digits, compute it from the dense row.
        cancelled = to_host(_flagged(squares < 1e-6 * (whole + self.origin**2 @ kept.mT)))
        for span in spans(len(cancelled), max(STRIP_VALUES // width, 1)) if len(cancelled) else ():
            some = _beside(squares, cancelled[span])
            rows = (sparse.take(cancelled[span], ROWS).dense() - self.origin) * self.column_factors
            rows[:, self.block.full] = self.dense[some, :]
            squares[some, :] = row_sums((rows - scores[some, :] @ axes) ** 2)
        return squares


def _flagged(flags: Any) -> Any:
    """Return the indices of the flags that are set in a row or a column, on their device."""
    return namespace(flags).nonzero(flags.reshape(-1))[0]  # type: ignore[attr-defined]


def _beside(array: Any, indices: Any) -> Any:
    backend = backend_of(array)
    return backend.xp.asarray(indices, dtype=None, device=backend.device)


def _square_less_rank_one(matrix: Compressed, left: Any, right: Any) -> Any:
    """Return `A.mT @ A` for `A = matrix - left @ right`."""
    if matrix.stored <= DENSE_PRODUCTS_FROM * math.prod(matrix.shape):
        square: Any = matrix.sparse_square()
    else:
        square = sum(product_over_rows(strip, strip) for strip in _strips(matrix))
    half = (matrix.mT @ left).mT - (left.mT @ left) / 2 * right
    square -= symmetric_product(half, right)
    return square


def _strips(matrix: Compressed) -> Iterator[Array]:
    height, width = matrix.shape
    matrix = matrix if matrix.by_rows else matrix.stored_the_other_way()
    for span in spans(height, max(STRIP_VALUES // width, 256)):
        yield matrix.lines(span).dense()


class SparseBlock(Block):
    """A block of a sparse matrix.

    The source keeps it, so its caches serve every pass.
    """

    @cached_property
    def stored(self) -> Compressed:
        """The matrix without its values in rows of weight 0, to save products."""
        matrix: Compressed = self.values
        if self.weights is None or namespace(self.weights).all(self.weights > 0):
            return matrix
        return matrix.where(matrix.at_values(self.weights > 0))

    @cached_property
    def transposed(self) -> Compressed:
        return self.stored.mT

    @cached_property
    def full(self) -> Any:
        """The indices of the columns that are over four fifths full, by weight."""
        matrix, backend = self.stored, backend_of(self.values.values)
        weights = (
            backend.full((matrix.shape[ROWS], 1), 1.0) if self.weights is None else self.weights
        )
        pattern = matrix.with_values(backend.full((matrix.stored,), 1.0))
        return _flagged(pattern.mT @ weights > FULL_SHARE * column_sums(weights))

    @cached_property
    def _full_columns(self) -> Array:
        matrix, backend = self.stored, backend_of(self.values.values)
        if not len(self.full):
            return backend.full((matrix.shape[ROWS], 0), 0.0)
        return matrix.take(to_host(self.full), COLUMNS).dense()

    def first_row(self) -> Block:
        weights = None if self.weights is None else self.weights[:1, :]
        return SparseBlock(self.values.take(np.arange(1), ROWS), weights)

    def dense(self, dtype: DType) -> Array:
        return self.stored.astype(dtype).dense()

    def shifted(self, origin: Array, unit: Array | None = None) -> Any:
        backend, dtype, full = backend_of(origin), origin.dtype, self.full
        own: Any = self.own_columns(origin)
        matrix, dense = self.stored, self._full_columns
        if unit is not None:
            units: Any = self.own_columns(unit)
            matrix = matrix.with_values(matrix.values / matrix.at_values(units))
            dense = dense / units[:, full]
        ones = backend.full((matrix.shape[ROWS], 1), 1.0, dtype)
        factors = backend.full(own.shape, 1.0, dtype)
        factors[:, full] = backend.full((), 0.0, dtype)
        centred = cast(dense, dtype) - own[:, full]
        return SparseMinusRankOne(self, matrix.astype(dtype), own, ones, factors, centred)

    def magnitudes(self, dtype: DType, allow_nan: bool = False) -> Array:
        values = widen(self.stored.values)
        xp, for_nan = namespace(values), 0.0 if allow_nan else math.inf
        sizes = xp.where(xp.isnan(values), for_nan, xp.abs(values))
        return self.stored.with_values(sizes).column_maxima()

    def missing_counts(self, dtype: DType) -> tuple[Array, Array]:
        matrix, backend = self.stored, backend_of(self.values.values)
        missing = matrix.with_values(indicator(backend.xp.isnan(matrix.values)))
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
        squares = whole - column_sums(cross * right)
        # Where that difference has lost four digits, compute it from the dense column.
        cancelled = to_host(_flagged(squares < 1e-4 * whole))
        for span in spans(len(cancelled), max(STRIP_VALUES // len(left), 1)):
            some, columns = _beside(squares, cancelled[span]), shifted.columns(cancelled[span])
            squares[:, some] = column_sums((columns - left @ right[:, some]) ** 2)
        return squares


@dataclass(eq=False, repr=False)
class SparseSource(ArraySource):
    _blocks: dict[Any, SparseBlock] = field(default_factory=dict, init=False)

    @property
    def density(self) -> float:
        return float(self.storage.stored / max(math.prod(self.shape), 1))

    def flattened(self, axes: AxisRoles) -> SparseSource:
        return replace(self, storage=self.storage.mT)

    def detached(self) -> Self:
        matrix = self.storage.with_values(stop_gradient(self.storage.values))
        return replace(self, storage=matrix, weights=stop_gradient(self.weights))

    def without_ignored_rows(self) -> Self:
        return self

    @cached_property
    def _stored_the_other_way(self) -> Any:
        return self.storage.stored_the_other_way()

    def _stored_along(self, axis: int) -> Any:
        return (
            self.storage if self.storage.by_rows == (axis == ROWS) else self._stored_the_other_way
        )

    def sample(self, count: int = 0) -> Block:
        rows = self._sampled_rows(count)
        matrix = self._stored_along(ROWS).take(np.arange(rows.start, rows.stop, rows.step), ROWS)
        return SparseBlock(matrix, None if self.weights is None else self.weights[rows, :])

    def fold(self, kernel: Callable[[Block], T], merge: Callable[[T, T], T], hint: BlockHint) -> T:
        if not (hint.forms_matrix and self.backend.is_gpu):
            return super().fold(kernel, merge, hint)
        strips = hint._replace(dense_width=self.shape[ROWS + COLUMNS - hint.axis])
        return super().fold(lambda x: kernel(Block(x.values.dense(), *x[1:])), merge, strips)

    def _block(self, axis: int, span: slice) -> Block:
        if (key := (axis, span.start, span.stop)) not in self._blocks:
            matrix, weights = self._stored_along(axis).lines(span), self.weights
            if axis == COLUMNS:
                self._blocks[key] = SparseBlock(matrix, weights, self.first_column + span.start)
            else:
                self._blocks[key] = SparseBlock(
                    matrix, None if weights is None else weights[span, :]
                )
        return self._blocks[key]

    def _schedule(self, hint: BlockHint) -> tuple[list[slice], int]:
        # Make any copy now, or each thread would make its own.
        self._stored_along(hint.axis)
        # scipy's products have no threads of their own, so ours are limited only by
        # memory.
        large = hint.result_size > 2**24
        return super()._schedule(hint._replace(result_size=8 * hint.result_size * large))

    def _step(self, hint: BlockHint) -> int:
        if hint.dense_width:
            return super()._step(hint)
        # Each block adds a result as long as the other axis, so it must hold many more
        # values.
        most = max(STORED_PER_BLOCK, 64 * self.shape[ROWS + COLUMNS - hint.axis]) * (
            64 if self.backend.is_gpu else 1
        )
        length, count = self.shape[hint.axis], math.ceil(self.storage.stored / most)
        # An even number of blocks keeps two threads equally busy.
        count += count % 2 * (count > 1)
        return max(math.ceil(length / max(count, 1)), hint.min_lines, 1)
