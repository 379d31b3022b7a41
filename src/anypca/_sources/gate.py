"""Any input becomes a source here, or is refused."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._platform.backend import NUMPY, Backend, instance_of
from .._platform.standard import Shape
from .._solve.source import COLUMNS
from .arrays import ArraySource
from .cells import float_type, is_dask
from .dask import dask_source
from .files import file_source, is_file
from .grid import is_labelled
from .memory import in_memory
from .table import Table


def as_source(given: Any, *, holes: bool = False) -> Table:
    """A source of any shape. With `holes`, masked cells are NaN and not an error."""
    if type(given) is np.ndarray and given.dtype.kind == "f":
        return ArraySource(given, float_type(given.dtype, "X"), NUMPY)
    if isinstance(given, Table):
        return given
    if is_labelled(given):
        return as_source(given.data, holes=holes)
    if instance_of(given, "xarray", "Dataset"):
        raise TypeError("X is a Dataset. Pass one of its variables, or to_dataarray().")
    if is_dask(given):
        return dask_source(given, holes=holes)
    if is_file(given):
        return file_source(given, holes=holes)
    if instance_of(given, "anndata", "AnnData"):
        raise TypeError("X is an AnnData object. Pass its .X, or one of its layers.")
    return in_memory(given, holes=holes)


def require_two_axes(shape: Shape) -> None:
    if len(shape) < 2:
        raise ValueError(
            f"X has shape {shape}, and PCA needs rows and columns. Reshape your data "
            "to (1, -1) if it is one row, or to (-1, 1) if it is one feature."
        )


def require_training_shape(shape: Shape, *, batched: bool) -> None:
    require_two_axes(shape)
    if len(shape) > 2 and not batched:
        raise ValueError(
            f"X has shape {shape}, and fit takes two axes. Say which axes count rows "
            f"with sample_axes, or flatten it: reshape to (-1, {shape[-1]}). For one "
            "PCA per leading index, use batched=True."
        )
    if shape[COLUMNS] == 0:
        raise ValueError(
            f"X has 0 feature(s) (shape={shape}) while a minimum of 1 is required."
        )
    if 0 in shape[:-2]:
        raise ValueError(f"X has shape {shape}: a stack needs at least one matrix.")


def require_width(width: int, expected: int, unit: str = "features") -> None:
    if width != expected:
        raise ValueError(
            f"X has {width} {unit}, but PCA is expecting {expected} {unit} as input."
        )


def require_same_place(given: Backend, fitted: Backend) -> None:
    if not given.same_place(fitted):
        raise TypeError(
            f"The input is in {given}, and the model in {fitted}. Move the input, or "
            "move the model with pca.to(namespace, device=...)."
        )
