"""Data on disk, read in slabs along its chunks: HDF5, zarr, netCDF, AnnData."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from .._platform.backend import NUMPY, instance_of
from .._platform.buffers import join
from .._platform.standard import Array
from .._solve.source import COLUMNS, ROWS, Cut, Source, T
from .cells import float_type
from .memory import in_memory
from .table import Table, spans

# Reading part of a chunk unpacks all of it, so a slab grows to hold whole chunks.
SLAB_BYTES, LARGEST_SLAB_BYTES = 2**20, 2**26
ALL = slice(None)


def is_file(given: object) -> bool:
    kinds = (("h5py", "Dataset"), ("zarr", "Array"), ("netCDF4", "Variable"))
    return any(instance_of(given, *kind) for kind in kinds) or _is_sparse_file(given)


def _is_sparse_file(given: object) -> bool:
    kinds = ("CSRDataset", "CSCDataset")
    return any(instance_of(given, "anndata.abc", kind) for kind in kinds)


def file_source(given: Any, *, holes: bool) -> FileSource:
    kind = SparseFileSource if _is_sparse_file(given) else FileSource
    # netCDF unpacks integers to floats as it reads.
    packed = instance_of(given, "netCDF4", "Variable")
    dtype = given[(slice(0, 1),) * given.ndim].dtype if packed else given.dtype
    return kind(given, float_type(dtype, "X"), NUMPY, holes=holes)


def chunk_length(cells: Any, axis: int) -> int:
    netcdf = hasattr(cells, "chunking")
    chunks = cells.chunking() if netcdf else getattr(cells, "chunks", None)
    return int(chunks[axis]) if isinstance(chunks, tuple | list) else 1


def slab_length(
    length: int, line_bytes: int, chunk: int, least: int, wanted: int = SLAB_BYTES
) -> int:
    """How many lines to read at once: whole chunks, unless those are too large."""
    step = max(wanted // max(line_bytes, 1), min(least, length // 64), 1)
    if chunk <= step:
        return step - step % chunk
    reads = math.ceil(chunk / max(LARGEST_SLAB_BYTES // max(line_bytes, 1), step))
    return math.ceil(chunk / reads)


@dataclass(eq=False)
class FileSource(Table):
    holes: bool = False

    def fold_parts(
        self, kernel: Callable[[Source], T], merge: Callable[[T, T], T], cut: Cut
    ) -> T:
        slabs = self._slabs(cut.axis, cut.least)
        return reduce(merge, (kernel(self._slab(cut.axis, span)) for span in slabs))

    def map_parts(self, function: Callable[[Source], Array]) -> Array:
        slabs = self._slabs(ROWS)
        return join(lambda span: function(self._slab(ROWS, span)), slabs, ROWS, 1)

    def _slab(self, axis: int, span: slice) -> Table:
        return self.part(
            in_memory(self._read(axis, span), holes=self.holes), axis, span
        )

    def _read(self, axis: int, span: slice) -> Any:
        leading = (ALL,) * (len(self.shape) + axis)
        return self.cells[(*leading, span)]

    def _slabs(self, axis: int, least: int = 1) -> list[slice]:
        length, line = self.shape[axis], self._bytes() // max(self.shape[axis], 1)
        return spans(length, slab_length(length, line, self._chunk(axis), least))

    def _bytes(self) -> int:
        return math.prod(self.shape) * int(self.cells.dtype.itemsize)

    def _chunk(self, axis: int) -> int:
        return chunk_length(self.cells, axis)


@dataclass(eq=False)
class SparseFileSource(FileSource):
    """Compressed by rows or by columns. Reading across that takes the whole file."""

    @property
    def density(self) -> float:
        return int(self.cells.group["data"].shape[0]) / max(math.prod(self.shape), 1)

    @property
    def _major(self) -> int:
        return ROWS if self.cells.format == "csr" else COLUMNS

    def _read(self, axis: int, span: slice) -> Any:
        if axis == self._major:
            return super()._read(axis, span)
        sparse, across = sys.modules["scipy.sparse"], (*(ALL,) * (2 + axis), span)
        slabs = (self._read(self._major, own) for own in self._slabs(self._major))
        stack = sparse.vstack if axis == COLUMNS else sparse.hstack
        return stack([slab[across] for slab in slabs])

    def _bytes(self) -> int:
        return int(self.density * math.prod(self.shape) * 12)  # a float and an index

    def _chunk(self, axis: int) -> int:
        return 1 if axis == self._major else max(self.shape[axis], 1)
