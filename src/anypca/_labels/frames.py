"""Reading the labels of a frame, and making one."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np

from .._platform.backend import instance_of
from .._sources.base import BaseSource
from .._sources.files import is_lazy_frame
from .._sources.frames import index_columns, is_column, is_frame
from .._sources.values import is_dask


def library_of(given: Any) -> str | None:
    """Name the library of a frame or a column. A Dask frame counts as pandas."""
    if is_dask(given):
        return "pandas" if hasattr(given, "index") else None
    if not (is_frame(given) or is_column(given) or is_lazy_frame(given)):
        return None
    bases = (kind.__module__.partition(".")[0] for kind in type(given).__mro__)
    return next(name for name in bases if name in ("pandas", "polars", "pyarrow"))


def index_of(given: Any) -> Any:
    """Return the row labels, if the library has any. Dask's stay lazy."""
    is_index = instance_of(given, "dask.dataframe", "Index")
    return given.index if library_of(given) == "pandas" and not is_index else None


def columns_of(given: Any, source: BaseSource) -> Any:
    """Label each column of the source. Entry i of a vector column "a" is "a[i]"."""
    if is_column(given) or instance_of(given, "dask.dataframe", "Series"):
        return None
    schema = None
    if library_of(given) == "pandas":
        names = given.columns
    elif library_of(given) == "polars":
        names = given.collect_schema().names()
    else:
        schema = getattr(given, "projected_schema", None) or given.schema
        names = schema.names
    if stored_index := index_columns(names, schema):
        names = [name for name in names if name not in stored_index]
    if all(length is None for length in source.vector_lengths):
        return names
    return [
        name if length is None else f"{name}[{i}]"
        for name, length in zip(names, source.vector_lengths, strict=True)
        for i in range(1 if length is None else length)
    ]


def frame(
    library: str, values: Any, columns: Any, index: Any = None, heading: str | None = None
) -> Any:
    """Make a frame.

    Outside pandas the index needs a `heading`, and is the first column.
    """
    if library == "pandas":
        return import_module(library).DataFrame(values, index, columns, copy=False)
    named = dict(zip(map(str, columns), np.asarray(values).T, strict=True))
    if len(named) < len(columns):
        raise ValueError(f"A {library} frame cannot hold columns of the same name.")
    return frame_of_columns(library, named, index, heading)


def frame_of_columns(
    library: str, columns: Mapping[str, Any], index: Any, heading: str | None
) -> Any:
    if library == "pandas":
        return import_module(library).DataFrame(columns, index)
    import narwhals as nw

    first = {} if heading is None else {heading: list(map(str, index))}
    return nw.from_dict({**first, **columns}, backend=import_module(library)).to_native()


def series(library: str, values: Any, index: Any, name: str | None) -> Any:
    if library == "pandas":
        return import_module(library).Series(values, index, name=name)
    return frame(library, values[:, None], [name])[name]
