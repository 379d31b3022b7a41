"""Data frames, through narwhals."""

from __future__ import annotations

import re
from collections.abc import Iterable
from importlib.util import find_spec
from numbers import Integral
from typing import Any

import numpy as np

from .._platform.backend import NUMPY, instance_of
from .arrays import ArraySource
from .cells import FLOAT32, as_array, float_type
from .sparse import SparseSource
from .table import Names

_FRAMES = (("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table"))
ZEROS = ("0", "0.0", "False")  # as text, since pandas' NA cannot be compared


def is_frame(given: object) -> bool:
    return any(instance_of(given, *kind) for kind in _FRAMES)


def frame_library(given: object) -> str:
    """Where a frame came from. Dask's results are labelled with pandas."""
    found = (module for module, name in _FRAMES if instance_of(given, module, name))
    return next(found, "pandas")


def frame_source(given: Any, *, holes: bool) -> ArraySource:
    """The cells as floats, with NaN for nulls. Cells with holes are always dense."""
    import narwhals as nw

    frame = nw.from_native(given, eager_only=True)
    names = plain_names(frame.columns)
    if set(frame.schema.values()) in ({nw.Float32()}, {nw.Float64()}):
        cells: Any = frame.to_numpy()
        if cells.dtype.kind == "f":  # nulls in arrow columns make it objects
            return ArraySource(cells, float_type(cells.dtype, "X"), NUMPY, names)

    sparse = not holes and _is_mostly_sparse(given)
    cells = [] if sparse else np.empty(frame.shape, order="F")
    epsilons: Any = np.zeros((1, len(names)))
    others = []
    for index, column in enumerate(frame.iter_columns()):
        try:
            numbers = _numbers(column)
        except (TypeError, ValueError):
            others.append(f"{column.name!r} ({column.dtype})")
            continue
        epsilons[0, index] = NUMPY.epsilon(numbers.dtype)
        if sparse:
            cells.append((stored := np.flatnonzero(numbers), numbers[stored]))
        else:
            cells[:, index] = numbers
    if others and len(frame):
        raise TypeError(
            f"PCA needs numbers, but X has other columns: {listed(others)}. Drop or "
            "encode them."
        )
    dtype = FLOAT32 if np.all(epsilons == NUMPY.epsilon(FLOAT32)) else NUMPY.wide
    if sparse:
        return SparseSource(
            _compressed(cells, frame.shape), dtype, NUMPY, names, epsilons
        )
    return ArraySource(cells.astype(dtype, copy=False), dtype, NUMPY, names, epsilons)


def _is_mostly_sparse(given: Any) -> bool:
    if not (instance_of(given, "pandas", "DataFrame") and len(given)):
        return False
    zero_filled = [
        str(getattr(dtype, "fill_value", "")) in ZEROS for dtype in given.dtypes
    ]
    return 2 * sum(zero_filled) > len(zero_filled) and bool(find_spec("scipy"))


def _compressed(columns: list[tuple[Any, Any]], shape: tuple[int, int]) -> Any:
    from scipy.sparse import csc_array

    rows, values = map(np.concatenate, zip(*columns, strict=True))
    starts = np.cumsum([0, *(len(stored) for stored, _ in columns)])
    return csc_array((values, rows, starts), shape=shape).tocsr()


def _numbers(column: Any) -> Any:
    """A column in the float that it counts as."""
    import narwhals as nw

    dtype = column.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        narrow = dtype.is_float() and dtype != nw.Float64
        return column.cast(nw.Float32 if narrow else nw.Float64).to_numpy()
    if dtype not in (nw.Object, nw.Unknown):
        raise TypeError(dtype)
    values = as_array(column.to_numpy(), "X")  # such as decimals from a database
    return values.astype(float_type(values.dtype, "X"))


def plain_names(labels: Iterable[Any]) -> Names:
    return tuple(map(_plain, labels))


def _plain(label: Any) -> str | int | float:
    """A label in a form that a saved model can hold."""
    if isinstance(label, Integral):
        return int(label)
    return float(label) if isinstance(label, float) and label == label else str(label)


def listed(items: list[str], most: int = 10) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def require_same_names(
    given: Names | None, fitted: Names | None, what: str = "The columns"
) -> None:
    if given is None or fitted is None or given == fitted:
        return
    known, present = set(fitted), set(given)
    faults = {
        "missing": [name for name in fitted if name not in present],
        "not seen in fit": [name for name in given if name not in known],
    }
    if known == present:
        moved = [new for new, old in zip(given, fitted, strict=False) if new != old]
        faults = {"in another order": moved}
    found = "; ".join(
        f"{fault}: {listed(list(map(repr, names)))}"
        for fault, names in faults.items()
        if names
    )
    raise ValueError(
        f"{what} differ from those in fit ({found}). Select them as in "
        "feature_names_in_."
    )


def require_scores_in_order(names: Names | None) -> None:
    """Names that count, such as pca0, pca1 or PC1, PC2, must count up."""
    found = [re.fullmatch(r"(.*?)(\d+)", str(name)) for name in names or ()]
    parts = [(match[1], int(match[2]) - i) for i, match in enumerate(found) if match]
    numbered = len(parts) == len(found) and len({stem for stem, _ in parts}) == 1
    if numbered and len(set(parts)) > 1:
        raise ValueError(
            f"The scores' columns are in another order, or have a gap: "
            f"{listed(list(map(repr, names or ())))}. Put the first component first."
        )
