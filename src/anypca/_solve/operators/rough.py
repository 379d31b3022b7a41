"""An explicit matrix that is multiplied in float32, at half the cost, where that is enough."""

from __future__ import annotations

import math

from ..._platform.backend import backend_of, cast, namespace, widen
from ..._platform.standard import Array
from ..._platform.tracing import known_true
from ..arithmetic import column_sums, row_sums
from ..precision import FLOAT32_EPSILON
from ..products import matmul
from .base import Operator

MIN_ORDER = 700  # A smaller matrix stays in the cache, and its products take no time.
# A product errs by about this many ε of ‖C‖_F / √order, as measured, over the share of the residual
# that rounding may take.
ERROR = 2.0 / 0.4


class RoughMatrix:
    """Krylov must measure the rounding of these products, since nothing bounds it."""

    def __init__(self, whole: Operator, matrix: Array) -> None:
        self.whole, self.matrix = whole, matrix
        self.order, self.precision = whole.order, whole.precision

    @classmethod
    def if_it_serves(cls, operator: Operator, k: int, tol: float) -> RoughMatrix | None:
        """Guess whether it does, taking the k-th variance to be about the mean one."""
        backend, order = backend_of(operator.data.mean), operator.order
        on_cpu = not (backend.is_gpu or backend.uses_jit)
        if not (operator.explicit and operator.precision.is_mixed and on_cpu and order > MIN_ORDER):
            return None
        matrix = cast(operator.matrix, backend.xp.float32)
        sample = matrix[:: order // 64, :]
        size = namespace(matrix).sqrt(column_sums(row_sums(sample * sample)) / sample.shape[0])
        allowed = max(operator.precision.rtol, tol) * row_sums(operator.diagonal()) / order
        error = ERROR * FLOAT32_EPSILON * math.sqrt(k) * size
        return cls(operator, matrix) if known_true(widen(error) < allowed) else None

    def times(self, vectors: Array) -> Array:
        return widen(matmul(self.matrix, cast(vectors, self.matrix.dtype).mT).mT)

    def projected(self, vectors: Array) -> tuple[Array, Array]:
        image = self.whole.times(vectors)
        return image, image @ vectors.mT
