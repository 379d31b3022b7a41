"""The n×n operator, for data with more columns than rows.

It walks over blocks of columns. Each is shifted by the rounded mean, and what is
left of the mean is projected out on the n×n side, where that is cheap.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import NamedTuple

from .._platform.backend import cast, namespace, widen
from .._platform.buffers import compact
from .._platform.stages import stage
from .._platform.standard import Array, DType
from .arithmetic import (
    diagonal,
    divide,
    max_across,
    product_over_rows,
    root,
    sum_across,
)
from .dither import OFFSET_SHARE, gram_exposure, pattern
from .measure import ROWS_PER_COLUMN
from .operators import LINES_PER_VECTOR, highest_stored_rounding, rounding_variance
from .orthonormal import orthonormal, with_nulls_filled
from .pairs import Pairs
from .precision import Precision
from .source import COLUMNS, ROWS, Block, Cut, Source, total
from .standardise import Standardised


class Reader(NamedTuple):
    """Turns a block into columns of A, but for factors that all columns share."""

    origin: Array
    unit: Array | None
    factor: Array | None
    row_factors: Array | None = None  # a dither, which the caller undoes

    def __call__(self, block: Block) -> Array:
        columns = block.shifted(self.origin, self.unit)
        if self.factor is not None:
            columns *= block.own(self.factor)
        if self.row_factors is not None:
            columns *= self.row_factors
        return columns


class Gram:
    """Unless it is `formed`, each product is a pass."""

    name = "gram_eigh"

    def __init__(
        self, source: Source, formed: bool, precision: Precision, data: Standardised
    ) -> None:
        self.source, self.formed = source, formed
        self.precision, self.data, self.order = precision, data, source.shape[ROWS]
        backend, mass, weights = source.backend, data.moments.mass, source.row_weights()
        shares = backend.full((1, self.order), 1 / self.order)
        # The square roots of the rows' shares of the weight make a unit vector.
        self.roots = root(shares if weights is None else weights.mT / mass.total)
        self.uniform = data.scale is None and data.moments.unit is None
        self.gains = (
            self.roots * max_across(data.factor) if self.uniform else self.roots
        )

    @cached_property
    def matrix(self) -> Array:
        dtype, order = self.precision.products, self.order
        cut = Cut(COLUMNS, dtype, ROWS_PER_COLUMN * order, order**2)
        read, gains = self._dithered_reader(dtype)
        (matrix,) = total(self.source, partial(_square, read), cut)
        return self._centred(self._centred(matrix * gains).mT * gains)

    def diagonal(self) -> Array:
        if self.formed:
            return diagonal(self.matrix)
        return self.roots**2 * sum_across(self.data.variances)

    def exposure(self) -> Array:
        return gram_exposure(self.diagonal(), self.data.variances)

    def times(self, vectors: Array) -> Array:
        if self.formed:
            return vectors @ self.matrix
        return self._pass(vectors, self.precision.products, inner=False)[0]

    def projected(self, vectors: Array) -> tuple[Array, Array]:
        image, inner = self._pass(vectors, vectors.dtype, inner=True)
        return image, inner

    def residual(self, vectors: Array) -> Array:
        known = [vectors, self.roots] if self.data.centred else [vectors]
        known_rows = namespace(vectors).concat(known, axis=-2)
        kernel = partial(
            _residuals, self._reader(vectors.dtype), self.gains, known_rows
        )
        return total(self.source, kernel, Cut(COLUMNS, vectors.dtype))[0]

    def rounding(self, vectors: Array) -> Array:
        dtype, data = self.precision.products, self.data
        mixes = self._to_data(vectors, dtype, self.gains)
        kernel = partial(_norms, self._reader(dtype), mixes, data.rounding)
        lengths, squares, sizes = total(self.source, kernel, Cut(COLUMNS, dtype))
        typical, aligned = root(divide(squares, lengths)), divide(sizes, root(lengths))
        return rounding_variance(typical, aligned, data.moments.mass.rows)

    def highest_rounding(self) -> Array:
        return highest_stored_rounding(self.data)

    def axes(self, pairs: Pairs) -> Array:
        dtype, count = self.precision.products, pairs.values.shape[-2]
        mixes = self._to_data(
            divide(pairs.vectors, root(pairs.values)), dtype, self.gains
        )
        kernel = partial(_mixed, self._reader(dtype), mixes)
        cut = Cut(COLUMNS, dtype, 2 * count, count * self.data.moments.width)
        axes = self.source.map(kernel, cut)
        if count == 0:
            return axes
        return orthonormal(with_nulls_filled(axes, pairs.values), pairs.values)

    def iterating(self, vectors: int) -> AbstractContextManager[None]:
        cut = Cut(COLUMNS, self.precision.products, 1, vectors * self.order)
        return nullcontext() if self.formed else self.source.passes(cut)

    def _pass(self, vectors: Array, dtype: DType, inner: bool) -> list[Array]:
        count, (read, gains) = vectors.shape[-2], self._dithered_reader(dtype)
        kernel = partial(_products, read, self._to_data(vectors, dtype, gains), inner)
        cut = Cut(COLUMNS, dtype, LINES_PER_VECTOR * count, count * self.order)
        image, *others = total(self.source, kernel, cut)
        return [self._centred(image * gains), *others]

    def _reader(self, dtype: DType) -> Reader:
        factor = None if self.uniform else cast(self.data.factor, dtype)
        # Only centring takes a shift of the columns out again.
        origin, _ = self.data.origin(dtype, dithered=self.data.centred)
        return Reader(origin, self.data.moments.unit, factor)

    def _dithered_reader(self, dtype: DType) -> tuple[Reader, Array]:
        """And the gains that turn its rows into those of A."""
        backend, read = self.source.backend, self._reader(dtype)
        if dtype != backend.xp.float32:
            return read, self.gains
        factors = cast(1 + OFFSET_SHARE * pattern(backend, self.order), dtype)
        return read._replace(row_factors=factors), self.gains / widen(factors).mT

    def _centred(self, vectors: Array) -> Array:
        if not self.data.centred:
            return vectors
        return vectors - (vectors @ self.roots.mT) * self.roots

    def _to_data(self, vectors: Array, dtype: DType, gains: Array) -> Array:
        """The (n, m) mixes of a reader's rows that equal `vectors @ A`."""
        return compact((self._centred(vectors) * gains).mT, dtype)


@stage
def _square(read: Reader, block: Block) -> list[Array]:
    columns = read(block).mT
    return [block.product(columns, columns)]


@stage
def _mixed(read: Reader, mixes: Array, block: Block) -> Array:
    return mixes.mT @ read(block)


@stage
def _products(read: Reader, mixes: Array, inner: bool, block: Block) -> list[Array]:
    columns = read(block).mT
    scores = columns @ mixes
    image = block.product(scores, columns)
    return [image, product_over_rows(scores, scores)] if inner else [image]


def _residuals(read: Reader, gains: Array, vectors: Array, block: Block) -> list[Array]:
    columns = read(block) * gains.mT
    return [sum_across(block.residual_squares(columns, vectors.mT, vectors @ columns))]


def _norms(read: Reader, mixes: Array, sizes: Array, block: Block) -> list[Array]:
    axes = namespace(mixes).abs(widen(_mixed(read, mixes, block)))
    sized = axes * block.own(sizes)
    return [sum_across(terms) for terms in (axes * axes, sized * sized, sized)]
