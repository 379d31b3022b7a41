"""Step 2: the matrix whose eigenvalues are the variances, as the solvers see it.

For the standardised data A it is AᵀA (covariance) or AAᵀ (Gram).
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Protocol

from .._platform.stages import stage
from .._platform.standard import Array
from .arithmetic import sum_across
from .pairs import Pairs
from .precision import Precision
from .standardise import Standardised

# Enough lines of data per vector that a block's product outweighs adding it up.
LINES_PER_VECTOR = 4


class Product(Protocol):
    """All that Krylov needs of an operator."""

    @property
    def precision(self) -> Precision: ...
    @property
    def order(self) -> int: ...
    def times(self, vectors: Array) -> Array:
        """`vectors @ matrix`."""

    def projected(self, vectors: Array) -> tuple[Array, Array]:
        """`vectors @ matrix` and `vectors @ matrix @ vectors.mT`, in the widest float.

        They come from the data's projections, which keep small variances' digits.
        """

    def iterating(self, vectors: int) -> AbstractContextManager[None]:
        """Surrounds many calls of `times`."""


class Operator(Product, Protocol):
    @property
    def name(self) -> str:
        """Of the dense route on this matrix."""

    @property
    def data(self) -> Standardised: ...
    @property
    def matrix(self) -> Array:
        """The whole matrix, in the widest float."""

    def diagonal(self) -> Array:
        """As a row. Where that would take a pass, its mean stands for each entry."""

    def exposure(self) -> Array:
        """The part of the diagonal that has only float32's digits."""

    def residual(self, vectors: Array) -> Array:
        """The trace outside some orthonormal vectors, from the data's own residuals."""

    def rounding(self, vectors: Array) -> Array:
        """The largest variance that rounding alone could put along each vector."""

    def highest_rounding(self) -> Array:
        """A bound on that for any vector, which takes no pass."""

    def axes(self, pairs: Pairs) -> Array:
        """The orthonormal directions in feature space that the pairs stand for."""


def rounding_variance(typical: Array, aligned: Array, rows: int) -> Array:
    """What independent errors of sizes s put along v, from ‖s·v‖₂ and ‖s·v‖₁.

    The first is their deviation. A solver that is free to align v with them finds up
    to the second over √n more.
    """
    root_n: float = rows**0.5
    return (typical + aligned / root_n) ** 2


@stage
def highest_stored_rounding(data: Standardised) -> Array:
    """No unit vector gives either norm more than ‖s‖₂."""
    root_n: float = data.moments.mass.rows**0.5
    return sum_across(data.rounding**2) * (1 + 1 / root_n) ** 2
