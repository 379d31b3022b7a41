"""The variables, dimensions and coordinates of xarray input.

xarray itself is imported only to label a result, so a saved model opens without it.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._platform.backend import instance_of
from .._platform.host import to_host
from .._platform.standard import Shape
from .._sources.values import is_dask, rearranged
from .encoding import Encoded, decode_index, encode_index

COMPONENT = "component"
Dims = tuple[str, ...]


def is_data_array(given: object) -> bool:
    return instance_of(given, "xarray", "DataArray")


def is_dataset(given: object) -> bool:
    return instance_of(given, "xarray", "Dataset")


def is_xarray(given: object) -> bool:
    return is_data_array(given) or is_dataset(given)


def variables_of(X: Any) -> dict[Hashable, Any]:
    return dict(X.data_vars) if is_dataset(X) else {X.name: X}


class Variable(NamedTuple):
    """A DataArray, or one variable of a Dataset."""

    name: Hashable
    dims: Dims  # These are all its dimensions, in their original order.
    features: Dims
    shape: Shape  # This is the shape of the features alone.
    attrs: dict[str, Any]

    @classmethod
    def of(cls, array: Any, features: Dims) -> Variable:
        shape = tuple(array.sizes[dim] for dim in features)
        return cls(array.name, tuple(array.dims), features, shape, dict(array.attrs))


class Coordinate(NamedTuple):
    """An xarray coordinate, in a form that can be compared and saved."""

    name: str
    dims: Dims
    values: NDArray[Any]  # These are numbers, times, or the text of any other objects.
    attrs: dict[str, Any]
    # A loaded model restores those other objects from this.
    encoded: Encoded | None = None

    def is_like(self, other: Coordinate) -> bool:
        a, b = self.values, other.values
        if a.shape != b.shape:
            return False
        if a.dtype.kind == b.dtype.kind == "f":  # One may have been stored in float32.
            narrower = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
            tolerance = 4 * np.finfo(narrower).eps
            return bool(np.allclose(a.astype(narrower), b, tolerance, 0, True))
        return bool(np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind in "Mm"))


@dataclass(frozen=True, eq=False, repr=False)
class Grid:
    """The features of a DataArray or a Dataset, and any stack of them."""

    variables: tuple[Variable, ...]
    stack: Dims
    coordinates: tuple[Coordinate, ...]
    dataset_attrs: dict[str, Any] | None  # This is None for a DataArray.
    # These are xarray's own coordinates, which a loaded model lacks.
    originals: Any = None

    @classmethod
    def of(cls, X: Any, variables: tuple[Variable, ...], stack: Dims = ()) -> Grid:
        dims = (*stack, *dict.fromkeys(d for each in variables for d in each.features))
        originals = coordinates_along(X, dims)
        attrs = dict(X.attrs) if is_dataset(X) else None
        coordinates = tuple(_coordinate(x, dims) for x in originals.values())
        return cls(variables, stack, coordinates, attrs, originals)

    @classmethod
    def of_features(cls, X: Any, samples: Dims, stack: Dims = ()) -> Grid:
        """Make the grid of X, with every dimension that is not listed as a feature."""
        variables = tuple(
            Variable.of(x, tuple(dim for dim in x.dims if dim not in samples + stack))
            for x in variables_of(X).values()
        )
        return cls.of(X, variables, stack)

    def without_stack(self, depth: int) -> Grid:
        """Drop the stack's dimensions. In input that was read by position, so many lead."""
        stack, originals = set(self.stack or self.variables[0].dims[:depth]), self.originals
        return Grid(
            tuple(
                x._replace(dims=tuple(d for d in x.dims if d not in stack)) for x in self.variables
            ),
            (),
            tuple(x for x in self.coordinates if stack.isdisjoint(x.dims)),
            self.dataset_attrs,
            None if originals is None else coordinates_along(self.labelled(), self.features),
        )

    @property
    def is_dataset(self) -> bool:
        return self.dataset_attrs is not None

    @property
    def features(self) -> Dims:
        """The feature dimensions of all variables."""
        return tuple(dict.fromkeys(d for x in self.variables for d in x.features))

    @property
    def shape(self) -> Shape:
        if self.is_dataset:
            return (sum(math.prod(each.shape) for each in self.variables),)
        return self.variables[0].shape

    def spans(self) -> Iterator[tuple[Variable, slice]]:
        """Yield each variable, and the slice of the flat features that it takes."""
        stop = 0
        for variable in self.variables:
            yield variable, slice(stop, stop := stop + math.prod(variable.shape))

    def describe(self, index: int) -> str:
        variable, span = next(each for each in self.spans() if index < each[1].stop)
        position = np.unravel_index(index - span.start, variable.shape)
        known = {each.name: each.values for each in self.coordinates}
        places = [
            f"{dim}={known[dim][i] if dim in known else i}"
            for dim, i in zip(variable.features, position, strict=True)
        ]
        return ", ".join([str(variable.name)] * self.is_dataset + places)

    # Matching other input

    def matching_arrays(self, X: Any, name: str) -> list[Any]:
        """Return the DataArray of X that goes with each variable."""
        if not (self.is_dataset and is_dataset(X)):
            if is_dataset(X):
                raise TypeError(f"{name} is a Dataset, and the fit saw a single array.")
            return [X] * len(self.variables)
        names = [each.name for each in self.variables]
        if set(names) != set(X.data_vars):
            raise ValueError(
                f"{name} has the variables {list(X.data_vars)}, and the fit {names}. Select those."
            )
        return [X[each] for each in names]

    def found_in(self, X: Any) -> Grid:
        """Return the grid of X, after checking that it has the same features."""
        if self.is_dataset and not is_dataset(X):
            raise TypeError("X is a DataArray, and the fit saw a Dataset.")
        arrays = self.matching_arrays(X, "X")
        for variable, array in zip(self.variables, arrays, strict=True):
            for dim in self.stack + variable.features:
                if dim not in array.dims:
                    raise ValueError(f"X lacks the fit's dimension {dim!r}; it has {array.dims}.")
        found = map(Variable.of, arrays, (each.features for each in self.variables))
        theirs = Grid.of(X, tuple(found), self.stack)
        self.require_same(theirs, "X")
        return theirs

    def require_same(self, other: Grid, name: str) -> None:
        """Check the dimensions and the coordinates that both have."""
        sizes = self._sizes()
        for dim, length in other._sizes().items():
            if sizes.get(dim, length) != length:
                raise ValueError(
                    f"Dimension {dim!r} of {name} has length {length}, and the fit's "
                    f"has {sizes[dim]}. Put it on the fit's grid first."
                )
        known = {each.name: each for each in self.coordinates}
        for theirs in other.coordinates:
            if theirs.name in known and not known[theirs.name].is_like(theirs):
                raise ValueError(
                    f"Coordinate {theirs.name!r} of {name} differs from the fit's. Put "
                    "it on the fit's grid first, in the same order."
                )

    def _sizes(self) -> dict[str, int]:
        return {d: n for x in self.variables for d, n in zip(x.features, x.shape, strict=True)}

    def renamed(self, names: Mapping[str, str]) -> Grid:
        """Rename the dimensions, so that two grids can be compared by position."""
        coordinates = [x._replace(name=names.get(x.name, x.name)) for x in self.coordinates]
        variables = [
            x._replace(features=tuple(names.get(d, d) for d in x.features)) for x in self.variables
        ]
        return replace(self, variables=tuple(variables), coordinates=tuple(coordinates))

    def broadcast(self, given: Any, name: str) -> NDArray[Any]:
        """Broadcast values on some of the feature dimensions to all features."""
        flat = []
        for variable, array in zip(self.variables, self.matching_arrays(given, name), strict=True):
            if extra := [dim for dim in array.dims if dim not in variable.features]:
                of = f" for {variable.name!r}, unless it is a Dataset" * self.is_dataset
                raise ValueError(
                    f"{name} has a dimension {extra[0]!r}, and may have only "
                    f"{variable.features}{of}."
                )
            order = [dim for dim in variable.features if dim in array.dims]
            self.require_same(Grid.of_features(array.transpose(*order), ()), name)
            values = array.variable.set_dims(variable.features).values
            flat.append(np.broadcast_to(values, variable.shape).ravel())
        return np.concatenate(flat)

    # Labelling results

    def wrap(
        self, values: Any, dims: Dims, *coordinates: Any, axis: int = -1, like_data: bool = False
    ) -> Any:
        """Unflatten the axis of the features, and label it.

        `dims` name the other axes.
        """
        axis, arrays = axis % values.ndim, {}
        for variable, span in self.spans():
            own = values[(*[slice(None)] * axis, span, ...)]
            shape = (*own.shape[:axis], *variable.shape, *own.shape[axis + 1 :])
            array = data_array(
                rearranged(own, None, shape), (*dims[:axis], *variable.features, *dims[axis:])
            )
            if like_data and set(array.dims) == set(variable.dims):
                array = array.transpose(*variable.dims)
            arrays[variable.name] = array.rename(variable.name).assign_attrs(variable.attrs)
        xarray = import_module("xarray")
        result = (
            xarray.Dataset(arrays, attrs=self.dataset_attrs)
            if self.is_dataset
            else arrays[variable.name]
        )
        for each in (coordinates_along(self.labelled(), tuple(result.dims)), *coordinates):
            result = result.assign_coords(each)
        return result

    def labelled(self) -> Any:
        """Return a Dataset that has only the coordinates."""
        if self.originals is not None:
            return self.originals.to_dataset()
        xarray = import_module("xarray")
        labelled = xarray.Dataset()
        # A stacked coordinate creates its levels, so it must go first.
        for name, dims, values, _, encoded in sorted(self.coordinates, key=lambda x: not x.encoded):
            index: Any = encoded and decode_index(encoded, values.size)
            if isinstance(index, import_module("pandas").MultiIndex):
                labelled = labelled.assign_coords(
                    xarray.Coordinates.from_pandas_multiindex(index, name)
                )
            elif name not in labelled.coords:
                if encoded:
                    values = index if len(dims) == 1 else index.to_numpy().reshape(values.shape)
                labelled = labelled.assign_coords({name: (dims, values)})
        for each in self.coordinates:
            labelled[each.name].attrs.update(each.attrs)
        return labelled

    def encoded(self, coordinate: Coordinate) -> Encoded | None:
        """Encode a coordinate for saving, unless it is plain numbers, times or text."""
        if self.originals is None:
            return coordinate.encoded
        original = self.originals[coordinate.name].transpose(*coordinate.dims)
        if coordinate.name in original.dims:
            index = original.to_index()
        else:
            index = import_module("pandas").Index(original.values.ravel(), tupleize_cols=False)
        plain = isinstance(index.dtype, np.dtype) and index.dtype != object
        plain = plain and getattr(index, "freq", None) is None
        is_text = index.inferred_type == "string" and index.dtype.name != "string"
        return None if plain or is_text else encode_index(index)


def coordinates_along(X: Any, dims: Dims, *, scalars: bool = False) -> Any:
    """Return the coordinates of X that lie along these dimensions only."""
    table = X.coords.to_dataset()
    others = [
        name
        for name, x in table.variables.items()
        if not (set(x.dims) <= set(dims) and (x.dims or scalars))
    ]
    return table.drop_vars(others).coords


def data_array(values: Any, dims: Dims, *coordinates: Any) -> Any:
    values = values if is_dask(values) else to_host(values)
    result = import_module("xarray").DataArray(values, dims=dims).rename(None)
    if COMPONENT in dims:
        coordinates += ({COMPONENT: np.arange(result.sizes[COMPONENT])},)
    for each in coordinates:
        result = result.assign_coords(each)
    return result


def _coordinate(original: Any, dims: Dims) -> Coordinate:
    own = tuple(dim for dim in dims if dim in original.dims)
    if getattr(original.dtype, "tz", None):  # numpy has no time zones, so compare in UTC.
        values = original.variable.to_index().tz_convert(None).to_numpy()
    else:
        values = np.array(original.variable.transpose(*own))
    if values.dtype.kind not in "biufMm":
        values = np.vectorize(str, [object])(values)
    return Coordinate(original.name, own, values, dict(original.attrs))
