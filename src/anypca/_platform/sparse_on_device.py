"""torch's and CuPy's sparse matrices, which stay on their device.

Their libraries are asked only to multiply CSR by a dense matrix. All else is indexing of the three
arrays, and so is written once.
"""

from __future__ import annotations

import sys
import warnings
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from .backend import backend_of, cast, is_tensor
from .device import free_bytes
from .host import add_at
from .sparse import Compressed, ScipyCompressed, is_cupy_sparse
from .standard import Shape

# A transpose is kept if so many bytes are free for each of its values. It takes up to 24 of them,
# and sorting the next one about twice as many, so the rest leaves room for the solver.
ROOM_TO_KEEP = 128


def compressed(given: Any) -> Compressed:
    """Wrap a sparse matrix. CSR and CSC are not copied, and duplicate entries add up."""
    if is_tensor(given):
        return TorchCompressed.of(given)
    return CuPyCompressed.of(given) if is_cupy_sparse(given) else ScipyCompressed.of(given)


class DeviceCompressed(Compressed):
    @property
    def _xp(self) -> Any:
        return backend_of(self.values).xp

    @classmethod
    def _of_csr(cls, values: Any, indices: Any, indptr: Any, shape: Shape) -> Self:
        """Neither library checks that the indices rise within each row."""
        own = cls(values, indices, cast(indptr, indices.dtype), shape, True)
        rises: Any = backend_of(values).full((own.stored + 1,), True, own._xp.bool)
        rises[1:-1] = indices[1:] > indices[:-1]
        rises[indptr] = True
        return own if bool(rises.all()) else cls._of_entries(values, own._lines, indices, shape)

    @classmethod
    def _of_entries(cls, values: Any, rows: Any, columns: Any, shape: Shape) -> Self:
        """Sort the entries by rows, and add up any that are in one place."""
        xp: Any = backend_of(values).xp
        places = cast(rows, xp.int64) * shape[1] + columns
        if not bool((places[1:] > places[:-1]).all()):
            places, groups = xp.unique_inverse(places)
            values = add_at(places.shape, groups, values)
            rows, columns = places // shape[1], cast(places % shape[1], columns.dtype)
        return cls(values, columns, _offsets(rows, shape[0], columns.dtype), shape, True)

    @property
    def _lines(self) -> Any:
        """The index of the line that each stored value lies in."""
        places = _counting(self.stored, self.indptr)
        return self._xp.searchsorted(self.indptr[1:], places, side="right")

    @property
    def _places(self) -> tuple[Any, Any]:
        return (self._lines, self.indices) if self.by_rows else (self.indices, self._lines)

    def along_lines(self, flat: Any) -> Any:
        return flat[self._lines]

    def __matmul__(self, dense: Any) -> Any:
        backend, shape = backend_of(dense), (self.shape[0], dense.shape[-1])
        if not (self.stored and shape[1]):
            return backend.full(shape, 0.0, dense.dtype)
        if self.by_rows:
            return self._times(dense)
        # The libraries are two to three times as slow with CSC, so it is turned into CSR once.
        if not self.shared and shape[1] == 1:  # That would cost more than one vector's product.
            return add_at(shape, self.indices, self.values * self.along_lines(dense[:, 0]))
        if not self.shared and free_bytes(backend) < ROOM_TO_KEEP * self.stored:
            return replace(self, shared={}).stored_the_other_way()._times(dense)
        return self._other_way._times(dense)

    @abstractmethod
    def _times(self, dense: Any) -> Any: ...

    @cached_property
    def _other_way(self) -> Self:
        return self.stored_the_other_way()

    def stored_the_other_way(self) -> Self:
        if not self.shared:
            dtype, length = self.indices.dtype, self.shape[self.by_rows]
            order: Any = cast(self._xp.argsort(self.indices, axis=0, stable=True), dtype)
            offsets = _offsets(self.indices[order], length, dtype)
            self.shared["transpose"] = order, cast(self._lines, dtype)[order], offsets
        order, indices, indptr = self.shared["transpose"]
        return type(self)(self.values[order], indices, indptr, self.shape, not self.by_rows)

    def dense(self) -> Any:
        matrix: Any = backend_of(self.values).full(self.shape, 0, self.dtype)
        matrix[self._places] = self.values
        return matrix

    def take(self, indices: Any, axis: int) -> Self:
        if not self.by_rows:
            return self.mT.take(indices, -3 - axis).mT
        backend, dtype, count = backend_of(self.values), self.indices.dtype, len(indices)
        xp, chosen = self._xp, self._xp.asarray(indices, dtype=dtype, device=backend.device)
        if axis == -1:
            numbers: Any = backend.full((self.shape[1],), -1, dtype)
            numbers[chosen] = _counting(count, chosen)
            columns, shape = numbers[self.indices], (self.shape[0], count)
            return replace(self, indices=columns, shape=shape).where(columns >= 0)
        starts = self.indptr[chosen]
        lengths = self.indptr[chosen + 1] - starts
        indptr = xp.cumulative_sum(lengths, dtype=dtype, include_initial=True)
        places, shape = _counting(int(indptr[-1]), indptr), (count, self.shape[1])
        places += type(self)(places, places, indptr, shape, True).along_lines(starts - indptr[:-1])
        return type(self)(self.values[places], self.indices[places], indptr, shape, True)


def _counting(count: int, like: Any) -> Any:
    backend = backend_of(like)
    return backend.xp.arange(count, dtype=like.dtype, device=backend.device)


def _offsets(lines: Any, count: int, dtype: Any) -> Any:
    """Return where each of so many lines starts, among rising indices of lines."""
    xp: Any = backend_of(lines).xp
    return cast(xp.searchsorted(lines, _counting(count + 1, lines)), dtype)


class TorchCompressed(DeviceCompressed):
    @classmethod
    def of(cls, given: Any) -> Self:
        torch, shape = sys.modules["torch"], tuple(given.shape)
        if given.layout == torch.sparse_csc:
            return cls.of(given.t()).mT
        if given.layout == torch.sparse_csr:
            return cls._of_csr(given.values(), given.col_indices(), given.crow_indices(), shape)
        entries = (given if given.is_sparse else given.to_sparse()).coalesce()
        if entries.dense_dim():  # It stores whole rows.
            values = entries.values().reshape(-1, shape[1])
            stored, columns = (x.contiguous() for x in values.nonzero(as_tuple=True))
            rows = entries.indices()[0, stored] if entries.sparse_dim() else stored
            return cls._of_entries(values[stored, columns], rows, columns, shape)
        rows, columns = (x.contiguous() for x in entries.indices())
        return cls._of_entries(entries.values(), rows, columns, shape)

    @property
    def _options(self) -> dict[str, Any]:
        """Without a device, torch would move a new sparse tensor to the default one."""
        return {"device": self.values.device, "check_invariants": False}

    @property
    def _lines(self) -> Any:
        return sys.modules["torch"].repeat_interleave(self.indptr.diff(), output_size=self.stored)

    def _times(self, dense: Any) -> Any:
        parts = (self.indptr, self.indices, self.values, self.shape)
        # torch warns that its sparse tensors are in beta.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            matrix = sys.modules["torch"].sparse_csr_tensor(*parts, **self._options)
        return matrix @ dense.contiguous()

    def column_maxima(self) -> Any:
        zeros = self.values.new_zeros(self.shape[1])
        return zeros.scatter_reduce(0, self._places[1].long(), self.values, "amax")[None, :]

    def sparse_square(self) -> Any:
        torch = sys.modules["torch"]
        places = torch.stack([x.long() for x in self._places])
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            matrix = torch.sparse_coo_tensor(places, self.values, self.shape, **self._options)
            return torch.sparse.mm(matrix.t(), matrix).to_dense()


class CuPyCompressed(DeviceCompressed):
    @classmethod
    def of(cls, given: Any) -> Self:
        shape = tuple(given.shape)
        if given.format == "csc":
            return cls._of_csr(given.data, given.indices, given.indptr, shape[::-1]).mT
        if given.format == "coo":
            return cls._of_entries(given.data, given.row, given.col, shape)
        given = given.tocsr()
        return cls._of_csr(given.data, given.indices, given.indptr, shape)

    def _times(self, dense: Any) -> Any:
        # CuPy's constructor, and its test of the format, would each wait for the device.
        matrix = sys.modules["cupyx.scipy.sparse"].csr_matrix(self.shape, dtype=self.dtype)
        matrix.data, matrix.indices, matrix.indptr = self.values, self.indices, self.indptr
        matrix.has_canonical_format = True
        return matrix @ dense

    def column_maxima(self) -> Any:
        maxima = backend_of(self.values).full((self.shape[1],), 0.0, self.dtype)
        sys.modules["cupy"].maximum.at(maxima, self._places[1], self.values)
        return maxima[None, :]

    def sparse_square(self) -> Any:
        raise AssertionError("A GPU forms its matrices from dense strips.")
