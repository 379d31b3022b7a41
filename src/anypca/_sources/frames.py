"""The numbers in a data frame, or in a column of vectors, through narwhals."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from .._platform.backend import NUMPY, instance_of
from .._platform.dtypes import FLOAT32, float_type
from .arrays import ArraySource
from .values import as_array, is_vector

_FRAMES = (
    ("pandas", "DataFrame"),
    ("polars", "DataFrame"),
    ("pyarrow", "Table"),
    ("pyarrow", "RecordBatch"),
)
_COLUMNS = (
    ("pandas", "Series"),
    ("polars", "Series"),
    ("pyarrow", "Array"),
    ("pyarrow", "ChunkedArray"),
)
# Fill values are compared as text, since comparing pandas' NA raises.
ZEROS = ("0", "0.0", "False")
UNNAMED_INDEXES = ("__index_level_", "__null_dask_index__")  # pandas and Dask store them so.


class _UnequalLengths(Exception):
    pass


def is_frame(given: object) -> bool:
    return any(instance_of(given, *kind) for kind in _FRAMES)


def is_column(given: object) -> bool:
    return any(instance_of(given, *kind) for kind in _COLUMNS)


def is_column_of_vectors(given: Any) -> bool:
    return is_column(given) and _vector_length(_plain(_as_frame(given)[:, 0])) is not None


def frame_source(
    given: Any, *, dense: bool = False, vector_lengths: tuple[int | None, ...] = ()
) -> ArraySource:
    """Convert a frame to floats, with NaN for nulls. Vectors become columns."""
    import narwhals as nw

    frame = _as_frame(given)
    if set(frame.schema.values()) in ({nw.Float32()}, {nw.Float64()}):
        values: Any = frame.to_numpy()
        # Nulls in Arrow-backed columns give objects instead.
        if values.dtype.kind == "f":
            return ArraySource(values, float_type(values.dtype, "X"), NUMPY)

    columns = list(map(_plain, frame.iter_columns()))
    lengths = vector_lengths or tuple(map(_vector_length, columns))
    edges = np.cumsum([0, *(1 if length is None else length for length in lengths)])
    shape = (len(frame), int(edges[-1]))
    sparse = not dense and _is_mostly_sparse(given)
    values = [] if sparse or len(columns) == 1 else np.empty(shape, order="F")
    epsilons: Any = np.zeros((1, shape[1]))
    others = []
    for column, length, start, stop in zip(columns, lengths, edges, edges[1:], strict=False):
        try:
            numbers = _numbers(column)[:, None] if length is None else _vectors(column, length)
        except (TypeError, ValueError):
            others.append(f"{column.name!r} ({column.dtype})")
            continue
        except _UnequalLengths as error:
            raise ValueError(*error.args) from None
        epsilons[0, start:stop] = NUMPY.epsilon(numbers.dtype)
        if sparse:
            values.append(import_module("scipy.sparse").csc_array(numbers))
        elif len(columns) == 1:  # A lone column of embeddings often needs no copy.
            values = numbers
        else:
            values[:, start:stop] = numbers
    if others:
        raise TypeError(
            f"PCA needs numbers, but X has other columns: {listed(others)}. Drop or encode them."
        )
    dtype = FLOAT32 if np.all(epsilons == NUMPY.epsilon(FLOAT32)) else NUMPY.widest_float
    kind = ArraySource
    if sparse:
        from .._platform.sparse_on_device import compressed
        from .sparse import SparseSource

        kind = SparseSource
        values = compressed(import_module("scipy.sparse").hstack(values)).astype(dtype)
    else:
        values = values.astype(dtype, copy=False)
    return kind(values, dtype, NUMPY, epsilons, vector_lengths=lengths)


def listed(items: list[str], most: int = 10) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def _as_frame(given: Any) -> Any:
    import narwhals as nw

    if instance_of(given, "pyarrow", "RecordBatch"):
        given = import_module("pyarrow").table(given)
    elif is_column(given) and hasattr(given, "to_frame"):
        given = given.to_frame()
    elif is_column(given):
        given = import_module("pyarrow").table({"X": given})
    frame = nw.from_native(given, eager_only=True)
    stored_index = index_columns(frame.columns, getattr(given, "schema", None))
    return frame.drop(stored_index) if stored_index else frame


def index_columns(names: Iterable[Any], schema: Any) -> list[str]:
    """List the columns in which pandas has stored its index, for Arrow or Parquet."""
    arrow = instance_of(schema, "pyarrow", "Schema")
    marked = ((arrow and schema.pandas_metadata) or {}).get("index_columns", [])
    return [x for x in names if type(x) is str and (x in marked or x.startswith(UNNAMED_INDEXES))]


def _is_mostly_sparse(given: Any) -> bool:
    if not (instance_of(given, "pandas", "DataFrame") and len(given)):
        return False
    zero_filled = [str(getattr(dtype, "fill_value", "")) in ZEROS for dtype in given.dtypes]
    return 2 * sum(zero_filled) > len(zero_filled) and bool(find_spec("scipy"))


def _plain(column: Any) -> Any:
    """Replace ordered categories by their values, and Arrow's tensors by vectors."""
    import narwhals as nw

    native = column.to_native()
    if instance_of(getattr(native, "dtype", None), "pandas", "CategoricalDtype"):
        numbers = native.cat.ordered and native.cat.categories.dtype.kind in "fiub"
        return nw.from_native(native.astype(float), series_only=True) if numbers else column
    if column.dtype not in (nw.Unknown, nw.Categorical) or "pyarrow" not in sys.modules:
        return column
    pa = sys.modules["pyarrow"]
    try:
        array = column.to_arrow()
    except pa.ArrowException:  # `_numbers` will say what is wrong with it.
        return column
    if getattr(kind := array.type, "ordered", False):
        array = array.cast(kind.value_type)
    elif isinstance(kind, pa.FixedShapeTensorType):
        # The entries may be stored with the tensors' axes in another order.
        order = np.arange(math.prod(kind.shape)).reshape(kind.shape)
        order = order.transpose(kind.permutation) if kind.permutation else order
        places = (array.offset + np.arange(len(array)))[:, None] * order.size + order.ravel()
        entries = array.storage.values.take(places.ravel())
        array = pa.FixedSizeListArray.from_arrays(entries, order.size, mask=array.is_null())
    else:
        return column
    return nw.from_native(pa.chunked_array([array]), series_only=True).alias(str(column.name))


def _numbers(column: Any) -> Any:
    """Convert a column of numbers to float32 if it is no wider, or else to float64."""
    import narwhals as nw

    dtype = column.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        narrow = dtype.is_float() and dtype != nw.Float64
        return column.cast(nw.Float32 if narrow else nw.Float64).to_numpy()
    if len(column) and dtype not in (nw.Object, nw.Unknown):
        raise TypeError(dtype)
    # Objects can be numbers too, such as decimals.
    return _floats(column.to_numpy() if len(column) else [])


def _floats(given: Any) -> Any:
    values = as_array(given, "X")
    return values.astype(float_type(values.dtype, "X"), copy=False)


def _vector_length(column: Any) -> int | None:
    """Return a column's vector length, 0 if all are null, or None for numbers."""
    import narwhals as nw

    if column.dtype == nw.Array:
        return int(math.prod(column.dtype.shape))
    if column.dtype not in (nw.List, nw.Object):
        return None
    first = column[:1] if column[:1].null_count() == 0 else column.drop_nulls()[:1]
    return next(
        (len(x) for x in first.to_list() if is_vector(x)), 0 if column.dtype == nw.List else None
    )


def _vectors(column: Any, length: int) -> Any:
    """Convert a column of vectors to a matrix, with a row of NaN for each null."""
    import narwhals as nw

    present = column.drop_nulls() if column.null_count() else column
    if not len(present) and column.dtype not in (nw.List, nw.Array):  # It has no known type.
        return np.full((len(column), length), np.nan, np.float32)
    native = present.to_native()
    lengths: Any
    if column.dtype == nw.Object:
        lengths, entries = list(map(len, native)), None
    elif instance_of(native, "polars", "Series"):
        lengths = length if column.dtype == nw.Array else native.list.len().to_numpy()
        entries = native.explode() if len(native) else native.cast(native.dtype.inner, strict=False)
    else:
        arrow = present.to_arrow()
        compute = import_module("pyarrow.compute")
        lengths = (
            length if column.dtype == nw.Array else compute.list_value_length(arrow).to_numpy()
        )
        entries = compute.list_flatten(arrow)
    if len(odd := np.setdiff1d(lengths, length)):
        raise _UnequalLengths(
            f"Column {column.name!r} holds vectors of {length} and of {odd[0]} "
            "entries, and PCA needs the same features in each row."
        )
    if entries is None:
        values = _floats(list(native))
    elif (inner := _as_frame(entries)[:, 0]).dtype == nw.Array and column.dtype == nw.Array:
        values = _vectors(inner, math.prod(inner.dtype.shape))
    else:
        values = _numbers(inner)
    values = values.reshape(len(present), length)
    if present is column:
        return values
    rows = np.full((len(column), length), np.nan, values.dtype)
    rows[~column.is_null().to_numpy()] = values
    return rows
