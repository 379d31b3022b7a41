"""xarray's dimensions and coordinates. It is imported only to label a result."""

from __future__ import annotations

from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._platform.backend import instance_of
from .._platform.host import to_host
from .._platform.standard import Shape
from .cells import is_dask

COMPONENT = "component"


def is_labelled(given: object) -> bool:
    return instance_of(given, "xarray", "DataArray")


class Coordinate(NamedTuple):
    name: str
    dims: tuple[str, ...]
    values: NDArray[Any]
    attrs: dict[str, str]


class Grid(NamedTuple):
    """The dimensions of a fitted DataArray, and the coordinates of its features."""

    dims: tuple[str, ...]
    features: tuple[str, ...]
    coordinates: tuple[Coordinate, ...]  # in a form that can be compared and saved
    originals: Any = None  # xarray's own, until the model is saved

    @classmethod
    def of(cls, X: Any, samples: tuple[str, ...]) -> Grid:
        for dim in samples:
            if dim not in X.dims:
                raise ValueError(f"sample_axes names {dim!r}, and X has only {X.dims}.")
        require_free_component(X.dims)
        features = tuple(dim for dim in X.dims if dim not in samples)
        return cls(
            tuple(X.dims), features, _coordinates(X, features), along(X, features)
        )

    def completed_by(self, X: Any) -> Grid:
        """With the coordinates of X, if a stream has seen none so far."""
        if self.coordinates:
            return self
        found = _coordinates(X, self.features)
        return self._replace(coordinates=found, originals=along(X, self.features))

    def require_same(self, X: Any, shape: Shape, name: str = "X") -> None:
        """Check the feature dimensions that X has."""
        for dim, length in zip(self.features, shape, strict=True):
            if X.sizes.get(dim, length) != length:
                raise ValueError(
                    f"Dimension {dim!r} of {name} has length {X.sizes[dim]}, and the "
                    f"fit's has {length}. Put it on the fit's grid first."
                )
        self.require_coordinates(_coordinates(X, self.features), name)

    def require_coordinates(self, given: tuple[Coordinate, ...], name: str) -> None:
        known = {each.name: each for each in self.coordinates}
        for theirs in given:
            if theirs.name in known and not _alike(known[theirs.name], theirs):
                raise ValueError(
                    f"Coordinate {theirs.name!r} of {name} differs from the fit's. Put "
                    "it on the fit's grid first, in the same order."
                )

    def spread(self, given: Any, shape: Shape, name: str) -> Any:
        """A DataArray of some feature dimensions, as an array that broadcasts."""
        self.require_same(given, shape, name)
        return by_name(given, self.features, name)

    def describe(self, position: tuple[int, ...]) -> str:
        indices = {each.name: each.values for each in self.coordinates}
        return ", ".join(
            f"{dim}={indices[dim][i] if dim in indices else i}"
            for dim, i in zip(self.features, position, strict=True)
        )

    def labels(self) -> Any:
        plain = {each.name: each[1:] for each in self.coordinates}
        return plain if self.originals is None else self.originals


def along(X: Any, dims: tuple[str, ...], *, scalars: bool = False) -> Any:
    """The coordinates of X that need no other dimensions."""
    own = (
        name
        for name, x in X.coords.items()
        if set(x.dims) <= set(dims) and (x.dims or scalars)
    )
    table = X.coords.to_dataset()
    return table.drop_vars(table.coords.keys() - set(own)).coords


def require_free_component(dims: tuple[str, ...]) -> None:
    if COMPONENT in dims:
        raise ValueError(f"X has a dimension {COMPONENT!r}, as scores do. Rename it.")


def by_name(given: Any, dims: tuple[str, ...], name: str) -> Any:
    """Its cells with an axis for each dimension, of length 1 for one that it lacks."""
    for dim in given.dims:
        if dim not in dims:
            raise ValueError(
                f"{name} has a dimension {dim!r}, and may have only {dims}."
            )
    return given.variable.set_dims(dims).data


def labelled(cells: Any, dims: tuple[str, ...], *coordinates: Any) -> Any:
    cells = cells if is_dask(cells) else to_host(cells)
    result = import_module("xarray").DataArray(cells, dims=dims)
    if COMPONENT in dims:
        coordinates += ({COMPONENT: np.arange(result.sizes[COMPONENT])},)
    for each in coordinates:
        result = result.assign_coords(each)
    return result


def _coordinates(X: Any, dims: tuple[str, ...]) -> tuple[Coordinate, ...]:
    """In types that a saved model can hold. Other objects become their text."""
    found = []
    for name, each in X.coords.items():
        if each.dims and set(each.dims) <= set(dims):
            own = tuple(dim for dim in dims if dim in each.dims)
            values = np.array(each.transpose(*own))
            if values.dtype.kind not in "biufMm":
                values = np.vectorize(str, [object])(values)
            attrs = {k: x for k, x in each.attrs.items() if isinstance(x, str)}
            found.append(Coordinate(name, own, values, attrs))
    return tuple(found)


def _alike(ours: Coordinate, theirs: Coordinate) -> bool:
    a, b = ours.values, theirs.values
    if (ours.dims, a.shape) != (theirs.dims, b.shape):
        return False
    if a.dtype.kind == b.dtype.kind == "f":  # one may have been stored in float32
        narrower = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        return bool(
            np.allclose(a.astype(narrower), b, 4 * np.finfo(narrower).eps, 0, True)
        )
    return bool(np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind in "Mm"))
