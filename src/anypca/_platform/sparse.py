"""One interface to compressed sparse matrices, and scipy's behind it."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np

from .backend import backend_of, cast, is_tensor
from .host import to_host
from .releases import optional
from .standard import Array, DType, Shape


def is_sparse(given: Any) -> bool:
    if is_tensor(given):
        return str(given.layout).startswith("torch.sparse")
    module = sys.modules.get("scipy.sparse")
    return (module is not None and bool(module.issparse(given))) or is_cupy_sparse(given)


def is_cupy_sparse(given: Any) -> bool:
    module = sys.modules.get("cupyx.scipy.sparse")
    return module is not None and bool(module.issparse(given))


@dataclass(frozen=True, eq=False, repr=False)
class Compressed(ABC):
    """A matrix that is stored line by line. A line is a row in CSR, a column in CSC."""

    values: Any
    indices: Any  # These give each value's position within its line.
    indptr: Any  # Line i is `values[indptr[i] : indptr[i + 1]]`.
    shape: Shape
    by_rows: bool
    # Matrices that differ only in their values, or by a transpose, keep what they share in here.
    shared: dict[str, Any] = field(default_factory=dict)

    @property
    def dtype(self) -> DType:
        return self.values.dtype  # type: ignore[no-any-return]

    @property
    def stored(self) -> int:
        return int(self.values.shape[0])

    @property
    def mT(self) -> Self:
        return replace(self, shape=self.shape[::-1], by_rows=not self.by_rows)

    def with_values(self, values: Any) -> Self:
        return replace(self, values=values)

    def astype(self, dtype: DType) -> Self:
        return self if self.dtype == dtype else self.with_values(cast(self.values, dtype))

    def on_host(self) -> ScipyCompressed:
        optional("scipy.sparse")
        values, indices, indptr = map(to_host, (self.values, self.indices, self.indptr))
        return ScipyCompressed(values, indices, indptr, self.shape, self.by_rows)

    def lines(self, span: slice) -> Self:
        """Return consecutive rows of CSR, or columns of CSC, without a copy."""
        indptr = self.indptr[span.start : span.stop + 1]
        count = span.stop - span.start
        own = slice(*to_host(indptr[:: max(count, 1)])[[0, -1]].tolist())
        shape = (count, self.shape[1]) if self.by_rows else (self.shape[0], count)
        return type(self)(
            self.values[own], self.indices[own], indptr - indptr[0], shape, self.by_rows
        )

    def at_values(self, factors: Any) -> Any:
        """Broadcast a column (m, 1) or a row (1, d) to the stored values."""
        flat = factors.reshape(-1)
        of_rows = tuple(factors.shape) != (1, self.shape[1])
        if of_rows != self.by_rows:
            return flat[self.indices]
        return self.along_lines(flat)

    def where(self, kept: Any) -> Self:
        """Drop the stored values whose flag in `kept` is false."""
        xp: Any = backend_of(kept).xp
        before = xp.cumulative_sum(
            cast(kept, self.indptr.dtype), dtype=self.indptr.dtype, include_initial=True
        )
        parts = self.values[kept], self.indices[kept], before[self.indptr]
        return type(self)(*parts, self.shape, self.by_rows)

    def stacked(self, matrices: Sequence[Self]) -> Self:
        """Copy the rows of some matrices of this kind into one."""
        xp: Any = backend_of(self.values).xp
        parts = [x if x.by_rows else x.stored_the_other_way() for x in matrices]
        starts = accumulate((x.stored for x in parts), initial=0)
        ends = [x.indptr[1:] + start for x, start in zip(parts, starts, strict=False)]
        values, indices = (
            xp.concat(x) for x in zip(*((x.values, x.indices) for x in parts), strict=True)
        )
        indptr = cast(xp.concat([parts[0].indptr[:1], *ends]), indices.dtype)
        return type(self)(values, indices, indptr, (indptr.shape[0] - 1, self.shape[1]), True)

    @abstractmethod
    def __matmul__(self, dense: Any) -> Array: ...

    @abstractmethod
    def along_lines(self, flat: Any) -> Any:
        """Repeat each line's entry of a vector for each of its stored values."""

    @abstractmethod
    def dense(self) -> Array: ...

    @abstractmethod
    def stored_the_other_way(self) -> Self: ...

    @abstractmethod
    def take(self, indices: Any, axis: int) -> Self:
        """Select rows or columns, by indices on the host, in rising order."""

    @abstractmethod
    def column_maxima(self) -> Array:
        """Return each column's maximum, as a row. No value may be negative."""

    @abstractmethod
    def sparse_square(self) -> Array:
        """Return `self.mT @ self` as a dense matrix, by a sparse product on a CPU."""


class ScipyCompressed(Compressed):
    @classmethod
    def of(cls, given: Any) -> Self:
        matrix = given if given.format in ("csr", "csc") else given.tocsr()
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        stored = slice(matrix.nnz)
        return cls(
            matrix.data[stored],
            matrix.indices[stored],
            matrix.indptr,
            matrix.shape,
            matrix.format == "csr",
        )

    @property
    def native(self) -> Any:
        # scipy's constructor would copy an array that is a small view of a large one.
        sparse = sys.modules["scipy.sparse"]
        kind = sparse.csr_array if self.by_rows else sparse.csc_array
        matrix = kind(self.shape, dtype=self.dtype)
        matrix.data = self.values
        matrix.indices = self.indices
        matrix.indptr = self.indptr
        return matrix

    def __matmul__(self, dense: Any) -> Any:
        return self.native @ dense

    def along_lines(self, flat: Any) -> Any:
        return flat.repeat(np.diff(self.indptr))

    def dense(self) -> Any:
        return self.native.toarray()

    def stored_the_other_way(self) -> Self:
        return self.of(self.native.tocsc() if self.by_rows else self.native.tocsr())

    def take(self, indices: Any, axis: int) -> Self:
        return self.of(self.native[:, indices] if axis == -1 else self.native[indices])

    def column_maxima(self) -> Any:
        return (
            self.native.max(axis=0).toarray().reshape(1, -1)
            if self.shape[0]
            else np.zeros((1, self.shape[1]))
        )

    def sparse_square(self, panels: int = 4) -> Any:
        """Multiply only the upper block triangle, and mirror it."""
        width, by_column = self.shape[1], self.native.tocsc()
        square, step = np.empty((width, width)), -(-width // panels)
        for start in range(0, width, step):
            panel, later = slice(start, start + step), slice(start, None)
            part = (by_column[:, panel].T @ by_column[:, later].tocsr()).toarray()
            square[panel, later], square[later, panel] = part, part.T
        return square
