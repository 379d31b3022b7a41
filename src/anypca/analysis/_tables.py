"""Putting the labels of a fit, and of its input, on results."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from .._model.fit import Fit
from .._model.labels import frame, label
from .._model.summary import require_single
from .._pca import PCA
from .._platform.backend import instance_of
from .._platform.host import move, to_host
from .._platform.standard import Array
from .._sources.boundary import Rows
from .._sources.cells import is_dask
from .._sources.frames import frame_library, is_frame


def single_fit(pca: PCA, purpose: str) -> Fit:
    if not isinstance(pca, PCA):
        raise TypeError(f"{purpose} takes a fitted PCA; got {type(pca).__name__}.")
    require_single(pca._fit, purpose)
    return pca._fit


def beside_model(fit: Fit, values: Any) -> Array:
    """Numbers from the host, in the model's library, device and type."""
    return move(values, fit.backend, fit.whole_model.mean.dtype)


def index_of(X: Any) -> Any:
    has_index = any(instance_of(X, "pandas", kind) for kind in ("DataFrame", "Series"))
    return X.index if has_index else None


def by_feature(fit: Fit, table: Array, columns: Sequence[str]) -> Any:
    """A (d, k) table."""
    if fit.layout.names is None and fit.layout.grid is None:
        return table
    return label(fit.layout, table, 0, columns)


def by_row(rows: Rows, X: Any, values: Any, name: str) -> Any:
    """One value for each row."""
    if not is_frame(X):
        return rows.per_row(values)
    if frame_library(X) == "pandas":
        return import_module("pandas").Series(values, X.index, name=name)
    return frame(frame_library(X), values[:, None], [name], None)[name]


def rows_by_columns(fit: Fit, X: Any, table: Any, columns: Sequence[Any]) -> Any:
    """A frame, if the fit or X had names and the table has two axes."""
    if is_dask(table) or table.ndim != 2 or not (is_frame(X) or fit.layout.names):
        return table
    library = frame_library(X) if is_frame(X) else fit.layout.frames
    return frame(library, to_host(table), columns, index_of(X))
