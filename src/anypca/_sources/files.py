"""Data on disk: HDF5, zarr, netCDF, AnnData, and lazy frames such as Parquet scans."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from .._platform.backend import NUMPY, instance_of
from .._platform.dtypes import float_type
from .._platform.releases import too_old
from .._solve.source import COLUMNS, ROWS, spans
from .frames import frame_source
from .slabs import IndexedSource, ScannedSource, SlabWish, slab_length

_ARRAYS = (("h5py", "Dataset"), ("zarr", "Array"), ("netCDF4", "Variable"))
_SPARSE = (("anndata.abc", "CSRDataset"), ("anndata.abc", "CSCDataset"))
_FRAMES = (("polars", "LazyFrame"), ("pyarrow.dataset", "Dataset"), ("pyarrow.dataset", "Scanner"))

# Converting a batch of a frame costs about 50 µs for each column, whatever its height,
# so batches must not be short.
MIN_BATCH_ROWS, MIN_BATCH_VALUES, MAX_BATCH_VALUES = 2**13, 2**19, 2**22
HEAD_ROWS = 1024


def is_array_file(given: object) -> bool:
    return any(instance_of(given, *kind) for kind in _ARRAYS)


def is_sparse_file(given: object) -> bool:
    if (
        type(given).__module__ == "anndata._core.sparse_dataset"
        and "anndata.abc" not in sys.modules
    ):
        raise too_old("anndata")
    return any(instance_of(given, *kind) for kind in _SPARSE)


def is_lazy_frame(given: object) -> bool:
    return any(instance_of(given, *kind) for kind in _FRAMES)


def array_file_source(given: Any, *, masks_allowed: bool) -> IndexedSource:
    # netCDF unpacks integers as it reads, so only a read shows the type.
    if instance_of(given, "netCDF4", "Variable"):
        dtype = given[(slice(0, 1),) * given.ndim].dtype
        chunks = given.chunking()
    else:
        dtype = given.dtype
        # zarr's chunks may be uneven, and then it has only this list of their lengths.
        lengths = getattr(given, "read_chunk_sizes", None)
        chunks = given.chunks if lengths is None else [max(x, default=1) for x in lengths]
    chunks = tuple(chunks) if isinstance(chunks, tuple | list) else (1,) * given.ndim
    return IndexedSource(
        given, float_type(dtype, "X"), NUMPY, masks_allowed=masks_allowed, chunks=chunks
    )


def sparse_file_source(given: Any) -> ScannedSource:
    axis, stored = ROWS if given.format == "csr" else COLUMNS, given.group["data"].size
    length = given.shape[axis]

    def scan(wish: SlabWish) -> Iterator[Any]:
        line_bytes = 12 * stored // max(length, 1)
        for span in spans(length, slab_length(length, line_bytes, wish.size, wish.lines)):
            yield given[span] if axis == ROWS else given[:, span]

    return ScannedSource(
        scan,
        float_type(given.dtype, "X"),
        NUMPY,
        size=tuple(given.shape),
        major_axis=axis,
        stored_share=stored / max(math.prod(given.shape), 1),
    )


def lazy_frame_source(given: Any, vector_lengths: tuple[int | None, ...]) -> ScannedSource:
    """Count the rows, and take types and vector lengths from the first ones."""
    if instance_of(given, "polars", "LazyFrame"):
        if not hasattr(given, "collect_batches"):
            raise too_old("polars")
        head = given.head(HEAD_ROWS).collect()
        count = given.select(sys.modules["polars"].len()).collect(engine="streaming").item()
    else:
        with _scanning(given, HEAD_ROWS) as scanner:
            head, count = scanner.head(HEAD_ROWS), scanner.count_rows()
    first = frame_source(head, vector_lengths=vector_lengths)
    if 0 in first.vector_lengths and not vector_lengths:  # A column starts with only nulls.
        for batch in _batches(given, MIN_BATCH_ROWS):
            found = zip(first.vector_lengths, frame_source(batch).vector_lengths, strict=False)
            first = frame_source(head, vector_lengths=tuple(a or b for a, b in found))
            if 0 not in first.vector_lengths:
                break
    width = first.shape[COLUMNS]

    def scan(wish: SlabWish) -> Iterator[Any]:
        rows = max(wish.lines, MIN_BATCH_ROWS, MIN_BATCH_VALUES // max(width, 1))
        rows = min(rows, MAX_BATCH_VALUES // max(width, 1) + 1)
        batches = _batches(given, rows)
        arrays = (frame_source(x, vector_lengths=first.vector_lengths).storage for x in batches)
        yield from _at_least(rows, arrays) if count else [first.storage]

    return ScannedSource(
        scan,
        first.dtype,
        NUMPY,
        first.stored_epsilons,
        vector_lengths=first.vector_lengths,
        size=(count, width),
        costly=True,
    )


def _batches(given: Any, rows: int) -> Iterator[Any]:
    if instance_of(given, "polars", "LazyFrame"):
        yield from given.collect_batches(chunk_size=rows)
    else:
        with _scanning(given, rows) as scanner:
            yield from scanner.to_batches()


@contextmanager
def _scanning(given: Any, rows: int) -> Iterator[Any]:
    """Limit Arrow's reading ahead, which by default keeps all that it has read.

    A format's options may hold keys that Python cannot copy, so one is changed in place meanwhile.
    """
    if instance_of(given, "pyarrow.dataset", "Scanner"):
        yield given
        return
    options: Any = getattr(getattr(given, "format", None), "default_fragment_scan_options", None)
    with ExitStack() as stack:
        if getattr(options, "pre_buffer", False):
            stack.callback(setattr, options, "pre_buffer", True)
            options.pre_buffer = False
        yield given.scanner(
            batch_size=rows, batch_readahead=1, fragment_readahead=1, use_threads=False
        )


def _at_least(rows: int, batches: Iterable[Any]) -> Iterator[Any]:
    """Join small batches, since each slab pays for adding a d×d matrix."""
    held, count = [], 0
    for batch in batches:
        held.append(batch)
        if 2 * (count := count + len(batch)) >= rows:
            yield batch if len(held) == 1 else np.concatenate(held)
            held, count = [], 0
    if count:
        yield np.concatenate(held)
