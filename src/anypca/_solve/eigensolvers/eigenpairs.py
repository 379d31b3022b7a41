"""Eigenpairs, and the one call of `eigh`."""

from __future__ import annotations

from typing import NamedTuple

from ..._platform.backend import backend_of, namespace
from ..._platform.buffers import add_to_diagonal, compact
from ..._platform.jit import jittable
from ..._platform.linalg import linalg
from ..._platform.standard import Array

# On a GPU, `eigh` loses orthogonality among eigenvalues near 0, and so on any tiny matrix. Scaling
# the largest entry to 1 and adding this times I cured both on an H100. It is too small to cost a
# digit, since `eigh` errs by ε of the largest entry anyway.
GPU_SHIFT = 2.0**-10


class Eigenpairs(NamedTuple):
    """Eigenvalues (..., m, 1), largest first, and their vectors as rows."""

    values: Array
    vectors: Array

    def leading(self, count: int) -> Eigenpairs:
        return Eigenpairs(self.values[..., :count, :], self.vectors[..., :count, :])

    def followed_by(self, others: Eigenpairs) -> Eigenpairs:
        concat = namespace(self.values).concat
        return Eigenpairs(*(concat(x, axis=-2) for x in zip(self, others, strict=True)))

    def sorted(self) -> Eigenpairs:
        xp = namespace(self.values)
        order = xp.argsort(-self.values, axis=-2, stable=True)
        if order.ndim == 2:
            order = order[:, 0]
            return Eigenpairs(xp.take(self[0], order, axis=0), xp.take(self[1], order, axis=0))
        return Eigenpairs(*(xp.take_along_axis(part, order, axis=-2) for part in self))


@jittable
def eigh(matrix: Array, is_scaled: bool = False, overwrite: bool = False) -> Eigenpairs:
    """Call the library's `eigh`, and put the result in the form of `Eigenpairs`.

    `is_scaled` says that the largest entry is 1, and `overwrite` that the matrix may be changed.
    """
    backend = backend_of(matrix)
    if not (backend.is_gpu and matrix.shape[-1]):
        values, vectors = linalg.eigh(matrix)
        return Eigenpairs(values[..., None], vectors.mT).sorted()
    xp, size = backend.xp, None
    if not is_scaled:
        least = backend.smallest_normal(matrix.dtype)
        size = xp.clip(xp.max(xp.abs(matrix), axis=(-2, -1), keepdims=True), min=least)
        matrix = matrix / size
    values, vectors = linalg.eigh(matrix := add_to_diagonal(matrix, GPU_SHIFT))
    if is_scaled and not overwrite:  # The caller's own matrix may have been shifted.
        add_to_diagonal(matrix, -GPU_SHIFT)
    values = values[..., None] - GPU_SHIFT
    values = values if size is None else values * size
    if not backend.sorts_eigenvalues:
        return Eigenpairs(values, vectors.mT).sorted()
    vectors = xp.flip(vectors.mT, axis=-2)
    vectors = vectors if backend.multiplies_views else compact(vectors, vectors.dtype)
    return Eigenpairs(xp.flip(values, axis=-2), vectors)
