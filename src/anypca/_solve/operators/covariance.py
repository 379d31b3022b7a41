"""The d×d covariance operator AᵀA, for data with more rows than columns."""

from __future__ import annotations

from functools import cached_property, partial

from ..._platform.backend import cast, namespace
from ..._platform.buffers import compact, subtract_row
from ..._platform.jit import jittable
from ..._platform.standard import Array, DType
from ..arithmetic import column_sums, row_sums, safe_divide
from ..eigensolvers.eigenpairs import Eigenpairs
from ..eigensolvers.graded import NULL_BELOW
from ..moments.moments import WeightSums
from ..moments.standardise import Standardised
from ..precision import FLOAT32_EPSILON, PRODUCT_ERROR, REPEATED_ERROR, SCATTERED_ERROR, Precision
from ..products import matmul, product_over_rows
from ..source import ROWS, Block, BlockHint, Source, sum_over_blocks
from .base import (
    LINES_PER_VECTOR,
    NULL_DEVIATION,
    FormedMatrix,
    moments_rounding_bound,
    moments_sensitivity,
    rounding_variance,
    storage_rounding_bound,
)


class ExplicitCovariance(FormedMatrix):
    """The covariance matrix from the moments, for rows that cannot be read again."""

    name = "covariance_eigh"

    def __init__(self, precision: Precision, data: Standardised) -> None:
        self.precision, self.data, self.order = precision, data, data.moments.width

    @cached_property
    def matrix(self) -> Array:  # type: ignore[override]
        return self.data.covariance()

    def diagonal(self) -> Array:
        return self.data.variances

    def rounding_sensitivity(self) -> Array:
        return moments_sensitivity(self.data)

    def projected(self, vectors: Array) -> tuple[Array, Array]:
        if self.data.moments.sqrt_scatter is None:
            return super().projected(vectors)
        rows = self.data.sqrt_covariance()
        scores = rows @ vectors.mT
        return scores.mT @ rows, scores.mT @ scores

    def residual(self, vectors: Array) -> Array:
        return row_sums(self.diagonal()) - column_sums(row_sums(self.times(vectors) * vectors))

    def rounding_along(self, vectors: Array, largest: Array | float = 1.0) -> Array:
        # With no second pass, the rounding of any float32 products stays in the result.
        data, xp = self.data, namespace(vectors)
        deviations = xp.sqrt(data.moments.rounding_sensitivity) * data.factor
        typical, aligned = _norms_along(vectors, deviations)
        error = typical * (SCATTERED_ERROR * aligned + REPEATED_ERROR * typical)
        return xp.maximum(self._storage_rounding_along(vectors, largest), FLOAT32_EPSILON * error)

    def rounding_bound(self) -> Array:
        return moments_rounding_bound(self.data)

    def null_share(self, data: Standardised) -> Array | float:
        moments = data.moments
        products = PRODUCT_ERROR * safe_divide(moments.rounding_sensitivity, moments.squares)
        return namespace(products).sqrt(NULL_BELOW + products)

    def _storage_rounding_along(self, vectors: Array, largest: Array | float) -> Array:
        data, xp = self.data, namespace(vectors)
        reach = xp.abs(vectors) @ xp.sqrt(data.variances).mT
        norms = _norms_along(vectors, data.rounding)
        return rounding_variance(*norms, reach, data.moments.weight_sums.rows, largest)

    def axes(self, pairs: Eigenpairs) -> Array:
        return pairs.vectors


class Covariance(ExplicitCovariance):
    """The covariance of a source, whose rows can be read again.

    If the moments hold no scatter, it is matrix-free: each product is a pass over the
    rows.
    """

    def __init__(self, source: Source, precision: Precision, data: Standardised) -> None:
        super().__init__(precision, data)
        self.source, self.explicit = source, data.moments.scatter is not None
        self._origins: dict[DType, tuple[Array, Array]] = {}

    def rounding_sensitivity(self) -> Array:
        return super().rounding_sensitivity() if self.explicit else self.diagonal()

    def times(self, vectors: Array) -> Array:
        if self.explicit:
            return super().times(vectors)
        return self._pass(vectors, self.precision.product_dtype, inner=False)[0]

    def projected(self, vectors: Array, dtype: DType = None) -> tuple[Array, Array]:
        dtype = vectors.dtype if dtype is None else dtype
        return self.projected_with_mean(vectors, dtype)[:2]

    def projected_with_mean(self, vectors: Array, dtype: DType) -> tuple[Array, Array, Array]:
        """Also return the scores' mean, which for centred data is the error in its mean."""
        image, mean, inner = self._pass(vectors, dtype, inner=True)
        # That error would otherwise pass for variance.
        return image, inner - mean.mT * mean if self.data.centred else inner, mean

    def residual(self, vectors: Array) -> Array:
        data, xp = self.data, namespace(vectors)
        weight_sums = data.moments.weight_sums
        origin, offset = data.origin(vectors.dtype)
        axes = (vectors * data.factor).mT
        back = xp.concat([safe_divide(vectors, data.factor), offset], axis=-2)
        kernel = partial(_residuals, origin, data.moments.unit, weight_sums, axes, back)
        (squares,) = sum_over_blocks(self.source, kernel, BlockHint(ROWS, vectors.dtype))
        return row_sums(squares * data.factor * data.factor) / weight_sums.rows

    def rounding_along(self, vectors: Array, largest: Array | float = 1.0) -> Array:
        return self._storage_rounding_along(vectors, largest)

    def rounding_bound(self) -> Array:
        return storage_rounding_bound(self.data)

    def null_share(self, data: Standardised) -> Array | float:
        return NULL_DEVIATION

    def _pass(self, vectors: Array, dtype: DType, inner: bool) -> list[Array]:
        """Read the rows once, for the scores S = A @ vectors.mT.

        Returns the weighted means that give SᵀA, the mean of S and, if `inner`, SᵀS.
        """
        data, count = self.data, vectors.shape[-2]
        if dtype not in self._origins:
            self._origins[dtype] = data.origin(dtype)
        origin, offset = self._origins[dtype]
        axes, along = _for_shifted_rows(vectors, data.factor, offset, dtype)
        weight_sums = data.moments.weight_sums
        kernel = partial(_products, origin, data.moments.unit, weight_sums, axes, along, inner)
        hint = BlockHint(ROWS, dtype, LINES_PER_VECTOR * count, count * self.order)
        image, sums, *others = sum_over_blocks(self.source, kernel, hint)
        image = (image - sums.mT * offset) * (data.factor / weight_sums.rows)
        return [image, *(x / weight_sums.rows for x in (sums, *others))]


@jittable
def _for_shifted_rows(vectors: Array, factor: Array, offset: Array, dtype: DType) -> list[Array]:
    """Prepare to get A's scores from blocks that are shifted by an origin, and not by the mean.

    Returns the scaled axes, and the product of the mean's offset with them. Then
    `(X - origin) @ axes - offset @ axes` is `A @ vectors.mT`.
    """
    axes = (vectors * factor).mT
    return [compact(axes, dtype), cast(offset @ axes, dtype)]


@jittable
def _products(
    origin: Array,
    unit: Array | None,
    weight_sums: WeightSums,
    axes: Array,
    offset: Array,
    inner: bool,
    block: Block,
) -> list[Array]:
    """Compute one block's terms of the sums in `Covariance._pass`."""
    shifted = block.shifted(origin, unit)
    weighted = scores = subtract_row(matmul(shifted, axes), offset)
    if block.weights is not None:
        weighted = scores * cast(weight_sums.normalised(block.weights), scores.dtype)
    sums = [block.product(weighted, shifted), column_sums(weighted)]
    return [*sums, product_over_rows(weighted, scores)] if inner else sums


def _residuals(
    origin: Array,
    unit: Array | None,
    weight_sums: WeightSums,
    axes: Array,
    back: Array,
    block: Block,
) -> list[Array]:
    """Sum, for each column of a block, the squares that the axes do not explain."""
    shifted, xp = block.shifted(origin, unit), namespace(origin)
    scores = shifted @ axes - back[-1:, :] @ axes
    scores = xp.concat([scores, xp.ones_like(scores[:, :1])], axis=-1)
    if block.weights is not None:
        sqrt_weights = xp.sqrt(weight_sums.normalised(block.weights))
        shifted, scores = shifted * sqrt_weights, scores * sqrt_weights
    return [block.residual_squares(shifted, scores, back)]


def _norms_along(vectors: Array, sizes: Array) -> tuple[Array, Array]:
    """Return the 2-norm and the 1-norm of `sizes * vector`, for each vector."""
    xp = namespace(vectors)
    return xp.sqrt((vectors * vectors) @ (sizes * sizes).mT), xp.abs(vectors) @ sizes.mT
