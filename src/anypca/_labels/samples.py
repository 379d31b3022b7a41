"""The rows of one input: their axes and labels, for other arguments and for results."""

from __future__ import annotations

import math
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from .._platform.backend import backend_of
from .._platform.host import to_host
from .._platform.standard import Shape
from .._sources import unsupported
from .._sources.base import Axes, BaseSource
from .._sources.values import as_array, computed, is_dask, rearranged
from . import frames
from .features import Features
from .grid import COMPONENT, Dims, along, data_array, is_data_array
from .names import are_equal_indexes, as_index
from .placement import Placement

REMEDIES = (
    "Reindex it like X to match by label, or pass its bare values to match by position."
)


class Samples(NamedTuple):
    shape: Shape  # of the stack and the sample axes, before they were flattened
    axes: Axes | None = None  # None if the source has the input's own shape
    library: str | None = None  # of a frame
    frame_index: Any = None
    dims: Dims = ()  # from xarray, for each entry of `shape`
    coordinates: Any = None  # along those
    by_name: bool = False  # whether results are xarray's too
    all_coordinates: Any = None  # if it held data, and not scores
    placement: Placement | None = None  # of a DTensor

    def labels(self) -> Any:
        """The rows' labels as a pandas index, or None."""
        if not self.dims:
            return None if self.frame_index is None else computed(self.frame_index)
        indexes = [self.coordinates.indexes.get(dim) for dim in self.dims]
        if len(indexes) == 1 or any(index is None for index in indexes):
            return indexes[0] if len(indexes) == 1 else None
        flat = [index.to_flat_index() for index in indexes]
        return import_module("pandas").MultiIndex.from_product(flat, names=self.dims)

    def times(self) -> Any:
        """The labels as numpy's local times or numbers, if they are either."""
        if (index := self.labels()) is None:
            return None
        index, pandas = as_index(index), import_module("pandas")
        if isinstance(index, pandas.PeriodIndex):
            index = index.to_timestamp()
        elif index.inferred_type in ("date", "datetime"):
            index = pandas.DatetimeIndex(
                [pandas.Timestamp(x).tz_localize(None) for x in index]
            )
        if isinstance(index, pandas.DatetimeIndex):
            return index.tz_localize(None).to_numpy()
        return np.asarray(index) if index.dtype.kind in "fiu" else None

    # Other arguments

    def align(self, given: Any, name: str) -> Any:
        """Check the row labels of another argument. A DataArray's rows go first."""
        if is_data_array(given) and self.dims:
            return self._aligned_by_name(given, name)
        if is_data_array(given):
            theirs = given.indexes.get(given.dims[0]) if given.dims else None
        else:
            theirs = frames.index_of(given)
        own = None if theirs is None else self.labels()
        if own is not None and not are_equal_indexes(own, computed(theirs)):
            raise ValueError(
                f"{name} has another index than X, or the same in another order. "
                f"{REMEDIES}"
            )
        return given

    def _aligned_by_name(self, given: Any, name: str) -> Any:
        sizes = dict(zip(self.dims, self.shape, strict=True))
        if given.dims and not sizes.keys() & set(given.dims):
            raise ValueError(
                f"{name} has dimensions {given.dims}, and the rows of X lie along "
                f"{self.dims}. Rename them, or pass its bare values."
            )
        for dim in sizes.keys() & set(given.dims):
            if given.sizes[dim] != sizes[dim]:
                raise ValueError(
                    f"Dimension {dim!r} of {name} has length {given.sizes[dim]}, and "
                    f"X's has {sizes[dim]}. {REMEDIES}"
                )
        for key, theirs in along(given, self.dims).variables.items():
            own = self.coordinates.variables.get(key)
            if own is not None and not own.broadcast_equals(theirs):
                raise ValueError(
                    f"Coordinate {key!r} of {name} is not X's, or is in another "
                    f"order. {REMEDIES}"
                )
        lacking = {dim: size for dim, size in sizes.items() if dim not in given.dims}
        return given.expand_dims(lacking).transpose(*self.dims, ...)

    def weighted(self, source: BaseSource, given: Any) -> BaseSource:
        """The source with `sample_weight`, which has the shape of the sample axes."""
        if given is None:
            return source
        if self.placement is not None:
            given = self.placement.own_part(given, "sample_weight")
        given = self.align(given, "sample_weight")
        if self.axes is None:
            return source.weighted(given.data if is_data_array(given) else given)
        weights, stack = (
            as_array(computed(given), "sample_weight"),
            len(self.axes.stack),
        )
        shape, rows = tuple(weights.shape), self.shape[stack:]
        if shape not in ((), rows, self.shape):
            raise ValueError(
                f"sample_weight has shape {shape}, and the sample axes of X have "
                f"{self.shape}."
            )
        if not backend_of(weights).same_place(source.backend):
            weights = to_host(weights)  # Its own device is not the current one.
        flat = (*shape[: len(shape) - len(rows)], math.prod(rows)) if shape else ()
        return source.weighted(rearranged(weights, None, flat))

    # Results

    def wrap(self, result: Any) -> Any:
        """One value for each flat row, or a value for each component."""
        result = self._unflattened(result)
        if not self.by_name:
            return self._placed(result)
        return data_array(
            result, (*self.dims, COMPONENT)[: result.ndim], self.coordinates
        )

    def wrap_as_data(self, result: Any, features: Features) -> Any:
        """Flat rows of all d features, in the data's own layout."""
        result = self._unflattened(result)
        if self.by_name and features.grid is not None:
            own = (
                self.coordinates
                if self.all_coordinates is None
                else self.all_coordinates
            )
            return features.grid.wrap(result, self.dims, own, like_data=True)
        if self.axes is not None:
            result = rearranged(result, None, (*result.shape[:-1], *features.shape))
            result = rearranged(result, tuple(np.argsort(self.axes.order).tolist()))
        return self._placed(result)

    def _placed(self, result: Any) -> Any:
        return result if self.placement is None else self.placement.wrap(result)

    def require_all_here(self) -> None:
        if self.placement is not None and self.placement.ranks is not None:
            raise unsupported.ALL_ROWS_OF_RANKS.error()

    def _unflattened(self, result: Any) -> Any:
        if self.axes is None or len(self.axes.samples) == 1:
            return result
        return rearranged(
            result, None, (*self.shape, *result.shape[len(self.axes.stack) + 1 :])
        )

    def frame(
        self, library: str, table: Any, columns: Any, *, as_data: bool = False
    ) -> Any:
        """A result with two axes. In the data's layout, its rows may be the columns."""
        values, index = to_host(as_array(computed(table), "the result")), self.labels()
        if as_data and self.are_columns:
            rows = range(values.shape[1]) if index is None else index
            return frames.frame(library, values, rows, columns)
        return frames.frame(library, values, columns, index)

    @property
    def are_columns(self) -> bool:
        return self.axes is not None and self.axes.order == (1, 0) and not self.by_name

    def table(
        self, result: Any, columns: Any, features: Features, *, as_data: bool = False
    ) -> Any:
        """A frame, if X or the fit had one, and the result has two axes in memory."""
        library = self.library or (features.library if features.names else None)
        if library is None or self.by_name or is_dask(result) or result.ndim != 2:
            return result
        return self.frame(library, result, columns, as_data=as_data)

    def series(self, result: Any, name: str) -> Any:
        """One value for each flat row, with the labels of a frame too."""
        if self.library is None or is_dask(result) or len(self.shape) != 1:
            return self.wrap(result)
        return frames.series(self.library, result, self.labels(), name)
