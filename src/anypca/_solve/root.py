"""Square roots of the operator, which do not square the condition number.

They take one more pass and look at no value. So they serve while tracing, and keep the
digits of moments on a device without float64.
"""

from __future__ import annotations

from .._platform.backend import namespace
from .._platform.host import linalg
from .._platform.standard import Array
from .arithmetic import diagonal, divide, root
from .operators import Operator
from .pairs import Pairs, eigh


def square_root(operator: Operator, vectors: Array) -> Array:
    """R with RᵀR the matrix, from vectors that one `eigh` of it gave.

    The data's projections on them differ in size but are close to orthogonal. Scaled
    to length 1, their products lose nothing that matters.
    """
    _, inner = operator.projected(vectors)
    lengths = root(diagonal(inner))
    values, rotation = eigh(divide(divide(inner, lengths), lengths.mT))
    return (root(values) * rotation * lengths) @ vectors


def singular_pairs(operator: Operator, vectors: Array) -> Pairs:
    _, deviations, axes = linalg.svd(square_root(operator, vectors))
    return Pairs(namespace(axes).abs(deviations[..., None]) ** 2, axes)
