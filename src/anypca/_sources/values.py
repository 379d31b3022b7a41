"""Turning array-likes into arrays of real numbers, or saying why they are not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from io import IOBase
from itertools import islice
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._platform.backend import backend_of, cast, instance_of, is_array, is_tensor, namespace
from .._platform.dtypes import complex_error, float_type, float_type_on
from .._platform.sparse import Compressed, is_sparse
from .._platform.standard import Array, Shape
from . import unsupported

Indices = NDArray[np.intp]


def is_dask(given: object) -> bool:
    frames = (instance_of(given, "dask.dataframe", k) for k in ("DataFrame", "Series"))
    return instance_of(given, "dask.array", "Array") or any(frames)


def computed(given: Any) -> Any:
    return given.compute() if is_dask(given) else given


def is_vector(given: object) -> bool:
    return isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 1


def rearranged(x: Any, order: tuple[int, ...] | None, shape: Shape | None = None) -> Any:
    """Permute, then reshape. Dask's arrays stay lazy, and numpy's keep their masks."""
    own_methods = isinstance(x, np.ndarray) or is_dask(x)
    if order is not None and order != tuple(range(x.ndim)):
        x = x.transpose(order) if own_methods else namespace(x).permute_dims(x, order)
    if shape is None or shape == tuple(x.shape):
        return x
    return x.reshape(shape) if own_methods else namespace(x).reshape(x, shape)


def take(x: Any, indices: Indices, axis: int = -1) -> Array:
    """Select along an axis, counted from the end, of an array or a sparse matrix."""
    if isinstance(x, Compressed):
        return x.take(indices, axis)  # type: ignore[return-value]
    if is_dask(x):
        return x[(*[slice(None)] * (x.ndim + axis), indices)]  # type: ignore[no-any-return]
    xp = namespace(x)
    places = xp.asarray(indices, dtype=xp.int32, device=backend_of(x).device)
    return xp.take(x, places, axis=x.ndim + axis)


def as_array(given: Any, name: str, *, masks_allowed: bool = False) -> Any:
    """Return an array in its own library, or else in numpy.

    Masked values become NaN if masks are allowed, and are refused otherwise.
    """
    if type(given) is np.ndarray and given.dtype.kind != "O":
        return given
    if instance_of(given, "xarray", "DataArray"):
        return as_array(computed(given.data), name, masks_allowed=masks_allowed)
    if instance_of(given, "torch.masked", "MaskedTensor"):
        values, observed = given.get_data(), given.get_mask()
        _require_unmasked(name, masks_allowed or bool(observed.all()))
        floats: Any = cast(values, float_type_on(backend_of(values), values.dtype, name))
        return floats.masked_fill(~observed, np.nan)
    # marray makes this class anew for each library.
    if type(given).__name__ == "MArray":
        return _with_nan_under_mask(given, name, masks_allowed)
    if is_tensor(given) and given.is_nested:
        raise unsupported.NESTED_TENSOR.error()
    if is_tensor(given) and given.is_quantized:
        return given.dequantize()
    if is_sparse(given):
        raise TypeError(f"{name} is sparse, which only X may be. Make it dense.")
    require_no_file(given, name)
    if isinstance(given, Iterator) or instance_of(given, "pyarrow", "RecordBatchReader"):
        raise unsupported.ITERATOR.error()
    if is_array(given) and not isinstance(given, np.ndarray | np.generic):
        return given
    try:
        array = _keeping_masks(given)
    except ValueError as error:
        if isinstance(given, tuple) and len(given) == 2 and getattr(given[0], "ndim", 0) > 1:
            raise ValueError(f"{name} is a pair, such as (X, y): pass the first alone.") from error
        raise ValueError(
            f"{name} must have rows of equal length, holding numbers: {error}"
        ) from error
    except (RuntimeError, TypeError) as error:  # The items are on a GPU, or in a graph.
        if not isinstance(given, list | tuple):
            raise
        raise TypeError(
            f"{name} is a list of arrays; stack them into one, or pass batches to fit_batches."
        ) from error
    if hasattr(array, "mask") and np.ma.is_masked(array):
        _require_unmasked(name, masks_allowed)
        floats = np.asarray(array, str(float_type(array.dtype, name)))
        array = np.where(np.ma.getmask(array), np.nan, floats)
    array = np.asarray(array)
    return _from_objects(array, name) if array.dtype.kind == "O" else array


def require_no_file(given: object, name: str) -> None:
    if isinstance(given, str | bytes | PathLike | IOBase):
        column = "" if name == "X" else " For a column of a frame, pass that column itself."
        raise TypeError(
            f"{name} must be data, not a file or its name; got {type(given).__name__}. Read it "
            f"first, as with pandas.read_csv, numpy.load or polars.scan_parquet.{column}"
        )


def _no_array(given: object, name: str) -> TypeError:
    if given is None:
        return TypeError(f"{name} is None. Check that the step that made it returns its result.")
    advice = " Collect it, or pass batches to fit_batches." * isinstance(given, Iterable)
    if isinstance(given, Mapping):
        advice = (
            f" It has the keys {', '.join(map(repr, islice(given, 10)))}. Pass the one that holds "
            "the table, or if they are columns, make a pandas.DataFrame of them."
        )
    return TypeError(
        f"{name} must be an array, a list of rows or a data frame; got {type(given).__name__}."
        + advice
    )


def _with_nan_under_mask(given: Any, name: str, masks_allowed: bool) -> Any:
    values, mask, xp = given.data, given.mask, namespace(given.data)
    if not xp.any(mask):
        return given
    _require_unmasked(name, masks_allowed)
    floats = cast(values, float_type_on(backend_of(values), values.dtype, name))
    return type(given)(xp.where(mask, np.nan, floats))


def _keeping_masks(given: Any) -> Any:
    """Convert to numpy, whose own functions drop the masks of the items in a list."""
    if isinstance(given, list | tuple) and _may_hide_a_mask(given):
        rows = [_keeping_masks(row) for row in given]
        return np.ma.stack(rows) if any(map(np.ma.is_masked, rows)) else np.asarray(rows)
    return np.asanyarray(given)


def _may_hide_a_mask(items: Any) -> bool:
    kinds = set(map(type, items)) - {np.ndarray}
    if any(hasattr(k, "__array__") and not issubclass(k, np.generic) for k in kinds):
        return True
    nested = (item for item in items if isinstance(item, list | tuple))
    return bool(kinds & {list, tuple}) and any(map(_may_hide_a_mask, nested))


def _require_unmasked(name: str, allowed: bool) -> None:
    if not allowed:
        raise ValueError(
            f"{name} has masked values, which would otherwise count. Fill or drop "
            'them; missing="impute" estimates those of X.'
        )


def _from_objects(array: Any, name: str) -> Any:
    """Convert an array of Python objects, or say why they are not numbers."""
    if array.ndim == 0:
        raise _no_array(array.item(), name)
    if array.ndim == 1 and array.size and all(map(is_vector, array)):
        return as_array(list(array), name)
    types = set(map(type, array.flat))
    if any(issubclass(each, str | bytes) for each in types):
        # `float_type` refuses this, so that text is never parsed as numbers.
        return array.astype(str)
    if any(issubclass(each, complex | np.complexfloating) for each in types):
        raise complex_error(name)
    if array.ndim == 1 and any(issubclass(each, Mapping) for each in types):
        raise TypeError(f"{name} holds records. Make a table of them, as pandas.DataFrame does.")
    if types & {np.datetime64, np.timedelta64}:
        raise TypeError(f"{name} holds dates, which are not numbers. Convert them.")
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} holds values that are not numbers: {error}") from error
