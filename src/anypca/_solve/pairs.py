"""What solvers return."""

from __future__ import annotations

from typing import NamedTuple

from .._platform.backend import backend_of, namespace
from .._platform.host import linalg
from .._platform.stages import stage
from .._platform.standard import Array
from .arithmetic import sum_down


class Pairs(NamedTuple):
    """Eigenvalues (..., m, 1), largest first, and their vectors as rows."""

    values: Array
    vectors: Array

    @stage
    def leading(self, count: int) -> Pairs:
        return Pairs(self.values[..., :count, :], self.vectors[..., :count, :])

    def then(self, others: Pairs) -> Pairs:
        concat = namespace(self.values).concat
        return Pairs(*(concat(x, axis=-2) for x in zip(self, others, strict=True)))

    def sorted(self) -> Pairs:
        xp = namespace(self.values)
        order = xp.argsort(-self.values, axis=-2, stable=True)
        if order.ndim == 2:
            return Pairs(*(xp.take(part, order[:, 0], axis=0) for part in self))
        return Pairs(*(xp.take_along_axis(part, order, axis=-2) for part in self))


@stage
def eigh(matrix: Array) -> Pairs:
    values, vectors = linalg.eigh(matrix)
    return Pairs(values[..., None], vectors.mT).sorted()


class Tail(NamedTuple):
    """Discarded variances, largest first. Each stands for `counts` equal ones."""

    variances: Array  # (..., m, 1)
    counts: Array  # all 1, except where Krylov has estimated them
    total: Array

    @classmethod
    def of(cls, variances: Array, beyond: Tail | None = None) -> Tail:
        backend, total = backend_of(variances), sum_down(variances)
        counts = backend.full(variances.shape, 1.0)
        if beyond is None:
            return cls(variances, counts, total)
        return cls(
            backend.xp.concat([variances, beyond.variances], axis=-2),
            backend.xp.concat([counts, beyond.counts], axis=-2),
            total + beyond.total,
        )


class Found(NamedTuple):
    """A solver's result, and how it ended."""

    pairs: Pairs
    solver: str
    beyond: Tail | None = None  # the other eigenvalues, if the pairs are not all
    converged: bool = True
