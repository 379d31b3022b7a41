"""One interface to scipy's and torch's compressed sparse matrices."""

from __future__ import annotations

import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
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
    return module is not None and bool(module.issparse(given))


def compressed(given: Any) -> Compressed:
    """Wrap a sparse matrix.

    CSR and CSC are not copied, and duplicate entries add up.
    """
    return TorchCompressed.of(given) if is_tensor(given) else ScipyCompressed.of(given)


@dataclass(frozen=True, eq=False, repr=False)
class Compressed(ABC):
    """A matrix that is stored line by line. A line is a row in CSR, a column in CSC."""

    values: Any
    indices: Any  # These give each value's position within its line.
    indptr: Any  # Line i is `values[indptr[i] : indptr[i + 1]]`.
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
        return self if self.dtype == dtype else self.with_values(cast(self.values, dtype))

    def on_host(self) -> ScipyCompressed:
        optional("scipy.sparse")
        values, indices, indptr = map(to_host, (self.values, self.indices, self.indptr))
        return ScipyCompressed(values, indices, indptr, self.shape, self.by_rows)

    def lines(self, span: slice) -> Self:
        """Return consecutive rows of CSR, or columns of CSC, without a copy."""
        indptr = self.indptr[span.start : span.stop + 1]
        count = span.stop - span.start
        own = slice(int(indptr[0]), int(indptr[-1]))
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
        return backend_of(flat).xp.repeat(flat, self.indptr[1:] - self.indptr[:-1])  # type: ignore[attr-defined]

    def where(self, kept: Any) -> Self:
        """Drop the stored values whose flag in `kept` is false."""
        xp: Any = backend_of(kept).xp
        before = xp.cumulative_sum(
            cast(kept, self.indptr.dtype), dtype=self.indptr.dtype, include_initial=True
        )
        return replace(
            self, values=self.values[kept], indices=self.indices[kept], indptr=before[self.indptr]
        )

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
        """Return `self.mT @ self` as a dense matrix, by a sparse product."""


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


class TorchCompressed(Compressed):
    @classmethod
    def of(cls, given: Any) -> Self:
        torch, shape = sys.modules["torch"], tuple(given.shape)
        if given.layout == torch.sparse_csc:
            return cls.of(given.t()).mT
        if given.layout == torch.sparse_csr:
            own = cls(given.values(), given.col_indices(), given.crow_indices(), shape, True)
            if own._is_canonical():
                return own
            # torch does not check that a row's indices rise, and adds any that repeat.
            places = torch.stack([own._lines, own.indices.long()])
            given = torch.sparse_coo_tensor(places, own.values, shape, **own._options)
        entries = (given if given.is_sparse else given.to_sparse()).coalesce()
        if entries.dense_dim():  # It stores whole rows.
            values = entries.values().reshape(-1, shape[1])
            stored, columns = values.nonzero(as_tuple=True)
            rows = entries.indices()[0, stored] if entries.sparse_dim() else stored
            return cls._from_sorted(values[stored, columns], rows, columns, shape)
        rows, columns = entries.indices()
        return cls._from_sorted(entries.values(), rows, columns, shape)

    @property
    def _options(self) -> dict[str, Any]:
        """Without a device, torch would move a new sparse tensor to the default one."""
        return {"device": self.values.device, "check_invariants": False}

    def _is_canonical(self) -> bool:
        """Tell whether the indices rise within each line."""
        rises = self.indices.new_ones(self.stored + 1, dtype=bool)
        rises[1:-1] = self.indices[1:] > self.indices[:-1]
        rises[self.indptr] = True
        return bool(rises.all())

    @classmethod
    def _from_sorted(cls, values: Any, rows: Any, columns: Any, shape: Shape) -> Self:
        torch = sys.modules["torch"]
        indptr = torch.searchsorted(
            rows.contiguous(), torch.arange(shape[0] + 1, device=rows.device)
        )
        return cls(values, columns, indptr.to(columns.dtype), shape, True)

    @cached_property
    def _lines(self) -> Any:
        """The index of the line that each stored value lies in."""
        return sys.modules["torch"].repeat_interleave(self.indptr.diff().long())

    @property
    def _places(self) -> tuple[Any, Any]:
        return (self._lines, self.indices) if self.by_rows else (self.indices, self._lines)

    def __matmul__(self, dense: Any) -> Any:
        if not self.by_rows:  # torch would convert a CSC matrix again for each product.
            return self._other_way @ dense
        parts = (self.indptr, self.indices, self.values, self.shape)
        # torch warns that its sparse tensors are in beta.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            matrix = sys.modules["torch"].sparse_csr_tensor(*parts, **self._options)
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
        torch = sys.modules["torch"]
        places = list(self._places)
        shape = list(self.shape)
        new = torch.full((shape[axis],), -1, dtype=self.indices.dtype, device=self.values.device)
        new[torch.as_tensor(indices, device=new.device)] = torch.arange(
            len(indices), dtype=new.dtype, device=new.device
        )
        places[axis], shape[axis] = new[places[axis]], len(indices)
        kept = places[axis] >= 0
        return self._from_sorted(self.values[kept], places[0][kept], places[1][kept], tuple(shape))

    def column_maxima(self) -> Any:
        zeros = self.values.new_zeros(self.shape[1])
        return zeros.scatter_reduce(0, self._places[1].long(), self.values, "amax")[None, :]

    def sparse_square(self) -> Any:
        torch = sys.modules["torch"]
        places = torch.stack([x.long() for x in self._places])
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            matrix = torch.sparse_coo_tensor(places, self.values, self.shape, **self._options)
            return torch.sparse.mm(matrix.t(), matrix).to_dense()
