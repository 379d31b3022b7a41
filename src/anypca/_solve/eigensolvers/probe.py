"""The test that ends every route: the vectors are orthonormal, and they are eigenvectors.

With u the sum of the vectors, each must have v·u = 1, and Cu must be Σλv. That takes products with
one vector, where testing each pair would take a product with all of them (Freivalds). The test is
for a solver that has broken down. `accuracy` judges the finer matter of rounding.
"""

from __future__ import annotations

from ..._platform.backend import backend_of
from ..._platform.buffers import times_row
from ..._platform.jit import jittable
from ..._platform.standard import Array
from ..._platform.tracing import PassCount, count_passed
from ..moments.standardise import Standardised
from ..precision import ALLOWED_SHARE, Precision
from .eigenpairs import Eigenpairs

# These are the promised limits on VVᵀ - I, for results of so many bits and without float64.
OVERLAPS, OVERLAP_WITHOUT_FLOAT64 = {32: 1e-5, 64: 1e-10}, 1e-4


@jittable
def probed(pairs: Eigenpairs, matrix: Array | None, image: Array | None = None) -> list[Array]:
    """Return each v·u, then Cu, unless that `image` is known, and Σλv."""
    (values, vectors), backend = pairs, backend_of(pairs.values)
    if backend.multiplies_views:
        total = backend.xp.sum(vectors, axis=-2, keepdims=True)
    else:  # That library would compile a kernel for the sum.
        total = backend.full((1, vectors.shape[-2]), 1.0, vectors.dtype) @ vectors
    if image is None:
        assert matrix is not None
        image = times_row(matrix, total).mT
    return [times_row(vectors, total), image, times_row(vectors.mT, values.mT).mT]


@jittable
def passes(
    probe: list[Array],
    values: Array,
    data: Standardised,
    precision: Precision,
    tol: float,
    rounding: Array | None = None,
) -> PassCount:
    """Count 1 if a result of `probed` passes. A null's value has been moved by up to `rounding`."""
    overlaps, image, expected = probe
    backend, count, order = backend_of(image), overlaps.shape[-2], image.shape[-1]
    overlap = OVERLAPS[data.moments.result_bits] if backend.has_float64 else OVERLAP_WITHOUT_FLOAT64
    # Moments may hold float32 products, whatever their results' type.
    share = ALLOWED_SHARE if precision.scatter_only else precision.rtol
    # Each residual may be this share of its value, and is allowed twice that. The matrix errs by
    # under a tenth of this share of its trace, which is at most order / count times their sum.
    share = (2 + order / count / 10) * share + tol
    allowed = share * backend.xp.sum(values[..., :count, :], axis=-2, keepdims=True)
    allowed = allowed if rounding is None else allowed + count * rounding
    residual, is_orthonormal = image - expected, backend.xp.abs(overlaps - 1) < overlap * count**0.5
    return count_passed(is_orthonormal & (residual @ residual.mT <= allowed * allowed))
