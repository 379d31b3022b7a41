"""The n×n Gram operator AAᵀ, for data with more columns than rows.

It has the same nonzero eigenvalues as the covariance, and its eigenvector u gives the
component Aᵀu / σ. The data is read in blocks of columns. Each is shifted by the rounded
mean, and the rest of the mean is projected out on the n×n side, where that is cheap.
"""

from __future__ import annotations

from functools import cached_property, partial
from typing import NamedTuple

from ..._platform.backend import cast, namespace, widen
from ..._platform.buffers import compact
from ..._platform.jit import jittable
from ..._platform.standard import Array, DType
from ..._platform.tracing import known_true
from ..arithmetic import diagonal, row_maxima, row_sums, safe_divide, safe_sqrt
from ..eigensolvers.eigenpairs import Eigenpairs
from ..eigensolvers.orthonormal import completed
from ..moments.dither import (
    OFFSET_SHARE,
    dither_pattern,
    gram_rounding_sensitivity,
)
from ..moments.request import ROWS_PER_COLUMN
from ..moments.standardise import Standardised
from ..precision import Precision, products_for
from ..products import matmul, product_over_rows, square_in_slices, symmetric_product
from ..source import COLUMNS, ROWS, Block, BlockHint, Source, sum_over_blocks
from .base import LINES_PER_VECTOR, NULL_DEVIATION, rounding_variance, storage_rounding_bound


class ColumnReader(NamedTuple):
    """Turns a block into columns of A, apart from each row's factor in `Gram.gains`."""

    origin: Array
    unit: Array | None
    factor: Array | None
    row_factors: Array | None = None  # This is a dither, which the caller undoes.

    def __call__(self, block: Block) -> Array:
        columns = block.shifted(self.origin, self.unit)
        if self.factor is not None:
            columns *= block.own_columns(self.factor)
        if self.row_factors is not None:
            columns *= self.row_factors
        return columns


class Gram:
    """The Gram matrix of a source. Unless it is `explicit`, each product is a pass."""

    name = "gram_eigh"

    def __init__(
        self, source: Source, explicit: bool, precision: Precision, data: Standardised
    ) -> None:
        self.source, self.explicit = source, explicit
        self.precision, self.data, self.order = precision, data, source.shape[ROWS]
        self.in_slices = explicit and precision.in_slices
        self.uniform = data.is_uniform

    @cached_property
    def sqrt_weights(self) -> Array:
        """These make a unit vector. Projecting it out centres the rows."""
        if (weights := self.source.weights) is None:
            return self.source.backend.full((1, self.order), self.order**-0.5)
        return safe_sqrt(weights.mT / self.data.moments.weight_sums.total)

    @cached_property
    def gains(self) -> Array:
        """These scale each row by its weight, and by any factor that all columns share."""
        return self.sqrt_weights * (row_maxima(self.data.factor) if self.uniform else 1.0)

    @cached_property
    def matrix(self) -> Array:
        if self.in_slices:  # These products have no rounding to dither.
            read, gains = self._reader(self.source.dtype), self.gains
        else:
            read, gains = self._dithered_reader(self.precision.product_dtype)
        order = self.order
        hint = BlockHint(
            COLUMNS, read.origin.dtype, ROWS_PER_COLUMN * order, order**2, forms_matrix=True
        )
        kernel = partial(_square, read, self.in_slices)
        (matrix,) = sum_over_blocks(self.source, kernel, hint)
        matrix *= gains
        matrix *= gains.mT
        if self.data.centred:  # This projects a unit vector out of both sides.
            along = self.sqrt_weights @ matrix
            along -= along @ self.sqrt_weights.mT / 2 * self.sqrt_weights
            matrix -= symmetric_product(along, self.sqrt_weights + 0 * along)
        return matrix

    def diagonal(self) -> Array:
        if self.explicit:
            return diagonal(self.matrix)
        return self.sqrt_weights**2 * row_sums(self.data.variances)

    def rounding_sensitivity(self) -> Array:
        if self.in_slices:
            return 0 * self.gains
        return gram_rounding_sensitivity(self.diagonal(), self.data.variances)

    def times(self, vectors: Array) -> Array:
        if self.explicit:
            return vectors @ self.matrix
        return self._pass(vectors, self.precision.product_dtype, inner=False)[0]

    def projected(self, vectors: Array) -> tuple[Array, Array]:
        image, inner = self._pass(vectors, vectors.dtype, inner=True)
        return image, inner

    def residual(self, vectors: Array) -> Array:
        known = [vectors, self.sqrt_weights] if self.data.centred else [vectors]
        known_rows = namespace(vectors).concat(known, axis=-2)
        kernel = partial(_residuals, self._reader(vectors.dtype), self.gains, known_rows)
        return sum_over_blocks(self.source, kernel, BlockHint(COLUMNS, vectors.dtype))[0]

    def rounding_along(self, vectors: Array, largest: Array | float = 1.0) -> Array:
        dtype = vectors.dtype if self.in_slices else self.precision.product_dtype
        data = self.data
        mixes = self._to_data(vectors, dtype, self.gains)
        sizes = (data.rounding, safe_sqrt(data.variances))
        kernel = partial(_norms, self._reader(dtype), mixes, *sizes)
        lengths, squares, *sums = sum_over_blocks(self.source, kernel, BlockHint(COLUMNS, dtype))
        typical = safe_sqrt(safe_divide(squares, lengths))
        aligned, reach = (safe_divide(x, safe_sqrt(lengths)) for x in sums)
        return rounding_variance(typical, aligned, reach, data.moments.weight_sums.rows, largest)

    def null_share(self, data: Standardised) -> Array | float:
        return NULL_DEVIATION

    def rounding_bound(self) -> Array:
        return storage_rounding_bound(self.data)

    def axes(self, pairs: Eigenpairs) -> Array:
        """Map eigenvectors u to components Aᵀu / σ, in one more pass."""
        dtype, count = self._dtype_of_axes(pairs.values), pairs.values.shape[-2]
        mixes = self._to_data(
            safe_divide(pairs.vectors, safe_sqrt(pairs.values)), dtype, self.gains
        )
        kernel = partial(_mixed, self._reader(dtype), mixes)
        hint = BlockHint(COLUMNS, dtype, 2 * count, count * self.data.moments.width)
        axes = self.source.map(kernel, hint)
        return completed(axes, pairs.values)

    def _dtype_of_axes(self, variances: Array) -> DType:
        """For float32 data, take float64 only for variances that needed refining.

        Float32 turns an axis by about ε σ₁ / σ. `orthonormal` removes the part along
        stronger axes, and the rest is too little to show in a residual.
        """
        source, precision = self.source, self.precision
        # A GPU that formed the matrix in float64 would lose more by waiting for the variances.
        stays = source.density is not None or (source.backend.is_gpu and not self.in_slices)
        if precision.is_mixed or stays or products_for(source, source.dtype) == variances.dtype:
            return precision.product_dtype
        largest = variances[..., : min(variances.shape[-2], 1), :]
        large = variances > precision.refine_below * largest
        return self.source.dtype if known_true(large | (variances == 0)) else variances.dtype

    def _pass(self, vectors: Array, dtype: DType, inner: bool) -> list[Array]:
        """Read the columns once, for the products that `projected` returns."""
        count, (read, gains) = vectors.shape[-2], self._dithered_reader(dtype)
        kernel = partial(_products, read, self._to_data(vectors, dtype, gains), inner)
        hint = BlockHint(COLUMNS, dtype, LINES_PER_VECTOR * count, count * self.order)
        image, *others = sum_over_blocks(self.source, kernel, hint)
        return [self._centred(image * gains), *others]

    def _reader(self, dtype: DType) -> ColumnReader:
        factor = None if self.uniform else cast(self.data.factor, dtype)
        # Dither only if the data is centred, since centring is what removes the shift
        # again.
        origin, _ = self.data.origin(dtype, dithered=self.data.centred)
        return ColumnReader(origin, self.data.moments.unit, factor)

    def _dithered_reader(self, dtype: DType) -> tuple[ColumnReader, Array]:
        """Return a reader, and the factors that turn its rows into those of A."""
        backend, read = self.source.backend, self._reader(dtype)
        if not (dtype == backend.xp.float32 or (self.explicit and self.precision.is_dithered)):
            return read, self.gains
        factors = cast(1 + OFFSET_SHARE * dither_pattern(backend, self.order), dtype)
        return read._replace(row_factors=factors), self.gains / widen(factors).mT

    def _centred(self, vectors: Array) -> Array:
        if not self.data.centred:
            return vectors
        return vectors - (vectors @ self.sqrt_weights.mT) * self.sqrt_weights

    def _to_data(self, vectors: Array, dtype: DType, gains: Array) -> Array:
        """Return M, (n, m), such that `M.mT @ read(block)` is `vectors @ A`."""
        return compact((self._centred(vectors) * gains).mT, dtype)


@jittable
def _square(read: ColumnReader, in_slices: bool, block: Block) -> list[Array]:
    columns = read(block).mT
    return [square_in_slices(columns)[0] if in_slices else block.product(columns, columns)]


@jittable
def _mixed(read: ColumnReader, mixes: Array, block: Block) -> Array:
    return matmul(mixes.mT, read(block))


@jittable
def _products(read: ColumnReader, mixes: Array, inner: bool, block: Block) -> list[Array]:
    columns = read(block).mT
    scores = matmul(columns, mixes)
    image = block.product(scores, columns)
    return [image, product_over_rows(scores, scores)] if inner else [image]


def _residuals(read: ColumnReader, gains: Array, vectors: Array, block: Block) -> list[Array]:
    columns = read(block) * gains.mT
    return [row_sums(block.residual_squares(columns, vectors.mT, vectors @ columns))]


def _norms(
    read: ColumnReader, mixes: Array, rounding: Array, deviations: Array, block: Block
) -> list[Array]:
    axes = namespace(mixes).abs(widen(_mixed(read, mixes, block)))
    rounding, deviations = (block.own_columns(x).mT for x in (rounding, deviations))
    squares = axes * axes
    return [row_sums(squares), squares @ rounding**2, axes @ rounding, axes @ deviations]
