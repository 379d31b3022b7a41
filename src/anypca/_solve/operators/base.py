"""The matrix whose eigenvalues are the variances, as the eigensolvers see it.

For the standardised data A, it is the covariance AᵀA or the Gram matrix AAᵀ, after
each row of A is multiplied by the square root of its share of the weight.
"""

from __future__ import annotations

from typing import Protocol

from ..._platform.backend import namespace
from ..._platform.jit import jittable
from ..._platform.standard import Array
from ..arithmetic import diagonal, row_sums
from ..eigensolvers.eigenpairs import Eigenpairs
from ..moments.standardise import Standardised
from ..precision import PRODUCT_ERROR, Precision

# A block needs this many lines of data for each vector, for its product to outweigh the
# cost of adding it to the total.
LINES_PER_VECTOR = 4

# A deviation below this share of min(σ₁, Σ|vⱼ|σⱼ) is null. It is just under the absolute error that
# float64 rows are promised. Rows that are differences of larger numbers have that much rounding.
NULL_DEVIATION = 0.95e-13


class LinearOperator(Protocol):
    """A symmetric matrix that is known only through its products, as Krylov needs."""

    @property
    def precision(self) -> Precision: ...
    @property
    def order(self) -> int: ...
    def times(self, vectors: Array) -> Array:
        """Return `vectors @ matrix`."""

    def projected(self, vectors: Array) -> tuple[Array, Array]:
        """Return `vectors @ matrix` and `vectors @ matrix @ vectors.mT`.

        Both are computed in the widest float from the data's scores on the vectors,
        which keeps the digits of small variances.
        """


class FormedMatrix:
    """A linear operator that is a matrix and no more."""

    explicit = True

    def __init__(self, matrix: Array, precision: Precision) -> None:
        self.matrix, self.precision, self.order = matrix, precision, matrix.shape[-1]

    def times(self, vectors: Array) -> Array:
        return vectors @ self.matrix

    def diagonal(self) -> Array:
        return diagonal(self.matrix)

    def projected(self, vectors: Array) -> tuple[Array, Array]:
        image = vectors @ self.matrix
        return image, image @ vectors.mT


class Operator(LinearOperator, Protocol):
    """A linear operator that also knows its data, and its rounding errors."""

    @property
    def name(self) -> str:
        """The name of the dense route on this matrix, for `solver_`."""

    @property
    def explicit(self) -> bool:
        """Whether the matrix is formed. If not, each product is a pass over the data."""

    @property
    def data(self) -> Standardised: ...
    @property
    def matrix(self) -> Array:
        """The whole matrix, in the widest float."""

    def diagonal(self) -> Array:
        """Return the diagonal as a row. If that would take a pass, only its sum is right."""

    def rounding_sensitivity(self) -> Array:
        """Return s, where float32 products err by a multiple of ε Σ vⱼ²sⱼ along v."""

    def residual(self, vectors: Array) -> Array:
        """Return the variance that these orthonormal vectors leave unexplained.

        It is summed from the residuals, which avoids a difference of large traces.
        """

    def rounding_along(self, vectors: Array, largest: Array | float = 1.0) -> Array:
        """Return the largest variance that rounding could put along each vector.

        `largest` is λ₁ or a lower bound, such as the 1 of A's widest column.
        """

    def null_share(self, data: Standardised) -> Array | float:
        """Return the share of each column's deviation that may be null, beyond storage rounding.

        It is given beside this copy of the operator's data.
        """

    def rounding_bound(self) -> Array:
        """Bound `rounding_along` for all vectors, without a pass over the data."""

    def axes(self, pairs: Eigenpairs) -> Array:
        """Turn eigenpairs into orthonormal components in the space of the features."""


def rounding_variance(
    typical: Array, aligned: Array, reach: Array, rows: int, largest: Array | float
) -> Array:
    """Bound the variance along v that comes from independent errors of sizes s.

    `typical` is ‖s·v‖₂, their standard deviation along a fixed v. An eigensolver is
    free to align v with the errors, which adds up to `aligned` / √n, where that is
    ‖s·v‖₁. `reach` is Σ|vⱼ|σⱼ.
    """
    xp, sqrt_n = namespace(typical), rows**0.5
    least = NULL_DEVIATION**2 * xp.minimum(reach * reach, 0 * reach + largest)
    return xp.maximum((typical + aligned / sqrt_n) ** 2, least)


def storage_rounding_bound(data: Standardised) -> Array:
    """Bound `rounding_variance` for any unit vector: neither norm exceeds ‖s‖₂."""
    sqrt_n: float = data.moments.weight_sums.rows**0.5
    terms = (data.rounding * (1 + 1 / sqrt_n)) ** 2 + NULL_DEVIATION**2 * data.variances
    return namespace(terms).sum(terms, axis=-1, keepdims=True)


@jittable
def moments_rounding_bound(data: Standardised) -> Array:
    """Add the rounding of any float32 products, which stays where there is no second pass."""
    return storage_rounding_bound(data) + PRODUCT_ERROR * row_sums(moments_sensitivity(data))


@jittable
def moments_sensitivity(data: Standardised) -> Array:
    """Return the moments' rounding sensitivity, for the standardised columns."""
    return data.moments.rounding_sensitivity * data.factor * data.factor
