"""The operators of data that fits in one block, which is standardised once and kept.

With A at hand they are the textbook's products, and need no shift in each pass.
"""

from __future__ import annotations

from functools import cached_property

from ..._platform.backend import cast, namespace
from ..._platform.jit import jittable
from ..._platform.standard import Array
from ..._platform.tracing import known_true
from ..arithmetic import safe_divide, safe_sqrt
from ..blocks import DenseSource
from ..eigensolvers.eigenpairs import Eigenpairs
from ..eigensolvers.orthonormal import completed
from ..moments.standardise import Standardised
from ..precision import Precision
from ..products import product_over_rows
from ..source import Block, Source
from .covariance import Covariance
from .gram import Gram


def can_take_whole(source: Source, precision: Precision) -> bool:
    """Float32 products need a dither, and sparse data cannot be centred."""
    if precision.in_float32 or precision.in_slices or source.density is not None:
        return False
    return isinstance(source, DenseSource) and source.is_one_block()


@jittable
def _standardised(block: Block, data: Standardised) -> Array:
    """Return A, with each row times the square root of its share of the weight."""
    weight_sums = data.moments.weight_sums
    rows = block.shifted(data.mean, data.moments.unit)
    if data.moments.result_bits == 64 or block.weights is not None:
        rows -= data.mean_low  # Otherwise this is far below the rounding of the stored values.
    rows *= data.factor / weight_sums.rows**0.5
    if block.weights is not None:
        rows *= namespace(rows).sqrt(weight_sums.normalised(block.weights))
    return rows  # type: ignore[no-any-return]


class WholeCovariance(Covariance):
    source: DenseSource

    @cached_property
    def rows(self) -> Array:
        return _standardised(self.source.as_block(), self.data)

    def times(self, vectors: Array) -> Array:
        return (vectors @ self.rows.mT) @ self.rows


class WholeGram(Gram):
    source: DenseSource

    @cached_property
    def rows(self) -> Array:
        return _standardised(self.source.as_block(), self.data)

    @cached_property
    def matrix(self) -> Array:
        columns = self.rows.mT
        return product_over_rows(columns, columns)

    def times(self, vectors: Array) -> Array:
        return vectors @ self.matrix if self.explicit else (vectors @ self.rows) @ self.rows.mT

    def axes(self, pairs: Eigenpairs) -> Array:
        values, vectors = pairs
        axes = cast(safe_divide(vectors, safe_sqrt(values)) @ self.rows, self.source.dtype)
        # Two overlap by about ε λ₁ / λ. Well above `refine_below`, that is a 400th of the promise.
        if values.shape[-2] and known_true(
            values > 100 * self.precision.refine_below * values[..., :1, :]
        ):
            return axes
        return completed(axes, values)
