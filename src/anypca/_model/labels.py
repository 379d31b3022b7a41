"""Giving an axis of length d the features' shape and labels."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from .._platform.backend import backend_of, cast
from .._platform.host import to_host
from .._sources.cells import as_array, computed, float_type_on
from .._sources.gathered import rearranged
from .._sources.grid import COMPONENT, labelled
from .._sources.layout import Layout


def label(
    layout: Layout, values: Any, axis: int | None, components: Sequence[str]
) -> Any:
    """Another axis with one entry for each of the `components` takes their names."""
    values = as_array(computed(values), "values")
    backend, shape = backend_of(values), tuple(values.shape)
    axis = _feature_axis(shape, layout.width, axis)
    if layout.kept is not None:
        floats = cast(values, float_type_on(backend, values.dtype, "values"))
        last = axis - len(shape)
        values = layout.expanded(layout.compressed(floats, last), np.nan, last)
    values = rearranged(
        values, None, (*shape[:axis], *layout.shape, *shape[axis + 1 :])
    )

    others = [i for i in range(len(shape)) if i != axis]
    of_components = next((i for i in others if shape[i] == len(components)), None)
    if layout.grid is not None:
        dims = [
            COMPONENT if i == of_components else f"dim_{i}" for i in range(len(shape))
        ]
        dims[axis : axis + 1] = layout.grid.features
        return labelled(values, tuple(dims), layout.grid.labels())
    if layout.names is None or len(shape) > 2:
        return values
    library, cells = layout.frames, to_host(values)
    if len(shape) == 1 and library == "pandas":
        return import_module(library).Series(cells, index=layout.names)
    cells = np.atleast_2d(cells)
    count = cells.shape[others[0] if others else 0]
    across = list(components) if of_components is not None else list(range(count))
    if others == [1]:
        return frame(library, cells, across, layout.names, "feature")
    return frame(
        library, cells, layout.names, across if of_components is not None else None
    )


def frame(
    library: str,
    cells: Any,
    columns: Sequence[Any],
    index: Any,
    heading: str | None = None,
) -> Any:
    return table(library, dict(zip(columns, cells.T, strict=True)), index, heading)


def table(
    library: str, columns: dict[Any, Any], index: Any, heading: str | None
) -> Any:
    """A library without an index gets it as a first column, if that has a heading."""
    if library == "pandas":
        return import_module(library).DataFrame(columns, index)
    import narwhals as nw

    first = {} if heading is None else {heading: list(map(str, index))}
    named = first | {str(name): cells for name, cells in columns.items()}
    return nw.from_dict(named, backend=import_module(library)).to_native()


def _feature_axis(shape: tuple[int, ...], d: int, axis: int | None) -> int:
    fitting = [i for i, length in enumerate(shape) if length == d]
    if axis is None and len(fitting) > 1:
        raise ValueError(
            f"values has shape {shape}, with several axes of length d = {d}. Say which "
            "holds the features with axis=."
        )
    chosen = [i for i in fitting if axis in (None, i, i - len(shape))]
    if not chosen:
        which = "no axis" if axis is None else f"no axis {axis}"
        raise ValueError(f"values has shape {shape}, and {which} of length d = {d}.")
    return chosen[0]
