"""Compressed sparse matrices. The few calls that differ between scipy and torch."""

from __future__ import annotations

import sys
import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from .backend import backend_of, cast, is_tensor
from .standard import Array, DType, Shape


def is_sparse(given: Any) -> bool:
    if is_tensor(given):
        return str(given.layout).startswith("torch.sparse")
    module = sys.modules.get("scipy.sparse")
    return module is not None and bool(module.issparse(given))


def compressed(given: Any) -> Compressed:
    """CSR and CSC share their arrays with the result. Duplicate entries add up."""
    return TorchCompressed.of(given) if is_tensor(given) else ScipyCompressed.of(given)


@dataclass(frozen=True, eq=False)
class Compressed(ABC):
    """A matrix that is stored line by line: by rows (CSR), or by columns (CSC)."""

    values: Any
    indices: Any  # of each value, within its line
    starts: Any  # of each line among the values, and their end
    shape: Shape
    by_rows: bool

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
        return (
            self if self.dtype == dtype else self.with_values(cast(self.values, dtype))
        )

    def lines(self, span: slice) -> Self:
        """Some consecutive rows of CSR, or columns of CSC, without a copy."""
        starts, count = self.starts[span.start : span.stop + 1], span.stop - span.start
        own = slice(int(starts[0]), int(starts[-1]))
        shape = (count, self.shape[1]) if self.by_rows else (self.shape[0], count)
        return type(self)(
            self.values[own], self.indices[own], starts - starts[0], shape, self.by_rows
        )

    def at_values(self, factors: Any) -> Any:
        """From a column (m, 1) or a row (1, d), the entry for each stored value."""
        flat, of_rows = factors.reshape(-1), tuple(factors.shape) != (1, self.shape[1])
        if of_rows != self.by_rows:
            return flat[self.indices]
        return backend_of(flat).xp.repeat(flat, self.starts[1:] - self.starts[:-1])  # type: ignore[attr-defined]

    def where(self, kept: Any) -> Self:
        """Without the values whose flag is not set."""
        xp: Any = backend_of(kept).xp
        before = xp.cumulative_sum(
            cast(kept, self.starts.dtype), dtype=self.starts.dtype, include_initial=True
        )
        return replace(
            self,
            values=self.values[kept],
            indices=self.indices[kept],
            starts=before[self.starts],
        )

    @abstractmethod
    def __matmul__(self, dense: Any) -> Array: ...

    @abstractmethod
    def dense(self) -> Array: ...

    @abstractmethod
    def stored_the_other_way(self) -> Self: ...

    @abstractmethod
    def take(self, indices: Any, axis: int) -> Self:
        """Some rows or columns. The indices are in rising order, on the host."""

    @abstractmethod
    def column_maxima(self) -> Array:
        """Of values that are not negative, as a row."""

    def sparse_square(self) -> Array | None:
        """`self.mT @ self` by a sparse product, if the library has a quick one."""
        return None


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
        matrix.data, matrix.indices, matrix.indptr = (
            self.values,
            self.indices,
            self.starts,
        )
        return matrix

    def __matmul__(self, dense: Any) -> Any:
        return self.native @ dense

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
        """From its upper block triangle."""
        width, by_column = self.shape[1], self.native.tocsc()
        square, step = np.empty((width, width)), -(-width // panels)
        for start in range(0, width, step):
            panel, later = slice(start, start + step), slice(start, None)
            part = (by_column[:, panel].T @ by_column[:, later].tocsr()).toarray()
            square[panel, later], square[later, panel] = part, part.T
        return square


class TorchCompressed(Compressed):
    @classmethod
    def of(cls, given: Any) -> Self:
        torch, shape = sys.modules["torch"], tuple(given.shape)
        if given.layout == torch.sparse_csc:
            return cls(
                given.values(), given.row_indices(), given.ccol_indices(), shape, False
            )
        if given.layout == torch.sparse_csr:
            return cls(
                given.values(), given.col_indices(), given.crow_indices(), shape, True
            )
        entries = (given if given.is_sparse else given.to_sparse()).coalesce()
        rows, columns = entries.indices()
        return cls._from_sorted(entries.values(), rows, columns, shape)

    @classmethod
    def _from_sorted(cls, values: Any, rows: Any, columns: Any, shape: Shape) -> Self:
        torch = sys.modules["torch"]
        starts = torch.searchsorted(
            rows.contiguous(), torch.arange(shape[0] + 1, device=rows.device)
        )
        return cls(values, columns, starts.to(columns.dtype), shape, True)

    @cached_property
    def _lines(self) -> Any:
        """The line of each value."""
        return sys.modules["torch"].repeat_interleave(self.starts.diff().long())

    @property
    def _places(self) -> tuple[Any, Any]:
        return (
            (self._lines, self.indices) if self.by_rows else (self.indices, self._lines)
        )

    def __matmul__(self, dense: Any) -> Any:
        if not self.by_rows:  # torch would convert it for each product.
            return self._other_way @ dense
        parts = (self.starts, self.indices, self.values, self.shape)
        with warnings.catch_warnings(
            action="ignore", category=UserWarning
        ):  # "in beta"
            matrix = sys.modules["torch"].sparse_csr_tensor(
                *parts, check_invariants=False
            )
        return matrix @ dense.contiguous()

    @cached_property
    def _other_way(self) -> Self:
        return self.stored_the_other_way()

    def dense(self) -> Any:
        return self.values.new_zeros(self.shape).index_put(self._places, self.values)

    def stored_the_other_way(self) -> Self:
        if not self.by_rows:
            return self.mT.stored_the_other_way().mT
        columns, order = self.indices.sort(stable=True)
        rows = self._lines[order].to(self.indices.dtype)
        return self._from_sorted(self.values[order], columns, rows, self.shape[::-1]).mT

    def take(self, indices: Any, axis: int) -> Self:
        if not self.by_rows:
            return self.mT.take(indices, -3 - axis).mT
        torch, places, shape = (
            sys.modules["torch"],
            list(self._places),
            list(self.shape),
        )
        new = torch.full(
            (shape[axis],), -1, dtype=self.indices.dtype, device=self.values.device
        )
        new[torch.as_tensor(indices, device=new.device)] = torch.arange(
            len(indices), dtype=new.dtype, device=new.device
        )
        places[axis], shape[axis] = new[places[axis]], len(indices)
        kept = places[axis] >= 0
        return self._from_sorted(
            self.values[kept], places[0][kept], places[1][kept], tuple(shape)
        )

    def column_maxima(self) -> Any:
        zeros = self.values.new_zeros(self.shape[1])
        return zeros.scatter_reduce(0, self._places[1].long(), self.values, "amax")[
            None, :
        ]
